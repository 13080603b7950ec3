"""Private: from the name that a user gives a model to its files on disk."""

from gemlet.hub.catalog import KnownModel, LocalModel, find_model, local_models, model_at, name_of, stored_models
from gemlet.hub.default import default_model, set_default_model
from gemlet.hub.names import ALIASES, DEFAULT_EMBEDDER, DEFAULT_MODEL, FALLBACK_EMBEDDER, FALLBACK_MODEL
from gemlet.hub.removal import removable, remove
from gemlet.hub.resolver import assistant_of, fetch_config, on_disk, projector_for, pull, resolve
from gemlet.hub.store import stored_at

__all__ = [
    "ALIASES",
    "DEFAULT_EMBEDDER",
    "DEFAULT_MODEL",
    "FALLBACK_EMBEDDER",
    "FALLBACK_MODEL",
    "KnownModel",
    "LocalModel",
    "assistant_of",
    "default_model",
    "fetch_config",
    "find_model",
    "local_models",
    "model_at",
    "name_of",
    "on_disk",
    "projector_for",
    "pull",
    "removable",
    "remove",
    "resolve",
    "set_default_model",
    "stored_at",
    "stored_models",
]
