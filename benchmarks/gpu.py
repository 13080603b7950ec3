"""Correctness, speed and memory on a GPU, on released shapes with random weights.

python benchmarks/gpu.py [SHAPE...] [--device cuda] [--peer torch-cuda] [--skip PART...] [--folder DIR]

Run it from a clone with the test extra. It downloads nothing, and exits with 1 if a check fails. The parts:

check   `check_gpu.py` on every tiny layout, training included, and on each shape
limits  the card's bandwidth and its rate of bfloat16 products, as PyTorch reaches them
decode  one stream, greedy and sampled, and several at once
prompt  a prompt without the prefix store and with it
stored  new questions about a long document, in the model that read it and in one that takes it from the disk
memory  what the card holds besides the weights and the live KV pages

Timings are medians after two warm-ups, since kernels are compiled and graphs captured on first use.
"""

import argparse
import gc
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import check_gpu
import harness
import numpy as np
from harness import MIB, number
from shapes import write_shape

import gemlet
from gemlet.backends.base import PAGE_TOKENS
from gemlet.engine.model_runner import reaches
from gemlet.engine.snapshot_policy import LEAST_ON_DISK
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.model.spec import ModelSpec
from gemlet.planning.released import RELEASED
from gemlet.planning.weights import PER_LAYER_TABLE

T = TypeVar("T")
Row = dict[str, Any]

SHAPES = ("gemma-3-1b", "gemma-3-4b", "gemma-4-e2b")
PARTS = ("check", "limits", "decode", "prompt", "stored", "memory")
SAMPLINGS: dict[str, Row] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 1, "top_k": 64, "top_p": 0.95}}
DATA_SHEETS = {"H100 80GB HBM3": (3350.0, 989.0)}  # GB/s, and TFLOP/s of dense bfloat16

WARM_UPS = 2
QUESTION = 32
ROOM = 512  # in the context, after a document, for a question and its reply
FEW_TOKENS, FEW_ROUNDS = 32, 3  # for what is slow

_RANDOM = np.random.default_rng(0)


class Limits(NamedTuple):
    """In GB/s and TFLOP/s. None where a figure is not known."""

    card: str | None = None
    bandwidth: float | None = None
    tflops: float | None = None
    sheet_bandwidth: float | None = None
    sheet_tflops: float | None = None


def fresh_ids(model: gemlet.Model, count: int) -> list[int]:
    """Different at each call, so that no prompt finds an earlier one in the store."""
    return _RANDOM.integers(model.vocab_size, size=count).tolist()


def reply_to(model: gemlet.Model, ids: list[int], tokens: int = 1, sampling: str = "greedy") -> gemlet.Reply:
    return model.generate(ids, max_tokens=tokens, ignore_eos=True, seed=0, **SAMPLINGS[sampling])


def warmed(measure: Callable[[], T], rounds: int) -> list[T]:
    return [measure() for _ in range(WARM_UPS + rounds)][WARM_UPS:]


def median_of(replies: Sequence[gemlet.Reply], timing: str) -> float:
    return statistics.median(getattr(reply.timings, timing) for reply in replies)


def with_model(path: Path, device: str, measure: Callable[[gemlet.Model], T], **options: Any) -> T:
    """Not a context manager, since the caller's name for the model would keep it on the card."""
    try:
        return measure(gemlet.load(path, device=device, draft=False, **options))
    finally:
        free_memory()


def free_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def card_name(device: str) -> str:
    import torch

    return torch.cuda.get_device_name(torch.device(device))


def card_seconds(work: Callable[[], object], device: str, rounds: int, repeats: int = 10) -> float:
    import torch

    def once() -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    return statistics.median(warmed(once, rounds))


def copy_bandwidth(device: str, rounds: int = 5, size: int = 1 << 30) -> float:
    """GB/s, of bytes read plus bytes written."""
    import torch

    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * size / card_seconds(lambda: target.copy_(source), device, rounds) / 1e9


def product_rate(device: str, rounds: int = 5, side: int = 8192) -> float:
    """TFLOP/s in bfloat16. Zeros would draw less power than random data, and so run at a higher clock."""
    import torch

    a, b, out = (torch.randn(side, side, device=device, dtype=torch.bfloat16) for _ in range(3))
    return 2 * side**3 / card_seconds(lambda: torch.mm(a, b, out=out), device, rounds) / 1e12


