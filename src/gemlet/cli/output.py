"""The files that commands write."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gemlet.cli.terminal import printable
from gemlet.errors import GemletError


def check_output(output: Path, inputs: list[Path]) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise GemletError(f"{output} must be a file in a folder that exists.")
    if output.exists() and not output.is_file():
        raise GemletError(f"{output} is not an ordinary file; leave --output out to write to stdout.")
    if output.suffix.lower() == ".xlsx":
        raise GemletError(f"gemlet writes no Excel workbooks; Excel opens {output.with_suffix('.csv')} too.")
    if any(output.resolve() == path.resolve() for path in inputs):
        raise GemletError(f"{output} is also an input, so it will not be overwritten.")


@contextmanager
def writing(output: Path | None, as_csv: bool = False) -> Iterator[Callable[[str], object]]:
    from gemlet.storage import atomic_writer

    if output is None:
        yield lambda text: print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        return
    with atomic_writer(output.resolve()) as file:
        file.write("\ufeff".encode() * as_csv)  # without it, Excel takes the locale's encoding
        texts: list[str] = []  # a killed process leaves its temporary file, which must not hold private records
        yield texts.append
        file.write("".join(texts).encode(errors="replace"))
