"""The routes that put a model to work on documents, and stream what it does."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.api import Model
from gemlet.documents.qa.reader import ANSWER_TOKENS, Reader
from gemlet.documents.qa.results import answer_json
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json
from gemlet.server.events import DONE, Events, StreamFormat, event, send_events, watch_disconnect
from gemlet.server.libraries import libraries_of
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Service
from gemlet.server.uploads import uploads_of

router = APIRouter()


class DocumentsRequest(Payload):
    model: str | None = None
    documents: list[str] = Field([])
    library: str | None = None


class ReadRequest(DocumentsRequest):
    system: str | None = None
    thinking: bool = False


class Turn(Payload):
    question: str
    answer: str


class AskRequest(ReadRequest):
    question: str = Field(pattern=r"\S")
    max_tokens: int = Field(ANSWER_TOKENS, ge=1)
    history: list[Turn] = Field([])


class Work(Response):
    """Runs blocking work on the documents that a request names, and streams what that emits.

    An unknown document, library or model is refused at once. Everything slow is left for the work's own thread.
    """

    def __init__(
        self, body: DocumentsRequest, request: Request, service: Service, run: Callable[["Work"], None]
    ) -> None:
        super().__init__()
        if not body.documents and body.library is None:
            raise ApiError(400, "documents: Name at least one document, or a library.", param="documents")
        self._service, self._run, self._tenant = service, run, request.state.tenant
        self._documents = [uploads_of(request).use(self._tenant, one) for one in dict.fromkeys(body.documents)]
        self._library = None if body.library is None else libraries_of(request).find(body.library)
        self.model_name = service.check(body.model)
        self._entry = request_log.current()
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Events | Exception] = asyncio.Queue()
        self._left: Callable[[], bool] = lambda: False

    @cached_property
    def corpus(self) -> Corpus:
        embedder = self._service.embedder_choice
        if self._library is None:
            return Corpus(self._documents, embedder=embedder)
        return self._library.corpus(self._documents, embedder, lambda *count: self.progress("indexing", *count))

    @contextmanager
    def model(self, stop: threading.Event | None = None) -> Iterator[Model]:
        """Keeps the model loaded. Work with a `stop` outlasts the request, and gives way to another model."""
        left, give_way = (stop.is_set, stop.set) if stop else (self._left, None)
        with self._service.hold(self.model_name, left=left, give_way=give_way) as (_, model):
            scoped = model.scoped(tenant=self._tenant, on_disk=False)
            self._entry.fields["model"], scoped.started = self.model_name, self._entry.replies
            yield scoped

    @contextmanager
    def reader(
        self, system: str | None = None, thinking: bool = False, stop: threading.Event | None = None
    ) -> Iterator[Reader]:
        corpus = self.corpus  # indexing needs no model
        with self.model(stop) as model:
            can_think = model.is_chat and model.chat_format.can_think  # as on the other routes, no error if it cannot
            yield Reader(model, corpus, system=system, thinking=thinking and can_think)

    def emit(self, data: Json) -> None:
        """Once the client has left, this raises, and that ends the work."""
        if self._left() or self._service.stopping:
            raise ApiError(503, "The server is stopping.")  # only in that case is anyone there to read it
        self._post(Events(event(data)))

    def progress(self, stage: str, done: int, total: int | None) -> None:
        self.emit({"progress": {"stage": stage, "done": done, "total": total}})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(), watch_disconnect(receive) as disconnect:
            self._left = disconnect.done
            # Not on the loop's few worker threads, which every other request needs in order to start.
            threading.Thread(target=self._work, name="gemlet-documents").start()
            await send_events(send, self._next, StreamFormat(), self._service.settings.keep_alive_seconds)

    async def _next(self) -> Events:
        if isinstance(item := await self._queue.get(), Exception):
            raise item
        return item

    def _work(self) -> None:
        try:
            self._run(self)
            self._post(Events(DONE, last=True))
        except Exception as error:
            known = ApiError.of(error)  # made anew, since a traceback would keep the model alive
            self._post(ApiError(known.status, known.message, known.code, known.param))

    def _post(self, item: Events | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


@router.post("/documents/read")
async def read(body: ReadRequest, request: Request, service: CurrentService) -> Response:
    def run(work: Work) -> None:
        with work.reader(body.system, body.thinking) as reader:
            reader.warm(on_progress=work.progress, ahead=False)

    return Work(body, request, service, run)


@router.post("/documents/ask")
async def ask(body: AskRequest, request: Request, service: CurrentService) -> Response:
    def run(work: Work) -> None:
        def read_ahead(stop: threading.Event) -> bool:
            with work.reader(body.system, body.thinking, stop) as reader:
                return reader.warm(stop=stop)

        key = (request.state.tenant, work.model_name, body.system, body.thinking, body.library, *body.documents)
        service.read_ahead.pause(key)
        with work.reader(body.system, body.thinking) as reader:
            conversation = reader.conversation([(turn.question, turn.answer) for turn in body.history])
            items = conversation.ask_stream(body.question, max_tokens=body.max_tokens, on_progress=work.progress)
            with closing(items):
                for item in items:
                    if isinstance(item, str):
                        work.emit({"text": item})
                        continue
                    work.emit({"result": answer_json(item) | {"model": work.model_name}, "summary": str(item.coverage)})
                    if item.coverage.method == "search":
                        service.read_ahead.start(key, read_ahead)

    return Work(body, request, service, run)
