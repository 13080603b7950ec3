"""gemlet's speed against llama.cpp's and ik_llama.cpp's, taken alternately on the same file and threads.

python benchmarks/versus_llama_cpp.py --llama BIN --ik BIN MODEL.gguf... [--rows prompt decode ...]

The "shortlist" row needs `gemlet pull MODEL.gguf` first; "long" and "streams" use the shortlist if there is one.
"long" times a long prompt and then decoding at that depth. Results are added to the JSON file, row by row.
"""

import math
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import harness
from harness import number

import gemlet
from gemlet.backends.base import PAGE_TOKENS
from gemlet.backends.native.shortlist import LEAD, list_sizes
from gemlet.cli.bench import WARM_UP_TOKENS, measure
from gemlet.engine.model_runner import reaches
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.planning.footprint import Footprint
from gemlet.planning.weights import parameters, resident_bytes, stored_sizes

ROWS = ("prompt", "decode", "shortlist", "long", "streams")
PEERS = ("llama.cpp", "ik_llama.cpp")
Peer = harness.Llama | harness.IkLlama
PROMPT, DECODE = 0, 1  # places in a pair of speeds


class Job(NamedTuple):
    """One run of each engine, and the rows of the table that it gives: (title, PROMPT or DECODE, head)."""

    depth: int
    tokens: int
    streams: int
    rows: list[tuple[str, int, str]]


def jobs(arguments, best_head: str) -> list[Job]:
    prompt, long, tokens, streams = arguments.prompt, arguments.long, arguments.tokens, arguments.streams
    heads = ["whole"] if "decode" in arguments.rows else []
    if "shortlist" in arguments.rows:
        if best_head == "shortlisted":
            heads.append(best_head)
        else:
            harness.progress("No shortlist has been built for this model, so that row is left out.")
    deep = [(f"Prompt of {long:,}", PROMPT, best_head), (f"Decode at depth {long:,}", DECODE, best_head)]
    every = [
        ("prompt" in arguments.rows, Job(prompt, 0, 1, [(f"Prompt of {prompt:,}", PROMPT, best_head)])),
        (heads, Job(1, tokens, 1, [(f"Decode, {head} head", DECODE, head) for head in heads])),
        ("long" in arguments.rows, Job(long, tokens, 1, deep)),
        ("streams" in arguments.rows, Job(1, tokens, streams, [(f"{streams} streams together", DECODE, best_head)])),
    ]
    return [job for wanted, job in every if wanted]


def compare(job: Job, models: dict[str, gemlet.Model], peers: dict[str, Peer], arguments) -> list[dict]:
    """The first round tries each of a peer's attention modes; later rounds run only those that won a row."""
    modes = {name: ["on", "off"] if arguments.attention == "both" else [arguments.attention] for name in peers}
    ours, theirs, best = {head: [] for _, _, head in job.rows}, defaultdict(list), {}
    for _ in range(arguments.repeats):
        for head, runs in ours.items():
            runs.append(measure(models[head], *job[:3]))
        for name, peer in peers.items():
            for mode in modes[name]:
                theirs[name, mode].append(peer.speed(*job[:3], mode))
            for _, part, _ in job.rows:
                best.setdefault((name, part), max((theirs[name, mode][0][part], mode) for mode in modes[name])[1])
            modes[name] = sorted({best[name, part] for _, part, _ in job.rows})
    rows = []
    for title, part, head in job.rows:
        own = [run[part] for run in ours[head]]
        row = {"work": title, "head": head, "gemlet": median(own), "gemlet_runs": own}
        for name in peers:
            speeds = [run[part] for run in theirs[name, best[name, part]]]
            ratio = median(a / b for a, b in zip(own, speeds, strict=True))
            row[name] = {"speed": median(speeds), "ratio": ratio, "attention": best[name, part], "runs": speeds}
        rows.append(row)
    return rows


def prompt_operations(checkpoint: Checkpoint, tokens: int) -> int:
    """Multiplications and additions in matrices and attention, counting only the rows that each layer computes."""
    spec = checkpoint.spec
    rows = [min(tokens, reach + PAGE_TOKENS + 1 if reach else 1) for reach in reaches(spec)]
    products = spec.vocab_size * spec.width
    for name, shape in spec.shapes().items():
        if name.startswith("layers.") and len(shape) > 1:
            index = int(name.split(".")[1])
            count = [tokens, *rows][index] if name.endswith((".k", ".v")) else rows[index]
            products += count * math.prod(shape[-2:]) * (spec.experts.chosen if len(shape) == 3 else 1)
    for layer, count in zip(spec.layers, rows, strict=True):
        keys = sum(min(position + 1, layer.window or tokens) for position in range(tokens - count, tokens))
        products += 2 * keys * layer.heads * layer.head_dim
    return 2 * products


