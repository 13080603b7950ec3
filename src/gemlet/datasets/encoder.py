"""Rows to the tokens that training reads, with a weight on those that the model is to write."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import numpy as np

from gemlet.chat import ChatFormat
from gemlet.chat.family_template import is_base
from gemlet.chat.messages import Turn, read_turns
from gemlet.chat.thoughts import thought_syntax
from gemlet.chat.tools import read_tools
from gemlet.datasets.conversations import reply_weights
from gemlet.datasets.rows import Example, Row
from gemlet.errors import GemletError
from gemlet.model.family import Family
from gemlet.tokenizer import Tokenizer

# Asked for by name, since a chat model's files may call its end of turn the end-of-sequence token.
_TEXT_ENDS = ("<eos>", "<|endoftext|>", "<|end_of_text|>")


def encode_rows(
    rows: Sequence[Row],
    tokenizer: Tokenizer,
    family: Family,
    *,
    max_length: int,
    long_rows: Literal["error", "skip", "cut"] = "error",
    digit_weight: float = 1.0,
) -> list[Example]:
    """The rows' examples, in order. A long text gives several, as does a conversation whose history is rewritten."""
    if max_length < 2:
        raise GemletError(f"The longest example must have at least 2 tokens, not {max_length}.")
    if not 0 < digit_weight < math.inf:
        raise GemletError(f"The weight of digits must be a number above 0, not {digit_weight}.")
    if long_rows not in ("error", "skip", "cut"):
        raise GemletError(f"Long rows can be an error, or skip or cut, not {long_rows!r:.40}.")
    encoder = _Encoder(tokenizer, family, max_length, digit_weight)
    examples: list[Example] = []
    too_long: list[tuple[str, int]] = []
    for row in rows:
        try:
            sequences = list(encoder.conversation(row) if row.messages else encoder.text(row))
            if not sequences:
                raise GemletError("There is nothing in this row for the model to learn.")
        except GemletError as error:
            raise type(error)(f"{row.place}: {error}") from None
        kept = [example for sequence in sequences if (example := encoder.finish(sequence))]
        if (length := max(len(sequence.tokens) for sequence in sequences)) > max_length:
            too_long.append((row.place, length))
            kept = kept if long_rows == "cut" else []
            outcome = "were cut to" if kept else "were skipped for having more than"
            reason = ", all before the first reply" if long_rows == "cut" and not kept else ""
            encoder.notes[f"Rows that {outcome} {max_length:,} tokens{reason}"].append(row.place)
        examples += kept[:1] + [replace(example, continues=bool(row.messages)) for example in kept[1:]]
    if too_long and (long_rows == "error" or not examples):
        raise _too_long(too_long, max_length, can_skip=bool(examples))
    for note, places in encoder.notes.items():
        warnings.warn(f"{note}: {len(places):,} of {len(rows):,}, the first being {places[0]}.", stacklevel=2)
    return examples


def text_end(tokenizer: Tokenizer) -> int:
    """What ends plain text, and a base model's replies: it has never been trained on the end of a turn."""
    for token in (*map(tokenizer.control_id, _TEXT_ENDS), tokenizer.eos_id):
        if token is not None:
            return tokenizer.embedded(token)
    raise GemletError("The model's vocabulary has no token that ends a text.")


def _too_long(found: Sequence[tuple[str, int]], max_length: int, can_skip: bool) -> GemletError:
    (place, length), longest = found[0], max(length for _, length in found)
    others = f" ({len(found):,} rows have more, the longest {longest:,})" if len(found) > 1 else ""
    advice = "raise --max-length, or give --long-rows skip or cut" if can_skip else "raise --max-length"
    return GemletError(f"{place}: The row has {length:,} tokens and the limit is {max_length:,}{others}; {advice}.")


