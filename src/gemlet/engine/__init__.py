"""Private: scheduling, KV pages, the prefix store, sampling and drafts. It knows tokens, not text."""

from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.job import Job
from gemlet.engine.request import ImageSpan, Prompt, Request, Thought, Token
from gemlet.engine.sampler import Sampling
from gemlet.engine.scheduler import Engine

__all__ = ["Engine", "ImageSpan", "Job", "LoadedAdapter", "Prompt", "Request", "Sampling", "Thought", "Token"]
