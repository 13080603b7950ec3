"""Check boxes that are drawn with lines, as Word draws those of its forms."""

from gemlet.documents.readers.pdf.areas import Finder, around, centre, extent, grown, middle
from gemlet.documents.readers.pdf.hidden import lightness
from gemlet.documents.readers.pdf.objects import Contents, Path
from gemlet.documents.readers.pdf.pieces import Piece
from gemlet.documents.readers.pdf.shapes import is_box

_SMALLEST, _LARGEST = 5, 16  # points


def with_check_boxes(contents: Contents, words: list[Piece]) -> list[Piece]:
    """A small square is a check box if it stands alone, with no text in it and a word beside it."""
    small = [path for path in contents.paths if max(path.right - path.left, path.bottom - path.top) < 1.3 * _LARGEST]
    if not (squares := {(round(path.left), round(path.top)): path for path in small if _is_square(path)}.values()):
        return words
    text, drawn, others = Finder(words), Finder(small), Finder(squares)
    before, after = dict[int, Piece](), dict[int, Piece]()  # by the id of a word
    for square in squares:
        side = square.right - square.left
        near = text.within(grown(square, 4 * side, 0))
        gaps = [(max(word.left - square.right, square.left - word.right), word) for word in near]
        if not gaps or any(not _coincide(square, other) for other in others.within(grown(square, 0.3 * side, 0))):
            continue  # a row of squares is for the letters of one value
        gap, label = min(gaps, key=lambda pair: pair[0])
        if gap < -1 or not any(map(str.isalnum, label.text)):
            continue
        marks = [
            path
            for path in drawn.within(grown(square, -0.25 * side, -0.25 * side))
            if not (_coincide(square, path) and is_box(path)) and (path.fill is None or lightness(path.fill) < 200)
        ]
        sign = "☑" if marks and extent(around(marks)) > 0.1 * extent(square) else "☐"
        box = Piece(sign, square.left, label.top, square.right, label.bottom, label.order)
        (before if square.left < label.left else after)[id(label)] = box
    return [piece for word in words for piece in (before.get(id(word)), word, after.get(id(word))) if piece]


def _is_square(path: Path) -> bool:
    """A coloured one is the key of a chart."""
    side = path.right - path.left
    even = _SMALLEST < side < _LARGEST and abs(path.bottom - path.top - side) < 0.6
    return even and (path.fill is None or lightness(path.fill) > 250) and is_box(path)


def _coincide(one: Path, other: Path) -> bool:
    return abs(one.left - other.left) + abs(centre(one) - centre(other)) + abs(middle(one) - middle(other)) < 1.5
