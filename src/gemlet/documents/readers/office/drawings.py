"""The drawings that DOCX, XLSX and PPTX share: shapes with text, tables, charts, diagrams and pictures."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from gemlet.documents.readers.office.archive import TRUE, Package, value
from gemlet.documents.readers.office.content import Omissions, Run, StoredCell, grid, text_of
from gemlet.documents.readers.office.equations import from_office
from gemlet.documents.readers.office.number_formats import shown_number
from gemlet.documents.readers.office.numbering import spell
from gemlet.documents.readers.symbols import in_fonts
from gemlet.documents.readers.tables import Block, Table

_POINT = 12700  # of the format's units
_NUMERALS = {"alphaLc": "lowerLetter", "alphaUc": "upperLetter", "romanLc": "lowerRoman", "romanUc": "upperRoman"}
_UNREAD = {"oleObj": "embedded object", "OLEObject": "embedded object", "contentPart": "handwritten note"}


class Drawings:
    """Of one part. `text_box` reads the content of a word processor's text box."""

    def __init__(
        self,
        package: Package,
        part: str,
        omissions: Omissions,
        text_box: Callable[[Element], list[Block]] | None = None,
    ) -> None:
        self._package, self._omissions, self._text_box = package, omissions, text_box
        self.links = package.links(part)

    def blocks(self, element: Element) -> Iterator[Block]:
        tag = element.tag
        if tag == "Fallback" or _is_hidden(element):  # the first is a second copy, for older programs
            return
        if tag == "txBody":
            yield from paragraphs(element)
        elif tag == "txbxContent" and self._text_box:
            yield from self._text_box(element)
        elif tag == "textpath" and element.get("string"):  # WordArt
            yield element.attrib["string"], ""
        elif tag == "tbl":
            yield _table(element)
        elif tag == "chart":
            yield from self._read("chart", _chart, element.get("r:id", ""))
        elif tag == "relIds":
            yield from self._read("diagram", _diagram, element.get("r:dm", ""))
        elif tag in _UNREAD or (tag == "object" and element.find("OLEObject") is not None):
            self._omissions.add(_UNREAD.get(tag, "embedded object"))
        elif tag == "pic":
            size = element.find("spPr/xfrm/ext")
            self._omissions.add_picture(*(0 if size is None else float(size.get(k, 0)) / _POINT for k in ("cx", "cy")))
        elif tag == "blip" or (tag == "imagedata" and element.get("r:id")):
            self._omissions.add_picture()
        elif tag != "buBlip":
            for child in element:
                yield from self.blocks(child)

    def _read(self, noun: str, reader: Callable[[Element], list[Block]], link: str) -> list[Block]:
        blocks = reader(self._package.xml(self.links[link].part)) if link in self.links else []
        if not blocks or (noun == "chart" and not isinstance(blocks[-1], Table)):
            self._omissions.add(noun)
        return blocks


def paragraphs(body: Element) -> list[tuple[str, str]]:
    blocks = []
    counts: dict[int, int] = {}  # by level of indent
    for paragraph in body.findall("p"):
        if not (text := text_of(_runs(paragraph)).strip()):
            continue
        settings = paragraph.find("pPr")
        level = 0 if settings is None else int(settings.get("lvl", 0))
        numbering = paragraph.find("pPr/buAutoNum")
        counts = {at: count for at, count in counts.items() if at < level or (at == level and numbering is not None)}
        if numbering is not None:
            counts[level] = counts.get(level, 0) + 1
            form = numbering.get("type", "")
            label = spell(int(numbering.get("startAt", 1)) + counts[level] - 1, _NUMERALS.get(form[:7], "decimal"))
            text = f"({label}) {text}" if "Both" in form else f"{label}{')' if 'Paren' in form else '.'} {text}"
        blocks.append((text, ""))
    return blocks


def chart_blocks(title: str, axes: list[str], tables: list[list[list[str]]]) -> list[Block]:
    """Each of `tables` starts with the names of its series."""
    caption = f"Chart: {title}" if title else "Chart"
    caption += f" (axes: {'; '.join(axes)})" if axes else ""
    return [(caption, ""), *(Table(rows, 1, caption) for rows in tables)]


