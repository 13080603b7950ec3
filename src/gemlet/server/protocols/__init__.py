"""OpenAI's, Anthropic's and Ollama's APIs, one module for each.

A protocol's route translates its request to `Task`s, and its `Writer` translates their replies to its own JSON and
events. The route returns a `ReplyResponse` of the two, which does the rest. To add a protocol, write such a module and
list its `PROTOCOL` here.
"""

from starlette.responses import Response

from gemlet.server import request_log
from gemlet.server.errors import ApiError, json_response
from gemlet.server.protocols import chat, completions, llama_server, messages, ollama, responses
from gemlet.server.protocols.base import Protocol

PROTOCOLS = (
    chat.PROTOCOL,
    completions.PROTOCOL,
    responses.PROTOCOL,
    messages.PROTOCOL,
    *llama_server.PROTOCOLS,
    *ollama.PROTOCOLS,
)


def protocol_of(path: str) -> Protocol:
    """The one that the client speaks, even if its path is wrong about /v1. Other routes count as chat completions."""
    if path.startswith("/api/"):
        return ollama.PROTOCOLS[0]  # all of its routes tell of errors in one way
    return next((one for one in PROTOCOLS if one.path.removeprefix("/v1") in path), chat.PROTOCOL)


def error_response(error: ApiError, path: str) -> Response:
    request_log.current().failed(error)
    return json_response(protocol_of(path).error_body(error), error.status, error.headers)
