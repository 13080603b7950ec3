"""The model's own yes or no on whether a text says something, trusted as far as the model has earned it.

It is first asked about the cases in background.txt. Its answers then count by how well they told those apart, so those
of a model that is too small for the job, or does not know the language, count for nothing and are not asked for.
"""

from collections.abc import Sequence
from functools import cache
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from gemlet.api import Model
from gemlet.documents.qa import background
from gemlet.documents.qa.calibration import identity_of, stored
from gemlet.documents.qa.prompts import OnProgress, yes_or_no_prompt
from gemlet.documents.qa.questions import Language
from gemlet.engine.branches import Branch

_LEAST_GAP = 1.2  # between its answers to right and wrong cases, in their standard deviations
_MOST_ODDS = 5.0  # of either sign, since no model is as sure as it sounds
_LEANING = 0.75  # the share of its answer about a blank text that is taken for a leaning towards one answer
_BLANK = {"en": "The headings in this document are for reference only.", "zh": "本文件中的标题仅供参考。"}


class _Scale(NamedTuple):
    even: float
    odds: float  # 0 if the model's answers tell nothing


class Judge:
    """For one scan or verification, since it remembers the descriptions that it was given."""

    def __init__(self, model: Model, on_progress: OnProgress | None) -> None:
        self._model, self._on_progress = model, on_progress
        self._scale = cache(self._scale)  # type: ignore[method-assign]
        self._leaning = cache(self._leaning)  # type: ignore[method-assign]

    def knows(self, language: Language) -> bool:
        return self._scale(language).odds > 0

    def log_odds(self, text: str, descriptions: Sequence[str], language: Language) -> list[float]:
        """For each description, that `text` meets it. The text is read once for all of them."""
        even, odds = self._scale(language)
        return [
            float(np.clip(odds * (one - even), -_MOST_ODDS, _MOST_ODDS))
            for one in self._answers(text, descriptions, language)
        ]

    def _scale(self, language: Language) -> _Scale:
        cases = background.cases(language)

        def measure() -> list[float]:
            found = []
            for done, (description, *clauses) in enumerate(cases, 1):
                found += [self._answers(clause, [description], language)[0] for clause in clauses]
                if self._on_progress:
                    self._on_progress("calibration", done, len(cases))
            return found

        if not self._model.is_chat:
            return _Scale(0.0, 0.0)
        pairs = [yes_or_no_prompt(clause, case.description) for case in cases for clause in case[1:]]
        right, wrong = np.reshape(stored(identity_of(self._model), pairs, measure), (-1, 2)).T
        gap, variance = right.mean() - wrong.mean(), max((right.var() + wrong.var()) / 2, 1e-4)
        return _Scale((right.mean() + wrong.mean()) / 2, gap / variance if gap > _LEAST_GAP * variance**0.5 else 0.0)

    def _answers(self, text: str, descriptions: Sequence[str], language: Language) -> list[float]:
        leanings = [self._leaning(description, language) for description in descriptions]
        return [one - leaning for one, leaning in zip(self._ask(text, descriptions), leanings, strict=True)]

    def _leaning(self, description: str, language: Language) -> float:
        return _LEANING * self._ask(_BLANK[language], [description])[0]

    def _ask(self, text: str, descriptions: Sequence[str]) -> list[float]:
        """How much likelier a yes is than a no, in nats."""
        model = self._model
        prompts = [model.prompt_ids(yes_or_no_prompt(text, description)) for description in descriptions]
        shared = len(commonprefix([prompt[:-1] for prompt in prompts]))  # noqa: RUF071 (they are tokens, not paths)
        yes, no = (model.tokenize(word)[0] for word in ("Yes", "No"))
        logits = model.branch_logits(prompts[0][:shared], [Branch(prompt[shared:]) for prompt in prompts])
        return [float(row[yes] - row[no]) for (row,) in logits]
