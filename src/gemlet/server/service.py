"""`Task`, the one kind of request that every protocol translates to, and the `Service` that starts tasks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple, cast

from fastapi import Depends, Request

from gemlet.api import Embedder, Model, Stream
from gemlet.documents.retrieval.corpus import EmbedderChoice
from gemlet.errors import GemletError
from gemlet.server.catalog import Catalog, Offer
from gemlet.server.errors import ApiError, Json
from gemlet.server.files import Parser, file_text
from gemlet.server.metrics import Metrics
from gemlet.server.model_pool import GiveWay, Hold, ModelPool
from gemlet.server.read_ahead import ReadAhead
from gemlet.server.runner import Run, Runner
from gemlet.server.settings import Settings

Left = Callable[[], bool]  # whether the client has left


@dataclass(frozen=True)
class Task:
    """One reply: to `messages`, or else continuing `prompt`. The options are those of `Model`."""

    options: Json
    messages: Sequence[Json] | None = None
    prompt: str | list[int] = ""
    had_files: bool = False  # their text has taken their place, and must stay off the disk
    suffix: str | None = None  # what follows the reply, which then fills in the middle


class Served(NamedTuple):
    """The model that answers a request, and its name in the answer."""

    name: str
    model: Model


class BaseService:
    """The part that needs no model, which the front of replicas has too: admitting requests and parsing files."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.parser = settings, Parser()
        self.read_ahead = ReadAhead()
        self.stopping = False
        self._admitted = 0  # only the event loop touches it

    @contextmanager
    def admit(self, replies: int = 1) -> Iterator[None]:
        if self._admitted + replies > (most := self.settings.most_requests):
            raise ApiError(429, f"The server takes {most} requests at a time; try again shortly.", "queue_full")
        self._admitted += replies
        try:
            yield
        finally:
            self._admitted -= replies

    def stop(self) -> None:
        """Ends all work, now and from now on, with an error that says why."""
        self.stopping = True
        self.parser.stop()
        self.read_ahead.stop()


