"""Times `gemlet search` on PDFs of several lengths: the first search, which reads and indexes, and the next.

    python benchmarks/indexing_speed.py TEXT_FILE [--pages 100 1000]

The PDFs are set from TEXT_FILE (English or Chinese; repeated if it is short), 50 full lines to a page. Times are
those of the whole command, so they include starting Python. Needs reportlab, from the `test` extra.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from itertools import cycle, islice
from pathlib import Path

from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfgen.canvas import Canvas

MARKER = "zymurgy7"  # on the last page only


def write_pdf(path: Path, text: str, pages: int) -> None:
    chinese = len(text.encode()) > 2 * len(text)
    registerFont(UnicodeCIDFont("STSong-Light"))
    lines, canvas = cycle(textwrap.wrap(" ".join(text.split()), 45 if chinese else 95)), Canvas(str(path))
    for page in range(1, pages + 1):
        body = canvas.beginText(50, 790)
        body.setFont("STSong-Light" if chinese else "Helvetica", 10, leading=14)
        body.textLines([*islice(lines, 50), MARKER if page == pages else str(page)])
        canvas.drawText(body)
        canvas.showPage()
    canvas.save()


def timed_search(path: Path, pages: int) -> float:
    command = [sys.executable, "-m", "gemlet", "search", MARKER, str(path), "--json"]
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"GEMLET_HOME": str(path.parent / "home")})
    seconds = time.perf_counter() - start
    assert [hit["page"] for hit in json.loads(output)] == [pages]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--pages", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    for pages in arguments.pages:
        with tempfile.TemporaryDirectory() as folder:
            write_pdf(path := Path(folder) / "long.pdf", arguments.text.read_text(encoding="utf-8"), pages)
            first, again = timed_search(path, pages), timed_search(path, pages)
            print(f"{pages:>6,} pages: {first:.2f} s to read and index, {again:.2f} s to search again")


if __name__ == "__main__":
    main()