def used_bytes(device: str) -> int:
    """All that the card holds, with the CUDA context and whatever other processes have there."""
    import torch

    torch.cuda.synchronize(device)
    free, total = torch.cuda.mem_get_info(torch.device(device))
    return total - free


def _matrices(spec: ModelSpec) -> Iterator[tuple[str, float]]:
    """Each matrix that a token is multiplied by, and the share of it: of a stack of experts, only the chosen."""
    for name, shape in spec.shapes().items():
        if len(shape) > 1 and (name == spec.head or name not in ("embedding", PER_LAYER_TABLE)):
            yield name, spec.experts.chosen / spec.experts.count if len(shape) == 3 else 1.0


def token_bytes(checkpoint: Checkpoint) -> int:
    """Of the weights that decoding one token reads, as the file stores them."""
    return round(sum(checkpoint.tensors[name].nbytes * share for name, share in _matrices(checkpoint.spec)))


def computed_rows(spec: ModelSpec, tokens: int) -> list[int]:
    """How many rows of a prompt get each layer's output. Without a store, the engine keeps a page of slack."""
    return [min(tokens, reach + PAGE_TOKENS + 1) if reach else 1 for reach in reaches(spec)]


def prompt_flops(spec: ModelSpec, tokens: int) -> int:
    """Of the products with weights that are really computed. Attention is left out."""
    shapes, leaving = spec.shapes(), computed_rows(spec, tokens)
    entering = [tokens, *leaving]

    def rows(name: str) -> int:
        if not name.startswith("layers."):
            return tokens if name.startswith("altup_in") else 1
        _, index, role = name.split(".")
        return (entering if role in ("k", "v", "altup_predict") else leaving)[int(index)]

    return round(sum(2 * rows(name) * math.prod(shapes[name]) * share for name, share in _matrices(spec)))


def decode_rate(
    model: gemlet.Model, depth: int = 512, tokens: int = 128, rounds: int = 5, sampling: str = "greedy"
) -> float:
    """Tokens a second. The first token belongs to the prompt, so one more is asked for."""
    replies = warmed(lambda: reply_to(model, fresh_ids(model, depth), tokens + 1, sampling), rounds)
    return median_of(replies, "completion_tokens_per_second")


def batch_rate(model: gemlet.Model, streams: int, depth: int = 512, steps: int = FEW_TOKENS, rounds: int = 5) -> float:
    """Greedy tokens a second of all streams together. Rounds follow each other in one batch, to read prompts once."""
    with ExitStack() as stack:
        opened = [
            stack.enter_context(model.generate_stream(fresh_ids(model, depth), ignore_eos=True, temperature=0))
            for _ in range(streams)
        ]
        for stream in opened:
            next(stream)

        def generated() -> int:
            return sum(len(stream.reply.token_ids) for stream in opened)

        def once() -> float:
            before, start = generated(), time.perf_counter()
            # The last stream began last, so it has no unread chunks and each one takes a step.
            list(islice(opened[-1], steps))
            seconds = time.perf_counter() - start
            return (generated() - before) / seconds

        return statistics.median(warmed(once, rounds))


def prompt_times(model: gemlet.Model, tokens: int = 4096, rounds: int = 5) -> Row:
    """The total includes what the prefix store writes after the first token."""
    replies = warmed(lambda: reply_to(model, fresh_ids(model, tokens)), rounds)
    return {timing: median_of(replies, timing) for timing in ("first_token_seconds", "total_seconds")}


def ask(model: gemlet.Model, document: list[int], tokens: int = 1) -> gemlet.Reply:
    """A new question about a document that must be in the store."""
    reply = reply_to(model, document + fresh_ids(model, QUESTION), tokens)
    cached = reply.usage.cached_tokens
    assert cached >= len(document), f"only {cached:,} of the document's {len(document):,} tokens were stored"
    return reply


def warm_up_store(model: gemlet.Model, length: int) -> None:
    """On another document, since reading a long one twice more would cost more than all else."""
    for _ in range(WARM_UPS):
        document = fresh_ids(model, length)
        reply_to(model, document + fresh_ids(model, QUESTION))
        ask(model, document)