class Service(BaseService):
    def __init__(self, settings: Settings, catalog: Catalog, pool: ModelPool, embedder: EmbedderChoice) -> None:
        super().__init__(settings)
        self.catalog, self.pool, self.started = catalog, pool, int(time.time())
        self.embedder_choice = partial(self._searcher, embedder) if callable(embedder) else embedder  # for documents
        self.metrics = Metrics(pool, settings.most_requests)
        self.runner = Runner(self.metrics)
        # Each of these kinds of work is slow, and must leave free the loop's few threads, which all requests need.
        self.waiting = ThreadPoolExecutor(settings.most_requests, "gemlet-waiting")  # for a model to load or download
        self.scoring = ThreadPoolExecutor(2, "gemlet-scoring")
        # Their steps take turns, so a short request need not wait for a few long ones to end.
        self.embedding = ThreadPoolExecutor(8, "gemlet-embedding")

    def stop(self) -> None:
        super().stop()
        self.runner.stop()

    def check(self, name: str | None) -> str:
        """The name that `hold` would give, or its error. Nothing is loaded."""
        return self.catalog.generator(name).name

    @contextmanager
    def hold(self, name: str | None, left: Left = lambda: False, give_way: GiveWay = None) -> Iterator[Served]:
        """Keeps a model loaded, on a worker thread. Holds must not nest, since each may wait for all others to end."""
        offer = self.catalog.generator(name)
        hold = self._acquire(offer, left, None, give_way)
        try:
            yield Served(offer.name, cast(Model, hold.models[offer.variant]))
        finally:
            self.pool.release(hold)

    @asynccontextmanager
    async def holding(
        self, name: str | None, left: Left = lambda: False, keep_alive: float | None = None
    ) -> AsyncIterator[Served]:
        """`hold` for the event loop. `keep_alive` is for how many seconds the model then stays loaded while idle."""
        offer = await asyncio.to_thread(self.catalog.generator, name)
        async with self.loaded(offer, left, keep_alive) as model:
            yield Served(offer.name, cast(Model, model))

    @asynccontextmanager
    async def loaded(self, offer: Offer, left: Left, keep_alive: float | None) -> AsyncIterator[Model | Embedder]:
        acquiring = self.waiting.submit(self._acquire, offer, left, keep_alive, None)
        try:
            yield (await asyncio.wrap_future(acquiring)).models[offer.variant]
        finally:
            acquiring.add_done_callback(self._release)  # at once, unless this task was cancelled while it waited

    def check_wanted(self, left: Left) -> None:
        if self.stopping:
            raise ApiError(503, "The server is stopping.")
        if left():
            raise ApiError(499, "The client has left.")

    def _acquire(self, offer: Offer, left: Left, keep_alive: float | None, give_way: GiveWay) -> Hold:
        with opening(offer):
            return self.pool.acquire(offer.source, partial(self.check_wanted, left), keep_alive, give_way)

    def _release(self, acquiring: Future[Hold]) -> None:
        if not acquiring.cancelled() and not acquiring.exception():
            self.pool.release(acquiring.result())

    def _searcher(self, choose: Callable[[], Embedder | None]) -> Embedder | None:
        if embedder := choose():
            embedder.step_lock = self.pool.step_lock
        return embedder

    async def start(self, run: Run, model: Model, tasks: Sequence[Task], scope: str) -> None:
        """On a worker thread, since templates, images and grammars take time."""
        tasks = await self._read_files(tasks, lambda: run.cancelled)

        def work() -> None:
            for task in tasks:
                if not run.cancelled:
                    self.runner.follow(run, model.engine, self._open(model, task, scope))

        await asyncio.to_thread(work)

    async def count_tokens(self, name: str | None, task: Task, left: Left) -> int:
        with self.admit():
            (task,) = await self._read_files([task], left)
            async with self.holding(name, left) as (_, model):
                messages, options = self._messages(task), _options(model, task)
                return await asyncio.to_thread(model.count_tokens, messages, **options)

    async def _read_files(self, tasks: Sequence[Task], left: Left) -> list[Task]:
        texts: dict[int, Json] = {}  # by the identity of the file's part, which the replies to a request share
        read = []
        for task in tasks:
            if files := [part for message in task.messages or () for part in _parts(message) if _is_file(part)]:
                for part in files:
                    if id(part) not in texts:
                        document = await self.parser.read(part["file"], left)
                        texts[id(part)] = {"type": "text", "text": file_text(document)}
                messages = [
                    message | {"content": [texts.get(id(part), part) for part in parts]}
                    if (parts := _parts(message))
                    else message
                    for message in task.messages or ()
                ]
                task = replace(task, messages=messages, had_files=True)
            read.append(task)
        return read

    def _open(self, model: Model, task: Task, scope: str) -> Stream:
        model = model.scoped(tenant=scope, on_disk=not task.had_files)
        options = _options(model, task)
        if task.messages is not None:
            return model.chat_stream(self._messages(task), **options)
        if task.suffix is not None:
            options["suffix"] = task.suffix
        elif self.settings.control_tokens and isinstance(task.prompt, str):
            options["control_tokens"] = True
        return model.generate_stream(task.prompt, **options)

    def _messages(self, task: Task) -> list[Json]:
        messages, images = [], 0
        for message in task.messages or ():
            if isinstance(content := message.get("content"), list):
                parts = [self._checked_part(part) for part in content]
                images += sum(part["type"] == "image_url" for part in parts)
                message = message | {"content": parts}
            messages.append(message)
        if images > (most := self.settings.most_images):
            raise ApiError(413, f"The request has {images} images, and the limit is {most}.")
        return messages

    def _checked_part(self, part: Json) -> Json:
        """Only these kinds reach the model. Its `image` parts must not, since they can name a file on this machine."""
        kind: Any = part.get("type")
        if kind in ("text", "image_url"):
            return {"type": kind, kind: part.get(kind)}
        if kind == "refusal":
            return {"type": "text", "text": part.get(kind)}
        raise ApiError(400, f"A part of the type {kind!r:.40} is not supported; send text, or images as data: URLs.")


@contextmanager
def opening(offer: Offer) -> Iterator[None]:
    """A fault in a model's files is the server's, and clients are not told where they lie."""
    try:
        yield
    except (GemletError, OSError) as error:
        reason = str(error).replace(f"{offer.source.path.parent}/", "")
        raise ApiError(503, f"{offer.name} could not be loaded: {reason}", "model_not_loaded") from None


def _parts(message: Json) -> list[Json]:
    return content if isinstance(content := message.get("content"), list) else []


def _is_file(part: Json) -> bool:
    return part.get("type") == "file" and isinstance(part.get("file"), dict)


def _options(model: Model, task: Task) -> Json:
    # Agents ask every model to think, so one that cannot is not an error here.
    options = {name: value for name, value in task.options.items() if value is not None}
    thinking = options.keys() & {"thinking", "thinking_budget"}
    if thinking and not model.chat_format.can_think:
        return {name: value for name, value in options.items() if name not in thinking}
    return options


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
