"""What a protocol provides, and the response that runs its tasks and sends their replies through its writer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.api import Chunk, Reply
from gemlet.errors import ContextError
from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json, json_response
from gemlet.server.events import Events, StreamFormat, event, new_id, send_events, watch_disconnect
from gemlet.server.runner import Run
from gemlet.server.service import Served, Service, Task


@dataclass(frozen=True)
class Protocol:
    """All that the rest of the server, and the front of its replicas, know about one API."""

    path: str  # of the route that generates replies
    router: APIRouter
    error_body: Callable[[ApiError], Json] = ApiError.as_json
    # The event that ends a stream whose replica has died, from the first and the last events that the client got.
    cut_stream: Callable[[ApiError, bytes, bytes], str] = lambda error, first, last: event(error.as_json())


class Writer(StreamFormat, ABC):
    """One protocol's form of the replies to one request: `whole`, or a stream of `opening`, `chunk`s and `ending`."""

    streams_overflow = False  # whether a stream tells of too long a prompt by its `failure`, and not by its status

    def __init__(self, served: Served) -> None:
        self.name, self.model = served
        self.created = int(time.time())

    async def prepare(self, cancelled: Callable[[], bool]) -> None:
        """Any further work that the response needs, done once the request has been admitted."""

    async def fitted(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """The tasks to run, for a protocol in which they depend on the model."""
        return tasks

    def has_enough(self, chunk: Chunk) -> bool:
        """Sees every chunk first, and may end its reply, for a protocol that has limits of its own."""
        return False

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterable[str]: ...

    @abstractmethod
    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]: ...

    @abstractmethod
    def ending(self, replies: Sequence[Reply]) -> Iterable[str]: ...


class ReplyResponse(Response):
    """Nothing starts until it is sent, so that no way out of a route can leave work running."""

    _writer: Writer  # made once the model is loaded

    def __init__(
        self,
        service: Service,
        model_name: str | None,
        tasks: Sequence[Task],
        make_writer: Callable[[Served], Writer],
        stream: bool | None,
        headers: Mapping[str, str] | None = None,
        keep_alive: float | None = None,
    ) -> None:
        """`keep_alive` is for how many seconds the model stays loaded afterwards."""
        super().__init__()
        self._service, self._model_name, self._keep_alive = service, model_name, keep_alive
        self._tasks, self._make_writer, self._stream = tasks, make_writer, stream
        self._extra_headers = headers
        self._run = Run()
        self._replies: dict[int, Reply] = {}  # those that have ended, by the index of their task
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, run = self._service, self._run
        with service.admit(len(self._tasks)), watch_disconnect(receive) as disconnect:
            disconnect.add_done_callback(lambda _: self._cancel())
            async with service.holding(self._model_name, lambda: run.cancelled, self._keep_alive) as served:
                try:
                    self._writer = self._make_writer(served)
                    await self._answer(scope, receive, send)
                finally:
                    run.cancel()
                    self._log(served.name)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, run, writer = self._service, self._run, self._writer
        await writer.prepare(lambda: run.cancelled or service.stopping)
        try:
            await service.start(run, writer.model, await writer.fitted(self._tasks), scope["state"]["tenant"])
        except ContextError as error:
            if not (self._stream and writer.streams_overflow):
                raise
            run.events.put_nowait((0, error))
        while not (self._stream or run.cancelled or self._complete):
            await self._next_chunk()
        if run.cancelled:
            return
        if self._stream:
            seconds = service.settings.keep_alive_seconds
            await send_events(send, self._next_events, writer, seconds, self._extra_headers)
        else:
            await json_response(writer.whole(self._ordered), 200, self._extra_headers)(scope, receive, send)

    def _log(self, model_name: str) -> None:
        entry = request_log.current()
        entry.fields["model"] = model_name
        entry.cause = entry.cause or ",".join(sorted({reply.finish_reason or "" for reply in self._replies.values()}))
        entry.replies += [stream.stats for stream in self._run.streams]

    @property
    def _complete(self) -> bool:
        return len(self._replies) == len(self._tasks)

    @property
    def _ordered(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]

    def _cancel(self) -> None:
        self._run.cancel()
        self._run.events.put_nowait(None)  # wakes `_next_chunk`

    async def _next_chunk(self) -> tuple[int, Chunk] | None:
        """With the index of its task. None if a reply has ended instead, or the run was cancelled."""
        if (happened := await self._run.events.get()) is None:
            return None
        index, item = happened
        if isinstance(item, BaseException):
            raise ApiError.of(item)
        if isinstance(item, Chunk):
            if self._writer.has_enough(item):
                self._run.streams[index].cancel()
            return index, item
        self._replies[index] = item
        return None

    async def _next_events(self) -> Events:
        if not self._opened:
            self._opened = True
            return Events("".join(self._writer.opening(self._run.prompt_tokens if self._run.streams else 0)))
        chunk = await self._next_chunk()
        if self._run.cancelled:
            return Events("", last=True)
        if self._complete:
            return Events("".join(self._writer.ending(self._ordered)), last=True)
        return Events("".join(self._writer.chunk(*chunk)) if chunk else "")


@dataclass
class Block:
    """A part of a reply, for the protocols that list a reply's thoughts, texts and tool calls separately."""

    kind: Literal["thought", "text", "call"]
    text: str  # of a call, its arguments
    call_id: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        self.id = new_id("")


def blocks_of(reply: Reply) -> list[Block]:
    texts = [block for block in (Block("thought", reply.reasoning), Block("text", reply.text)) if block.text]
    return texts + [Block("call", call.arguments, call.id, call.name) for call in reply.tool_calls]


class BlockWriter(Writer):
    """Turns chunks into the beginning, growth and end of blocks. Only the last of `blocks` is open."""

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self.blocks: list[Block] = []

    @abstractmethod
    def begin(self, index: int, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def extend(self, index: int, block: Block, text: str) -> Iterable[str]: ...

    @abstractmethod
    def end(self, index: int, block: Block, cut: bool) -> Iterable[str]: ...

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        pieces = [piece for piece in (Block("thought", chunk.reasoning), Block("text", chunk.text)) if piece.text]
        pieces += [Block("call", call.arguments, call.id or "", call.name or "") for call in chunk.tool_calls]
        for piece in pieces:
            last = self.blocks[-1] if self.blocks else None
            if not last or last.kind != piece.kind or piece.call_id not in ("", last.call_id):
                yield from self.end_last()
                self.blocks.append(last := Block(piece.kind, "", piece.call_id, piece.name))
                yield from self.begin(len(self.blocks) - 1, last)
            if piece.text:
                last.text += piece.text
                yield from self.extend(len(self.blocks) - 1, last, piece.text)

    def end_last(self, cut: bool = False) -> Iterable[str]:
        return self.end(len(self.blocks) - 1, self.blocks[-1], cut) if self.blocks else ()