def shortlist_reads(checkpoint: Checkpoint, streams: int) -> int:
    """Bytes in a step: the projection and a bit a weight for all streams, then two bits and whole rows for each."""
    head = checkpoint.tensors[checkpoint.spec.head]
    (rows, width), (refined, rescored) = head.shape, list_sizes(64)
    shared = 2 * width * width + rows * ((width - LEAD) // 8 + LEAD + 8)
    return shared + streams * (refined * (width - LEAD) // 4 + rescored * head.row_bytes)


def achieved(checkpoint: Checkpoint, job: Job, part: int, head: str, speed: float) -> dict:
    spec = checkpoint.spec
    if part == PROMPT:
        return {"gop_per_second": prompt_operations(checkpoint, job.depth) * speed / job.depth / 1e9}
    sizes = stored_sizes(checkpoint.tensors)
    read = resident_bytes(sizes) - (0 if spec.tied_head else sizes["embedding"])
    if spec.experts:
        pooled = sum(size for name, size in sizes.items() if len(checkpoint.tensors[name].shape) == 3)
        read -= pooled * (1 - spec.experts.chosen / spec.experts.count) ** job.streams
    if head == "shortlisted":
        read += shortlist_reads(checkpoint, job.streams) - sizes[spec.head]
    depth = job.depth + job.tokens // 2
    read += sum(Footprint(spec, 0, 0, streams=job.streams).kv(depth))
    attention = sum(2 * min(depth, layer.window or depth) * layer.heads * layer.head_dim for layer in spec.layers)
    products = parameters(spec)[1] - (0 if spec.tied_head else spec.vocab_size * spec.width) + attention
    return {"gb_per_second": read * speed / job.streams / 1e9, "gop_per_second": 2 * products * speed / 1e9}


def run_model(path: Path, arguments) -> None:
    def load(exact_head: bool) -> gemlet.Model:
        model = gemlet.load(path, arguments.threads, "cpu", cache=False, draft=False, exact_head=exact_head)
        measure(model, WARM_UP_TOKENS, 0)  # as llama.cpp's tool does
        return model

    model, checkpoint = load(arguments.exact_head), open_checkpoint(path)
    best_head = "shortlisted" if model.engine.backend.shortlisted else "whole"
    models = {best_head: model}
    if "decode" in arguments.rows and "whole" not in models:
        models["whole"] = load(exact_head=True)
    given = zip(PEERS, (harness.Llama, harness.IkLlama), (arguments.llama, arguments.ik), strict=True)
    peers = {name: kind(folder, path, arguments.threads) for name, kind, folder in given if folder}
    for job in jobs(arguments, best_head):
        harness.progress(f"{path.name}: {'; '.join(title for title, _, _ in job.rows)}")
        rows = compare(job, models, peers, arguments)
        for row, (_, part, head) in zip(rows, job.rows, strict=True):
            row |= achieved(checkpoint, job, part, head, row["gemlet"])
            row |= {"model": arguments.name or path.stem, "backend": model.description}
        harness.save(arguments, rows, ["model", "work"])


def main() -> None:
    parser = harness.parser(__doc__, "versus_llama_cpp", peer=True)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--name", help="of the one model, in the table and the chart; default: its file's")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    parser.add_argument("--repeats", type=harness.positive, default=3)
    parser.add_argument("--attention", choices=("both", "on", "off"), default="both", help="the peers' flash attention")
    parser.add_argument("--exact-head", action="store_true", help="use the whole head in every row")
    parser.add_argument("--prompt", type=harness.positive, default=512)
    parser.add_argument("--long", type=harness.positive, default=16384)
    parser.add_argument("--tokens", type=harness.positive, default=32, help="to decode in each stream")
    parser.add_argument("--streams", type=harness.positive, default=8)
    arguments = parser.parse_args()
    if arguments.name and len(arguments.models) > 1:
        parser.error("--name goes with one model")

    for path in arguments.models:
        run_model(path, arguments)
    harness.print_table(
        ["Model", "Work", "Head", "gemlet tokens/s", *PEERS, "Ratio", "Ratio to ik", "GB/s", "GOP/s"],
        [
            [
                row["model"],
                row["work"],
                row["head"] if "gb_per_second" in row else "",
                number(row["gemlet"]),
                *(number(row.get(name, {}).get("speed")) for name in PEERS),
                *(number(row.get(name, {}).get("ratio"), 2, "×") for name in PEERS),
                number(row.get("gb_per_second")),
                number(row["gop_per_second"], 0),
            ]
            for row in harness.save(arguments, [], ["model", "work"])
        ],
    )


if __name__ == "__main__":
    main()
