"""Run Google's Gemma models fast on your own hardware.

The names below, and those of `gemlet.documents`, are the public interface. Every other module is private.
"""

from typing import TYPE_CHECKING

from gemlet.errors import CheckpointError, ClosedError, ContextError, GemletError, HubError, NumericalError

if TYPE_CHECKING:
    from gemlet.api import Chunk, Logprob, Model, Reply, Stream, Timings, ToolCall, ToolCallDelta, Usage, load
    from gemlet.api.embedder import Embedder, load_embedder

__all__ = [
    "CheckpointError",
    "Chunk",
    "ClosedError",
    "ContextError",
    "Embedder",
    "GemletError",
    "HubError",
    "Logprob",
    "Model",
    "NumericalError",
    "Reply",
    "Stream",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "load",
    "load_embedder",
]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `gemlet --help` does not wait for numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'gemlet' has no attribute {name!r}")
    from gemlet import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
