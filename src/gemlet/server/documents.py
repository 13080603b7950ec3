"""The routes under /documents: upload a file, have it read ahead, and ask for an answer with quotes."""

import asyncio
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.documents.document import Document
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.reader import ANSWER_TOKENS, Reader
from gemlet.documents.qa.results import answer_json
from gemlet.server.errors import ApiError, Json, json_response
from gemlet.server.events import DONE, Events, StreamFormat, event, new_id, send_events, watch_disconnect
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Service

router = APIRouter()

Emit = Callable[[Json], None]

_PASSAGE_BYTES = 128  # the object that holds a passage's strings
_BOX_BYTES = 200


@dataclass
class _Upload:
    document: Document
    size: int
    expiry: asyncio.TimerHandle


class Uploads:
    """The text of uploaded documents, held in memory and separately for each key. Only the event loop touches it.

    The limits apply to each key. Past them, its least recently used documents are dropped.
    """

    def __init__(self, most_bytes: int = 64 << 20, most_documents: int = 100, idle_seconds: float = 3600) -> None:
        self._most_bytes, self._most_documents, self._idle_seconds = most_bytes, most_documents, idle_seconds
        self._held: defaultdict[str, dict[str, _Upload]] = defaultdict(dict)  # by tenant and id, in order of use

    def add(self, tenant: str, document: Document) -> str:
        size = sum(sys.getsizeof(one.text) + sys.getsizeof(one.location) + _PASSAGE_BYTES for one in document.passages)
        size += _BOX_BYTES * sum(len(one.boxes) for one in document.passages)
        if size > self._most_bytes:
            raise ApiError(413, f"The text of {document.file} is over the limit of {self._most_bytes:,} bytes.")
        held, upload = self._held[tenant], new_id("doc-")
        while len(held) >= self._most_documents or size + sum(one.size for one in held.values()) > self._most_bytes:
            self.remove(tenant, next(iter(held)))
        self._hold(tenant, upload, document, size)
        return upload

    def use(self, tenant: str, upload: str) -> Document:
        held = self.remove(tenant, upload)
        self._hold(tenant, upload, held.document, held.size)
        return held.document

    def _hold(self, tenant: str, upload: str, document: Document, size: int) -> None:
        expiry = asyncio.get_running_loop().call_later(self._idle_seconds, self.remove, tenant, upload)
        self._held[tenant][upload] = _Upload(document, size, expiry)

    def remove(self, tenant: str, upload: str) -> _Upload:
        if (held := self._held[tenant].pop(upload, None)) is None:
            raise ApiError(404, "The server no longer holds that document; add it again.", "document_not_found")
        held.expiry.cancel()
        return held


class UploadRequest(Payload):
    file_data: str
    filename: str | None = None


class ReadRequest(Payload):
    model: str | None = None
    documents: list[str] = Field(min_length=1)
    system: str | None = None
    thinking: bool = False


class Turn(Payload):
    question: str
    answer: str


class AskRequest(ReadRequest):
    question: str = Field(pattern=r"\S")
    max_tokens: int = Field(ANSWER_TOKENS, ge=1)
    history: list[Turn] = Field([])


@router.post("/documents")
async def upload(body: UploadRequest, request: Request, service: CurrentService) -> Response:
    with service.admit(), watch_disconnect(request.receive) as disconnect:
        document = await service.parser.read(body.model_dump(), disconnect.done)
    held = _uploads(request).add(request.state.tenant, document)
    return json_response({"id": held, "file": document.file, "warnings": document.warnings, "unread": document.unread})


@router.delete("/documents/{upload}")
async def forget(upload: str, request: Request, service: CurrentService) -> Response:
    _uploads(request).remove(request.state.tenant, upload)
    service.read_ahead.forget(upload)
    return json_response({"id": upload, "deleted": True})


@router.post("/documents/read")
async def read(body: ReadRequest, request: Request, service: CurrentService) -> Response:
    open_reader = _reader_factory(body, request, service)

    def work(emit: Emit) -> None:
        open_reader().warm(on_progress=_progress(emit), ahead=False)

    return _WorkResponse(service, work)


@router.post("/documents/ask")
async def ask(body: AskRequest, request: Request, service: CurrentService) -> Response:
    open_reader = _reader_factory(body, request, service)

    def work(emit: Emit) -> None:
        reader = open_reader()
        conversation = reader.conversation([(turn.question, turn.answer) for turn in body.history])
        service.read_ahead.pause(key := (body.model, body.system, body.thinking, *body.documents))
        items = conversation.ask_stream(body.question, max_tokens=body.max_tokens, on_progress=_progress(emit))
        with closing(items):
            for item in items:
                if isinstance(item, str):
                    emit({"text": item})
                else:
                    emit(
                        {
                            "result": answer_json(item) | {"model": service.find(body.model)[0]},
                            "summary": str(item.coverage),
                        }
                    )
                    if item.coverage.method == "search":
                        service.read_ahead.start(key, reader)

    return _WorkResponse(service, work)


def _uploads(request: Request) -> Uploads:
    """With replicas they are held by the front, which sends along those that a request names."""
    uploads: Uploads = getattr(request.state, "uploads", request.app.state.uploads)
    return uploads


def _reader_factory(body: ReadRequest, request: Request, service: Service) -> Callable[[], Reader]:
    """An unknown id is refused now. Tokenizing the documents is left for a thread."""
    tenant = request.state.tenant
    documents = [_uploads(request).use(tenant, upload) for upload in dict.fromkeys(body.documents)]
    _, model = service.find(body.model)
    scoped = model.scoped(tenant=tenant, on_disk=False)
    thinking = body.thinking and model.is_chat and model.chat_format.can_think  # as on the other routes, no error
    return partial(Reader, scoped, documents, embedder=service.embedder_choice, system=body.system, thinking=thinking)


def _progress(emit: Emit) -> OnProgress:
    return lambda stage, done, total: emit({"progress": {"stage": stage, "done": done, "total": total}})


class _WorkResponse(Response):
    """Streams what blocking work emits. Once the client has left, `emit` raises, and that ends the work."""

    def __init__(self, service: Service, work: Callable[[Emit], None]) -> None:
        super().__init__()
        self._service, self._work = service, work
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Events] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(), watch_disconnect(receive) as disconnect:
            # Not on the loop's few worker threads, which every other request needs in order to start.
            threading.Thread(target=self._run, args=(disconnect.done,), name="gemlet-documents").start()
            await send_events(send, self._queue.get, StreamFormat(), self._service.settings.keep_alive_seconds)

    def _run(self, left: Callable[[], bool]) -> None:
        def emit(data: Json) -> None:
            if left() or self._service.stopping:
                raise ApiError(503, "The server is stopping.")  # only in that case is anyone there to read it
            self._post(Events(event(data)))

        try:
            self._work(emit)
            self._post(Events(DONE, last=True))
        except Exception as error:
            self._post(Events(event(ApiError.of(error).as_json()), last=True))

    def _post(self, events: Events) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, events)
