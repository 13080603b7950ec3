"""`gemlet plan`: what a model needs in memory, without loading it."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from gemlet import hub
from gemlet.adapters import read_adapter
from gemlet.api.assistants import stored_assistant
from gemlet.cli.options import ExactHeadOption, JsonOption, KvTypeOption, ModelOption, one_model
from gemlet.cli.terminal import notice, printable
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter
from gemlet.planning.display import render
from gemlet.planning.footprint import MOST_TOKENS
from gemlet.planning.report import find_model, make_report
from gemlet.planning.sizes import parse_size
from gemlet.planning.weights import assistant_bytes
from gemlet.shortlist import store


def command(
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="As --model, or a lone config.json.")] = None,
    model: ModelOption = None,
    context: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_TOKENS, metavar="N", help="Tokens in each stream.  [default: the model's limit]"),
    ] = None,
    streams: Annotated[int, typer.Option(min=1, max=1 << 16, metavar="N", help="Sequences that run together.")] = 1,
    kv_type: KvTypeOption = "f16",
    weight_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Estimate the weights in this type, such as Q4_0 or BF16.")
    ] = None,
    images: Annotated[int, typer.Option(min=0, metavar="N", help="Images among the tokens of each stream.")] = 0,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for this much, such as 16G.  [default: what is free here]")
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"], typer.Option(help="Plan for the host's memory, or for that of NVIDIA's GPUs.")
    ] = "cpu",
    exact_head: ExactHeadOption = False,
    no_draft: Annotated[bool, typer.Option("--no-draft", help="Leave out a Gemma 4 model's assistant.")] = False,
    adapter: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Count a LoRA adapter too. Repeat for several.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Work out a model's memory, and the longest context that fits. No weights are downloaded or read."""
    name = one_model(name, model)
    budget = None if memory is None else parse_size(memory, "--memory")
    planned = find_model(name, weight_type)
    if planned.note:
        notice(planned.note)
    limit = planned.spec.context
    shortlist = 0 if exact_head or device == "cuda" else _shortlist_bytes(name)
    plan = partial(
        make_report,
        planned,
        budget,
        context or limit,
        device=device,
        streams=streams,
        kv_type=kv_type,
        images=images,
        shortlist_bytes=shortlist,
        adapters=_adapters(name, adapter) if adapter else (),
    )
    assistant = None if no_draft else stored_assistant(name, planned.spec)
    report = plan(assistant_bytes=assistant_bytes(assistant) if assistant else 0)
    if report["assistant_bytes"] and not report["fits"]:  # loading then goes without it too
        report = plan()
    if context and context > limit:
        notice(f"This plan is for {context:,} tokens, but the model's context is {limit:,}.")
    print(json.dumps({"model": name} | report) if as_json else f"{printable(name)}: {render(report)}")


def _adapters(name: str, folders: list[Path]) -> list[Adapter]:
    if not (path := hub.on_disk(name)):
        raise GemletError(f"An adapter is checked against its model, so run `gemlet pull {name}` first.")
    checkpoint = open_checkpoint(path)
    return [read_adapter(folder, checkpoint) for folder in folders]


def _shortlist_bytes(name: str) -> int:
    """Loading reads all of a shortlist that has been built. The file of a rejected one is only a header."""
    if not store.folder().is_dir() or not (path := hub.on_disk(name)):
        return 0
    try:
        return max(0, store.path_for(open_checkpoint(path)).stat().st_size - store.HEADER_BYTES)
    except (CheckpointError, OSError):  # a config without weights, or no shortlist
        return 0
