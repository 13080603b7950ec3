"""Words gathered into phrases and lines, and what their text says about their part in a layout."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter

from gemlet.documents.readers.pdf.geometry import CELL_GAP, Grid, Piece, is_raised, level
from gemlet.documents.retrieval.terms import UNSPACED

CURRENCY = "$€£¥￥₹₩₽"
_CLAUSE = r"(?:\d{1,3}|[A-Za-z]|[ivxlc]{1,6}|[IVXLC]{1,6}|[一二三四五六七八九十]{1,3})"
_MARKER = re.compile(
    rf"[^\w\s{CURRENCY}#%]|[o①-⒛]|{_CLAUSE}[.)、．）]|[(（\[]{_CLAUSE}[)）\]]|[A-Z\d]\d?(?:\.\d{{1,2}}){{1,5}}\.?"
    r"|(?i:article|section|clause|§) ?[\dIVX.]{1,8}|第.{1,7}[条條章节節款]"
)
_FIGURE = re.compile(
    rf"(?:[A-Z]{{1,3}} ?(?=[{CURRENCY}\d]))?[\W_]*\d[\d\W_]*(?:[A-Za-z]{{1,2}}|[万亿元]{{1,2}})?\W*"
    r"|[-–—−†‡*#]+|\(?(?i:n/a|n\.a\.|nil)\)?|\(?NA\)?|\(X\)"
)
_CLOSE = re.compile(rf"[-\x02{UNSPACED}，。、；：）]\n(?=[{UNSPACED}（])|\w[-–/\x02]\n|[，。、；：]\n")
_KOREAN = re.compile("[\uac00-\ud7a3]")

_SPACE = 0.25  # in line heights, when it is not stretched


@dataclass(slots=True, eq=False)
class Phrase(Piece):
    """Words with only spaces between them, or the place of a table that is already read."""

    words: list[Piece] = field(default_factory=list)
    grid: Grid | None = None


class Strip:
    """The phrases that lie level with each other, from left to right."""

    __slots__ = ("bottom", "height", "left", "parts", "phrases", "right", "top")

    def __init__(self, phrases: list[Phrase]) -> None:
        self.parts: list[Phrase] | None = None  # kept by `tables.columns.parts`
        main = phrases[0]
        if len(phrases) == 1:
            self.phrases, self.right = phrases, main.right
        else:
            self.phrases = sorted(phrases, key=attrgetter("left"))
            self.right = max(map(attrgetter("right"), phrases))
            main = max(phrases, key=lambda phrase: len(phrase.text))
        self.left, self.top, self.bottom = self.phrases[0].left, main.top, main.bottom
        self.height = max(main.bottom - main.top, 0.01)

    @property
    def words(self) -> list[Piece]:
        return [word for phrase in self.phrases for word in phrase.words]

    @property
    def text(self) -> str:
        return self.phrases[0].text if len(self.phrases) == 1 else spaced(self.words)


def phrase_of(words: list[Piece]) -> Phrase:
    main = words[0]
    if len(words) == 1:
        return Phrase(main.text, main.left, main.top, main.right, main.bottom, main.order, words=words)
    if main.top != words[-1].top or len(main.text) < 3:
        main = max(words, key=lambda word: len(word.text))  # not a bullet or a footnote's mark
    right = max(words[0].right, words[-1].right)
    return Phrase(spaced(words), words[0].left, main.top, right, main.bottom, words[0].order, words=words)


def phrases_of(words: Iterable[Piece]) -> list[Phrase]:
    """A phrase goes on for as long as the word that is stored next lies right after it."""
    runs: list[list[Piece]] = []
    last = None
    for word in words:
        height = word.bottom - word.top
        gap = word.left - last.right if last else -height
        near = last and -height < gap and (gap < CELL_GAP * height or gap < CELL_GAP * last.height)
        if near and last and (word.top == last.top or level(last, word)):
            runs[-1].append(word)
        else:
            runs.append([word])
        last = word
    return list(map(phrase_of, runs))


def strips_of(phrases: Iterable[Phrase]) -> list[Strip]:
    """From top to bottom."""
    phrases = list(phrases)
    if len(phrases) == 1:
        return [Strip(phrases)]
    rows: list[list[Phrase]] = []
    anchor = None  # a short phrase replaces a very tall one, which would draw two lines together
    for phrase in sorted(phrases, key=lambda phrase: phrase.top + phrase.bottom):
        if anchor and _shares_line(anchor, phrase):
            rows[-1].append(phrase)
            anchor = phrase if phrase.height < 0.5 * anchor.height else anchor
        else:
            rows.append([anchor := phrase])
    return list(map(Strip, rows))


def _shares_line(above: Phrase, below: Phrase) -> bool:
    """Text of one size that is half a line lower is centred beside two lines, and belongs to neither."""
    if above.top == below.top:
        return True
    small, large = sorted((above.height, below.height))
    shared = min(above.bottom, below.bottom) - max(above.top, below.top)
    return shared >= (0.65 if small > 0.85 * large else 0.45) * small


def spaced(words: list[Piece]) -> str:
    if len(words) == 1:
        return words[0].text
    parts = [word.text for word in words[:1]]
    for last, word in pairwise(words):
        parts += "^" if word.bottom < last.bottom and is_raised(last, word) else " ", word.text
    return "".join(parts)


def unwrapped(lines: Iterable[str]) -> str:
    """The lines of a cell as one. No space follows a hyphen, or goes into Chinese or Japanese."""
    text = "\n".join(filter(None, lines))
    if "\n" in text and not _KOREAN.search(text):
        text = _CLOSE.sub(lambda found: found[0][:-1], text)
    return text.replace("\n", " ")


def is_marker(text: str) -> bool:
    """Whether it is a bullet or the number of a clause."""
    return len(text) < 17 and bool(_MARKER.fullmatch(text))


def is_figure(text: str) -> bool:
    """Whether it is a number, with any sign or short unit, or what a table puts in place of one."""
    return len(text) < 40 and bool(_FIGURE.fullmatch(text))


def is_wordy(text: str) -> bool:
    sample = text[:40]
    return 2 * sum(map(str.isalpha, sample)) > len(sample)


def is_prose(phrase: Phrase) -> bool:
    text = phrase.text
    long = phrase.right - phrase.left > 7 * (phrase.bottom - phrase.top)
    return long and (text.count(" ") > 1 or max(text, default="") > "\u0e00") and is_wordy(text)


def ends_sentence(text: str) -> bool:
    return text.rstrip("\"'”’)0123456789^").endswith((".", "。", "!", "?", "！", "？", ":", "：", "；"))


def is_justified(words: list[Piece]) -> bool:
    """Whether the wide gaps of a line are all one stretched space."""
    gaps = [word.left - last.right for last, word in pairwise(words) if last.text[-1] not in ".:?!"]
    if len(gaps) < 2 or max(gaps) - min(gaps) > 0.12 * min(gaps):
        return False
    height = words[0].height
    if any(word.left - last.right > 3 * max(gaps) for last, word in pairwise(words)):
        return False  # more than the double space after a sentence
    if min(gaps) < 4 * height and 2 * sum(word.text[0].islower() for word in words) >= len(words):
        return True
    # Cells of different widths are not exactly the same distance apart.
    widths = {round(word.right - word.left) for word in words if word.text.isalpha()}
    return len(gaps) > 2 and len(widths) > 2 and max(gaps) - min(gaps) < 0.03 * height + 0.01 * min(gaps)


@dataclass(slots=True)
class _Line:
    """Phrases that are stored one after another, side by side."""

    label: list[Phrase]  # the number of a clause, if it hangs before the line
    phrases: list[Phrase]

    @property
    def words(self) -> list[Piece]:
        return [word for phrase in self.phrases for word in phrase.words]


def unstretched(phrases: list[Phrase]) -> list[Phrase]:
    """Makes one phrase of each justified line, whose stretched spaces would pass for gaps between cells or columns.

    Its words are widened to leave a usual space. `phrases` are in stored order.
    """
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
            _unstretch(lines[start:end])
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


def _unstretch(lines: list[_Line]) -> None:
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
