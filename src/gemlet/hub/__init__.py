"""Private: from the name that a user gives a model to its files on disk."""

from gemlet.hub.resolver import (
    ALIASES,
    DEFAULT_EMBEDDER,
    DEFAULT_MODEL,
    FALLBACK_EMBEDDER,
    FALLBACK_MODEL,
    assistant_of,
    fetch_config,
    on_disk,
    projector_for,
    resolve,
)
from gemlet.hub.store import name_of, stored_at, stored_models

__all__ = [
    "ALIASES",
    "DEFAULT_EMBEDDER",
    "DEFAULT_MODEL",
    "FALLBACK_EMBEDDER",
    "FALLBACK_MODEL",
    "assistant_of",
    "fetch_config",
    "name_of",
    "on_disk",
    "projector_for",
    "resolve",
    "stored_at",
    "stored_models",
]
