"""Private: scheduling, the KV cache, sampling and drafts. It knows tokens, not text."""

from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.cache.disk import DiskConfig
from gemlet.engine.cache.snapshots import Scope
from gemlet.engine.config import CacheConfig, EngineConfig
from gemlet.engine.job import Job
from gemlet.engine.request import ImageSpan, Prompt, Request, Stats, Thought, Token
from gemlet.engine.sampler import Sampling
from gemlet.engine.scheduler import Engine

__all__ = [
    "CacheConfig",
    "DiskConfig",
    "Engine",
    "EngineConfig",
    "ImageSpan",
    "Job",
    "LoadedAdapter",
    "Prompt",
    "Request",
    "Sampling",
    "Scope",
    "Stats",
    "Thought",
    "Token",
]
