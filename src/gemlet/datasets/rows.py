"""What every file of examples is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemlet.chat.messages import Message


@dataclass(frozen=True)
class Columns:
    """The names that a user gave to the fields of a table. Those left out are guessed."""

    prompt: str | None = None
    response: str | None = None
    system: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Row:
    """A conversation, or else plain text."""

    place: str  # for messages, such as "data.jsonl, line 12"
    messages: Sequence[Message] = ()  # OpenAI-shaped
    tools: Sequence[Mapping[str, Any]] = ()
    text: str = ""


@dataclass(frozen=True)
class Example:
    """One sequence to train on: having read `tokens[: i + 1]`, the model is to give `targets[i]`.

    A target is the next token, except where a base model learns to end with its own end token.
    """

    tokens: NDArray[np.int32]  # [length], from position 0; ends at the last position that has a weight
    targets: NDArray[np.int32]  # [length]
    weights: NDArray[np.float32]  # [length]: each position's share of the loss; 0 outside replies, never all 0
    continues: bool = False  # the conversation of the example before it
