"""Draw the ratios that versus_llama_cpp.py measured as an SVG bar chart, for light and dark pages.

python benchmarks/chart.py versus_llama_cpp.json speed.svg
"""

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, BAR, HEADING = 720, 210, 60, 64, 20, 30

# The chart has its own background, because a page's theme need not be the system's, which is all that it can see.
STYLE = """
svg { --back: #ffffff; --text: #1f2328; --faint: #59636e; --grid: #d1d9e0; --bar: #0969da }
@media (prefers-color-scheme: dark) {
  svg { --back: #0d1117; --text: #f0f6fc; --faint: #9198a1; --grid: #3d444d; --bar: #4493f8 }
}
text { font: 13px system-ui, sans-serif; fill: #1f2328; fill: var(--text) }
.strong { font-weight: 600 } .faint { fill: #59636e; fill: var(--faint) }
.back { fill: #ffffff; fill: var(--back) } .bar { fill: #0969da; fill: var(--bar) }
.grid { stroke: #d1d9e0; stroke: var(--grid) } .peer { stroke: #1f2328; stroke: var(--text); stroke-dasharray: 4 3 }
"""


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" class="{style}">{escape(words)}</text>'


def draw(cpu: str, rows: list[dict]) -> str:
    most = max(2, math.ceil(max(row["ratio"] for row in rows)))
    scale = (WIDTH - LEFT - RIGHT) / most
    marks, y = [], TOP
    for model in dict.fromkeys(row["model"] for row in rows):
        marks.append(text(16, y + HEADING - 8, model, style="strong"))
        y += HEADING
        for row in (row for row in rows if row["model"] == model):
            length = row["ratio"] * scale
            marks.append(text(LEFT - 8, y + 14, row["work"], "end"))
            marks.append(f'<rect class="bar" x="{LEFT}" y="{y + 3}" width="{length:.1f}" height="{BAR - 6}" rx="2"/>')
            marks.append(text(LEFT + max(length, scale) + 6, y + 14, f"{row['ratio']:.2f}×"))
            y += BAR

    def rule(ratio: int, style: str) -> str:
        return f'<path class="{style}" d="M{LEFT + ratio * scale:.1f} {TOP + HEADING}V{y + 6}"/>'

    ticks = range(1, most + 1, math.ceil(most / 8))
    title, threads = "gemlet's speed as a multiple of llama.cpp's", "/".join(sorted({str(r["threads"]) for r in rows}))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 36}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="back" width="{WIDTH}" height="{y + 36}" rx="6"/>',
        text(16, 28, title, style="strong"),
        text(16, 48, f"{cpu}, {threads} threads. The dashed line is llama.cpp.", style="faint"),
        *(rule(tick, "grid") for tick in ticks[1:]),
        *marks,
        rule(1, "peer"),
        *(text(LEFT + tick * scale, y + 22, f"{tick}×", "middle", "faint") for tick in ticks),
    ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    if not (rows := [row | row["llama.cpp"] for row in results["rows"] if "llama.cpp" in row]):
        sys.exit(f"{arguments.results} holds no comparison with llama.cpp.")
    arguments.svg.write_text(draw(results["cpu"], rows), encoding="utf-8")


if __name__ == "__main__":
    main()
