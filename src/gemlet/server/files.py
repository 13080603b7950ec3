"""Files in requests. They come as data: the server opens no path and fetches no URL."""

import asyncio
import base64
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import TypeVar

from gemlet.documents.document import Document
from gemlet.documents.loader import read_bytes
from gemlet.documents.parse_pool import Cancelled, Pool, Run
from gemlet.documents.readers import LockedError
from gemlet.errors import GemletError
from gemlet.server.errors import ApiError, Json
from gemlet.tokenizer.tokenizer import check_text

T = TypeVar("T")

# More than most machines have cores, so that a short file need not wait for a few long ones.
MOST_PARSES = 8
_NICENESS = 10  # replies come first
_POLL_SECONDS = 0.1

_DATA_URL = re.compile(r"data:(?P<media_type>[^,;]{0,128})[^,]{0,128};base64,", re.IGNORECASE)
_LONGEST_NAME = 255
# For a name with no suffix. The other formats are known by their contents.
_SUFFIXES = {
    "application/xhtml+xml": ".xhtml",
    "message/rfc822": ".eml",
    "text/csv": ".csv",
    "text/html": ".html",
    "text/markdown": ".md",
    "text/tab-separated-values": ".tsv",
}


class Parser:
    """Reads files in worker processes, and waits for those on threads that nothing else needs."""

    def __init__(self) -> None:
        self._pool, self._threads = Pool(1, _NICENESS), ThreadPoolExecutor(MOST_PARSES, "gemlet-parsing")
        self._stopped = False

    async def read(self, file: Json, left: Callable[[], bool], password: str | None = None) -> Document:
        """From OpenAI's fields: `file_data`, as base64 or a data: URL, and `filename`."""

        def work(run: Run) -> Document:
            data, name = contents(file)
            try:
                document = run(partial(read_bytes, password=password) if password else read_bytes, data, name)
            except LockedError:
                if password:
                    raise ApiError(400, f"{name} does not open with that password.", "wrong_password") from None
                raise ApiError(400, f"{name} is encrypted, and needs its password.", "password_required") from None
            if not document.passages:
                raise GemletError(" ".join(document.warnings))
            return document

        return await self.call(work, left)

    async def call(self, work: Callable[[Run], T], left: Callable[[], bool]) -> T:
        """`work` is given the means to run a function in a worker. It ends once `left()`."""
        ended = False
        run = partial(self._pool.run, cancelled=lambda: ended)
        parse = asyncio.get_running_loop().run_in_executor(self._threads, work, run)
        try:
            while not (parse.done() or left() or self._stopped):
                await asyncio.wait([parse], timeout=_POLL_SECONDS)
            if parse.done():
                with suppress(Cancelled):
                    return parse.result()
        finally:
            ended = True
            parse.cancel()
        raise ApiError(503, "The server is stopping.") if self._stopped else ApiError(499, "The client has left.")

    def stop(self) -> None:
        self._stopped = True
        self._pool.close()


def file_text(document: Document) -> str:
    """What the model reads in place of a file part: all of it, and what could not be read."""
    blocks, page, before = [[f"Document: {document.file}"]], None, ""
    for passage in document.passages:
        if turned := passage.page != page:
            page = passage.page
            blocks.append([f"[Page {page}]"])
        needless, before = passage.redundant_after(before), passage.text
        if turned or not needless:
            blocks.append([])
        blocks[-1].append(passage.text[needless:])
    notes = [f"[Warning: {warning}]" for warning in document.warnings]
    return "\n\n".join([*map("\n".join, blocks), *notes, "[End of document]", ""])


def contents(file: Json) -> tuple[bytes, str]:
    """A file's bytes and its name."""
    encoded, name = file.get("file_data"), _name(file.get("filename") or "")
    if not isinstance(encoded, str):
        raise GemletError("gemlet takes no file by id or URL; send the file itself, as base64 in file_data.")
    if header := _DATA_URL.match(encoded):
        encoded = encoded[header.end() :]
        name += "" if PurePath(name).suffix else _SUFFIXES.get(header["media_type"].lower(), "")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True), name
    except ValueError:
        raise GemletError(f"{name} is not valid base64; send the file's contents, never a path or a URL.") from None


def _name(given: object) -> str:
    if not isinstance(given, str) or len(given) > _LONGEST_NAME:
        raise GemletError(f"A file's name must be a string of at most {_LONGEST_NAME} characters.")
    return " ".join(check_text(given).split()) or "untitled"
