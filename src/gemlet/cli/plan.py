"""`gemlet plan`: what a model needs in memory, without loading it."""

import json
from typing import Annotated

import typer

from gemlet.cli.options import JsonOption, KvTypeOption, ModelOption, one_model
from gemlet.cli.terminal import notice, printable
from gemlet.planning.display import render
from gemlet.planning.footprint import MOST_TOKENS
from gemlet.planning.machine import available_memory
from gemlet.planning.report import find_subject, make_report
from gemlet.planning.sizes import parse_size


def command(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="As --model, or a lone config.json.")] = None,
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
    as_json: JsonOption = False,
) -> None:
    """Work out a model's memory on a CPU, and the longest context that fits. No weights are downloaded or read."""
    name = one_model(name, model)
    budget = available_memory() if memory is None else parse_size(memory, "--memory")
    subject = find_subject(name, weight_type)
    if subject.note:
        notice(subject.note)
    limit = subject.spec.context
    report = make_report(subject, budget, context or limit, streams=streams, kv_type=kv_type, images=images)
    if context and context > limit:
        notice(f"This plan is for {context:,} tokens, but the model's context is {limit:,}.")
    print(json.dumps({"model": name} | report) if as_json else f"{printable(name)}: {render(report)}")
