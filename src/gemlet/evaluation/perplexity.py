"""Perplexity by the protocol of llama.cpp's `llama-perplexity`."""

import math
import time
from dataclasses import dataclass

from gemlet.api import Model
from gemlet.errors import ContextError, GemletError
from gemlet.evaluation.metrics import mean_and_error
from gemlet.evaluation.trial import Outcome, Report

_LARGEST_EXPONENT = 700  # a damaged model gets a huge figure instead of an overflow


@dataclass(frozen=True)
class Perplexity:
    text: str
    length: int = 512  # of a chunk
    chunks: int | None = None  # the most to read, from the start
    score_all: bool = False  # instead of each chunk's second half

    def run(self, model: Model, report: Report) -> Outcome:
        tokenizer, length = model.tokenizer, self.length
        if length > model.context:
            raise ContextError(f"Chunks of {length:,} tokens are longer than the context of {model.context:,}.")
        bos = tokenizer.encode_prompt("")
        ids = bos + tokenizer.encode(self.text.removesuffix("\n"))
        if len(ids) < length:
            raise GemletError(f"The text has {len(ids):,} tokens, and one chunk takes {length:,}; lower --length.")
        count = min(len(ids) // length, self.chunks or len(ids))
        first = 0 if self.score_all else length // 2  # the first position whose prediction is scored
        each = length - 1 - first
        losses: list[float] = []
        size, began = 0, time.perf_counter()
        report(0, count * each)
        for start in range(0, count * length, length):
            chunk = bos + ids[start + len(bos) : start + length]
            size += sum(len(tokenizer.piece(token)) for token in chunk[first + 1 :])
            for scores in model.engine.scores(chunk, 0, model.adapter, first):
                losses.append(-scores.chosen)
                if len(losses) % 32 == 0:
                    report(len(losses), count * each)
        report(count * each, count * each)
        mean, error = mean_and_error(losses)
        perplexity = math.exp(min(mean, _LARGEST_EXPONENT))
        return Outcome(
            scores={
                "perplexity": perplexity,
                "perplexity_error": None if error is None else perplexity * error,
                "bits_per_byte": math.fsum(losses) / math.log(2) / max(size, 1),
                "chunks": count,
            },
            lengths={"text": len(ids), "chunk": length, "scored": len(losses), "left_over": len(ids) - count * length},
            chat=False,
            first_token_seconds=None,
            seconds_per_item=(time.perf_counter() - began) / count,
        )
