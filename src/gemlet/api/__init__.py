"""The two loaders, and what they return. Import their names from `gemlet`; the modules here are private."""

from gemlet.api.embedder import Embedder, load_embedder
from gemlet.api.loader import load
from gemlet.api.model import Model
from gemlet.api.reply import Chunk, Logprob, Reply, Timings, ToolCall, ToolCallDelta, Usage
from gemlet.api.stream import Stream

__all__ = [
    "Chunk",
    "Embedder",
    "Logprob",
    "Model",
    "Reply",
    "Stream",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "load",
    "load_embedder",
]
