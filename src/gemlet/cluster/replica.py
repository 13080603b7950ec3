"""What runs in a replica: the whole app, called through Serve's handles in place of a socket."""

import asyncio
import logging
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from fastapi import FastAPI
from prometheus_client import Metric
from starlette.types import Message, Scope

from gemlet.cluster.connection import Share
from gemlet.documents.document import Document
from gemlet.errors import GemletError
from gemlet.server.errors import log
from gemlet.server.guards import replaying

Build = Callable[[int], FastAPI]  # from the number of threads
Report = tuple[Literal["ready", "failed", "log"], str]


@dataclass(frozen=True)
class ForwardedUploads:
    """Stands in for `Uploads`, for one request. The front has checked whose documents they are."""

    documents: Mapping[str, Document]

    def use(self, tenant: str, upload: str) -> Document:
        return self.documents[upload]


class Replica:
    def __init__(self, share: Share, build: Build) -> None:
        self._share, self._build = share, build
        self._app: FastAPI | None = None
        self._answering: set[asyncio.Task[None]] = set()

    async def reports(self) -> AsyncIterator[Report]:
        """Loads the model, and then lasts as long as the process, so that the front hears of its end at once.

        A constructor that failed would be tried again and again by Serve, and be reported as a traceback.
        """
        reports: asyncio.Queue[Report] = asyncio.Queue()
        log.handlers, log.propagate = [_LogForwarder(reports)], False
        warnings.showwarning = lambda message, *where, **more: log.warning("Warning: %s", message)
        try:
            if (app := self._app) is None:
                app = await asyncio.to_thread(lambda: self._share.load(self._build))
        except (GemletError, OSError, MemoryError) as error:
            yield "failed", str(error) or "Out of memory."
            return
        self._app = app
        if app.state.service.settings.log_requests:
            log.setLevel(logging.INFO)
        yield "ready", app.state.description
        while True:
            yield await reports.get()

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's ASGI messages, in batches. To the app, a cancelled call looks like a client that has left."""
        if self._app is None:
            raise GemletError("This process has just replaced the one that the request was meant for.")
        unsent: list[Message] = []
        changed, left = asyncio.Event(), asyncio.Event()

        async def disconnect() -> Message:
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["route"] = getattr(scope.get("route"), "path", "other")
            unsent.append(message)
            changed.set()

        task = asyncio.create_task(self._app(scope, replaying(body, disconnect), send))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        task.add_done_callback(lambda _: changed.set())
        try:
            while unsent or not task.done():
                await changed.wait()
                changed.clear()
                ready, unsent = unsent, []
                yield ready
        finally:
            left.set()

    async def metrics(self) -> list[Metric]:
        return list(self._app.state.service.metrics.registry.collect()) if self._app else []


class _LogForwarder(logging.Handler):
    """Passes the log to the front, which prints it on the terminal of whoever started the server."""

    def __init__(self, reports: asyncio.Queue[Report]) -> None:
        super().__init__()
        self._reports, self._loop = reports, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._reports.put_nowait, ("log", record.getMessage()))
