"""Signs that a sentence which is plainly about a clause still says something else than it does."""

import re
from collections import defaultdict

from gemlet.documents.numerals import HAN, WORDS
from gemlet.documents.qa.figures import facts_in
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.statements import NUMBERING
from gemlet.documents.retrieval.terms import fold

_WORD = "|".join(WORDS)
_NUMBER = rf"\d[\d,]*(?:\.\d+)?\s?[万亿]?|{HAN}|\b(?:{_WORD})(?:[- ](?:{_WORD}))?"
_UNITS = {
    "day": "days?\\b|个?(?:工作|自然)?[日天]",
    "month": "months?\\b|个月",
    "year": "years?\\b|周?年",
    "age": "周?岁",
    "percent": "%|per\\s?cent\\b",
    "times": "times\\b|倍",
    "money": "元|dollars?\\b|pounds?\\b|euros?\\b",
}
_QUANTITY = re.compile(
    rf"""(?P<date>(?:\d{{4}}|[〇零一二三四五六七八九]{{4}})年|(?:{_NUMBER})月(?:{_NUMBER})日)
      | 百分之(?P<share>{_NUMBER}) | [$£€](?P<price>{_NUMBER})
      | (?<![第每])(?P<number>{_NUMBER})\)?[\s-]?(?:(?:business|working|calendar)\s)?
        (?:{"|".join(f"(?P<{unit}>{spelled})" for unit, spelled in _UNITS.items())})""",
    re.VERBOSE,
)
_PHRASE_END = re.compile(r"[,;:。\n]|\.\s")
_NEGATION = re.compile(
    r"\b(?:not|no|never|neither|cannot)\b|n['’]t\b|不(?!动产|可抗力|当得利|足|满|同)|无[须需权效]|禁止"
)
_MODAL = re.compile(r"可以|应当|必须|有权|有效|需要|[得能须应可]")
_SAME_WORDS, _LEAST_TERMS = 0.8, 4


def contradiction(claim: str, clause: str) -> str:
    """A sentence for people, or an empty one if there is no sign."""
    claim, clause = fold(claim), fold(clause)
    given = _quantities(clause)
    for unit, said in _quantities(claim).items():
        # A sentence may add figures from the facts of a case, so one that agrees is enough.
        if unit in given and not set().union(*said.values()) & set().union(*given[unit].values()):
            return f"It gives {', '.join(given[unit])}, not {', '.join(said)}."
    phrases = _phrases(NUMBERING.sub("", clause, count=1))
    for terms, negated in _phrases(claim):
        alike = {other for own, other in phrases if min(shared(terms, own), shared(own, terms)) >= _SAME_WORDS}
        if alike == {not negated}:
            return "It says the opposite."
    return ""


def _quantities(text: str) -> dict[str, dict[str, set[object]]]:
    """By unit: each as it is written, with its values."""
    found: dict[str, dict[str, set[object]]] = defaultdict(dict)
    for match in _QUANTITY.finditer(text):
        if not match["date"]:
            unit = "percent" if match["share"] else "money" if match["price"] else str(match.lastgroup)
            found[unit][match[0]] = facts_in(match["share"] or match["price"] or match["number"])
    return found


def _phrases(text: str) -> list[tuple[set[str], bool]]:
    """The terms of each, and whether it is negated."""
    phrases = []
    for phrase in _PHRASE_END.split(text):
        plain, negations = _NEGATION.subn("，", phrase)
        if len(terms := subject_terms(_MODAL.sub("，", plain))) >= _LEAST_TERMS:
            phrases.append((terms, negations % 2 == 1))
    return phrases
