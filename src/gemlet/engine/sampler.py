"""From logits to a token: the mask, penalties and biases, then temperature, top-k, top-p and min-p."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Choice, Floats, Ints, Penalties
from gemlet.errors import NumericalError

Ids = NDArray[np.signedinteger]
Mask = NDArray[np.bool_]  # over the vocabulary: the tokens that are allowed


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
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report with each token


class Scores(NamedTuple):
    """Log-probabilities of the model itself, before penalties and temperature."""

    chosen: float
    best: list[tuple[int, float]]


class Want(NamedTuple):
    """What a shortlist must hold: the `top_k` best allowed tokens outside `also`, and the allowed ones of `also`."""

    top_k: int
    also: Ints
    allowed: Mask | None = None


class Logits(NamedTuple):
    values: Floats
    ids: Ids | None = None  # None if `values` is the whole vocabulary
    ranked: bool = False  # they are the best allowed tokens, in order and after penalties


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NumericalError("The model computed logits that are NaN or infinite; its weights are probably damaged.")


def best_of(logits: Logits, count: int) -> tuple[Ids, Floats]:
    """The `count` greatest, in order. The lower id wins a tie, so a shortlist and the whole head agree."""
    values, ids, ranked = logits
    if ranked and ids is not None:
        check_finite(values)
        return ids[:count], values[:count]
    if len(values) % 64 == 0 and len(values) >= 256 * count:
        # The best values lie in the columns with the best maxima, so one vectorised pass rules out most of them.
        peaks = values.reshape(64, -1).max(axis=0)
        check_finite(peaks)
        floor = np.partition(peaks, -count)[-count]
        places = (np.flatnonzero(peaks >= floor) + len(peaks) * np.arange(64)[:, None]).ravel()
        places = places[values[places] >= floor]
    else:
        check_finite(values)
        count = min(count, len(values))
        places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    found, values = places if ids is None else ids[places], values[places]
    order = np.lexsort((found, -values))[:count]
    return found[order], values[order]


def scores_of(logits: Logits, token: int, alternatives: int) -> Scores:
    """`logits` are those of the whole vocabulary."""
    ids, values = best_of(logits, alternatives or 1)
    total = float(values[0]) + float(np.log(np.exp(logits.values - values[0]).sum(dtype=np.float64)))
    best = [(int(other), float(value) - total) for other, value in zip(ids, values, strict=True)]
    return Scores(float(logits.values[token]) - total, best[:alternatives])


class Sampler:
    """Draws one random number for each token, so a reply does not depend on drafts or on the rest of a batch."""

    def __init__(self, sampling: Sampling, prompt: Ids) -> None:
        self._sampling = sampling
        self._random = random.Random(sampling.seed)
        self._penalises = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._in_prompt = np.unique(prompt[prompt >= 0]) if sampling.repetition_penalty != 1 else prompt[:0]
        self._in_reply: Counter[int] = Counter()
        self._biased = np.fromiter(sampling.logit_bias, np.int64)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)

    @property
    def _needed(self) -> int:
        """How many of the best tokens can decide the next one; 0 if it takes every logit."""
        if self._sampling.logprobs is not None:
            return 0
        return self._sampling.top_k if self._sampling.temperature else 1

    def want(self, drafts: list[int]) -> Want | None:
        """What suffices for the next token and for those after any of `drafts`; None if it takes every logit."""
        if not (top_k := self._needed):
            return None
        also = np.union1d(self._penalised(), [*drafts, *self._biased]) if self._penalises else np.sort(self._biased)
        return Want(top_k, np.array(also, np.int32))

    def choice(self, accepted: list[int], allowed: Mask | None) -> Choice | None:
        """For a back end that ranks tokens itself: what decides the token after the drafts `accepted`."""
        sampling = self._sampling
        if not (top_k := self._needed):
            return None
        if not (self._penalises or sampling.logit_bias):
            return Choice(top_k, allowed)
        in_reply = self._in_reply + Counter(accepted)
        said, counts = np.fromiter(in_reply, np.int64), np.fromiter(in_reply.values(), np.float32)
        seen = np.union1d(self._in_prompt, said)
        ids = np.union1d(seen, self._biased)
        factors, (penalties, biases) = np.ones(len(ids), np.float32), np.zeros((2, len(ids)), np.float32)
        factors[ids.searchsorted(seen)] = sampling.repetition_penalty
        penalties[ids.searchsorted(said)] = sampling.presence_penalty + sampling.frequency_penalty * counts
        biases[ids.searchsorted(self._biased)] = self._biases
        return Choice(top_k, allowed, Penalties(ids.astype(np.int32), factors, penalties, biases))

    def choose(self, logits: Logits, allowed: Mask | None = None) -> int:
        sampling = self._sampling
        if allowed is not None and logits.ids is None:  # a shortlist holds only allowed tokens
            places = np.flatnonzero(allowed)
            logits = Logits(logits.values[places], places)
        if (self._penalises or sampling.logit_bias) and not logits.ranked:
            logits = self._penalise(logits)
        if not sampling.temperature:
            return int(best_of(logits, 1)[0][0])
        ids, weights = self._candidates(logits)
        totals = weights.cumsum()
        return int(ids[min(int(totals.searchsorted(self._random.random() * totals[-1], "right")), len(ids) - 1)])

    def skip(self) -> None:
        """In place of `choose`, for a token that is forced."""
        self._random.random()

    def note(self, token: int) -> None:
        self._in_reply[token] += 1

    def scores(self, logits: Logits, token: int) -> Scores | None:
        return None if (count := self._sampling.logprobs) is None else scores_of(logits, token, count)

    def _candidates(self, logits: Logits) -> tuple[Ids, NDArray[np.float64]]:
        sampling = self._sampling

        def weigh(values: Floats) -> NDArray[np.float64]:
            with np.errstate(over="ignore"):
                weights: NDArray[np.float64] = np.exp((values.astype(np.float64) - values.max()) / sampling.temperature)
            return weights

        if sampling.top_k:
            ids, values = best_of(logits, sampling.top_k)
            weights = weigh(values)
            total = weights.sum()
        else:
            check_finite(logits.values)
            weights = weigh(logits.values)
            total = weights.sum()
            # All the tokens below this weight together hold less than top-p leaves out, so they need no sorting.
            floor = max(sampling.min_p, (1 - sampling.top_p) * total / len(weights))
            ids = np.flatnonzero(weights >= min(floor, 1))
            if sampling.top_p < 1:
                ids = ids[np.argsort(-weights[ids], kind="stable")]
            ids, weights = ids if logits.ids is None else logits.ids[ids], weights[ids]
        kept = weights >= sampling.min_p  # the best token weighs 1
        if sampling.top_p < 1:
            kept &= weights.cumsum() - weights < sampling.top_p * total
        return ids[kept], weights[kept]

    def _penalised(self) -> Ids:
        return np.union1d(self._in_prompt, np.fromiter(self._in_reply, np.int64))

    def _penalise(self, logits: Logits) -> Logits:
        sampling, values = self._sampling, logits.values.copy()
        order = None if logits.ids is None else logits.ids.argsort(kind="stable")

        def places(tokens: Ids) -> tuple[Ids, Mask | slice]:
            """Where those of `tokens` are that a mask has left in the list, and which they are."""
            if logits.ids is None or order is None:
                return tokens, slice(None)
            nearest = order[np.minimum(logits.ids.searchsorted(tokens, sorter=order), len(order) - 1)]
            listed = logits.ids[nearest] == tokens
            return nearest[listed], listed

        (seen, _), factor = places(self._penalised()), sampling.repetition_penalty
        values[seen] = np.where(values[seen] > 0, values[seen] / factor, values[seen] * factor)
        counts = np.fromiter(self._in_reply.values(), np.float32)
        said, listed = places(np.fromiter(self._in_reply, np.int64))
        values[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts[listed]
        biased, listed = places(self._biased)
        values[biased] += self._biases[listed]
        return Logits(values, logits.ids)
