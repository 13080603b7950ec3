"""Server-sent events: their text, the loop that sends them, and noticing that the client has left."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from starlette.types import Receive, Send

from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json, dump
from gemlet.server.settings import STALLED_SECONDS

DONE = "data: [DONE]\n\n"

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json, *, named: bool = False) -> str:
    text = f"data: {dump(data)}\n\n"
    return f"event: {data['type']}\n{text}" if named else text


class Events(NamedTuple):
    """Any number of whole events, to be sent at once."""

    text: str
    last: bool = False


class StreamFormat:
    """The events that any stream may need. These defaults are OpenAI's."""

    content_type = "text/event-stream"

    def keep_alive(self) -> Iterable[str]:
        yield ": keep-alive\n\n"

    def failure(self, error: ApiError) -> Iterable[str]:
        yield event(error.as_json())


async def send_events(
    send: Send,
    read: Callable[[], Awaitable[Events]],
    stream_format: StreamFormat,
    keep_alive_seconds: float,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Sends what `read` gives, up to its last events. If it raises, the stream ends with the error's event.

    When a keep-alive is due, `read` is cancelled and later called again, so it must lose nothing by being cancelled.
    """
    now = asyncio.get_running_loop().time
    headers = {"Content-Type": stream_format.content_type, **_HEADERS, **(headers or {})}
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
    due, last = now() + keep_alive_seconds, False
    while not last:
        try:
            async with asyncio.timeout_at(due):
                text, last = await read()
        except TimeoutError:
            text, due = "".join(stream_format.keep_alive()), now() + keep_alive_seconds
        except Exception as error:
            request_log.current().failed(failure := ApiError.of(error))
            text, last = "".join(stream_format.failure(failure)), True
        if text or last:
            try:
                async with asyncio.timeout(STALLED_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
            except TimeoutError:
                raise ApiError(408, "The client has stopped reading.", "client_stalled") from None
            due = now() + keep_alive_seconds


@contextmanager
def watch_disconnect(receive: Receive) -> Iterator["asyncio.Task[None]"]:
    """A task that is done once the client has left, or the block has ended."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.create_task(watch())
    try:
        yield task
    finally:
        task.cancel()
