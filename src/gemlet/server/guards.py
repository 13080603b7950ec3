"""The checks that come before every route: a request's host name, origin, key, size and nesting."""

import hashlib
import hmac
import ipaddress

import numpy as np
from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemlet.server.errors import ApiError
from gemlet.server.protocols import error_response
from gemlet.server.settings import MOST_NESTING, Settings

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# No public DNS server answers for these. The second is how a container reaches the machine that it runs on.
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class Guards:
    """ASGI middleware. It puts the tenant's scope in `request.state.tenant`, and turns errors into answers."""

    def __init__(self, app: ASGIApp, settings: Settings, requests: Counter) -> None:
        self._app, self._settings, self._requests = app, settings, requests
        self._digests = [_digest(key.encode()) for key in self._settings.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        started = False

        async def counted(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self._requests.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        try:
            self._check_source(headers)
            if path not in ("/", "/health") and not path.startswith("/page/"):
                scope.setdefault("state", {})["tenant"] = self._tenant(headers)
            if (body := await self._body(headers, receive)) is not None:
                if not headers.get("content-type", "").startswith("multipart/"):
                    _check_nesting(body)
                    # `curl -d` calls JSON a form.
                    others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
                    scope["headers"] = [*others, (b"content-type", b"application/json")]
                await self._app(scope, replaying(body, receive), counted)
        except Exception as error:
            response = error_response(ApiError.of(error), path)  # this logs a bug even if it is too late to answer
            if not started:
                await response(scope, receive, counted)

    def _check_source(self, headers: Headers) -> None:
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A web page can point a name of its own at this machine, but not an address.
        if not _is_address(name) and not {name, "*"} & {*_LOCAL_NAMES, *map(str.lower, self._settings.hosts)}:
            message = f"The host name {name!r:.80} is not allowed; the server's --allow-host adds one."
            raise ApiError(403, message, "host_not_allowed")
        origin = headers.get("origin")
        if origin and origin.lower().partition("://")[2] != host and not {origin, "*"} & {*self._settings.origins}:
            message = f"The origin {origin!r:.80} is not allowed; the server's --allow-origin adds one."
            raise ApiError(403, message, "origin_not_allowed")

    def _tenant(self, headers: Headers) -> str:
        if not self._digests:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(key.encode("latin-1"))
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        raise ApiError(401, "A valid key is needed, in `Authorization: Bearer` or `x-api-key`.", "invalid_api_key")

    async def _body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left."""
        most, body = self._settings.most_body_bytes, bytearray()
        declared, more = int(headers.get("content-length", 0)), True
        while max(declared, len(body)) <= most:
            if not more:
                return bytes(body)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"The request's body is over the limit of {most:,} bytes.", "body_too_large")


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"gemlet key\0" + key).hexdigest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _check_nesting(body: bytes) -> None:
    """This runs before any JSON parser, since those recurse."""
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    if (2 * opening.astype(np.int8) - 1).cumsum(dtype=np.int32).max(initial=0) > MOST_NESTING:
        raise ApiError(413, f"The request's JSON is nested more than {MOST_NESTING} deep.", "nested_too_deep")


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has already been read, and then whatever `receive` gives."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
