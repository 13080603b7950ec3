"""Private: scheduling, KV pages, the prefix store, sampling and drafts. It knows tokens, not text."""

from gemlet.engine.adapting import Adaptation
from gemlet.engine.job import Job
from gemlet.engine.request import Prompt, Request, Thought, Token, View
from gemlet.engine.sampling import Sampling
from gemlet.engine.scheduler import Engine

__all__ = ["Adaptation", "Engine", "Job", "Prompt", "Request", "Sampling", "Thought", "Token", "View"]
