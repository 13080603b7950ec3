"""Users' text files: bytes to text, and between text and the rows of a table."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from gemlet.errors import GemletError

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


class EncodingError(GemletError):
    """Bytes do not fit the encoding that was given for them. The words follow the file's name."""


def codec_name(encoding: str) -> str:
    """Python's own name for an encoding. Raises `GemletError` if there is none."""
    try:
        "a".encode(encoding)  # unlike `lookup`, this refuses codecs that are not for text
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise GemletError(f"{encoding!r} is not an encoding; give one such as utf-8, cp1252 or gb18030.") from None


def decode(data: bytes, notes: list[str], encoding: str | None = None) -> str | None:
    """The text, with `\\n` for every line end. None if it is not text. Without an `encoding`, that is guessed."""
    try:
        text = data.decode(encoding) if encoding else _guessed(data)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise EncodingError(f"is not in the encoding {encoding}, which does not fit its line {line}") from None
    if text is None or len(_CONTROL.findall(text, 0, 1 << 16)) > min(len(text), 1 << 16) // 50 + 1:
        return None
    if damaged := text.count("\ufffd"):
        notes.append(f"{damaged} of its characters are damaged, and appear as \ufffd")
    return re.sub(r"\r+\n|\r", "\n", text.rstrip("\x1a\0")).replace("\ufeff", "")


def _guessed(data: bytes) -> str | None:
    # UTF-8 is not left to a guess, which one bad byte would turn into nonsense throughout. Other encodings seldom
    # form it by chance, except UTF-16, with its many zeros, and ISO 2022, with its escapes.
    text = data.decode(errors="replace")
    damaged, beyond_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    is_narrow = data.rstrip(b"\0").count(0) <= 1 + len(data) // 1000 and b"\x1b$" not in data
    if is_narrow and (damaged == data.count("\ufffd".encode()) or damaged * 4 <= beyond_ascii):
        return text
    import chardet

    # chardet weighs only the start of what it is given, and pages of plain English would tell it nothing.
    telling = re.search(rb"[\0\x1b\x80-\xff]", data)
    sample = data[:2048] + data[max(2048, telling.start() - 256 if telling else 0) :][: 1 << 20]
    # Rare encodings win by chance on a sign such as ½, so they compete only where a page may have declared one.
    era = chardet.EncodingEra.ALL if b"charset=" in sample[:2048].lower() else chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"]
    return data.decode(found, "replace") if found else None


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
