"""Charts as self-contained SVG, written by hand so that no plotting library is needed."""

import math
import re
from collections.abc import Mapping, Sequence
from html import escape

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_LETTER = 7  # roughly the pixels that a letter takes


def line_chart(series: Mapping[str, Sequence[tuple[float, float]]], title: str, x_label: str, y_label: str) -> str:
    """One line of (x, y) points for each name. Points that are not finite are left out."""
    lines = {name: [p for p in points if all(map(math.isfinite, p))] for name, points in series.items()}
    x_ticks = _ticks([x for points in lines.values() for x, _ in points])
    y_ticks = _ticks([y for points in lines.values() for _, y in points])
    left, top, right, bottom = 72, 48, 620, 348

    def across(x: float) -> float:
        return left + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (right - left)

    def down(y: float) -> float:
        return bottom - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (bottom - top)

    parts = [_text(left, 26, title, "start", 'font-size="15" font-weight="bold"')]
    for y in y_ticks:
        parts.append(f'<path d="M{left} {down(y):.1f}H{right}" stroke="#ddd"/>')
        parts.append(_text(left - 8, down(y) + 4, f"{y:,.10g}", "end"))
    parts += [_text(across(x), bottom + 18, f"{x:,.10g}") for x in x_ticks]
    parts.append(_text((left + right) / 2, bottom + 40, x_label))
    parts.append(_text(-(top + bottom) / 2, 18, y_label, style='transform="rotate(-90)"'))
    for number, (name, points) in enumerate(lines.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        places = [(f"{across(x):.1f}", f"{down(y):.1f}") for x, y in points]
        path = " ".join(",".join(place) for place in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(places) <= 30:  # a sparse line shows where it was measured, and a single point shows at all
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places]
        parts.append(_text(right + 16, top + 4 + 18 * number, name, "start", f'fill="{colour}"'))
    return _page(right + 32 + _LETTER * max(map(len, lines), default=0), bottom + 52, title, parts)


def heat_maps(
    maps: Mapping[str, Sequence[Sequence[float | None]]],
    columns: Sequence[str],
    rows: Sequence[str],
    title: str,
    x_label: str,
    y_label: str,
) -> str:
    """One grid under another for each name. A cell holds a share from 0 to 1, or None if it was not measured."""
    left, top, wide, high = 84, 48, 68, 30
    parts = [_text(left, 26, title, "start", 'font-size="15" font-weight="bold"')]
    for name, grid in maps.items():
        parts.append(_text(left, top + 8, name, "start", 'font-weight="bold"'))
        top += 18
        for row, (label, values) in enumerate(zip(rows, grid, strict=True)):
            y = top + row * high
            parts.append(_text(left - 8, y + 19, label, "end"))
            for column, value in enumerate(values):
                x, fill = left + column * wide, _shade(value)
                parts.append(f'<rect x="{x}" y="{y}" width="{wide - 2}" height="{high - 2}" fill="{fill}"/>')
                parts.append(_text(x + wide / 2 - 1, y + 19, "-" if value is None else f"{value:.0%}"))
        bottom = top + len(rows) * high
        parts += [_text(left + (column + 0.5) * wide, bottom + 14, label) for column, label in enumerate(columns)]
        parts.append(_text(left + len(columns) * wide / 2, bottom + 34, x_label))
        parts.append(_text(-(top + bottom) / 2, 22, y_label, style='transform="rotate(-90)"'))
        top = bottom + 56
    width = max(len(columns) * wide, (_LETTER + 2) * max(map(len, [title, *maps])))
    return _page(left + width + 24, top, title, parts)


def _shade(share: float | None) -> str:
    """From orange through cream to blue, all light enough for black text."""
    if share is None:
        return "#eeeeee"
    middle, end = (250, 244, 220), (86, 180, 233) if share > 0.5 else (240, 130, 70)
    return "#" + "".join(f"{round(a + (b - a) * abs(2 * share - 1)):02x}" for a, b in zip(middle, end, strict=True))


def _ticks(values: Sequence[float]) -> list[float]:
    """Two or more round numbers, evenly spaced, that span the values."""
    low, high = min(values, default=0), max(values, default=0)
    if math.isclose(low, high, abs_tol=1e-12):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = (high - low) / 6
    step = min(s for s in (m * 10.0 ** math.floor(math.log10(rough)) for m in (1, 2, 5, 10)) if s >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{_plain(words)}</text>'


def _plain(words: str) -> str:
    return escape(_NOT_XML.sub("\ufffd", words))


def _page(width: int, height: int, title: str, parts: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" role="img">',
            f"<title>{_plain(title)}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