def read_and_ask(model: gemlet.Model, document: list[int], tokens: int = 128, rounds: int = 5) -> Row:
    """A document whose pages exceed GEMLET_CACHE_MEMORY comes from the disk even here, which `held_bytes` shows."""
    read = reply_to(model, document + fresh_ids(model, QUESTION))
    replies = warmed(lambda: ask(model, document, tokens + 1), rounds)
    return {
        "read_seconds": read.timings.total_seconds,
        "same_model_seconds": median_of(replies, "first_token_seconds"),
        "decode": median_of(replies, "completion_tokens_per_second"),
        "held_bytes": sum(model.engine.pages.live_bytes),
    }


def ask_from_disk(model: gemlet.Model, document: list[int], rounds: int = FEW_ROUNDS) -> Row:
    """The model keeps nothing in memory, so that every round reads the disk without loading the weights again.

    The first round may also pay for what is prepared once at this depth. The files are likely in the page cache.
    """
    model.engine.store.shrink(0)
    warm_up_store(model, LEAST_ON_DISK)
    seconds = []
    for _ in range(rounds):
        gc.collect()
        assert not any(model.engine.pages.live_bytes), "pages stayed in memory"
        seconds.append(ask(model, document).timings.first_token_seconds)
    return {"first_disk_seconds": seconds[0], "disk_seconds": statistics.median(seconds)}


def memory_use(model: gemlet.Model, device: str, prompt: int = 4096, tokens: int = 128) -> Row:
    """Taken while the reply is open, so that its pages count as live and not as waste."""

    def once() -> Row:
        with model.generate_stream(fresh_ids(model, prompt), ignore_eos=True, temperature=0) as stream:
            list(islice(stream, tokens))
            return {"used_bytes": used_bytes(device), "page_bytes": sum(model.engine.pages.live_bytes)}

    return warmed(once, 1)[0]


def measure_limits(arguments: argparse.Namespace) -> Limits:
    if not _is_cuda(arguments.device):
        return Limits(sheet_bandwidth=arguments.bandwidth, sheet_tflops=arguments.tflops)
    device, card = arguments.device, card_name(arguments.device)
    bandwidth, tflops = next((figures for name, figures in DATA_SHEETS.items() if name in card), (None, None))
    limits = Limits(card, sheet_bandwidth=arguments.bandwidth or bandwidth, sheet_tflops=arguments.tflops or tflops)
    if "limits" not in arguments.skip:
        rounds = arguments.rounds
        limits = limits._replace(bandwidth=copy_bandwidth(device, rounds), tflops=product_rate(device, rounds))
        free_memory()
    return limits


def measure_shape(path: Path, arguments: argparse.Namespace) -> Row:
    """Parts that can share a loaded model do, since loading takes longer than most of them."""
    checkpoint, device, rounds = open_checkpoint(path), arguments.device, arguments.rounds
    parts = set(PARTS) - set(arguments.skip) - (set() if _is_cuda(device) else {"memory"})
    row: Row = {
        "file_bytes": path.stat().st_size,
        "table_bytes": table.nbytes if (table := checkpoint.tensors.get(PER_LAYER_TABLE)) else 0,
        "token_bytes": token_bytes(checkpoint),
        "prompt_flops": prompt_flops(checkpoint.spec, arguments.prompt),
        **{name: getattr(arguments, name) for name in ("depth", "tokens", "prompt", "rounds", "peer")},
    }
    length = min(arguments.document, checkpoint.spec.context - ROOM)
    document = _RANDOM.integers(checkpoint.spec.vocab_size, size=length).tolist()

    def speeds(model: gemlet.Model, tokens: int, rounds: int) -> Row:
        found: Row = {"description": model.description}
        if "decode" in parts:
            found["decode"] = {name: decode_rate(model, arguments.depth, tokens, rounds, name) for name in SAMPLINGS}
        if "prompt" in parts:
            found["prompt"] = prompt_times(model, arguments.prompt, rounds)
        return found

    def uncached(model: gemlet.Model) -> None:
        row["own"] = speeds(model, arguments.tokens, rounds)
        # Before the batches, whose pages an allocator may keep.
        if "memory" in parts:
            row["memory"] |= memory_use(model, device, arguments.prompt, arguments.tokens)
        if "decode" in parts:
            steps = min(arguments.tokens, FEW_TOKENS)
            row["streams"] = {n: batch_rate(model, n, arguments.depth, steps, rounds) for n in arguments.streams}

    def cached(model: gemlet.Model) -> None:
        if "prompt" in parts:
            row["cached_prompt"] = prompt_times(model, arguments.prompt, rounds)
        if "stored" in parts:
            warm_up_store(model, min(length, max(arguments.prompt, LEAST_ON_DISK)))
            row["stored"] = {"document": length} | read_and_ask(model, document, arguments.tokens, rounds)

    def restarted(model: gemlet.Model) -> None:
        row["stored"] |= ask_from_disk(model, document, min(rounds, FEW_ROUNDS))

    def peer(model: gemlet.Model) -> None:
        row["other"] = speeds(model, min(arguments.tokens, FEW_TOKENS), min(rounds, FEW_ROUNDS))

    def run(measure: Callable[[gemlet.Model], None], device: str, cache: bool) -> None:
        with _timed(f"{path.stem}, {measure.__name__}"):
            with_model(path, device, measure, cache=cache, threads=arguments.threads)

    with harness.empty_home():
        if "memory" in parts:
            row["memory"] = {"before_bytes": used_bytes(device)}
        if parts & {"decode", "prompt", "memory"}:
            run(uncached, device, cache=False)
        if parts & {"prompt", "stored"}:
            run(cached, device, cache=True)
        if "stored" in parts:
            run(restarted, device, cache=True)
        if parts & {"decode", "prompt"} and arguments.peer != "none":
            try:
                run(peer, arguments.peer, cache=False)
            except gemlet.GemletError as error:  # a peer that cannot hold the model should not cost the other results
                harness.progress(f"The peer was left out. {error}")
    return row


