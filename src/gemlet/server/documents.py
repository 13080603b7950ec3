"""The routes under /documents: upload a file, have it read ahead, and ask for an answer with quotes."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.documents.qa import Reader
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.reader import ANSWER_TOKENS
from gemlet.documents.qa.results import answer_json
from gemlet.server.events import STREAM_HEADERS, event
from gemlet.server.protocols.shapes import Shape
from gemlet.server.refusals import Json, Refusal, json_response
from gemlet.server.service import Served, Service, watching
from gemlet.server.uploads import Uploads

router = APIRouter()

Emit = Callable[[Json], None]


class UploadRequest(Shape):
    file_data: str
    filename: str | None = None


class ReadRequest(Shape):
    model: str | None = None
    documents: list[str] = Field(min_length=1)


class AskRequest(ReadRequest):
    question: str = Field(pattern=r"\S")
    max_tokens: int = Field(ANSWER_TOKENS, ge=1)


@router.post("/documents")
async def upload(body: UploadRequest, request: Request, service: Served) -> Response:
    with service.admit(), watching(request) as left:
        document = await service.parser.read(body.model_dump(), left)
    held = _uploads(request).add(request.state.tenant, document)
    return json_response({"id": held, "file": document.file, "warnings": document.warnings, "unread": document.unread})


@router.delete("/documents/{upload}")
async def forget(upload: str, request: Request) -> Response:
    _uploads(request).remove(request.state.tenant, upload)
    return json_response({"id": upload, "deleted": True})


@router.post("/documents/read")
async def read(body: ReadRequest, request: Request, service: Served) -> Response:
    open_reader = _opener(body, request, service)

    def work(emit: Emit) -> None:
        open_reader().warm(on_progress=_progress(emit))

    return _Events(service, work)


@router.post("/documents/ask")
async def ask(body: AskRequest, request: Request, service: Served) -> Response:
    open_reader = _opener(body, request, service)

    def work(emit: Emit) -> None:
        items = open_reader().ask_stream(body.question, max_tokens=body.max_tokens, on_progress=_progress(emit))
        with closing(items):
            for item in items:
                if isinstance(item, str):
                    emit({"text": item})
                else:
                    emit({"result": answer_json(item), "summary": str(item.coverage)})

    return _Events(service, work)


def _uploads(request: Request) -> Uploads:
    """With replicas they are held by the front, which sends along those that a request names."""
    uploads: Uploads = getattr(request.state, "uploads", request.app.state.uploads)
    return uploads


def _opener(body: ReadRequest, request: Request, service: Service) -> Callable[[], Reader]:
    """An unknown id is refused now. Tokenizing the documents is left for a thread."""
    tenant = request.state.tenant
    documents = [_uploads(request).use(tenant, upload) for upload in dict.fromkeys(body.documents)]
    _, model = service.find(body.model)
    return lambda: Reader(model.scoped(tenant=tenant, on_disk=False), documents)


def _progress(emit: Emit) -> OnProgress:
    return lambda stage, done, total: emit({"progress": {"done": done, "total": total}})


class _Events(Response):
    """Streams what blocking work emits. Once the client has left, `emit` raises, and that ends the work."""

    def __init__(self, service: Service, work: Callable[[Emit], None]) -> None:
        super().__init__()
        self._service, self._work, self._left = service, work, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[str, bool]] = asyncio.Queue()  # (events, whether more follow)

        def post(text: str, more: bool) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, (text, more))

        with self._service.admit():
            watcher = asyncio.create_task(self._watch(receive))
            # Not on the loop's few worker threads, which every other request needs in order to start.
            threading.Thread(target=self._run, args=(post,), name="gemlet-documents").start()
            try:
                headers = [(name.lower().encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                more = True
                while more:
                    try:
                        text, more = await asyncio.wait_for(queue.get(), self._service.settings.keep_alive_seconds)
                    except TimeoutError:
                        text = ": keep-alive\n\n"
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            finally:
                self._left = True
                watcher.cancel()

    def _run(self, post: Callable[[str, bool], None]) -> None:
        def emit(data: Json) -> None:
            if self._left or self._service.runner.stopping:
                raise Refusal(503, "The server is stopping.")  # only in that case is anyone there to read it
            post(event(data), True)

        try:
            self._work(emit)
            post("data: [DONE]\n\n", False)
        except Exception as error:
            post(event(Refusal.of(error).for_openai()), False)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
