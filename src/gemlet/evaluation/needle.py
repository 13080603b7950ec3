"""Finding a pass key in a long text, by the text's length and the key's depth in it."""

import random
import re
import time
import unicodedata
import warnings
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from gemlet.api import Model, Reply
from gemlet.engine import Prompt
from gemlet.engine.cache.snapshots import common_length
from gemlet.errors import ContextError, GemletError
from gemlet.evaluation import haystack
from gemlet.evaluation.trial import GREEDY, Outcome, Report, keep_prefixes

REPLY_TOKENS = 32  # part of each length, so that a length may be the whole context


class Case(NamedTuple):
    length: int
    depth: int  # per cent of the filler that comes before the key
    key: str
    ids: list[int]
    position: int  # of the needle's first token


@dataclass(frozen=True)
class Needle:
    lengths: Sequence[int]
    depths: Sequence[int]
    language: haystack.Language = "en"
    text: str | None = None  # instead of the built-in filler
    trials: int = 1
    seed: int = 0
    raw: bool = False

    def run(self, model: Model, report: Report) -> Outcome:
        lengths = [length for length in self.lengths if length <= model.context]
        if long := ", ".join(f"{length:,}" for length in self.lengths if length > model.context):
            if not lengths:
                raise ContextError(f"Every length is over the context of {model.context:,} tokens.")
            warnings.warn(f"Left out, as the context is {model.context:,} tokens: {long}.", stacklevel=1)
        chat = model.is_chat and not self.raw
        keep_prefixes(model, 3, max(lengths))
        cases = self.cases(model, lengths, chat)
        total, done = sum(lengths) * len(self.depths) * self.trials, 0

        def progress(stage: str, read: int, length: int | None) -> None:
            report(done + read, total)

        options = {**GREEDY, "max_tokens": REPLY_TOKENS, "on_progress": progress, "stop": None if chat else "\n"}
        predictions, began = [], time.perf_counter()
        for case in cases:
            # The next case has the same filler up to this needle, so a snapshot is left there.
            stream = model.submit(Prompt(case.ids, [case.position]), case.ids, options, chat)
            deque(stream, maxlen=0)
            predictions.append(_mark(case, stream.reply))
            done += case.length
        report(total, total)
        cells = [
            {"length": length, "depth": depth, "found": 0, "trials": self.trials}
            for length, depth in product(lengths, self.depths)
        ]
        for cell, row in product(cells, predictions):
            cell["found"] += row["found"] and (row["length"], row["depth"]) == (cell["length"], cell["depth"])
        return Outcome(
            scores={"found": sum(row["found"] for row in predictions) / len(predictions), "cells": cells},
            lengths={"longest_prompt": max(row["prompt_tokens"] for row in predictions), "max_tokens": REPLY_TOKENS},
            chat=chat,
            first_token_seconds=predictions[0]["first_token_seconds"],
            seconds_per_item=(time.perf_counter() - began) / len(predictions),
            predictions=predictions,
        )

    def cases(self, model: Model, lengths: Sequence[int], chat: bool) -> Iterator[Case]:
        """The longest first, which is read from its start. Within a length the needle moves down the same filler."""
        wording = haystack.WORDINGS[self.language]
        head, tail = self._frame(model, chat)

        def needle(key: str) -> list[int]:
            return model.tokenize(wording.needle.format(key=key))

        fixed = len(head) + len(tail) + REPLY_TOKENS
        if min(lengths) < (least := fixed + len(needle("123456"))):
            raise GemletError(f"A length of {min(lengths):,} is too short: the key, question and reply take {least}.")
        filler, ends = self._filler(model, max(lengths) - least)
        for length, depth, trial in product(sorted(lengths, reverse=True), sorted(self.depths), range(self.trials)):
            key = self._key(length, depth, trial)
            hidden = needle(key)
            end = ends[max(0, bisect_right(ends, length - fixed - len(hidden)) - 1)]
            at = ends[bisect_left(ends, end * depth // 100)]
            yield Case(length, depth, key, head + filler[:at] + hidden + filler[at:end] + tail, len(head) + at)

    def _frame(self, model: Model, chat: bool) -> tuple[list[int], list[int]]:
        """The ids before and after the filler: what two prompts with different filler have in common."""
        wording = haystack.WORDINGS[self.language]

        def prompt(filler: str) -> list[int]:
            text = wording.opening + filler + wording.question
            if chat:
                return model.chat_format.render([{"role": "user", "content": text + wording.request}])
            return model.tokenizer.encode_prompt(text + wording.lead)

        one, other = np.array(prompt("1")), np.array(prompt("2"))
        before, after = common_length(one, other), common_length(one[::-1], other[::-1])
        return one[:before].tolist(), one[len(one) - after :].tolist()

    def _filler(self, model: Model, wanted: int) -> tuple[list[int], list[int]]:
        """At least `wanted` ids, and the positions among them that lie between sentences."""
        pieces = haystack.filler(self.language, self.seed) if self.text is None else haystack.sentences(self.text)
        ids: list[int] = []
        ends = [0]
        for piece in pieces:
            ids += model.tokenize(piece)
            ends.append(len(ids))
            if len(ids) >= wanted:
                return ids, ends
        raise GemletError(f"The haystack has {len(ids):,} tokens, and the longest length needs {wanted:,}.")

    def _key(self, length: int, depth: int, trial: int) -> str:
        """The same for every model, and whichever other cells there are."""
        generator = random.Random(f"{self.seed} {length} {depth} {trial}")
        keys = (str(generator.randrange(100_000, 1_000_000)) for _ in count())
        return next(key for key in keys if key not in (self.text or ""))


def _mark(case: Case, reply: Reply) -> dict[str, Any]:
    numbers = re.findall(r"\d+", re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", reply.text)))
    return {
        "length": case.length,
        "depth": case.depth,
        "key": case.key,
        "prediction": reply.text.strip(),
        "found": case.key in numbers,
        "prompt_tokens": reply.usage.prompt_tokens,
        "cached_tokens": reply.usage.cached_tokens,
        "first_token_seconds": reply.timings.first_token_seconds,
    }
