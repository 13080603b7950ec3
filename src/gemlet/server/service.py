"""`Task`, the one kind of request that every protocol translates to, and the `Service` that starts tasks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from gemlet.api import Embedder, Model, Stream
from gemlet.documents.retrieval.corpus import EmbedderChoice
from gemlet.server.errors import ApiError, Json
from gemlet.server.files import Parser, file_text
from gemlet.server.metrics import Metrics
from gemlet.server.read_ahead import ReadAhead
from gemlet.server.runner import Run, Runner
from gemlet.server.settings import Settings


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
    def __init__(
        self, model: Model, settings: Settings, adapted: Mapping[str, Model], embedder: EmbedderChoice
    ) -> None:
        super().__init__(settings)
        self.embedder = embedder if isinstance(embedder, Embedder) else None
        self.embedder_choice = embedder  # for the documents' routes, which fall back on the default
        self.engine, self.started = model.engine, int(time.time())
        self.models = {settings.name: model, **adapted}
        self.metrics = Metrics(self.engine, settings.most_requests)
        self.runner = Runner(self.engine, self.metrics)
        # Scoring a prompt is slow, and must leave free the loop's few threads, which every request needs to start.
        self.scoring = ThreadPoolExecutor(2, "gemlet-scoring")
        # Their steps take turns, so a short request need not wait for a few long ones to end.
        self.embedding = ThreadPoolExecutor(8, "gemlet-embedding")

    def stop(self) -> None:
        super().stop()
        self.runner.stop()

    def find(self, name: str | None) -> tuple[str, Model]:
        """Any name but an adapter's gets the model itself, since many clients insist on names of their own."""
        name = name if name is not None and name in self.models else self.settings.name
        return name, self.models[name]

    def check(self, name: str | None) -> str:
        """The name that `hold` would give, or its 404. Nothing is loaded."""
        return self.find(name)[0]

    @contextmanager
    def hold(
        self, name: str | None, left: Callable[[], bool] = lambda: False, give_way: Callable[[], None] | None = None
    ) -> Iterator[Served]:
        yield Served(*self.find(name))

    @asynccontextmanager
    async def holding(
        self, name: str | None, left: Callable[[], bool] = lambda: False, keep_alive: float | None = None
    ) -> AsyncIterator[Served]:
        yield Served(*self.find(name))

    async def start(self, run: Run, model: Model, tasks: Sequence[Task], scope: str) -> None:
        """On a worker thread, since templates, images and grammars take time."""
        tasks = await self._read_files(tasks, lambda: run.cancelled)

        def work() -> None:
            for task in tasks:
                if not run.cancelled:
                    self.runner.follow(run, self._open(model, task, scope))

        await asyncio.to_thread(work)

    async def count_tokens(self, model: Model | str | None, task: Task, left: Callable[[], bool]) -> int:
        model = model if isinstance(model, Model) else self.find(model)[1]
        with self.admit():
            (task,) = await self._read_files([task], left)
            return await asyncio.to_thread(lambda: model.count_tokens(self._messages(task), **_options(model, task)))

    async def _read_files(self, tasks: Sequence[Task], left: Callable[[], bool]) -> list[Task]:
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
        if task.messages is None:
            suffix: Json = {} if task.suffix is None else {"suffix": task.suffix}
            return model.generate_stream(task.prompt, **_options(model, task), **suffix)
        return model.chat_stream(self._messages(task), **_options(model, task))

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
