"""Anthropic's messages."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from gemlet.api import Reply
from gemlet.chat.json_values import plain_json
from gemlet.errors import GemletError
from gemlet.server import request_log
from gemlet.server.errors import ERROR_TYPES, ApiError, Json, json_response
from gemlet.server.events import event, new_id, watch_disconnect
from gemlet.server.protocols.base import Block, BlockWriter, Protocol, ReplyResponse, blocks_of
from gemlet.server.protocols.payloads import (
    Format,
    GenerationRequest,
    Payload,
    function_call,
    function_tool,
    image_part,
    schema_of,
    skipped_tools,
    tool_result,
)
from gemlet.server.service import CurrentService, Served, Task

router = APIRouter()

# Claude Code opens its system prompt with such a line. It differs every time, so no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"

_DELTAS = {"thought": ("thinking", "thinking"), "text": ("text", "text"), "call": ("input_json", "partial_json")}
_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_SIGNATURE = "unsigned"  # some clients drop a thought that has none


class Source(Payload):
    type: str
    media_type: str = ""
    data: str = ""
    url: str | None = None
    file_id: str | None = None


class SimpleBlock(Payload):
    type: str
    text: str = ""
    source: Source | None = None
    title: str | None = None
    tool_name: str = ""


class ContentBlock(SimpleBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[SimpleBlock] | None = None
    is_error: bool | None = None


class Turn(Payload):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Payload):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom")


class ToolChoice(Payload):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Payload):
    type: str = "disabled"
    budget_tokens: int | None = None


class OutputConfig(Payload):
    format: Format | None = None


class CountRequest(GenerationRequest):
    messages: list[Turn] = Field(min_length=1)
    system: str | list[SimpleBlock] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None


class MessagesRequest(CountRequest):
    max_tokens: int
    stop_sequences: list[str] | None = None


@router.post("/v1/messages")
async def messages(body: MessagesRequest, service: CurrentService) -> ReplyResponse:
    task = _task(body, body.max_tokens, body.stop_sequences)
    notice = skipped_tools(tool.type for tool in body.tools or () if tool.is_hosted)
    writer = partial(_MessageWriter, task.options["max_tokens"])
    return ReplyResponse(service, body.model, [task], writer, body.stream, notice)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request, service: CurrentService) -> Response:
    with watch_disconnect(request.receive) as disconnect:
        count = await service.count_tokens(body.model, _task(body), disconnect.done)
    request_log.current().count(prompt_tokens=count)
    return json_response({"input_tokens": count})


def without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _task(body: CountRequest, max_tokens: int | None = None, stop: list[str] | None = None) -> Task:
    texts = [body.system] if isinstance(body.system, str) else [block.text for block in body.system or ()]
    system = "\n\n".join(filter(None, map(without_billing, texts)))
    turns = [{"role": "system", "content": system}] if system else []
    turns += [message for turn in body.messages for message in _messages(turn)]
    choice, thinking = body.tool_choice or ToolChoice(), body.thinking or Thinking()
    tools = [
        function_tool(t.name, t.description, t.input_schema, t.strict) for t in body.tools or () if not t.is_hosted
    ]
    named = {"type": "function", "function": {"name": choice.name}}
    options = {
        "tools": tools or None,
        "tool_choice": {"any": "required", "tool": named, "none": "none" if tools else None}.get(choice.type),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "thinking": thinking.type != "disabled",
        "thinking_budget": thinking.budget_tokens if thinking.type != "disabled" else None,
        "stop": stop,
        "continue_last": body.messages[-1].role == "assistant" or None,
    }
    schema = schema_of((body.output_config and body.output_config.format) or body.output_format)
    return Task(body.options(max_tokens, schema) | options, turns)


def _messages(turn: Turn) -> Iterable[Json]:
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts, calls, thoughts = [], [], []
    for block in turn.content:
        if block.type == "tool_result":
            given = [_part(one) for one in block.content] if isinstance(block.content, list) else [_text(block.content)]
            if block.is_error:
                given.insert(0, _text("Error:"))
            result, others = tool_result(block.tool_use_id, given)
            parts += others
            yield result
        elif block.type == "tool_use":
            calls.append(function_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking)
        else:
            parts.append(_part(block))
    if parts or calls or thoughts:
        yield {"role": turn.role, "content": parts, "reasoning": "".join(thoughts), "tool_calls": calls or None}


def _text(text: str | None) -> Json:
    return {"type": "text", "text": text or ""}


def _part(block: SimpleBlock) -> Json:
    if block.type == "text":
        return _text(block.text)
    if block.type == "tool_reference":  # what a search for tools has found; the prompt already declares every tool
        return _text(f"The tool {block.tool_name} is available.")
    if not (source := block.source) or block.type not in ("image", "document"):
        raise ApiError(400, f"A block of the type {block.type!r:.40} is not supported, or lacks its source.")
    if source.type == "text":
        return _text(source.data)
    if source.type == "file":
        return {"type": "file", "file": {"file_id": source.file_id}}
    if source.type != "base64":
        raise ApiError(400, "gemlet never fetches a source; send the data itself, in base64.")
    url = f"data:{source.media_type};base64,{source.data}"
    if block.type == "image":
        return image_part(url)
    return {"type": "file", "file": {"file_data": url, "filename": block.title}}


class _MessageWriter(BlockWriter):
    def __init__(self, max_tokens: int | None, served: Served) -> None:
        super().__init__(served)
        self._max_tokens, self._context = max_tokens, self.model.context
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.name}

    def whole(self, replies: Sequence[Reply]) -> Json:
        content = [_block(block) for block in blocks_of(replies[0])]
        return self._head | {"content": content, "usage": _usage(replies[0])} | self._stop(replies[0])

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        # How much is cached is not known yet; `message_delta` corrects the count.
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield _event("message_start", message=self._head | empty | {"usage": usage})

    def begin(self, index: int, block: Block) -> Iterable[str]:
        yield _event("content_block_start", index=index, content_block=_block(block))

    def extend(self, index: int, block: Block, text: str) -> Iterable[str]:
        kind, field = _DELTAS[block.kind]
        yield _event("content_block_delta", index=index, delta={"type": f"{kind}_delta", field: text})

    def end(self, index: int, block: Block, cut: bool) -> Iterable[str]:
        if block.kind == "thought":
            yield _event("content_block_delta", index=index, delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield _event("content_block_stop", index=index)

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        yield from self.end_last()
        yield _event("message_delta", delta=self._stop(replies[0]), usage=_usage(replies[0]))
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Iterable[str]:
        yield _error_event(error)

    def keep_alive(self) -> Iterable[str]:
        yield _event("ping")

    def _stop(self, reply: Reply) -> Json:
        written = reply.usage.completion_tokens
        # A reply that repeats itself is stopped before either limit. That must not make an agent shorten its history.
        full = written != self._max_tokens and reply.usage.prompt_tokens + written >= self._context
        cut = "model_context_window_exceeded" if full else "max_tokens"
        reason = {"length": cut, "tool_calls": "tool_use"}.get(reply.finish_reason or "", "end_turn")
        return {"stop_reason": "stop_sequence" if reply.stop_string else reason, "stop_sequence": reply.stop_string}


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind} | fields, named=True)


def _block(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = plain_json(json.loads(block.text), "The call")
    except (ValueError, GemletError):  # not begun, cut off as the stop reason says, or with a number such as 1e999
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(reply: Reply) -> Json:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _error_event(error: ApiError) -> str:
    return event(_error_body(error), named=True)


PROTOCOL = Protocol("/v1/messages", router, _error_body, lambda error, first, last: _error_event(error))
