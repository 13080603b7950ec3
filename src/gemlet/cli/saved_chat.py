"""The file that `/save` writes and `/load` reads. docs/reference/stored-formats.md describes it."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemlet.errors import GemletError
from gemlet.storage import write_atomically

VERSION = 1
MOST_BYTES = 256 << 20

_FORMAT = "gemlet-chat"


@dataclass(frozen=True)
class Exchange:
    message: str
    reply: str
    images: tuple[bytes, ...] = ()  # that came with the message


@dataclass
class Chat:
    system: str = ""
    exchanges: list[Exchange] = field(default_factory=list)
    left_out: int = 0  # of the first exchanges, which the model is no longer shown


def save(path: Path, chat: Chat, model: str) -> None:
    exchanges = [
        {"user": one.message, "images": [base64.b64encode(x).decode() for x in one.images], "assistant": one.reply}
        for one in chat.exchanges
    ]
    record = {"format": _FORMAT, "version": VERSION, "model": model, "system": chat.system, "left_out": chat.left_out}
    text = json.dumps(record | {"exchanges": exchanges}, ensure_ascii=False, indent=1) + "\n"
    data = text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
    if len(data) > MOST_BYTES:
        raise GemletError(f"With its images, this conversation is over the limit of {MOST_BYTES >> 20} MiB.")
    write_atomically(path, data)


def load(path: Path) -> tuple[Chat, str]:
    """The conversation, and the name of the model that it was held with."""
    if not path.is_file():
        raise GemletError(f"There is no saved conversation at {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise GemletError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB for a conversation.")
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT or record["version"] < 1:
            raise ValueError
        if record["version"] > VERSION:
            raise GemletError(f"{path} was saved by a later gemlet; upgrade to load it.")
        exchanges = [_exchange(one) for one in _checked(record["exchanges"], list)]
        if not 0 <= _checked(record["left_out"], int) <= len(exchanges):
            raise ValueError
        return Chat(_checked(record["system"], str), exchanges, record["left_out"]), _checked(record["model"], str)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise GemletError(f"{path} is not a conversation that /save wrote, or it is damaged.") from None


def _exchange(record: Any) -> Exchange:
    images = tuple(base64.b64decode(text, validate=True) for text in _checked(record["images"], list))
    return Exchange(_checked(record["user"], str), _checked(record["assistant"], str), images)


def _checked(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value
