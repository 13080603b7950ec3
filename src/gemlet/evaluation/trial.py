"""What every kind of evaluation has in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from gemlet.api import Model
from gemlet.engine.sequence import Sequence

Report = Callable[[int, int], None]  # (done, total)

# A model's files may set a penalty, which would change even a greedy reply.
GREEDY: Mapping[str, Any] = {"temperature": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class Outcome:
    scores: dict[str, Any]
    lengths: dict[str, int]  # in tokens
    chat: bool  # whether any prompt went through a chat template
    first_token_seconds: float | None  # of a prompt that is read alone and from its start
    seconds_per_item: float
    predictions: list[dict[str, Any]] = field(default_factory=list)


class Trial(Protocol):
    """Checked data and settings. It is pickled, to run in each model's own process."""

    def run(self, model: Model, report: Report) -> Outcome: ...


def keep_prefixes(model: Model, count: int, length: int) -> None:
    """Shrink the prefix store to `count` prompts, or peak memory would show its budget instead of the model's needs."""
    engine = model.engine
    if engine.store:
        engine.store.shrink(count * Sequence(engine.pages).most_bytes(length, engine.step_rows))
