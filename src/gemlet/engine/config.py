"""All that an engine is built from, besides its back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gemlet.backends.base import PageRoom
from gemlet.engine.cache.disk import DiskConfig
from gemlet.engine.draft_costs import Clock
from gemlet.engine.drafts import Proposer


class Upkeep(Protocol):
    """Work that must not fall within a reply. Its calls come between steps, and may use the back end."""

    def before_replies(self) -> None:
        """Before each step at which no request has a token yet."""

    def after_replies(self) -> None:
        """When the last open request has ended."""


@dataclass(frozen=True)
class CacheConfig:
    memory_bytes: int
    disk: DiskConfig | None = None
    rooms: Sequence[PageRoom] = ()  # the store gives way when all pages together would exceed one of these


@dataclass(frozen=True)
class EngineConfig:
    context: int | None = None  # by default the model's
    context_name: str = "the model's context"  # in errors
    step_rows: int | None = None  # by default the back end's
    page_budget: int | None = None  # bytes; requests wait, or are preempted, until their pages fit
    cache: CacheConfig | None = None
    paced: bool = False  # read little of a prompt beside replies, since each waits for the whole step
    drafting: bool = False
    draft_model: Proposer | None = None
    upkeep: Upkeep | None = None
    clock: Clock = field(default_factory=Clock)  # times what drafts cost
