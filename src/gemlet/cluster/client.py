"""The front's end of one request: it passes on a replica's answer, or the error if that replica dies."""

import asyncio
from types import SimpleNamespace

from starlette.types import Receive, Scope, Send

from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json
from gemlet.server.protocols import protocol_of

_STREAM_TYPES = (b"text/event-stream", b"application/x-ndjson")


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send = scope, send
        self._head: Json | None = None
        self._first = self._last = b""  # of the pieces of the body, which in a stream are whole events
        self.started = self.answered = False
        self.left = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can follow

    @property
    def finished(self) -> bool:
        return self.answered or self.left.done()

    async def send(self, message: Json) -> None:
        """Unless it is a stream's, the head is held until the body comes, so that another replica can still answer."""
        if message["type"] == "http.response.start":
            self._scope["route"], self._head = SimpleNamespace(path=message.pop("route")), message
            if dict(message["headers"]).get(b"content-type") not in _STREAM_TYPES:
                return
        else:
            self.answered = not message.get("more_body")
            self._last = message.get("body") or self._last
            self._first = self._first or self._last
        if not self.started and self._head:
            self.started = request_log.current().relayed = True
            await self._send(self._head)
        if message is not self._head:
            await self._send(message)

    async def fail(self, reason: str) -> None:
        error = ApiError(503, reason)
        if not self.started:
            raise error
        entry = request_log.current()
        entry.relayed = False  # the replica will write no line
        entry.failed(error)
        text = protocol_of(self._scope["path"]).cut_stream(error, self._first, self._last)
        await self._send({"type": "http.response.body", "body": text.encode()})
