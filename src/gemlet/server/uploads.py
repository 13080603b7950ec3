"""What clients have uploaded. It is held in memory only, and separately for each key."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fastapi import Request

from gemlet.documents.document import Document
from gemlet.server.errors import ApiError
from gemlet.server.events import new_id

T = TypeVar("T")

_PASSAGE_BYTES = 128  # the object that holds a passage's strings
_BOX_BYTES = 200


@dataclass(frozen=True)
class Pdf:
    """A file whose pages a client wants drawn."""

    data: bytes = field(repr=False)
    name: str
    password: str | None = field(repr=False)
    pages: int


@dataclass
class _Entry(Generic[T]):
    value: T
    size: int
    expiry: asyncio.TimerHandle


class _Store(Generic[T]):
    """The limits apply to each key. Past them, its least recently used entries are dropped."""

    def __init__(self, most_bytes: int, most_entries: int, idle_seconds: float) -> None:
        self.most_bytes, self._most_entries, self._idle_seconds = most_bytes, most_entries, idle_seconds
        self._held: defaultdict[str, dict[str, _Entry[T]]] = defaultdict(dict)  # by tenant and id, in order of use

    def put(self, tenant: str, value: T, size: int, what: str) -> str:
        if size > self.most_bytes:
            raise ApiError(413, f"{what} is over the limit of {self.most_bytes:,} bytes.")
        held, upload = self._held[tenant], new_id("doc-")
        while len(held) >= self._most_entries or size + sum(one.size for one in held.values()) > self.most_bytes:
            self.remove(tenant, next(iter(held)))
        self._hold(tenant, upload, value, size)
        return upload

    def use(self, tenant: str, upload: str) -> T:
        held = self.remove(tenant, upload)
        self._hold(tenant, upload, held.value, held.size)
        return held.value

    def _hold(self, tenant: str, upload: str, value: T, size: int) -> None:
        expiry = asyncio.get_running_loop().call_later(self._idle_seconds, self.remove, tenant, upload)
        self._held[tenant][upload] = _Entry(value, size, expiry)

    def remove(self, tenant: str, upload: str) -> _Entry[T]:
        if (held := self._held[tenant].pop(upload, None)) is None:
            message = "The server no longer holds that document; add it again."
            raise ApiError(404, message, "document_not_found", f"documents.{upload[:64]}")
        held.expiry.cancel()
        return held


class Uploads(_Store[Document]):
    """The text of documents. Only the event loop touches it."""

    def __init__(self, most_bytes: int = 64 << 20, most_documents: int = 100, idle_seconds: float = 3600) -> None:
        super().__init__(most_bytes, most_documents, idle_seconds)
        # With limits of their own, so that looking at a large scan never costs a document its place.
        self.pdfs = _Store[Pdf](most_bytes, most_documents, idle_seconds)

    def add(self, tenant: str, document: Document) -> str:
        size = sum(sys.getsizeof(one.text) + sys.getsizeof(one.location) + _PASSAGE_BYTES for one in document.passages)
        size += _BOX_BYTES * sum(len(one.boxes) for one in document.passages)
        return self.put(tenant, document, size, f"The text of {document.file}")


def uploads_of(request: Request) -> Uploads:
    """With replicas they are held by the front, which sends along those that a request names."""
    uploads: Uploads = getattr(request.state, "uploads", request.app.state.uploads)
    return uploads
