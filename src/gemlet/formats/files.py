"""Opening a model's files, with a sentence for each way in which a download goes wrong."""

import json
import re
import reprlib
import stat
from pathlib import Path
from typing import Any

from gemlet.errors import CheckpointError
from gemlet.formats.tensors import OpenFile

# The safetensors format sets this limit for its header, and no config, shard index or tokenizer comes near it.
MAX_JSON_BYTES = 100_000_000

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100


def quoted(value: object) -> str:
    """A value from a file, cut short and kept on one line for a message."""
    return " ".join(_BRIEF.repr(value).splitlines())


def one_line(error: BaseException | str) -> str:
    """A library's message as part of ours: its first sentence, without what could write on the terminal."""
    text = re.sub(r"\[Errno -?\d+\] ", "", str(error))[:200]
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return text.split(". ")[0].rstrip(". ") or type(error).__name__


def open_file(path: Path) -> OpenFile:
    try:
        # Checked first, because opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file.")
        file = OpenFile(path)
        start = file.read(0, min(file.size, 64))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"There is no such file or folder: {path}.") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
    if not start:
        raise CheckpointError(f"{path} is empty; download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise CheckpointError(f"{path} is a web page, not the file itself; download it again from a direct link.")
    return file


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}.") from None


def read_small(path: Path) -> bytes:
    """All of a file of settings or tokens."""
    file = open_file(path)
    if file.size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is too large for a settings file, at {file.size:,} bytes.")
    return file.read(0, file.size)


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_small(path), str(path))


def parse_json(data: bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise CheckpointError(f"{source} is not valid JSON at {where} ({error.msg.removesuffix(' at')}).") from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{source} is not valid JSON, because it is not UTF-8 text.") from None
    except (ValueError, RecursionError):
        raise CheckpointError(f"{source} has a number too long, or nesting too deep, to be read as JSON.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{source} is not a JSON object.")
    return value
