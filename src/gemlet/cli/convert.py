"""`gemlet convert`: merge an adapter, change a model's format or type, and say how close the result stays."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli.options import AdapterOption, JsonOption, ThreadsOption
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import json_text, printable
from gemlet.conversion.converter import Conversion, convert
from gemlet.errors import GemletError
from gemlet.planning.sizes import format_size


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An alias, a hub repository, a folder or a GGUF file.")],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A file whose name ends in .gguf, or else a folder for safetensors.")
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="bf16 or f32; for GGUF also q8_0, q4_k_m or q4_0.  [default: q8_0 for GGUF, else the model's floats]",
        ),
    ] = None,
    adapter: AdapterOption = None,
    text: Annotated[
        Path | None, typer.Option("--text", metavar="FILE", help="Check on this text instead of the built-in one.")
    ] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Do not compare the result with its source.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that is already at OUT.")] = False,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model as GGUF or safetensors, with its adapter merged in, and compare the result with its source."""
    if text and no_check:
        raise GemletError("Give either --text or --no-check, not both.")

    bar = Progress(sys.stderr)
    try:
        result = convert(
            model,
            out,
            kind,
            adapter_folder=adapter,
            text=text,
            check=not no_check,
            replace=force,
            threads=threads,
            on_progress=bar,
        )
    finally:
        bar.clear()
    if not as_json:
        print(printable("\n".join(_lines(out, result))))
        return
    written = result.written
    report = {
        "path": str(out),
        "bytes": written.size,
        "source_bytes": result.source_size,
        "tensor_types": written.tensor_types,
        "tensors_on_grid": written.on_grid,
        "projector": written.projector and str(written.projector),
        "check": result.agreement and asdict(result.agreement),
    }
    print(json_text(report))


def _lines(out: Path, result: Conversion) -> list[str]:
    written, agreement = result.written, result.agreement
    rows = {
        "Wrote": str(out),
        "Size": f"{format_size(written.size)}, from {format_size(result.source_size)}",
        "Tensors": ", ".join(f"{count} {kind}" for kind, count in written.tensor_types.items()),
    }
    if written.on_grid:
        rows["Grid"] = f"{written.on_grid} tensors were trained for Q4_0 and keep their own scales"
    if written.projector:
        rows["Projector"] = str(written.projector)
    if agreement:
        rows["Mean KL"] = f"{agreement.mean_kl:.5f} nats from the source, over {agreement.tokens:,} tokens"
        rows["Top token"] = f"the same at {agreement.same_top:.1%} of them"
    return [f"{label:<11}{value}" for label, value in rows.items()]
