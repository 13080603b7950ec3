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
