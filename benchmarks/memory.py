"""Check memory use. No check depends on the machine being quiet.

python benchmarks/memory.py plan MODEL --context N...   `gemlet plan`'s total against the measured peak
python benchmarks/memory.py flat [--context 131072]     local pages stay flat, on a narrow model with the 4B's layers
python benchmarks/memory.py loss                        what training's loss adds to the peak, with the 270M's head
"""

import argparse
import json
import random
import resource
import sys
import tempfile
from pathlib import Path

import harness
from harness import MIB, number

REPLY_TOKENS = 8

# A process of its own, so that its peak is only gemlet's. It tokenises, as any real use does.
READER = """
import random, sys, gemlet
model = gemlet.load(sys.argv[1], int(sys.argv[2]), "cpu", kv_type=sys.argv[3])
model.tokenize("Hello")
length, reply, streams = map(int, sys.argv[4:])
prompts = [random.Random(seed).choices(range(model.vocab_size), k=length) for seed in range(streams)]
for stream in [model.generate_stream(ids, max_tokens=reply, top_k=64, ignore_eos=True) for ids in prompts]:
    list(stream)
"""


def against_plan(arguments) -> None:
    for context in arguments.context:
        with harness.empty_home():
            options = ["--context", context, "--kv-type", arguments.kv_type, "--streams", arguments.streams, "--json"]
            planned = json.loads(harness.run([*harness.GEMLET, "plan", arguments.model, *options]).output)
            sizes = [max(1, context - REPLY_TOKENS), REPLY_TOKENS, arguments.streams]
            command = [sys.executable, "-c", READER, arguments.model, arguments.threads, arguments.kv_type, *sizes]
            peak = harness.run(command).peak_bytes
        row = {name: planned[name] for name in ("context", "streams", "kv_type", "total_bytes")}
        row |= {"model": arguments.model.stem, "peak_bytes": peak}
        rows = harness.save(arguments, [row], ["model", "context", "streams", "kv_type"])
    harness.print_table(
        ["Model", "Context", "Streams", "KV", "Planned MiB", "Peak MiB", "Difference"],
        [
            [
                row["model"],
                f"{row['context']:,}",
                row["streams"],
                row["kv_type"],
                number(row["total_bytes"] / MIB, 0),
                number(row["peak_bytes"] / MIB, 0),
                f"{row['total_bytes'] / row['peak_bytes'] - 1:+.1%}",
            ]
            for row in rows
        ],
    )


def write_narrow_model(path: Path, context: int) -> None:
    """Gemma 3 4B's 34 layers, pattern, window and RoPE, with one head of 32 and no tokenizer."""
    import gguf
    import numpy as np

    layers, width, vocabulary, generator = 34, 32, 256, np.random.default_rng(0)
    out = gguf.GGUFWriter(path, "gemma3")
    out.add_block_count(layers)
    out.add_context_length(context)
    out.add_head_count(1)
    out.add_head_count_kv(1)
    for add in (out.add_embedding_length, out.add_feed_forward_length, out.add_key_length, out.add_value_length):
        add(width)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_sliding_window(1024)
    out.add_rope_freq_base(1e6)
    out.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    out.add_rope_scaling_factor(8.0)
    out.add_tokenizer_model("none")

    norms = ("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in ["output_norm", *(f"blk.{i}.{norm}" for i in range(layers) for norm in norms)]:
        out.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    heights = {"token_embd": vocabulary} | {f"blk.{i}.{name}": width for i in range(layers) for name in matrices}
    for name, height in heights.items():
        out.add_tensor(f"{name}.weight", generator.normal(0, width**-0.5, (height, width)).astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def flat(arguments) -> None:
    import gemlet
    from gemlet.backends.base import GLOBAL, LOCAL

    with tempfile.TemporaryDirectory() as folder:
        path, context = Path(folder, "narrow.gguf"), arguments.context
        write_narrow_model(path, context)
        model = gemlet.load(path, arguments.threads, "cpu", cache="memory" if arguments.store else False)
    samples = []

    def note(stage: str, done: int, total: int | None) -> None:
        samples.append((done, model.engine.pages.live_bytes))

    model.generate(random.Random(0).choices(range(model.vocab_size), k=context), max_tokens=1, on_progress=note)
    rows = []
    for mark in sorted({context, *(1 << power for power in range(10, context.bit_length()))}):
        most = [max(live[kind] for done, live in samples if done <= mark) for kind in (LOCAL, GLOBAL)]
        rows.append({"store": arguments.store, "tokens": mark, "local_bytes": most[0], "global_bytes": most[1]})
    harness.save(arguments, rows, ["store", "tokens"])
    harness.print_table(
        ["Tokens read", "Most local pages, MiB", "Most global pages, MiB"],
        [[f"{r['tokens']:,}", number(r["local_bytes"] / MIB, 2), number(r["global_bytes"] / MIB, 2)] for r in rows],
    )


def loss(arguments) -> None:
    """Its hardest case: a teacher's 256 tokens for each target, capped logits, and a head that is trained."""
    import torch

    from gemlet.tuning.loss import Targets, cross_entropy
    from gemlet.tuning.weights import Table

    torch.set_num_threads(arguments.threads)
    rows, vocabulary, width = 4096, 262_144, 640
    head, hidden = torch.empty(vocabulary, width).uniform_(-0.1, 0.1), torch.randn(rows, width)
    head.requires_grad_().grad = torch.zeros_like(head)
    targets = Targets(torch.randint(vocabulary, (rows, 256)), torch.full((rows, 256), 1 / 256), torch.ones(rows))
    before = harness.peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    cross_entropy(hidden, Table(head, torch.float32), 30.0, targets, learn=True)
    added = harness.peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) - before
    harness.save(arguments, [{"targets": rows, "bytes": added}], ["targets"])
    print(f"{rows:,} targets added {added / 1e6:,.0f} MB to the peak.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(required=True)
    plan = checks.add_parser("plan", parents=[harness.parser("", "memory_plan")], add_help=False)
    plan.add_argument("model", type=Path)
    plan.add_argument("--context", type=harness.positive, nargs="+", required=True)
    plan.add_argument("--kv-type", choices=("f16", "q8"), default="f16")
    plan.add_argument("--streams", type=harness.positive, default=1)
    plan.set_defaults(check=against_plan)
    narrow = checks.add_parser("flat", parents=[harness.parser("", "memory_flat")], add_help=False)
    narrow.add_argument("--context", type=harness.positive, default=131072)
    narrow.add_argument("--store", action="store_true", help="with snapshots, which pin a few more windows")
    narrow.set_defaults(check=flat)
    checks.add_parser("loss", parents=[harness.parser("", "memory_loss")], add_help=False).set_defaults(check=loss)
    arguments = parser.parse_args()
    arguments.check(arguments)


if __name__ == "__main__":
    main()
