"""Anthropic's messages."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from gemlet.api import Reply
from gemlet.server.events import Answer, event, new_id
from gemlet.server.protocols.blocks import Block, BlockWriter, blocks_of
from gemlet.server.protocols.shapes import (
    Format,
    Generation,
    Shape,
    function_call,
    function_tool,
    image_part,
    schema_of,
    skipped_tools,
    tool_result,
)
from gemlet.server.refusals import Json, Refusal, json_response
from gemlet.server.service import Served, Service, Task, watching

router = APIRouter()

# Claude Code opens its system prompt with such a line. It differs every time, so no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"

_DELTAS = {"thought": ("thinking", "thinking"), "text": ("text", "text"), "call": ("input_json", "partial_json")}
_SIGNATURE = "unsigned"  # some clients drop a thought that has none


class Source(Shape):
    type: str
    media_type: str = ""
    data: str = ""
    url: str | None = None
    file_id: str | None = None


class Plain(Shape):
    type: str
    text: str = ""
    source: Source | None = None
    title: str | None = None


class Content(Plain):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[Plain] | None = None
    is_error: bool | None = None


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content]


class Tool(Shape):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom")


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Shape):
    type: str = "disabled"
    budget_tokens: int | None = None


class OutputConfig(Shape):
    format: Format | None = None


class CountRequest(Generation):
    messages: list[Turn] = Field(min_length=1)
    system: str | list[Plain] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None


class MessagesRequest(CountRequest):
    max_tokens: int
    stop_sequences: list[str] | None = None


@router.post("/v1/messages")
async def messages(body: MessagesRequest, service: Served) -> Answer:
    task = _task(body, max_tokens=body.max_tokens, stop=body.stop_sequences)
    notice = skipped_tools(tool.type for tool in body.tools or () if tool.is_hosted)
    return Answer(service, [task], _MessageWriter(service, body), body.stream, notice)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request, service: Served) -> Response:
    _, model = service.find(body.model)
    with watching(request) as left:
        return json_response({"input_tokens": await service.count_tokens(model, _task(body), left)})


def without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _task(body: CountRequest, **more: object) -> Task:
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
        "schema": schema_of((body.output_config and body.output_config.format) or body.output_format),
        "continue_last": body.messages[-1].role == "assistant" or None,
    }
    return Task(body.sampling() | options | more, turns)


def _messages(turn: Turn) -> Iterable[Json]:
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts, calls, thoughts = [], [], []
    for block in turn.content:
        if block.type == "tool_result":
            given = [_part(one) for one in block.content] if isinstance(block.content, list) else [_text(block.content)]
            result, others = tool_result(block.tool_use_id, [_text("Error:")] * bool(block.is_error) + given)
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


def _part(block: Plain) -> Json:
    if block.type == "text":
        return _text(block.text)
    if not (source := block.source) or block.type not in ("image", "document"):
        raise Refusal(400, f"A block of the type {block.type!r:.40} is not supported, or lacks its source.")
    if source.type == "text":
        return _text(source.data)
    if source.type == "file":
        return {"type": "file", "file": {"file_id": source.file_id}}
    if source.type != "base64":
        raise Refusal(400, "gemlet never fetches a source; send the data itself, in base64.")
    url = f"data:{source.media_type};base64,{source.data}"
    if block.type == "image":
        return image_part(url)
    return {"type": "file", "file": {"file_data": url, "filename": block.title}}


class _MessageWriter(BlockWriter):
    def __init__(self, service: Service, body: MessagesRequest) -> None:
        super().__init__(service, body.model)
        self._max_tokens, self._context = body.max_tokens, self.model.context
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

    def failure(self, refusal: Refusal) -> Iterable[str]:
        yield event(refusal.for_anthropic(), named=True)

    def keep_alive(self) -> Iterable[str]:
        yield _event("ping")

    def _stop(self, reply: Reply) -> Json:
        written = reply.usage.completion_tokens
        # A loop is cut short of both limits, and must not make an agent shorten its conversation.
        full = written < self._max_tokens and reply.usage.prompt_tokens + written >= self._context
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
        arguments = json.loads(block.text)
    except ValueError:  # not begun, or cut off, which the stop reason says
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