def _is_cuda(device: str) -> bool:
    return device.partition(":")[0] == "cuda"


@contextmanager
def _timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    harness.progress(f"{what}: {time.perf_counter() - start:.1f} s")


def _shares(value: float, *limits: float | None) -> list[str]:
    return [f"{value / limit:.0%}" if limit else "" for limit in limits]


def _show(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    harness.print_table(header, rows)
    sys.stdout.flush()


def show_limits(limits: Limits) -> None:
    rows = [
        ["Measured", number(limits.bandwidth, 0), number(limits.tflops, 0)],
        ["Data sheet", number(limits.sheet_bandwidth, 0), number(limits.sheet_tflops, 0)],
    ]
    _show(f"## {limits.card}", ["Limit", "GB/s", "bfloat16 TFLOP/s"], rows)


def show_decode(row: Row, limits: Limits) -> None:
    rows = []
    for name, rate in row["own"]["decode"].items():
        speed, other = rate * row["token_bytes"] / 1e9, row["other"]["decode"][name] if "other" in row else None
        shares = _shares(speed, limits.bandwidth, limits.sheet_bandwidth)
        rows.append([name, number(rate), number(speed), *shares, number(other), number(other and rate / other, 1, "×")])
    rows += [[f"{count} streams, in all", number(rate), *[""] * 5] for count, rate in row["streams"].items()]
    _show(
        f"{row['tokens']} tokens after {row['depth']:,}. Each reads {row['token_bytes'] / 1e6:,.0f} MB of weights.",
        ["Decode", "Tokens/s", "GB/s", "Of measured", "Of data sheet", "Peer's tokens/s", "Ratio"],
        rows,
    )


def show_prompt(row: Row, limits: Limits) -> None:
    def times(found: Row) -> list[str]:
        first, total = found["first_token_seconds"], found["total_seconds"]
        return [number(first, 3), number(total, 3), number(row["prompt"] / first, 0)]

    own = row["own"]["prompt"]
    tflops = row["prompt_flops"] / own["first_token_seconds"] / 1e12
    rows = [
        ["cache=False", *times(own), number(tflops, 2), *_shares(tflops, limits.tflops, limits.sheet_tflops)],
        ["cache=True", *times(row["cached_prompt"]), "", "", ""],
    ]
    if "other" in row:
        rows.append(["Peer, cache=False", *times(row["other"]["prompt"]), "", "", ""])
    _show(
        f"{row['prompt']:,} tokens. FLOPs count the rows that each layer's matrices compute, and leave attention out.",
        ["Prompt", "First token, s", "In all, s", "Tokens/s", "TFLOP/s", "Of measured", "Of data sheet"],
        rows,
    )


def show_stored(stored: Row) -> None:
    rows = [
        ["Reading it, s", number(stored["read_seconds"], 2)],
        ["First token in the same model, s", number(stored["same_model_seconds"], 3)],
        ["Pages that model holds between questions, MiB", number(stored["held_bytes"] / MIB, 0)],
        ["First token in a new model, from the disk, s", number(stored["first_disk_seconds"], 3)],
        ["The same, median, s", number(stored["disk_seconds"], 3)],
        ["Decode at that depth, tokens/s", number(stored["decode"])],
    ]
    _show(f"Questions of {QUESTION} tokens about a document of {stored['document']:,}.", ["Stored", "Found"], rows)


def show_memory(row: Row) -> None:
    memory = row["memory"]
    sizes = {
        "Used": memory["used_bytes"],
        "File": row["file_bytes"],
        "Live pages": memory["page_bytes"],
        "The rest": memory["used_bytes"] - row["file_bytes"] - memory["page_bytes"],
        "Per-layer table in the file": row["table_bytes"],
        "Used before loading": memory["before_bytes"],
    }
    title = "The card's memory in MiB. It includes the CUDA context, and libraries that earlier parts loaded."
    _show(title, list(sizes), [[number(size / MIB, 0) for size in sizes.values()]])


def show_shape(row: Row, limits: Limits) -> None:
    own = row.get("own", {})
    print(f"\n## {row['shape']}: {own.get('description', row['device'])}", flush=True)
    if "other" in row:
        print(f"\nThe peer: {row['other']['description']}")
    if "decode" in own:
        show_decode(row, limits)
    if "prompt" in own:
        show_prompt(row, limits)
    if "stored" in row:
        show_stored(row["stored"])
    if "memory" in row:
        show_memory(row)


def parse_arguments() -> argparse.Namespace:
    parser = harness.parser(__doc__, "gpu")
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="SHAPE", help=f"default: {' '.join(SHAPES)}")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--peer", default="torch-cuda", help="a device to compare with, or none; default: %(default)s")
    parser.add_argument("--skip", nargs="+", default=[], choices=PARTS, metavar="PART")
    parser.add_argument("--folder", type=Path, help="keep the shapes here as SHAPE.gguf, and reuse those that are")
    parser.add_argument("--bandwidth", type=float, help="the data sheet's, in GB/s")
    parser.add_argument("--tflops", type=float, help="the data sheet's, for dense bfloat16")
    parser.add_argument("--streams", nargs="*", type=harness.positive, default=[8, 32], help="default: 8 32")
    for name, default, meaning in [
        ("depth", 512, "tokens before decoding"),
        ("tokens", 128, "tokens to decode"),
        ("prompt", 4096, "tokens of the timed prompt"),
        ("document", 131_072 - ROOM, f"tokens of the stored document, at most the context less {ROOM}"),
        ("rounds", 5, f"of each timing; at most {FEW_ROUNDS} for the peer and the disk"),
    ]:
        parser.add_argument(f"--{name}", type=harness.positive, default=default, help=f"{meaning}; default: {default}")
    check_gpu.add_jobs_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.shapes if name not in RELEASED]:
        parser.error(f"the shape {unknown[0]} is not one of {', '.join(RELEASED)}")
    if arguments.document < LEAST_ON_DISK:
        parser.error(f"--document must be at least {LEAST_ON_DISK}, since shorter prompts are not stored on disk")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    checking, passed = "check" not in arguments.skip, True
    if checking:
        with _timed("Checking the layouts"):
            passed = check_gpu.report(check_gpu.all_layout_checks(arguments.device, arguments.jobs))
    limits = measure_limits(arguments)
    if limits.card:
        show_limits(limits)
    for name in arguments.shapes:
        with tempfile.TemporaryDirectory() as temporary:
            path = (arguments.folder or Path(temporary)) / f"{name}.gguf"
            if not path.exists():
                with _timed(f"{name}, writing"):
                    write_shape(name, path)
            row = {"shape": name, "device": arguments.device, "limits": limits._asdict()}
            row |= measure_shape(path, arguments)
            show_shape(row, limits)
            harness.save(arguments, [row], ["shape", "device"])
            if checking:
                with _timed(f"{name}, checking"):
                    passed &= check_gpu.report(check_gpu.model_checks(path, arguments.device))
                free_memory()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
