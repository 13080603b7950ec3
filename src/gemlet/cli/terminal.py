"""Where a command's text goes: the standard streams, kept safe from control characters, and output files."""

import io
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TextIO

from gemlet.cli.wrapping import DIM, RED, paint, styled, trimmed, wrap
from gemlet.errors import GemletError

# The C0 and C1 controls and DEL, except tab and newline. Every escape sequence starts with one of them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Chinese and Japanese have no spaces, so their lines break inside words.
_WRAP = re.compile(r"(?<=[\u3001-\u9fff\uff01-\uff60])\n(?=[\u3001-\u9fff\uff01-\uff60])")


def prepare_streams() -> None:
    """Files and pipes get UTF-8 in any locale; a terminal keeps its encoding and shows `?` for what that lacks."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # Started with the descriptor closed.
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            keep = stream.isatty() and stream.encoding != "ascii"
            stream.reconfigure(encoding=stream.encoding if keep else "utf-8", errors="replace")


def printable(text: str) -> str:
    """`text` without carriage returns, and with other control characters spelled out (`\\x1b`).

    It works character by character, so a sequence split between two calls is as harmless as a whole one.
    """
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def unwrapped(text: str) -> str:
    """A document's text on one line, with a bar between cells so that the empty ones can be seen."""
    return " ".join(_WRAP.sub("", text).replace("\t", " | ").split())


def shortened(text: str, most: int) -> str:
    """On one line."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 3]}..."


def json_text(value: object) -> str:
    """One line of JSON for stdout."""
    # JSON itself escapes only the controls below U+20, and a terminal may lack the other characters too.
    unsafe = "[\x7f-\x9f\u2028\u2029\ud800-\udfff]" if sys.stdout.encoding == "utf-8" else "[^\0-\x7e]"
    return re.sub(unsafe, lambda found: json.dumps(found[0])[1:-1], json.dumps(value, ensure_ascii=False))


def is_styled(stream: TextIO) -> bool:
    """Whether text for `stream` is wrapped and given styles. Everything else gets it exactly as it was written."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"


def size_of(stream: TextIO) -> tuple[int, int]:
    """The columns and rows to use. Terminals differ in what they do once the last column is filled, so that is not."""
    columns, rows = os.get_terminal_size(stream.fileno())
    return max((columns or 80) - 1, 2), rows or 24


def laid_out(text: str, stream: TextIO, style: str = "") -> str:
    """`text` made printable, and for a terminal wrapped under each line's indent. Paths and addresses stay whole."""
    text = printable(text)
    if not is_styled(stream):
        return text
    rows, (width, _) = [], size_of(stream)
    for line in text.split("\n"):
        words = line.lstrip(" ")
        indent = line[: len(line) - len(words)]
        wrapped = wrap(styled(words, style), max(width - len(indent), 2), split_words=False)
        rows += [indent + paint(trimmed(row)) for row in wrapped]
    return "\n".join(rows)


def notice(message: str) -> None:
    """One line on stderr. On a terminal it is dimmed, unless it is an error or a warning."""
    style = {"Error": RED, "Warning": ""}.get(message.partition(":")[0], DIM)
    print(laid_out(message, sys.stderr, style), file=sys.stderr, flush=True)


class Writer(Protocol):
    """Shows a reply piece by piece, without its control characters."""

    def write(self, text: str) -> None: ...

    def end_line(self) -> None:
        """Must follow the last piece, and come before anything else is printed."""


class _Plain:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._open = False

    def write(self, text: str) -> None:
        if text := printable(text):
            self._open = not text.endswith("\n")
            self._stream.write(text)
            self._stream.flush()

    def end_line(self) -> None:
        if self._open:
            self.write("\n")


def reply_writer(stream: TextIO, *, markdown: bool = True, style: str = "") -> Writer:
    """Markdown is rendered only for a terminal, and one that has the characters for its bullets and tables."""
    if not (markdown and is_styled(stream) and stream.encoding == "utf-8"):
        return _Plain(stream)
    from gemlet.cli.markdown import Markdown

    return Markdown(stream, style)


@contextmanager
def explained_if_slow(message: str, seconds: float = 2.0) -> Iterator[None]:
    """For work that cannot report its progress: tells a person who is left waiting what for."""
    timer = threading.Timer(seconds, notice, [message])
    try:
        if sys.stderr.isatty():
            timer.start()
        yield
    finally:
        timer.cancel()


def describe(error: BaseException) -> str:
    """The sentence that tells a user about `error`."""
    if isinstance(error, MemoryError):
        return "Out of memory: try a smaller model or a shorter --context."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return str(error)


def check_output(output: Path, inputs: list[Path], *, workbook: bool = False) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise GemletError(f"{output} must be a file in a folder that exists.")
    if output.exists() and not output.is_file():
        raise GemletError(f"{output} is not an ordinary file; leave --output out to write to stdout.")
    if output.suffix.lower() == ".xlsx" and not workbook:
        raise GemletError(f"This command writes no Excel workbooks; Excel opens {output.with_suffix('.csv')} too.")
    if any(output.resolve() == path.resolve() for path in inputs):
        raise GemletError(f"{output} is also an input, so it will not be overwritten.")


@contextmanager
def open_output(output: Path | None, as_csv: bool = False) -> Iterator[Callable[[str], object]]:
    """A function that writes text to `output`, which appears only once it is complete, or else to stdout."""
    from gemlet.storage import atomic_writer

    if output is None:
        yield lambda text: print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        return
    with atomic_writer(output.resolve()) as file:
        if as_csv:
            file.write("\ufeff".encode())  # without this mark, Excel takes the locale's encoding
        texts: list[str] = []  # a killed process leaves its temporary file, which must not hold private records
        yield texts.append
        file.write("".join(texts).encode(errors="replace"))
