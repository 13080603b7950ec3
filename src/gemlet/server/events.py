"""Sending a request's replies, whole or as server-sent events, and noticing when the client leaves."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.api import Chunk, Reply
from gemlet.server.refusals import Json, Refusal, dump, json_response
from gemlet.server.runner import Run
from gemlet.server.service import Service, Task

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json, *, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {dump(data)}\n\n"


class Writer(ABC):
    """One protocol's form of the replies to one request. All but `whole` give server-sent events."""

    def __init__(self, service: Service, asked: str | None) -> None:
        (self.name, self.model), self.created = service.find(asked), int(time.time())

    async def prepare(self, cancelled: Callable[[], bool]) -> None:  # noqa: B027
        """Any further work that the answer needs, done once the request has been admitted."""

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterable[str]: ...

    @abstractmethod
    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]: ...

    @abstractmethod
    def ending(self, replies: Sequence[Reply]) -> Iterable[str]: ...

    def failure(self, refusal: Refusal) -> Iterable[str]:
        yield event(refusal.for_openai())

    def keep_alive(self) -> Iterable[str]:
        yield ": keep-alive\n\n"


class Answer(Response):
    """Nothing starts until it is sent, so that no way out of a route can leave work running."""

    def __init__(
        self,
        service: Service,
        tasks: Sequence[Task],
        writer: Writer,
        stream: bool | None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._service, self._tasks, self._writer, self._stream = service, tasks, writer, stream
        self._extra = dict(headers or {})
        self._replies: dict[int, Reply] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        run = Run(self._service.engine)
        with self._service.admit(len(self._tasks)):
            watcher = asyncio.create_task(_watch(receive, run))
            try:
                await self._writer.prepare(lambda: run.cancelled or bool(self._service.runner.stopping))
                await self._service.start(run, self._writer.model, self._tasks, scope["state"]["tenant"])
                if not self._stream:
                    while not run.cancelled and not self._complete:
                        await self._next(run)
                    if not run.cancelled:
                        await json_response(self._writer.whole(self._ordered), 200, self._extra)(scope, receive, send)
                elif not run.cancelled:
                    await self._send_events(run, send)
            finally:
                watcher.cancel()
                run.cancel()

    @property
    def _complete(self) -> bool:
        return len(self._replies) == len(self._tasks)

    @property
    def _ordered(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]

    async def _next(self, run: Run) -> tuple[int, Chunk] | None:
        if (news := await run.news.get()) is None:
            return None
        index, item = news
        if isinstance(item, BaseException):
            raise Refusal.of(item)
        if isinstance(item, Chunk):
            return index, item
        self._replies[index] = item
        return None

    async def _send_events(self, run: Run, send: Send) -> None:
        writer, patience = self._writer, self._service.settings.keep_alive_seconds
        due = 0.0

        async def write(events: Iterable[str], more: bool = True) -> None:
            nonlocal due
            if (text := "".join(events)) or not more:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
                due = run.loop.time() + patience

        headers = [(name.lower().encode(), value.encode()) for name, value in (STREAM_HEADERS | self._extra).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        due = run.loop.time() + patience
        try:
            await write(writer.opening(run.prompt_tokens))
            while not self._complete:
                try:
                    async with asyncio.timeout_at(due):
                        news = await self._next(run)
                except TimeoutError:
                    await write(writer.keep_alive())
                    continue
                if run.cancelled:
                    return
                if news:
                    await write(writer.chunk(*news))
            await write(writer.ending(self._ordered), more=False)
        except Exception as error:
            await write(writer.failure(Refusal.of(error)), more=False)


async def _watch(receive: Receive, run: Run) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.cancel()
    run.news.put_nowait(None)
