"""Files in requests. They come as data: the server opens no path and fetches no URL."""

import base64
import re
from collections.abc import Iterable
from pathlib import PurePath

from gemlet.documents.document import Document
from gemlet.documents.reading import read_bytes
from gemlet.errors import GemletError
from gemlet.server.refusals import Json
from gemlet.text.tokenizer import check_text

_DATA_URL = re.compile(r"data:(?P<media_type>[^,;]{0,128})[^,]{0,128};base64,", re.IGNORECASE)
_LONGEST_NAME = 255
# For a name with no suffix. PDF, DOCX and XLSX are known by their contents.
_SUFFIXES = {"text/html": ".html", "text/markdown": ".md", "text/csv": ".csv", "text/tab-separated-values": ".tsv"}


def has_files(messages: Iterable[Json]) -> bool:
    contents = (message.get("content") for message in messages)
    return any(part.get("type") == "file" for parts in contents if isinstance(parts, list) for part in parts)


def file_text(file: Json) -> str:
    """What the model reads in place of a file part: all of it, and which pages could not be read."""
    document = read_file(file)
    blocks, page = [f"Document: {document.file}"], None
    for passage in document.passages:
        if passage.page != page:
            page = passage.page
            blocks.append(f"[Page {page}]")
        blocks.append(passage.text)
    blocks += [f"[Warning: {warning}]" for warning in document.warnings]
    return "\n\n".join([*blocks, "[End of document]", ""])


def read_file(file: Json) -> Document:
    """From OpenAI's fields: `file_data`, as base64 or a data: URL, and `filename`."""
    encoded, name = file.get("file_data"), _name(file.get("filename") or "")
    if not isinstance(encoded, str):
        raise GemletError("gemlet takes no file by id or URL; send the file itself, as base64 in file_data.")
    if header := _DATA_URL.match(encoded):
        encoded = encoded[header.end() :]
        name += "" if PurePath(name).suffix else _SUFFIXES.get(header["media_type"].lower(), "")
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise GemletError(f"{name} is not valid base64; send the file's contents, never a path or a URL.") from None
    document = read_bytes(data, name)
    if not document.passages:
        raise GemletError(" ".join(document.warnings))
    return document


def _name(given: object) -> str:
    if not isinstance(given, str) or len(given) > _LONGEST_NAME:
        raise GemletError(f"A file's name must be a string of at most {_LONGEST_NAME} characters.")
    return " ".join(check_text(given).split()) or "untitled"
