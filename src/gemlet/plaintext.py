"""Users' text files: bytes to text, and between text and the rows of a table."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NARROW = ["gb18030", "cp950", "cp932", "cp1252"]
_WIDE = ["utf_16_le", "utf_16_be"]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def decode(data: bytes, notes: list[str], declared: str | None = None) -> str | None:
    """The text, with `\\n` for every line end. None if it is not text in a known encoding."""
    text = _characters(data, declared)
    if text is None or len(_CONTROL.findall(text, 0, 1 << 16)) > min(len(text), 1 << 16) // 50 + 1:
        return None
    if damaged := text.count("\ufffd"):
        notes.append(f"{damaged} of its characters are damaged, and appear as \ufffd")
    return re.sub(r"\r+\n|\r", "\n", text.rstrip("\x1a\0")).replace("\ufeff", "")


def _characters(data: bytes, declared: str | None) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    # UTF-16 has a zero byte in every line end, space and digit. Other text has at most a stray one.
    if data.rstrip(b"\0").count(0) <= 1 + len(data) // 1000:
        text = data.decode(errors="replace")
        # Other encodings seldom form UTF-8 by chance, so a few bad bytes are damage, as in a file cut short.
        if text.count("\ufffd") * 10 <= len(text) - len(text.encode("ascii", "ignore")):
            return text
    if declared:
        with suppress(LookupError, ValueError):
            return data.decode(declared)
    from charset_normalizer import from_bytes

    # Almost any bytes make plausible UTF-16, so without a zero among them it is the last resort.
    for guesses in [_NARROW + _WIDE] if 0 in data else [_NARROW, _WIDE]:
        if (match := from_bytes(data, cp_isolation=guesses, preemptive_behaviour=False).best()) is not None:
            return str(match)
    return None


def table_rows(text: str, separator: str | None = None) -> Iterator[tuple[range, list[str]]]:
    """The lines and the cells of each row of CSV, whatever its separator. Raises `csv.Error` where it is irregular."""
    stated = re.match(r'"?sep=(.)"?\n', text)  # Excel's hint
    text = text[stated.end() :] if stated else text
    separator = stated[1] if stated else separator or max("\t;,|", key=partial(_regularity, text[: 1 << 16]))
    # Strictly, since an unclosed quote would otherwise make one cell of all the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    first = start = 1 + bool(stated)
    for cells in reader:
        yield range(start, start := first + reader.line_num), cells


def _regularity(sample: str, separator: str) -> int:
    """How many rows agree on a number of cells above one. Titles and empty rows do not disturb it."""
    rows = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    return max(Counter(len(row) for row in islice(rows, 200) if len(row) > 1).values(), default=0)


def csv_line(cells: Sequence[object]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(map(_cell, cells))
    return line.getvalue()


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    # Spreadsheets skip white space and controls before a formula, and some take full-width signs.
    first = next((character for character in value if unicodedata.category(character)[0] not in "CZ"), " ")
    return "'" * (unicodedata.normalize("NFKC", first)[0] in "=+-@") + value
