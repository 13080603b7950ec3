"""The standard streams: their encoding, and keeping other people's text from steering a terminal."""

import io
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