def _is_hidden(element: Element) -> bool:
    names = element.find("*/cNvPr") if len(element) and element[0].tag.startswith("nv") else element.find("docPr")
    return names is not None and names.get("hidden") in TRUE


def _runs(parent: Element) -> Iterator[Run]:
    for child in parent:
        if child.tag in ("r", "fld"):
            yield _run(child)
        elif child.tag == "br":
            yield Run("\n")
        elif child.tag in ("oMath", "oMathPara"):
            yield Run(from_office(child, lambda run: text_of([_run(run)])))
        elif child.tag not in ("Fallback", "pPr"):
            yield from _runs(child)


def _run(run: Element) -> Run:
    text = run.findtext("t", "")
    look = {key: text for settings in run.findall("rPr") for key, text in settings.items()}
    fonts = {font.tag: font.get("typeface", "") for font in run.findall("rPr/*")}
    text = in_fonts(text, fonts.get("latin", ""), fonts.get("sym", ""))
    height = float(look.get("baseline", "0").rstrip("%"))
    return Run(text, look.get("strike", "noStrike") != "noStrike", (height > 0) - (height < 0))


def _table(table: Element) -> Table:
    rows = []
    for row in table.findall("tr"):
        places = []
        for column, cell in enumerate(row.findall("tc")):
            if cell.get("hMerge") not in TRUE:
                text = " ".join(line for body in cell.findall("txBody") for line, _ in paragraphs(body))
                right = column + int(cell.get("gridSpan", 1))
                places.append(StoredCell(text, (), column, right, cell.get("vMerge") in TRUE))
        rows.append(places)
    return grid(rows)


def _diagram(data: Element) -> list[Block]:
    return [block for body in data.findall("ptLst/pt/t") for block in paragraphs(body)]


def _chart(space: Element) -> list[Block]:
    """From the copy of its data that a chart keeps. Series with the same categories share a table."""
    from_1904 = value(space, "date1904") in TRUE
    groups: dict[tuple[tuple[int, str], ...], list[tuple[str, dict[int, str]]]] = {}
    for number, series in enumerate(space.findall("chart/plotArea/*/ser"), 1):
        name = " ".join(part.text or "" for part in series.findall("tx//v")) or f"Series {number}"
        categories = _points(series, "cat", from_1904) or _points(series, "xVal", from_1904)
        for tag, label in (("val", name), ("yVal", name), ("bubbleSize", f"{name}, size")):
            if figures := _points(series, tag, from_1904):
                labels = {at: str(at + 1) for at in figures} | categories
                groups.setdefault(tuple(sorted(labels.items())), []).append((label, figures))
    tables = []
    for shared, columns in groups.items():
        rows = [[label, *(figures.get(at, "") for _, figures in columns)] for at, label in shared]
        tables.append([["", *(name for name, _ in columns)], *rows])
    axes = [_title(title) for title in space.findall("chart/plotArea/*/title")]
    axes += [f"shown in {unit.get('val')}" for unit in space.iter("builtInUnit")]
    return chart_blocks(" ".join(map(_title, space.findall("chart/title"))), list(filter(None, axes)), tables)


def _title(title: Element) -> str:
    typed = [line for body in title.iter("rich") for line, _ in paragraphs(body)]
    return " ".join(typed or [part.text or "" for part in title.iter("v")])


def _points(series: Element, tag: str, from_1904: bool) -> dict[int, str]:
    points: dict[int, str] = {}
    for cache in series.findall(f"{tag}//pt/.."):
        texts = {}
        for point in cache.findall("pt"):
            text = point.findtext("v", "")
            if cache.tag.startswith("num") and text.lstrip("-")[:1].isdecimal():
                code = point.get("formatCode") or cache.findtext("formatCode", "")
                text = shown_number(float(text), code, from_1904)
            texts[int(point.get("idx", 0))] = text
        outer = ""  # an outer level of categories names only the first of each of its groups
        for at in sorted(points):
            outer = texts.get(at, outer)
            texts[at] = f"{outer} {points[at]}".strip()
        points = texts
    return points
