"""The whole numbers of items in nested lists, where the clause 12.6 shows only "6.".

Word and HTML leave no indents in the text, and a passage loses that of its first line. So the nesting is found by a
beam search for the reading in which the numbers count up with the fewest surprises.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Forms of numbers, beside a list's own signs. The first two are whole already: "Article 12" and "12.6".
NAMED, DOTTED, PLAIN = "named", "dotted", "plain"

_BEAM = 6
_DEEPEST = 5
# What a reading pays for each surprise.
_RETURN, _OTHER_SHAPE, _NESTING, _RESTART, _OTHER_INDENT, _GAP, _STRAY = 0.1, 0.3, 0.6, 2.5, 3.0, 3.5, 4.0


class Item(NamedTuple):
    number: str
    form: str
    indent: int | None  # None if it is not known
    short: bool  # like a heading


_Levels = tuple[Item, ...]  # the latest item at each depth
_Trail = tuple[str, "_Trail"] | None  # whole numbers, the last first


def whole_numbers(items: Sequence[Item | None]) -> list[str]:
    """None stands for a heading between lists. That, and a number that belongs to no list, get ""."""
    beam: dict[_Levels, tuple[float, _Trail]] = {(): (0.0, None)}
    for before, item in zip([None, *items], items, strict=False):
        following: dict[_Levels, tuple[float, _Trail]] = {}
        for levels, (paid, trail) in beam.items():
            for cost, after in _readings(levels, item, before is None) if item else [(0.0, None)]:
                state = after or levels
                if state not in following or paid + cost < following[state][0]:
                    following[state] = paid + cost, (".".join(level.number for level in after or ()), trail)
        best = sorted(following.items(), key=lambda entry: entry[1][0])[:_BEAM]
        beam = {state: kept for state, kept in best if kept[0] <= best[0][1][0] + _STRAY}
    numbers, trail = [], next(iter(beam.values()))[1]
    while trail:
        number, trail = trail
        numbers.append(number)
    return numbers[::-1]


def _readings(levels: _Levels, item: Item, fresh: bool) -> Iterator[tuple[float, _Levels | None]]:
    """The cost of each place that `item` could have, and the levels that it leaves. `fresh` is after a heading."""
    if item.form in (NAMED, DOTTED):
        first, *rest = item.number.split(".")
        # After 9.4, the next "10." is of the list that 9 was in.
        top = Item(first, item.form, None, True)
        if item.form == DOTTED and levels and levels[0].number == first:
            top = levels[0]
        yield 0.0, (top, *(Item(number, NAMED, None, True) for number in rest))
        return
    number = int(item.number)
    for depth, level in enumerate(levels):
        if level.form in (item.form, DOTTED) and number > int(level.number):
            known = item.indent is not None and level.indent is not None
            cost = _RETURN * (depth < len(levels) - 1) + _OTHER_SHAPE * (item.short != level.short)
            cost += _OTHER_INDENT * (known and item.indent != level.indent) + _GAP * (number > int(level.number) + 1)
            if item.form != PLAIN or number == int(level.number) + 1:
                yield cost, (*levels[:depth], item._replace(indent=level.indent) if item.indent is None else item)
    if number == 1:
        yield (0.0 if fresh else _RESTART), (item,)
        if 0 < len(levels) < _DEEPEST:
            outer = levels[-1]
            indented = item.indent is not None and outer.indent is not None and item.indent > outer.indent
            yield (0.0 if indented else _NESTING * len(levels)) + _RETURN * fresh, (*levels, item)
    elif item.form != PLAIN:
        yield _GAP + _RETURN, (item,)
    yield _STRAY, None
