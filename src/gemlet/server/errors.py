"""Errors as HTTP responses, and the JSON that all responses are written in."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from gemlet.errors import ContextError, GemletError, NumericalError

Json = dict[str, Any]

log = logging.getLogger("gemlet.server")

OVERFLOW = "context_length_exceeded"
# Claude Code and LangChain know an overflow by "prompt is too long", and inside a stream LangChain knows it only by
# "exceeds the context window".
_OVERFLOW_WORDS = "The prompt is too long: it exceeds the context window."

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error that the client is told of. Each protocol has its own form for it."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        told = cls._translated(error)
        told.__cause__ = error
        return told

    @classmethod
    def _translated(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ContextError):
            return cls(400, f"{_OVERFLOW_WORDS} {error}", OVERFLOW)
        if isinstance(error, GemletError):
            return cls(500 if isinstance(error, NumericalError) else 400, str(error))
        if isinstance(error, MemoryError):
            return cls(503, "The server ran out of memory.", "out_of_memory")
        # The error's own message is left out, since it may quote a prompt.
        log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return cls(500, "gemlet has a bug; the server's log says where.")

    def as_json(self) -> Json:
        """In OpenAI's form, which gemlet's own routes use too."""
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> Mapping[str, str]:
        return _HEADERS.get(self.status, {})


def dump(value: object) -> str:
    """In ASCII, so that no client takes a character of a reply, such as U+2028, for the end of a line."""
    return json.dumps(value, separators=(",", ":"))


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dump(body), status, headers, "application/json")
