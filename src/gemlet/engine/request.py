"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gemlet.backends.base import Floats, Mask
from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.cache.snapshots import SHARED, Scope
from gemlet.engine.sampler import Sampling, Scores


@dataclass(frozen=True)
class ImageSpan:
    """A run of positions whose embeddings come from an image."""

    key: bytes  # equal only for equal embeddings
    count: int
    encode: Callable[[Callable[[int, int], None]], Floats]  # (report(done, total)) -> [count, width]


FinishReason = Literal["stop", "length", "cancelled"]
Item = int | ImageSpan
Progress = Callable[[str, int, int | None], None]  # ("image" or "prompt", done, total if it is known)


class Token(NamedTuple):
    id: int
    scores: Scores | None = None


class Thought(NamedTuple):
    """Once `budget` tokens have been spent between the two markers, the closing one is forced."""

    opening: int
    closing: int
    budget: int
    open: bool = False  # the prompt ends inside a thought


class Constraint(Protocol):
    """What one reply may say. It is told every token but the stop token."""

    @property
    def complete(self) -> bool:
        """Whether nothing but a stop token can follow."""

    @property
    def looping(self) -> bool:
        """Whether the reply is to be cut, as it only repeats itself."""

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """For the next token, and for the one after each of the first so many drafts. None allows every token."""

    def forced(self) -> list[int]:
        """Tokens that must come next. The mask allows only the first of them."""

    def take(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop_ids: frozenset[int] = frozenset()
    thought: Thought | None = None
    constraint: Constraint | None = None
    scope: Scope = SHARED
    on_token: Callable[[Token], bool] = lambda token: False  # True ends the reply
    on_progress: Progress | None = None
    on_end: Callable[[], None] = lambda: None  # however it ends, and before anyone can see that it has
    adapter: LoadedAdapter | None = None


@dataclass
class Stats:
    """How far a request has come. Times are `time.perf_counter`'s, and 0 until they happen."""

    submitted_at: float
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    submitted_tokens: int = 0  # of the prompt's latest form, known before a step has come to it
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    preemptions: int = 0  # the times that it gave up its pages
    met_stop_token: bool = False


class Prompt(NamedTuple):
    items: Sequence[Item]
    boundaries: Sequence[int] = ()  # where messages and documents end, to within a few tokens
    complete: bool = True  # otherwise a guess at how the prompt begins
