"""Signs that two texts which are plainly about the same thing still say something else."""

import re
from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal

from gemlet.documents.numerals import HAN, SCALES, WORDS
from gemlet.documents.qa.figures import figures_in
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.statements import NUMBERING
from gemlet.documents.retrieval.terms import fold, terms

_WORD = "|".join(WORDS)
_NUMBER = rf"\d[\d,]*(?:\.\d+)?(?:\s?(?:{'|'.join(SCALES)}))?|{HAN}|\b(?:{_WORD})(?:[-\s](?:{_WORD}))?"
# The spellings of each unit, after a number and before one; what it measures; and how many of which unit it is.
_UNITS = [
    (r"hours?\b|个?小时", "", "time", "hour", 1),
    (r"days?\b|个?(?:工作|自然)?[日天]", "", "time", "hour", 24),
    (r"weeks?\b|个?星期|周(?![岁年])", "", "time", "hour", 168),
    (r"months?\b|个月", "", "time", "month", 1),
    (r"years?\s(?:old|of\sage)|周?岁", "", "age", "", 1),
    (r"years?\b|周?年", "", "time", "month", 12),
    (r"%|per\s?cent\b", "百分之", "share", "", 10),
    (r"‰", "千分之", "share", "", 1),
    (r"times\b|倍", "", "multiple", "", 1),
    (r"dollars?\b|usd\b|美元", r"\$|usd\s?", "money", "dollar", 1),
    (r"euros?\b|欧元", r"€|eur\s?", "money", "euro", 1),
    (r"pounds?\b|英镑", r"£|gbp\s?", "money", "pound", 1),
    (r"yuan\b|元", r"¥|rmb\s?|cny\s?", "money", "yuan", 1),
]
_AFTER = "|".join(f"(?P<after{at}>{unit[0]})" for at, unit in enumerate(_UNITS))
_BEFORE = "|".join(f"(?P<before{at}>{unit[1]})" for at, unit in enumerate(_UNITS) if unit[1])
_QUANTITY = re.compile(
    rf"""(?P<date>(?:\d{{4}}|[〇零一二三四五六七八九]{{4}})年|(?:{_NUMBER})月(?:{_NUMBER})日)
      | (?:{_BEFORE})(?P<following>{_NUMBER})
      | (?<![第每])(?P<leading>{_NUMBER})\)?[\s-]?(?:(?:business|working|calendar)\s)?(?:{_AFTER})""",
    re.VERBOSE,
)
_PHRASE_END = re.compile(r"[,;:。\n]|\.\s")
_NEGATION = re.compile(
    r"""\b(?:not|no|non|never|neither|cannot|bans?|bars?|forbids?|prohibits?)\b | n['’]t\b
      | 不(?!动产|可抗力|当得利|足|满|同) | 无[须需权效] | 禁止""",
    re.VERBOSE,
)
_MODAL = re.compile(r"\b(?:allows?|permits?|lets?|requires?)\b|可以|应当|必须|有权|有效|需要|允许|[得能须应可]")
_SAME_WORDS, _LEAST_TERMS = 0.8, 3
# A party, and what it must or may do.
_DUTY = re.compile(
    r"""\b(?P<party>[A-Z][a-z]+)\s+(?:shall|must|may|will|can|has\sto|is\sto|to)\s+(?:not\s+)?
        (?P<verb>[a-z]+(?:\s+\w+){0,2})
      | (?P<side>[甲乙丙]方|出租人|承租人|出卖人|买受人)(?:应当|可以|必须|有权|不得|[应须可])
        (?P<act>[\u4e00-\u9fff]{2,6})""",
    re.VERBOSE,
)


def contradiction(claim: str, clause: str, is_known: Callable[[str], bool] = lambda party: True) -> str:
    """A sentence for people, or an empty one if there is no sign. `is_known` says if the document has such a party."""
    if reason := other_quantity(claim, clause):
        return reason
    phrases = _phrases(NUMBERING.sub("", clause, count=1))
    for said, negated in _phrases(claim):
        alike = {other for own, other in phrases if min(shared(said, own), shared(own, said)) >= _SAME_WORDS}
        if alike == {not negated}:
            return "It says the opposite."
    duties = _duties(clause)
    for party, act in _duties(claim):
        bound = {other for other, own in duties if own == act}
        if bound and party not in bound and is_known(party):
            return f"It says that of {' and '.join(sorted(bound))}, not of {party}."
    return ""


def other_quantity(claim: str, clause: str) -> str:
    given = _quantities(clause)
    for measure, said in _quantities(claim).items():
        # A sentence may add figures from the facts of a case, so one that agrees is enough.
        if measure in given and not {*said.values()} & {*given[measure].values()}:
            return f"It gives {', '.join(given[measure])}, not {', '.join(said)}."
    return ""


def is_negated(text: str) -> bool:
    return len(_NEGATION.findall(fold(text))) % 2 == 1


def _quantities(text: str) -> dict[str, dict[str, tuple[Decimal, str]]]:
    """By what they measure: each as it is written, with its amount and unit."""
    found: dict[str, dict[str, tuple[Decimal, str]]] = defaultdict(dict)
    for match in _QUANTITY.finditer(fold(text)):
        for at, (_, before, measure, unit, size) in enumerate(_UNITS):
            if match[f"after{at}"] or (before and match[f"before{at}"]):
                number = match["leading"] or match["following"]
                readings = figures_in(number + (" days" if number.isascii() else "天")).values()  # words need a unit
                for amount in (one for values in readings for one in values if isinstance(one, Decimal | int)):
                    found[measure][match[0]] = Decimal(amount) * size, unit
    return found


def _phrases(text: str) -> list[tuple[set[str], bool]]:
    """The terms of each, and whether it is negated."""
    phrases = []
    for phrase in _PHRASE_END.split(fold(text)):
        if len(own := subject_terms(_MODAL.sub("，", _NEGATION.sub("，", phrase)))) >= _LEAST_TERMS + (
            not phrase.isascii()
        ):
            phrases.append((own, is_negated(phrase)))
    return phrases


def _duties(text: str) -> list[tuple[str, list[str]]]:
    found = ((one["party"] or one["side"], terms(one["verb"] or one["act"])) for one in _DUTY.finditer(text))
    return [(party, act) for party, act in found if party != "Party"]
