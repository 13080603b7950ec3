"""The server's options and its fixed limits. docs/reference/limits.md states them all."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gemlet.errors import GemletError

MOST_NESTING = 64
MOST_CHOICES = 64  # replies to one request: its prompts times its `n`
MOST_TEXTS = 2048  # to embed or rerank in one request
IDLE_SECONDS = 300  # after which a model that was loaded on demand is unloaded
STALLED_SECONDS = 60  # for a stream whose buffers are full; its request holds a model that others may be waiting for

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_TERM = rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})"


@dataclass(frozen=True)
class Settings:
    name: str = "gemlet"  # of the model, as clients see it
    embedder_name: str = ""
    keys: Sequence[str] = field(default=(), repr=False)  # with none, every request is let in
    hosts: Sequence[str] = ()  # names besides localhost; "*" for any
    origins: Sequence[str] = ()  # web pages besides the server's own; "*" for any
    libraries: Sequence[str] = ()  # folders whose documents the document routes offer
    control_tokens: bool = False  # whether a raw prompt may spell them
    allow_pull: bool = False  # whether clients may download models, through Ollama's API
    allow_delete: bool = False
    log_requests: bool = True
    most_body_bytes: int = 32 << 20
    most_images: int = 16
    most_requests: int = 256  # replies that are running or waiting
    keep_alive_seconds: float = 5.0  # between a silent stream's signs of life


def parse_keep_alive(given: float | str) -> float:
    """Seconds, from a number of them or from a duration as Ollama writes it, such as 1h30m. Below 0 is for ever."""
    if not isinstance(given, str) or re.fullmatch(rf"-?{_NUMBER}", given):
        seconds = float(given)
    elif re.fullmatch(rf"-?(?:{_TERM}){{1,7}}", given):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_TERM, given))
        seconds = -seconds if given.startswith("-") else seconds
    else:
        raise GemletError(f"The time to keep a model must be such as 30s, 5m, 1h30m or -1, not {given!r:.40}.")
    return math.inf if seconds < 0 else seconds
