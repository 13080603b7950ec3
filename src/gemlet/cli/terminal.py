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


def json_text(value: object) -> str:
    """One line of JSON for stdout."""
    # JSON itself escapes only the controls below U+20, and a terminal may lack the other characters too.
    unsafe = "[\x7f-\x9f\u2028\u2029\ud800-\udfff]" if sys.stdout.encoding == "utf-8" else "[^\0-\x7e]"
    return re.sub(unsafe, lambda found: json.dumps(found[0])[1:-1], json.dumps(value, ensure_ascii=False))


def notice(message: str) -> None:
    """One line on stderr."""
    print(printable(message), file=sys.stderr, flush=True)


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
