"""The ordinary checks and clauses of background.txt, against which a model and a user's checks are measured."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from gemlet.documents.qa.questions import Language


class Case(NamedTuple):
    description: str
    meeting: str  # a clause that meets it
    missing: str  # one on a nearby subject that does not


@cache
def cases(language: Language) -> list[Case]:
    _, *blocks = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").strip().split("\n\n")
    first = 3 if language == "zh" else 0
    return [Case(*block.split("\n")[first : first + 3]) for block in blocks]
