"""The lines of a justified paragraph, whose stretched spaces would pass for the gaps between cells or columns."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from gemlet.documents.readers.pdf.phrases import Phrase, is_marker, phrase_of
from gemlet.documents.readers.pdf.pieces import Piece

_SPACE = 0.25  # in line heights, when it is not stretched


@dataclass(slots=True)
class _Line:
    """Phrases that are stored one after another, side by side."""

    label: list[Phrase]  # the number of a clause, if it hangs before the line
    phrases: list[Phrase]

    @property
    def words(self) -> list[Piece]:
        return [word for phrase in self.phrases for word in phrase.words]


def unstretched(phrases: list[Phrase]) -> list[Phrase]:
    """Each such line as one phrase, with its words widened to leave a usual space. `phrases` are in stored order."""
    lines: list[_Line] = []
    last = None
    for phrase in phrases:
        if not (last and abs(phrase.top - last.top) < 0.3 * last.height and phrase.left > last.right):
            lines.append(_Line([], []))
        elif not lines[-1].label and len(lines[-1].phrases) == 1 and is_marker(last.text):
            lines[-1] = _Line([last], [])
        lines[-1].phrases.append(last := phrase)
    start = 0
    for end, (line, below) in enumerate(pairwise([*lines, None])):
        if not (line and below and _wraps(line, below)):
            _mend(lines[start:end])
            start = end + 1
    return [phrase for line in lines for phrase in line.label + line.phrases]


def _wraps(line: _Line, below: _Line) -> bool:
    """Whether its spaces are all alike, and were stretched for want of room for the first word `below`."""
    first, following = line.phrases[0], below.phrases[0].words[0]
    height = first.height
    if below.label or not 0.5 * height < following.top - first.top < 2.3 * height:
        return False
    if not -4 * height < following.left - first.left < 4 * height:
        return False
    if len(line.phrases) == 1:
        return True
    gaps = [word.left - last.right for last, word in pairwise(line.words)]
    spare = sum(gaps) - len(gaps) * 1.3 * _SPACE * height
    return max(gaps) - min(gaps) < 0.06 * height and spare < following.right - following.left + 0.5 * height


def _mend(lines: list[_Line]) -> None:
    """Of lines that wrap. Two words to a line may as well be labels with their values on the right."""
    if all(len(line.phrases) == 1 for line in lines):
        return
    words = [word for line in lines for word in line.words]
    lower = sum(word.text[0].islower() for word in words)
    if 3 * lower < len(words) or (len(words) <= 2 * len(lines) and lower < max(len(words), 4)):
        return
    edges = Counter(round(line.phrases[-1].right) for line in lines)
    for line in lines:
        edge = round(line.phrases[-1].right)
        flush = len(lines) == 1 or edges[edge - 1] + edges[edge] + edges[edge + 1] > 1
        if flush and len(line.phrases) > 1:
            widened = [replace(word, right=after.left - _SPACE * word.height) for word, after in pairwise(line.words)]
            line.phrases = [phrase_of([*widened, line.words[-1]])]
