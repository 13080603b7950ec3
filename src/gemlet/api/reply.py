"""What a model returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

# The class that was given as a schema. Only type checkers need the default, which `typing` has from Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Parsed = typing_extensions.TypeVar("Parsed", default=Any)
else:
    Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not computed again
    completion_tokens: int  # thoughts included, the end-of-turn token not


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float  # from the call
    total_seconds: float
    prompt_tokens_per_second: float  # of those computed
    completion_tokens_per_second: float  # after the first


@dataclass(frozen=True)
class Logprob:
    """A token's natural log-probability under the model itself, before penalties and temperature."""

    token_id: int
    token: str
    logprob: float
    alternatives: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, in order


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object; unfinished in the last call of a reply that was cut off


@dataclass(frozen=True)
class ToolCallDelta:
    """The next part of the reply's call number `index`, from 0. Only its first part has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Chunk:
    """The next part of a reply. Its text is whole characters, so it may lag behind its tokens."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class Reply(Generic[Parsed]):
    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"] | None  # None while a stream is open
    usage: Usage
    timings: Timings
    logprobs: list[Logprob] | None = None
    stop_string: str | None = None  # the one that ended it
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Parsed | None = None  # the value of a constrained reply, if it is complete
