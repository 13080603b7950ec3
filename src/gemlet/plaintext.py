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

# Other alphabets' code pages would win by chance in English text: £ is the Polish Ł, and é a Thai tone mark.
_GUESSES = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs", "cp932", "euc_jis_2004",
    "iso2022_jp_2", "cp949", "cp1252", "cp1251",
)  # fmt: skip
_PLAIN_LINES = re.compile(rb"(?m)^[\t -;=-~]++\r?\n")  # ASCII, with no tag that could declare an encoding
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
        text = data.decode(encoding) if encoding else _guessed(data, notes)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise EncodingError(f"is not in the encoding {encoding}, which does not fit its line {line}") from None
    if len(_CONTROL.findall(text, 0, 1 << 16)) > min(len(text), 1 << 16) // 50 + 1:
        return None
    if damaged := text.count("\ufffd"):
        notes.append(f"{damaged} of its characters are damaged, and appear as \ufffd")
    return re.sub(r"\r+\n|\r", "\n", text.rstrip("\x1a\0")).replace("\ufeff", "")


def _guessed(data: bytes, notes: list[str]) -> str:
    import chardet

    sample = _PLAIN_LINES.sub(b"", data)  # ASCII lines would outweigh the few that reveal the encoding
    found = chardet.detect(sample, max_bytes=len(data) or 1, include_encodings=_GUESSES, no_match_encoding="utf-8")
    name = found["encoding"] or "utf-8"  # one control character makes it none; `decode` judges what is text
    # A few Western signs among ASCII never give much confidence.
    if not data.isascii() and found["confidence"] < (0.001 if codec_name(name) == "cp1252" else 0.02):
        notes.append(f"its encoding is unclear and was taken to be {name}; if that is wrong, give --encoding")
    return data.decode(name, "replace")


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
    return f"'{value}" if unicodedata.normalize("NFKC", first)[0] in "=+-@" else value
