"""`gemlet bench`: prompt and decode speed, taken through the public interface."""

import json
import time
from contextlib import ExitStack
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gemlet.cli import options
from gemlet.cli.terminal import notice, printable
from gemlet.errors import ContextError

if TYPE_CHECKING:
    from gemlet.api import Model

WARM_UP_TOKENS = 16


class Speed(NamedTuple):
    """Tokens a second, over all streams."""

    prompt: float
    decode: float  # 0 if none was asked for


def measure(model: "Model", depth: int, tokens: int, streams: int = 1) -> Speed:
    """Read a fresh random prompt of `depth` tokens in each stream, then decode `tokens` more in all at once."""
    from numpy.random import default_rng

    prompts = default_rng().integers(model.vocab_size, size=(streams, depth)).tolist()
    # Early streams decode while later ones still read, so only the last has a fixed length.
    limits = [None] * (streams - 1) + [tokens + 1]
    with ExitStack() as stack:
        start = time.perf_counter()
        running = [
            stack.enter_context(
                model.generate_stream(prompt, max_tokens=limit, temperature=1.0, top_k=64, ignore_eos=True)
            )
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        marks = [
            (time.perf_counter(), sum(len(stream.reply.token_ids) for stream in running))
            for chunk in running[-1]
            if chunk.token_ids
        ]
    (first, before), (last, after) = marks[0], marks[-1]
    return Speed(streams * depth / (first - start), (after - before) / (last - first) if after > before else 0.0)


def command(
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
    model: options.ModelOption = None,
    prompt: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens in the timed prompt; 0 for none.")] = 512,
    tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens to decode in each stream; 0 for none.")] = 64,
    depth: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens to read, also timed, before decoding.")] = 0,
    streams: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Sequences that decode together.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Runs to take the median of.")] = 3,
    threads: options.ThreadsOption = None,
    device: options.DeviceOption = "auto",
    dtype: options.DtypeOption = None,
    kv_type: options.KvTypeOption = "f16",
    exact_head: options.ExactHeadOption = False,
    adapter: options.AdapterOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure prompt and decode speed on random tokens, sampling at top-k 64, with no prefix reuse and no drafts."""
    if not (prompt or tokens or depth):
        raise typer.BadParameter("with --prompt, --tokens and --depth all 0 there is nothing to measure.")

    from gemlet.api.loader import LoadOptions, load_each

    name = options.one_model(name, options.model_for(model, [adapter]) if name is None else model)
    loading = LoadOptions(
        threads=threads,
        device=device,
        dtype=dtype,
        kv_type=kv_type,
        cache=False,
        draft=False,
        exact_head=exact_head,
        auto_shortlist=False,
    )
    [loaded] = load_each(name, [adapter], loading)
    if (longest := max(prompt, max(depth, 1) + tokens) + 1) > loaded.context:
        raise ContextError(f"This benchmark needs {longest:,} tokens but the model's context is {loaded.context:,}.")
    measure(loaded, min(WARM_UP_TOKENS, longest - 1), 0)

    def runs(what: str, depth: int, tokens: int, streams: int) -> list[Speed]:
        notice(f"Timing {what}...")
        return [measure(loaded, depth, tokens, streams) for _ in range(repeats)]

    rows = []
    if prompt:
        rows.append(_row("prompt", prompt, 0, 1, [run.prompt for run in runs("the prompt", prompt, 0, 1)]))
    if depth or tokens:
        speeds = runs("the long read" if depth else "decoding", max(depth, 1), tokens, streams)
        if depth:
            rows.append(_row("prompt", depth, 0, streams, [run.prompt for run in speeds]))
        if tokens:
            rows.append(_row("decode", tokens, depth, streams, [run.decode for run in speeds]))

    if as_json:
        print(json.dumps({"model": name, "description": loaded.description, "kv_type": kv_type, "results": rows}))
        return
    print(printable(loaded.description))
    print(f"{'':8}{'tokens':>8}{'depth':>8}{'streams':>9}{'tokens/s':>11}   range")
    for row in rows:
        sizes = f"{row['work']:8}{row['tokens']:8,}{row['depth']:8,}{row['streams']:9}"
        print(f"{sizes}{row['tokens_per_second']:11,.1f}   {min(row['runs']):,.1f} to {max(row['runs']):,.1f}")


def _row(work: str, tokens: int, depth: int, streams: int, runs: list[float]) -> dict[str, Any]:
    sizes = {"tokens": tokens, "depth": depth, "streams": streams}
    return {"work": work, **sizes, "tokens_per_second": median(runs), "runs": runs}
