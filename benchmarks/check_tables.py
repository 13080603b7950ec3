"""How many rows of the ICDAR 2013 table competition are read with every value in its own column.

python benchmarks/check_tables.py FOLDER

FOLDER holds each NAME.pdf with its NAME-str.xml. A row counts if no cell of it spans, and it has two or more filled
cells with a figure among them. It is right if a line of its page has exactly its cells, apart from white space, the
kind of dash and the mark of a raised digit.
"""

import argparse
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from gemlet.documents import read


def comparable(line: str) -> str:
    plain = re.sub(r"[^\S\t]|\^", "", unicodedata.normalize("NFKC", line))
    return re.sub("[\u2010-\u2015\u2212]", "-", plain).rstrip("\t")


def labelled_rows(region: ElementTree.Element) -> Iterator[str]:
    texts: dict[tuple[int, int], str] = {}
    spanning: set[int] = set()
    for cell in region.iter("cell"):
        start = int(cell.attrib["start-row"]), int(cell.attrib["start-col"])
        end = int(cell.get("end-row", start[0])), int(cell.get("end-col", start[1]))
        texts[start] = " ".join(cell.findtext("content", "").split())
        spanning |= set(range(start[0], end[0] + 1)) if end != start else set()
    columns = [column for _, column in texts]
    for row in sorted({row for row, _ in texts} - spanning):
        line = comparable("\t".join(texts.get((row, at), "") for at in range(min(columns), max(columns) + 1)))
        if len(filled := line.split()) > 1 and any(
            re.search(r"\d", x) and not re.search("[A-Za-z]", x) for x in filled
        ):
            yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    total: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for path in sorted(parser.parse_args().folder.glob("*.pdf")):
        lines = {(each.page, comparable(line)) for each in read(path).passages for line in each.text.split("\n")}
        for region in ElementTree.parse(path.with_name(f"{path.stem}-str.xml")).iter("region"):
            for row in labelled_rows(region):
                kinds = ["All rows", *["With an empty cell before a filled one"] * ("" in row.split("\t"))]
                total.update(kinds)
                right.update(kinds * ((int(region.attrib["page"]), row) in lines))
    for kind, count in total.items():
        print(f"{kind}: {right[kind]:,} of {count:,}")


if __name__ == "__main__":
    main()
