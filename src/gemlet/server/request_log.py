"""The log's line for each request.

Nothing that a client wrote may reach it. So it has a route's pattern and not the path, a model's own name and not the
one that was asked for, and an error's code and not its message, which may quote the request.
"""

import json
import logging
import re
import time
import traceback
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPMethod, HTTPStatus

from fastapi.routing import iter_route_contexts
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemlet.engine import Stats
from gemlet.server.errors import ApiError, log

_CLIENT_LEFT = 499  # nginx's status for a request that got no answer


@dataclass
class Entry:
    """What the code that answers a request adds to its line."""

    cause: str = ""  # why the replies ended, or the code of the error
    fields: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    replies: list[Stats] = field(default_factory=list)  # their tokens are counted when the request ends
    relayed: bool = False  # a replica has answered, and writes the line itself

    def count(self, **counts: int) -> None:
        self.counts.update(counts)

    def failed(self, error: ApiError) -> None:
        self.cause = error.code or _status_name(error.status)
        if error.param:
            self.fields["field"] = error.param.partition(".")[0]  # the later steps can be keys that the client chose
        elif not error.code and (frames := list(traceback.walk_tb((error.__cause__ or error).__traceback__))):
            frame, _ = frames[-1]
            self.fields["at"] = f"{frame.f_globals['__name__']}.{frame.f_code.co_name}".removeprefix("gemlet.")


_entry: ContextVar[Entry] = ContextVar("entry")


def current() -> Entry:
    """The entry of the request that is being answered. With the log off, one that nothing reads."""
    return _entry.get(Entry())


def show() -> None:
    """Sends the server's log to standard error, each line with its time."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


class RequestLog:
    """ASGI middleware. It goes outside all others, so that it sees the requests that they refuse."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, entry = time.perf_counter(), Entry()
        status, answered, left = _CLIENT_LEFT, False, False

        async def watched_receive() -> Message:
            nonlocal left
            message = await receive()
            left |= message["type"] == "http.disconnect" and not answered
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status, answered
            if message["type"] != "http.response.start":
                answered = not message.get("more_body")
            elif not left:
                status = message["status"]
            await send(message)

        token = _entry.set(entry)
        try:
            await self._app(scope, watched_receive, watched_send)
        finally:
            _entry.reset(token)
            if left:
                entry.cause = "client_left"
            if not entry.relayed:
                log.info(_line(scope, status, entry, time.perf_counter() - began))


def _line(scope: Scope, status: int, entry: Entry, seconds: float) -> str:
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
    for stats in list(entry.replies):
        entry.count(
            prompt_tokens=stats.submitted_tokens,
            cached_tokens=stats.cached_tokens,
            completion_tokens=stats.completion_tokens,
        )
    fields = {"cause": entry.cause or _status_name(status), **entry.fields, **entry.counts, "seconds": f"{seconds:.3f}"}
    return " ".join([method, _route(scope), str(status), *(f"{name}={_quoted(str(x))}" for name, x in fields.items())])


def _route(scope: Scope) -> str:
    """A request that the guards refuse has not been routed, so its route is looked up here."""
    if route := scope.get("route"):
        return str(route.path)
    patterns = (one.path for one in iter_route_contexts(scope["app"].routes) if one.path)
    return next((pattern for pattern in patterns if compile_path(pattern)[0].match(scope["path"])), "other")


def _status_name(status: int) -> str:
    return "client_left" if status == _CLIENT_LEFT else HTTPStatus(status).name.lower()


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"[\w.,:/@+-]+", value) else json.dumps(value)
