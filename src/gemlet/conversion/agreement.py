"""How far a written model's predictions are from its source's.

Each model in turn gives its final hidden states. The two heads are then read a slice of the vocabulary at a time, so
neither both models nor one position's logits are ever in memory.
"""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gemlet.api import load
from gemlet.backends.base import Floats
from gemlet.conversion.source import Source
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.plaintext import decode
from gemlet.shortlist.passages import LONGEST, prompts
from gemlet.tokenizer import Tokenizer

MOST_TOKENS = 16_384
_MOST_BYTES = 64 * MOST_TOKENS
_SLICE = 1024  # tokens of the vocabulary, and positions

Advance = Callable[[float], None]  # called with each further share of the work that is done


@dataclass(frozen=True)
class Agreement:
    tokens: int
    mean_kl: float  # in nats, of the written model's predictions from the source's
    same_top: float  # the share of positions where both favour the same token


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES)
    text = decode(data, [])
    if text and len(data) == _MOST_BYTES:
        text = text.removesuffix("\ufffd")  # the cut may have split a character
    if text is None or not text.strip():
        raise GemletError(f"{path} is {'not a text file' if text is None else 'empty'}.")
    return text


def passages(checkpoint: Checkpoint, tokenizer: Tokenizer | None, text: str | None) -> list[list[int]]:
    """Token ids of `text`, or else of a built-in text in English and Chinese."""
    longest = min(LONGEST, checkpoint.spec.context)
    if text is None:
        return [ids[:longest] for ids in prompts(checkpoint, tokenizer, "check")]
    if tokenizer is None:
        raise GemletError(f"{checkpoint.path} has no tokenizer, so it cannot be checked on a text.")
    ids, start = tokenizer.encode(text), tokenizer.encode_prompt("")
    if len(ids) > MOST_TOKENS:
        warnings.warn(f"Only the text's first {MOST_TOKENS:,} tokens are used for the check.", stacklevel=2)
    ids, step = ids[:MOST_TOKENS], longest - len(start)
    return [start + ids[first : first + step] for first in range(0, len(ids), step)]


def hidden_states(
    path: Path, adapter: Path | None, texts: list[list[int]], threads: int | None, advance: Advance
) -> Floats:
    model = load(path, threads, "cpu", adapter, cache=False, exact_head=True, draft=False)
    total, states = sum(map(len, texts)), []
    for ids in texts:
        states.append(model.engine.hidden_states(ids, model.adapter))
        advance(len(ids) / total)
    del model
    gc.collect()  # so that its weights are gone before the next model's are read
    return np.concatenate(states)


def compare(source: tuple[Source, Floats], written: tuple[Source, Floats], advance: Advance) -> Agreement:
    """Each pair is a model's weights and its hidden states."""
    count, spec = len(source[1]), source[0].spec
    vocabulary, head, cap = spec.vocab_size, spec.head, np.float32(spec.logit_cap)
    parts = [slice(first, first + _SLICE) for first in range(0, count, _SLICE)]
    softmaxes = [_RunningSoftmax(len(source[1][part])) for part in parts]
    for first in range(0, vocabulary, _SLICE):
        tokens = range(first, min(first + _SLICE, vocabulary))
        heads = [weights.values(head, tokens) for weights, _ in (source, written)]
        for part, softmax in zip(parts, softmaxes, strict=True):
            logits = np.stack([source[1][part] @ heads[0].T, written[1][part] @ heads[1].T])
            softmax.add(first, np.tanh(logits / cap) * cap if cap else logits)
        advance(len(tokens) / vocabulary)
    mean_kl = sum(float(softmax.kl().sum()) for softmax in softmaxes) / count
    same = sum(int(np.sum(softmax.top[0] == softmax.top[1])) for softmax in softmaxes)
    return Agreement(count, max(mean_kl, 0.0), same / count)


class _RunningSoftmax:
    """Two softmaxes for each position, built up over slices of the vocabulary. Axis 0 is the model."""

    def __init__(self, positions: int) -> None:
        self.top = np.zeros((2, positions), np.int64)
        self._highest = np.full((2, positions), -np.inf, np.float32)
        # Relative to the highest logit: the sums of the exponentials, and of the source's times the logits' difference.
        self._total, self._gap = np.zeros((2, positions)), np.zeros(positions)

    def add(self, first: int, logits: Floats) -> None:
        best = logits.max(axis=2)
        self.top = np.where(best > self._highest, first + logits.argmax(axis=2), self.top)
        highest = np.maximum(self._highest, best)
        shrink, self._highest = np.exp(self._highest - highest, dtype=np.float64), highest
        gaps = logits[0] - logits[1]
        logits -= highest[..., None]
        weights = np.exp(np.maximum(logits, -60, out=logits), out=logits)  # smaller ones would be slow subnormals
        self._total = self._total * shrink + weights.sum(axis=2)
        self._gap = self._gap * shrink[0] + np.einsum("ij,ij->i", weights[0], gaps)

    def kl(self) -> NDArray[np.float64]:
        normalisers = self._highest + np.log(self._total)
        divergence: NDArray[np.float64] = self._gap / self._total[0] - normalisers[0] + normalisers[1]
        return divergence