@dataclass
class _Sequence:
    """An example before it is cut to length."""

    tokens: list[int] = field(default_factory=list)
    spans: list[tuple[int, list[int], float]] = field(default_factory=list)  # first position, targets, weight


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, family: Family, max_length: int, digit_weight: float) -> None:
        self._tokenizer, self._chat = tokenizer, ChatFormat(tokenizer, family)
        self._max_length, self._digit_weight = max_length, digit_weight
        self._turn_opening = family.chat.turn_markers[0]
        self._has_digit = cache(lambda token: any(map(str.isdecimal, tokenizer.piece(token).decode(errors="ignore"))))
        self.notes: dict[str, list[str]] = defaultdict(list)  # warning -> the places of the rows that it is about

    def text(self, row: Row) -> Iterator[_Sequence]:
        """Each piece repeats the last token of the one before, so that every token is a target exactly once."""
        if self._turn_opening in row.text:
            self.notes[f"Texts that spell {self._turn_opening}, which is read as ordinary text"].append(row.place)
        ids = [*self._tokenizer.encode_prompt(row.text), text_end(self._tokenizer)]
        bos = ids[:1] if ids[0] == self._tokenizer.bos_id else []
        start = 0
        lead: list[int] = []
        while start < len(ids) - 1:
            end = min(start + self._max_length - len(lead), len(ids) - 1)
            yield _Sequence(lead + ids[start:end], [(len(lead), ids[start + 1 : end + 1], 1.0)])
            start, lead = end, bos

    def conversation(self, row: Row) -> Iterator[_Sequence]:
        """A reply joins the example before it if its prompt begins with all of that example's tokens."""
        turns, tools = read_turns(row.messages), read_tools(row.tools or None)
        if any(not isinstance(part, str) for turn in turns for part in turn.parts):
            raise GemletError("The row has an image, and gemlet tunes on text only.")
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        weights = {index: weight for index, weight in zip(replies, reply_weights(row.messages), strict=True) if weight}
        thinks = any(turns[index].reasoning for index in weights)
        for note, holds in {
            "Rows that open with the assistant, whose first message is read but not learnt": weights.pop(0, None),
            "Rows whose messages after the last reply are not used": turns[-1].role != "assistant",
            "Rows whose reasoning is not used, as the model has no thinking mode": thinks and not self._chat.can_think,
        }.items():
            if holds:
                self.notes[note].append(row.place)
        thought = thought_syntax(self._tokenizer)
        if thought and any(thought.opening in str(part) for index in weights for part in turns[index].parts):
            note = f"Rows whose replies spell {thought.opening}, which is learnt as text and not as their reasoning"
            self.notes[note].append(row.place)
        sequence = _Sequence()
        for index, weight in weights.items():
            thinking = thinks and self._chat.can_think and _reasons_about(turns, index)
            prompt, reply = self._chat.exchange(turns[: index + 1], thinking, tools)
            if is_base(self._tokenizer):
                reply = [
                    *(token for token in reply if token not in self._tokenizer.stop_ids),
                    text_end(self._tokenizer),
                ]
            if prompt[: len(sequence.tokens)] != sequence.tokens:
                yield sequence
                sequence = _Sequence()
            sequence.tokens = prompt + reply[:-1]
            sequence.spans.append((len(prompt) - 1, reply, weight))
        if sequence.spans:
            yield sequence

    def finish(self, sequence: _Sequence) -> Example | None:
        """Cut to the longest length, and then after the last weight. None if no weight is left."""
        tokens = np.array(sequence.tokens, np.int32)
        targets, weights = np.append(tokens[1:], np.int32(0)), np.zeros(len(tokens), np.float32)
        end = 0
        for start, wanted, weight in sequence.spans:
            span = slice(start, start + len(wanted))
            targets[span], weights[span] = wanted, weight
            if self._digit_weight != 1:
                weights[span][list(map(self._has_digit, wanted))] *= self._digit_weight
            end = min(span.stop, self._max_length) if start < self._max_length else end
        return Example(tokens[:end], targets[:end], weights[:end]) if end else None


def _reasons_about(turns: Sequence[Turn], index: int) -> bool:
    """Whether there is reasoning between the user's messages on either side, since one request has one mode."""
    asked = [at for at, turn in enumerate(turns) if turn.role == "user"]
    start = max((at for at in asked if at < index), default=0)
    end = min((at for at in asked if at > index), default=len(turns))
    return any(turn.reasoning for turn in turns[start:end])
