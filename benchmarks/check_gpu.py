"""Checks of the torch back end on a device that the tests cannot assume. Run it from a clone with the test extra.

python benchmarks/check_gpu.py [MODEL] [--device cuda]

Without MODEL, it compares tiny random checkpoints of every layout with transformers on the CPU, and downloads
nothing. With MODEL, it compares that model with the native back end instead, and prints its speed. It exits with 1
if a check fails.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import torch

import gemlet
from gemlet.checkpoint import open_checkpoint
from gemlet.conversion import write_model
from gemlet.errors import GemletError
from gemlet.tuning.settings import Recipe

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.models.steps import TOLERANCE, error_of, log_softmax, mean_kl, token_ids
from tests.tiny import LAYOUTS, Tiny, build_assistant, build_smooth, logits_of
from tests.tuning import rig

MOST_KL = 0.01
REPLY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "logprobs": 0}
TEXT = (
    "The lighthouse keeper wrote down the weather every four hours: wind, cloud, the height of the waves and the "
    "names of the ships that passed. After thirty years the notebooks filled a whole wall, and a student who came to "
    "read them found that the winters had grown shorter by about two weeks."
)


class Check(NamedTuple):
    subject: str
    measure: str
    value: float
    bound: float


def reply_error(reply: gemlet.Reply, logits: np.ndarray) -> float:
    """How far a greedy reply's log-probabilities are from the best ones of `logits`, as a share of their range."""
    expected = log_softmax(logits[-len(reply.token_ids) :])
    found = np.array([entry.logprob for entry in reply.logprobs])
    return float(np.abs(found - expected.max(-1)).max() / np.ptp(expected))


def tiny_checks(tiny: Tiny, settings: dict) -> Iterator[Check]:
    ids = token_ids(200)
    for layout in LAYOUTS:
        reference = build_smooth(layout)
        folder, expected = tiny.save(reference, layout), logits_of(reference, ids)

        def error(reply: gemlet.Reply, prompt: list[int], reference=reference) -> float:
            return reply_error(reply, logits_of(reference, prompt + reply.token_ids[:-1]))

        model = gemlet.load(folder, dtype="float32", **settings)
        yield Check(layout, "float32 logits", error_of(model.logits(ids), expected), TOLERANCE)

        prompts = [ids[:3], ids[:70], ids]
        streams = [model.generate_stream(prompt, **REPLY) for prompt in prompts]
        for stream in streams:
            list(stream)
        worst = max(error(stream.reply, prompt) for stream, prompt in zip(streams, prompts, strict=True))
        yield Check(layout, "batched replies", worst, TOLERANCE)

        longer = ids + token_ids(20, seed=1)
        reply = model.generate(longer, **REPLY)
        yield Check(layout, "cached reply", error(reply, longer) if reply.usage.cached_tokens else np.inf, TOLERANCE)

        for name, options in {"bfloat16": {"dtype": "bfloat16"}, "q8 keys and values": {"kv_type": "q8"}}.items():
            found = gemlet.load(folder, **settings, **options).logits(ids)
            yield Check(layout, f"mean KL, {name}", mean_kl(found, expected), MOST_KL)

        if layout == "gemma4-e":
            assistant = tiny.save(build_assistant(layout), "assistant")
            reply = gemlet.load(folder, dtype="float32", draft=assistant, **settings).generate(ids, **REPLY)
            yield Check(layout, "reply with an assistant", error(reply, ids), TOLERANCE)


def training_checks(tiny: Tiny, device: str) -> Iterator[Check]:
    """Against the same code on the CPU, which the tests hold to transformers and PEFT."""

    def gradients(path: Path, recipe: Recipe, **options: object) -> torch.Tensor:
        found = rig.gradients(rig.network(path, recipe, **options), rig.mixed_examples(), recipe)[1]
        return torch.cat([tensor.flatten().cpu() for tensor in found.values()])

    there = torch.device(device.removeprefix("torch-"))
    for layout in LAYOUTS:
        path = tiny.save(build_smooth(layout), layout)
        write_model(open_checkpoint(path), small := path.with_suffix(".gguf"), "q4_0")
        for name, model, recipe, options in [
            ("LoRA", path, rig.LORA, {}),
            ("full tuning", path, Recipe(full=True), {}),
            ("packed and checkpointed", small, rig.LORA, {"packed": True, "checkpointed": True}),
            ("bfloat16", path, rig.LORA, {"dtype": torch.bfloat16}),
        ]:
            expected = gradients(model, recipe)
            here, found = (
                float((gradients(model, recipe, device=place, **options) - expected).norm() / expected.norm())
                for place in (rig.CPU, there)
            )
            # What bfloat16 costs differs tenfold between layouts, so a device may lose twice what the CPU does.
            yield Check(layout, f"gradients, {name}", found, max(TOLERANCE, 2 * here))


def model_checks(name: str, settings: dict) -> Iterator[Check]:
    """The native back end rounds a quantised model's activations, so here both sides carry an error."""
    native = gemlet.load(name, **settings | {"device": "cpu"})
    ids = native._vocabulary.encode_prompt(TEXT)
    expected = native.logits(ids)
    del native
    model = gemlet.load(name, draft=False, **settings)
    yield Check(
        model.description, "mean KL from the native back end", mean_kl(model.logits(ids), expected), 2 * MOST_KL
    )
    reply = model.generate(TEXT, max_tokens=32, temperature=0, ignore_eos=True)
    harness.progress(f"{reply.timings.completion_tokens_per_second:.1f} tokens a second: {reply.text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, mps or torch-cpu; default: %(default)s")
    parser.add_argument("--threads", type=harness.positive)
    arguments = parser.parse_args()
    if arguments.device in ("auto", "cpu"):
        parser.error("--device must name a device of the torch back end")

    settings = {"device": arguments.device, "threads": arguments.threads, "cache": "memory", "exact_head": True}
    with tempfile.TemporaryDirectory() as folder:
        tiny = Tiny(Path(folder))
        try:
            if arguments.model:
                checks = list(model_checks(arguments.model, settings))
            else:
                checks = [*tiny_checks(tiny, settings), *training_checks(tiny, arguments.device)]
        except GemletError as error:
            sys.exit(str(error))
    harness.print_table(
        ["Model", "Check", "Found", "Bound", "Result"],
        [
            [*names, f"{value:.1e}", f"{bound:g}", "ok" if value < bound else "FAILED"]
            for *names, value, bound in checks
        ],
    )
    sys.exit(not all(check.value < check.bound for check in checks))


if __name__ == "__main__":
    main()
