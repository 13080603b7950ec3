"""The text of uploaded documents, held in memory only and apart for each key. Only the event loop touches it."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import dataclass

from gemlet.documents.document import Document
from gemlet.server.events import new_id
from gemlet.server.refusals import Refusal

_PASSAGE_BYTES = 128  # the object that holds a passage's strings
_BOX_BYTES = 200


@dataclass
class _Held:
    document: Document
    size: int
    expiry: asyncio.TimerHandle


class Uploads:
    """The limits are for each key. Past them, its least recently used documents are dropped."""

    def __init__(self, most_bytes: int = 64 << 20, most_documents: int = 100, idle_seconds: float = 3600) -> None:
        self._most_bytes, self._most_documents, self._idle_seconds = most_bytes, most_documents, idle_seconds
        self._held: defaultdict[str, dict[str, _Held]] = defaultdict(dict)  # by tenant and id, in order of use

    def add(self, tenant: str, document: Document) -> str:
        size = sum(sys.getsizeof(one.text) + sys.getsizeof(one.location) + _PASSAGE_BYTES for one in document.passages)
        size += _BOX_BYTES * sum(len(one.boxes) for one in document.passages)
        if size > self._most_bytes:
            raise Refusal(413, f"The text of {document.file} is over the limit of {self._most_bytes:,} bytes.")
        held, upload = self._held[tenant], new_id("doc-")
        while len(held) >= self._most_documents or size + sum(one.size for one in held.values()) > self._most_bytes:
            self.remove(tenant, next(iter(held)))
        self._hold(tenant, upload, document, size)
        return upload

    def use(self, tenant: str, upload: str) -> Document:
        held = self._take(tenant, upload)
        self._hold(tenant, upload, held.document, held.size)
        return held.document

    def remove(self, tenant: str, upload: str) -> None:
        self._take(tenant, upload)

    def _hold(self, tenant: str, upload: str, document: Document, size: int) -> None:
        expiry = asyncio.get_running_loop().call_later(self._idle_seconds, self.remove, tenant, upload)
        self._held[tenant][upload] = _Held(document, size, expiry)

    def _take(self, tenant: str, upload: str) -> _Held:
        if (held := self._held[tenant].pop(upload, None)) is None:
            raise Refusal(404, "The server no longer holds that document; add it again.", "document_not_found")
        held.expiry.cancel()
        return held
