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
        text = data.decode(encoding) if encoding else _guessed(data, notes)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise EncodingError(f"is not in the encoding {encoding}, which does not fit its line {line}") from None
    if text is None or len(_CONTROL.findall(text, 0, 1 << 16)) > min(len(text), 1 << 16) // 50 + 1:
        return None
    if damaged := text.count("\ufffd"):
        notes.append(f"{damaged} of its characters are damaged, and appear as \ufffd")
    return re.sub(r"\r+\n|\r", "\n", text.rstrip("\x1a\0")).replace("\ufeff", "")


def _guessed(data: bytes, notes: list[str]) -> str | None:
    # UTF-8 is not left to a guess, which one bad byte would turn into nonsense throughout. Other encodings seldom
    # form it by chance, except UTF-16, with its many zeros, and ISO 2022, with its escapes.
    text = data.decode(errors="replace")
    damaged, beyond_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    extends_ascii = data.rstrip(b"\0").count(0) <= 1 + len(data) // 1000 and b"\x1b$" not in data
    if extends_ascii and (damaged == data.count("\ufffd".encode()) or damaged * 4 <= beyond_ascii):
        return text
    import chardet

    # Rare encodings win by chance, so they compete only where a page may have declared one.
    sample, era, signs = data, chardet.EncodingEra.MODERN_WEB, 256
    if extends_ascii:
        # Lines of plain English would drown the few that tell.
        sample = b"\n".join(islice((line for line in data.splitlines() if not line.isascii()), 10_000))
        signs = len(set(sample.translate(None, bytes(range(128)))))
        if declaration := re.search(rb"(?i)<(?:meta|\?xml)[^<>]*(?:charset|encoding) ?=[^<>]*>", data[:4096]):
            sample, era, signs = declaration[0] + sample, chardet.EncodingEra.ALL, 256
    # One or two signs are no evidence of a language: £ alone would be taken for the Polish Ł.
    among = ["cp1252"] if signs <= 2 else None
    found = chardet.detect(sample, encoding_era=era, include_encodings=among, prefer_superset=True)["encoding"]
    if found and signs <= 6 and codec_name(found) != "cp1252":
        notes.append(f"its encoding was guessed to be {found} from very few characters")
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
