"""The server's options and its fixed limits. docs/reference/limits.md states them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MOST_NESTING = 64
MOST_CHOICES = 64  # replies to one request: its prompts times its `n`
MOST_TEXTS = 2048  # to embed or rerank in one request


@dataclass(frozen=True)
class Settings:
    name: str = "gemlet"  # of the model, as clients see it
    embedder_name: str = ""
    keys: Sequence[str] = field(default=(), repr=False)  # with none, every request is let in
    hosts: Sequence[str] = ()  # names besides localhost; "*" for any
    origins: Sequence[str] = ()  # web pages besides the server's own; "*" for any
    libraries: Sequence[str] = ()  # folders whose documents the document routes offer
    control_tokens: bool = False  # whether a raw prompt may spell them
    log_requests: bool = True
    most_body_bytes: int = 32 << 20
    most_images: int = 16
    most_requests: int = 256  # replies that are running or waiting
    keep_alive_seconds: float = 5.0
