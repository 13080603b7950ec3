"""From candidates to a token. The back end applies the mask, penalties and top-k; temperature and the rest are here."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Candidates, Choice, Floats, HeadRows, Ints, Mask, Penalties
from gemlet.backends.candidates import best_of, constrained
from gemlet.errors import NumericalError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the reply
    presence_penalty: float = 0.0  # these two on tokens of the reply
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppressed: tuple[int, ...] = ()  # tokens that are never drawn, unless a grammar allows nothing else
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report with each token


class Scores(NamedTuple):
    """Log-probabilities of the model itself, before penalties and temperature."""

    chosen: float
    best: list[tuple[int, float]]


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NumericalError("The model computed logits that are NaN or infinite; its weights are probably damaged.")


def scores_of(logits: Floats, token: int, alternatives: int) -> Scores:
    """`logits` are those of the whole vocabulary."""
    ids, values, _ = best_of(Candidates(None, logits), alternatives or 1)
    assert ids is not None
    check_finite(values)
    total = float(values[0]) + float(np.log(np.exp(logits - values[0]).sum(dtype=np.float64)))
    best = [(int(other), float(value) - total) for other, value in zip(ids, values, strict=True)]
    return Scores(float(logits[token]) - total, best[:alternatives])


class Sampler:
    """Draws one random number for each token, so a reply does not depend on drafts or on the rest of a batch."""

    def __init__(self, sampling: Sampling, prompt: NDArray[np.int64], head_rows: HeadRows | None = None) -> None:
        self._sampling, self._head_rows = sampling, head_rows
        self._random = random.Random(sampling.seed)
        self.draws = sampling.temperature > 0
        self._penalises = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._in_prompt = np.unique(prompt[prompt >= 0]) if sampling.repetition_penalty != 1 else prompt[:0]
        self._in_reply: Counter[int] = Counter()
        self._biased = np.fromiter(sampling.logit_bias, np.int64)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._top_k = sampling.top_k if sampling.temperature else 1
        # Asking for a few more and dropping the suppressed ones costs less than a mask or a bias on every row.
        self._asked = self._top_k + len(sampling.suppressed) if self._top_k else 0

    def choice(self, accepted: Sequence[int] = (), allowed: Mask | None = None) -> Choice:
        """What to ask of the back end for the token after the drafts `accepted`."""
        penalties = self._penalties(accepted) if self._penalises or self._sampling.logit_bias else None
        return Choice(self._asked if self._sampling.logprobs is None else 0, allowed, penalties, self._head_rows)

    def choose(self, found: Candidates, choice: Choice) -> int:
        """`found` is the back end's answer to `choice`."""
        ids, weights = self.distribution(found, choice)
        if not self._sampling.temperature:
            return int(ids[0])
        totals = weights.cumsum()
        return int(ids[min(int(totals.searchsorted(self._random.random() * totals[-1], "right")), len(ids) - 1)])

    def skip(self) -> None:
        """In place of `choose`, for a token that is forced."""
        self._random.random()

    def predict(self, found: Candidates, drafts: Sequence[int]) -> tuple[int, float]:
        """Of a draft model's best few, the likeliest to be chosen after `drafts`, with its share of probability."""
        if not np.isfinite(found.logits).all():
            return 0, 0.0
        ids, logits, _ = constrained(found, self.choice(drafts))
        assert ids is not None
        best = logits.argmax()
        weights = np.exp((logits - logits[best]) / max(self._sampling.temperature, 1))
        return int(ids[best]), 1 / float(weights.sum())

    def note(self, token: int) -> None:
        self._in_reply[token] += 1

    def distribution(self, found: Candidates, choice: Choice) -> tuple[Ints, NDArray[np.float64]]:
        """The tokens that may be drawn, and their weights."""
        sampling = self._sampling
        ids, logits = self._eligible(found, choice)
        if not sampling.temperature:
            return ids, np.ones(1)
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
        total = weights.sum()
        if not self._top_k:
            # All the tokens below this weight together hold less than top-p leaves out, so they need no sorting.
            floor = max(sampling.min_p, (1 - sampling.top_p) * total / len(weights))
            places = np.flatnonzero(weights >= min(floor, 1))
            if sampling.top_p < 1:
                places = places[np.argsort(-weights[places], kind="stable")]
            ids, weights = ids[places], weights[places]
        kept = weights >= sampling.min_p  # the best token weighs 1
        if sampling.top_p < 1:
            kept &= weights.cumsum() - weights < sampling.top_p * total
        return ids[kept], weights[kept]

    def _eligible(self, found: Candidates, choice: Choice) -> tuple[Ints, Floats]:
        """The `top_k` best tokens in order, or with no such limit all that are allowed."""
        if found.ids is None:
            found = constrained(found, choice)
            if self._asked:
                found = best_of(found, self._asked)
        ids, logits = np.arange(len(found.logits), dtype=np.int32) if found.ids is None else found.ids, found.logits
        check_finite(logits)
        if self._sampling.suppressed and (kept := ~np.isin(ids, self._sampling.suppressed)).any():
            ids, logits = ids[kept], logits[kept]
        return ids[: self._top_k or None], logits[: self._top_k or None]

    def _penalties(self, accepted: Sequence[int]) -> Penalties:
        sampling, in_reply = self._sampling, self._in_reply.copy()
        in_reply.update(accepted)
        if not self._penalises:
            in_reply.clear()
        said, counts = np.fromiter(in_reply, np.int64), np.fromiter(in_reply.values(), np.float32)
        seen = np.union1d(self._in_prompt, said)
        ids = np.union1d(seen, self._biased)
        factors, (penalties, biases) = np.ones(len(ids), np.float32), np.zeros((2, len(ids)), np.float32)
        factors[ids.searchsorted(seen)] = sampling.repetition_penalty
        penalties[ids.searchsorted(said)] = sampling.presence_penalty + sampling.frequency_penalty * counts
        biases[ids.searchsorted(self._biased)] = self._biases
        return Penalties(ids.astype(np.int32), factors, penalties, biases)
