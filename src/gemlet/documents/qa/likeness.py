"""How like a check a sentence is, by its meaning and its words.

To an embedder all clauses look alike, so a plain cosine with a check's description tells little. Each check instead
gets the direction that best separates its description and examples from ordinary clauses, by ridge regression. A
sentence's likeness is its cosine with that direction, seen from the middle of the ordinary clauses.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.api import Embedder
from gemlet.documents.qa import background
from gemlet.documents.qa.checklists import Check
from gemlet.documents.qa.questions import Language, language_of, subject_terms

Floats = NDArray[np.float64]

# These were chosen on other contracts than those that `benchmarks/scan.py` reports on.
_WORD_WEIGHT = 0.5  # beside vectors whose ordinary clauses lie 1 from their middle
_WORD_SLOTS = 4096
_RIDGE = 1.0
_MAY_MEET = 3  # the background's texts that are nearest a check may well meet it, so they are left out
_EVEN = 0.23  # the likeness at which a sentence is as likely to meet a check as not
_EVEN_BY_WORDS = 0.15
_ODDS, _ODDS_WITH_EXAMPLES = 16.0, 30.0  # log-odds for each unit of likeness

_kept: dict[tuple[str, Language], Floats] = {}  # the background's vectors, by embedder


class _Direction(NamedTuple):
    middle: Floats
    towards: Floats
    odds: float


class Likeness:
    """A check's scores do not depend on the other checks. `tick` is called during long work, and may raise."""

    def __init__(self, checks: Sequence[Check], embedder: Embedder | None, tick: Callable[[], object]) -> None:
        self._checks, self._embedder, self._tick = checks, embedder, tick
        self._even = _EVEN if embedder else _EVEN_BY_WORDS
        self._fitted: dict[Language, tuple[float, list[_Direction]]] = {}
        texts = list(dict.fromkeys(text for check in checks for text in (*_meeting(check), *check.counterexamples)))
        self._own = dict(zip(texts, self._embed(texts), strict=True))

    def log_odds(self, sentences: Sequence[str], language: Language) -> Floats:
        """`[sentences, checks]`: that each meets each."""
        if language not in self._fitted:
            self._fitted[language] = self._fit(language)
        spread, directions = self._fitted[language]
        features, columns = _features(sentences, self._embed(sentences), spread), []
        for middle, towards, odds in directions:
            centred = features - middle
            # Not `@`: a BLAS might wake threads of its own, which would fight the back end's.
            columns.append(odds * (np.einsum("sf,f->s", centred, towards) / _lengths(centred) - self._even))
        return np.array(columns).T

    def _fit(self, language: Language) -> tuple[float, list[_Direction]]:
        vectors = {
            one: self._background(one) for one in {language, *(language_of(c.description) for c in self._checks)}
        }
        count = len(background.cases(language))
        spread = float(np.sqrt(vectors[language][count:].var(axis=0).sum())) or 1.0
        directions = []
        for check in self._checks:
            # A check in another language than the document's must not stand out for its language alone.
            languages = dict.fromkeys([language, language_of(check.description)])
            ordinary = np.concatenate([_features(_background_texts(one), vectors[one], spread) for one in languages])
            meeting, missing = (
                _features(
                    texts,
                    np.array([self._own[text] for text in texts]).reshape(len(texts), vectors[language].shape[1]),
                    spread,
                )
                for texts in (_meeting(check), check.counterexamples)
            )
            middle, towards = _separate(meeting, missing, ordinary, _MAY_MEET * len(languages))
            directions.append(_Direction(middle, towards, _ODDS_WITH_EXAMPLES if check.examples else _ODDS))
        return spread, directions

    def _background(self, language: Language) -> Floats:
        key = self._embedder.fingerprint if self._embedder else "", language
        if key not in _kept:
            _kept[key] = self._embed(_background_texts(language))
        return _kept[key]

    def _embed(self, texts: Sequence[str]) -> Floats:
        if not self._embedder:
            return np.zeros((len(texts), 0))
        kind = "STS" if "STS" in self._embedder.prompts else "document"  # a check and a clause are of one kind
        return self._embedder.embed(texts, kind, on_progress=lambda *_: self._tick()).astype(np.float64)


def _separate(meeting: Floats, missing: Floats, ordinary: Floats, doubtful: int) -> tuple[Floats, Floats]:
    middle = ordinary.mean(axis=0)
    nearest_first = np.argsort(-np.einsum("sf,f->s", ordinary - middle, meeting.mean(axis=0) - middle), kind="stable")
    others = np.concatenate([ordinary[nearest_first[doubtful:]], missing])
    middle = others.mean(axis=0)
    centred = np.concatenate([meeting, others]) - middle
    used = centred[:, centred.any(axis=0)]  # most slots for words are empty
    products = np.einsum("af,bf->ab", used, used)
    ridge = _RIDGE * products.diagonal().mean() * np.eye(len(products))
    shares = np.linalg.solve(products + ridge, np.arange(len(products)) < len(meeting))
    towards = np.einsum("s,sf->f", shares, centred)
    return middle, towards / _lengths(towards)


def _meeting(check: Check) -> list[str]:
    described = check.description if check.description in check.name else f"{check.name}: {check.description}"
    return [described, *check.examples]


def _background_texts(language: Language) -> list[str]:
    """The checks, and then the clauses."""
    return [text for column in zip(*background.cases(language), strict=True) for text in column]


def _features(texts: Sequence[str], vectors: Floats, spread: float) -> Floats:
    words = np.zeros((len(texts), _WORD_SLOTS))
    for row, text in zip(words, texts, strict=True):
        row[[zlib.crc32(term.encode(errors="replace")) % _WORD_SLOTS for term in subject_terms(text)]] = 1
    return np.concatenate([vectors / spread, _WORD_WEIGHT * words / _lengths(words)[:, None]], axis=1)


def _lengths(vectors: Floats) -> Floats:
    return np.maximum(np.sqrt(np.einsum("...f,...f->...", vectors, vectors)), 1e-9)  # type: ignore[no-any-return]
