"""Turns the signals of evidence into one score, whose scale is fitted to each model, embedder and pair of languages.

Each question of calibration.txt is scored against its own sentence, and against the likeliest other one of its text.
The line between evidence and none is then drawn halfway between the two.
"""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.api import Model
from gemlet.documents.qa.questions import Language, subject_terms
from gemlet.documents.qa.signals import Signals, shared
from gemlet.documents.retrieval.corpus import OnProgress
from gemlet.formats.fingerprint import fingerprint
from gemlet.storage import home, private_folder, write_atomically

VERSION = 1  # of the stored signals, and of the way in which they are measured

# These hold for every model, since each signal is first counted in its own standard deviations. They were chosen on
# other articles than those that `benchmarks/abstention.py` reports on.
_WEIGHTS = (1.0, 0.5, 1.0)  # of the surprise explained, the cosine and the shared words
_LENIENCE = 0.25  # by which a sentence that has some of the question's words may fall short
_ALONE = 1.0  # by which the model's likelihood must excel when no other signal confirms it
_FEW_WORDS = 0.34  # of a question's, that a paraphrase shares
_LEAST_GAP = 0.3  # between right and wrong sentences; a signal with less tells nothing, and is left out
_LEAST_DEVIATION = 0.02
_PER_TEXT = 4  # sentences

_measured: dict[str, list[float]] = {}


class Scale(NamedTuple):
    """Gives 0 halfway between right and wrong sentences, and counts in their standard deviations from there."""

    weights: tuple[float, ...]
    bias: float

    @classmethod
    def fit(cls, right: NDArray[np.float64], wrong: NDArray[np.float64]) -> "Scale":
        """From `[cases, signals]`. If no signal tells them apart, nothing will count as evidence."""
        deviations = np.maximum(np.sqrt((right.var(axis=0) + wrong.var(axis=0)) / 2), _LEAST_DEVIATION)
        telling = (right.mean(axis=0) - wrong.mean(axis=0)) / deviations > _LEAST_GAP
        if not telling.any():
            return cls((0.0,) * len(telling), -math.inf)
        weights = _WEIGHTS[: len(telling)] * telling / deviations
        high, low = (right * weights).sum(axis=1), (wrong * weights).sum(axis=1)
        deviation = max(math.sqrt((high.var() + low.var()) / 2), _LEAST_DEVIATION)
        return cls(tuple((weights / deviation).tolist()), float(-(high.mean() + low.mean()) / 2 / deviation))

    def score(self, *signals: float) -> float:
        return self.bias + sum(weight * signal for weight, signal in zip(self.weights, signals, strict=True))


class Calibration(NamedTuple):
    with_words: Scale
    without_words: Scale  # a paraphrase or a translation may share none, and that must not count against it
    # Within one language, likelihoods and cosines both fall with the shared words, so a paraphrase is held against
    # others that share few. Only the cosine tells those apart.
    paraphrase: Scale | None = None

    def support(self, explained: float, cosine: float, words: float, reworded: bool = False) -> float:
        """From 0 to 1. `reworded` means that the sentence's whole passage has none of the question's words."""
        score = self.without_words.score(explained, cosine) - (0 if self.without_words.weights[-1] else _ALONE)
        if words and self.with_words.weights[-1]:
            score = max(score, self.with_words.score(explained, cosine, words) + _LENIENCE)
        if reworded and self.paraphrase:
            score = max(score, self.paraphrase.score(cosine))
        return 0.5 + 0.5 * math.tanh(score)


def folder() -> Path:
    return home() / "calibrations"


def calibrate(signals: Signals, asked: Language, written: Language, on_progress: OnProgress | None) -> Calibration:
    """Measured on first use, and stored."""
    pairs, model = _pairs(asked, written), signals.model

    def measure_model() -> list[float]:
        found = []
        for question, sentence in pairs:
            found.append(signals.explained(question, sentence))
            if on_progress:
                on_progress("calibration", len(found), len(pairs))
        return found

    explained = stored(identity_of(model), pairs, measure_model)
    words = [shared(subject_terms(question), subject_terms(sentence)) for question, sentence in pairs]
    cases = np.array([explained, _cosines(signals, pairs), words]).T
    right, wrong = cases[::2], cases[1::2]
    paraphrase = Scale.fit(*(one[one[:, 2] <= _FEW_WORDS, 1:2] for one in (right, wrong))) if asked == written else None
    return Calibration(Scale.fit(right, wrong), Scale.fit(right[:, :2], wrong[:, :2]), paraphrase)


def cosine_range(signals: Signals, asked: Language, written: Language) -> tuple[float, float]:
    """A question's mean cosine with the nearest sentence of an unrelated text, and with an answer in other words."""
    right = _pairs(asked, written)[::2]
    reworded = [shared(*map(subject_terms, pair)) <= _FEW_WORDS for pair in _pairs(asked, asked)[::2]]
    # Each question's own sentence, and then those of the next text.
    others = [right[at - at % _PER_TEXT + _PER_TEXT - len(right) :][:_PER_TEXT] for at in range(len(right))]
    pairs = [(own[0], sentence) for own, text in zip(right, others, strict=True) for _, sentence in (own, *text)]
    cosines = np.reshape(_cosines(signals, pairs), (len(right), -1))
    return float(cosines[:, 1:].max(axis=1).mean()), float(cosines[reworded, 0].mean())


def _cosines(signals: Signals, pairs: Sequence[tuple[str, str]]) -> list[float]:
    if not signals.embedder:
        return [0.0] * len(pairs)
    return stored(signals.embedder.fingerprint, pairs, lambda: [signals.cosines(one, [text])[0] for one, text in pairs])


@cache
def _pairs(asked: Language, written: Language) -> list[tuple[str, str]]:
    """Each question with its own sentence, and then with the other one that has most of its words."""
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    pairs = []
    for block in "\n".join(line for line in lines if not line.startswith("#")).strip().split("\n\n"):
        items = block.split("\n")
        sentences, questions = items[2 * (written == "zh") :: 4], items[1 + 2 * (asked == "zh") :: 4]
        for at, question in enumerate(questions):
            # Measured in the question's language, so that the same sentence is the rival across languages too.
            alike = [shared(subject_terms(question), subject_terms(one)) for one in items[2 * (asked == "zh") :: 4]]
            rival = max([*range(at + 1, len(sentences)), *range(at)], key=alike.__getitem__)
            pairs += [(question, sentences[at]), (question, sentences[rival])]
    return pairs


def identity_of(model: Model) -> object:
    return fingerprint(model.checkpoint), model.adapter and model.adapter.fingerprint


def stored(identity: object, pairs: Sequence[object], measure: Callable[[], list[float]]) -> list[float]:
    """The file holds nothing of the user's. One that is damaged or of another version is measured again."""
    path = folder() / f"{hashlib.sha256(json.dumps([identity, pairs]).encode()).hexdigest()[:32]}.json"
    if path.name not in _measured:
        if (values := read_signals(path)) is None or len(values) != len(pairs):
            values = measure()
            with suppress(OSError):
                private_folder(path.parent)
                write_atomically(path, json.dumps({"version": VERSION, "signals": values}).encode())
        _measured[path.name] = values
    return _measured[path.name]


def read_signals(path: Path) -> list[float] | None:
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"version": version, "signals": list(values)} if version == VERSION:
                if all(isinstance(value, float) and abs(value) < 1e6 for value in values):
                    return values
    return None
