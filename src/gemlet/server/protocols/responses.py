"""OpenAI's Responses API, without stored state."""

import itertools
import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter
from pydantic import Field
from pydantic_core import from_json

from gemlet.api import Reply
from gemlet.chat import thought_markers
from gemlet.chat.json_values import salvaged
from gemlet.server.errors import OVERFLOW, ApiError, Json
from gemlet.server.events import event, new_id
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
    thinks,
    tool_result,
)
from gemlet.server.service import CurrentService, Served, Task

router = APIRouter()

_STREAMED = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}

# A custom tool takes free text, which the model gives as a function's one argument.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Part(Payload):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    filename: str | None = None


class Item(Payload):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: str | list[Part] | None = None


class Grammar(Payload):
    definition: str | None = None


class BaseTool(Payload):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Grammar | None = None


class Tool(BaseTool):
    tools: list[BaseTool] = Field(default_factory=list)  # of a namespace


class ToolChoice(Payload):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Text(Payload):
    format: Format | None = None


class Reasoning(Payload):
    effort: str | None = None


class ResponsesRequest(GenerationRequest):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    background: bool | None = None


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, service: CurrentService) -> ReplyResponse:
    notice = skipped_tools(one.tool.type for one in _offered_tools(body) if one.is_hosted)
    return ReplyResponse(service, body.model, [_task(body)], partial(_ResponseWriter, body), body.stream, notice)


class _OfferedTool(NamedTuple):
    tool: BaseTool
    namespace: str | None

    @property
    def is_hosted(self) -> bool:
        return self.tool.type not in ("function", "custom")


def _offered_tools(body: ResponsesRequest) -> list[_OfferedTool]:
    return [
        _OfferedTool(member, tool.name if tool.type == "namespace" else None)
        for tool in body.tools or ()
        for member in (tool.tools if tool.type == "namespace" else [tool])
    ]


def _flat_name(namespace: str | None, name: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name or ""


def _task(body: ResponsesRequest) -> Task:
    for name in ("previous_response_id", "conversation", "background"):
        if getattr(body, name):
            raise ApiError(400, f"gemlet stores no responses, so `{name}` is not supported.", param=name)
    tools = [_function(one) for one in _offered_tools(body) if not one.is_hosted]
    choice: object = body.tool_choice if tools or body.tool_choice not in ("auto", "none") else None
    if isinstance(choice, ToolChoice):
        choice = {"type": "function", "function": {"name": _flat_name(choice.namespace, choice.name)}}
    options = {
        "tools": tools or None,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "thinking": thinks(body.reasoning.effort if body.reasoning else None),
    }
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
    schema = schema_of(body.text.format if body.text else None)
    return Task(body.options(body.max_output_tokens, schema) | options, messages + _messages(items))


def _function(one: _OfferedTool) -> Json:
    tool, name = one.tool, _flat_name(one.namespace, one.tool.name)
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description or ""
    if tool.format and tool.format.definition:
        description += f"\nThe input follows this grammar:\n{tool.format.definition}"
    return function_tool(name, description, _FREE_TEXT)


def _messages(items: Iterable[Item]) -> list[Json]:
    messages: list[Json] = []
    attached: list[Json] = []  # images and files among tools' results, which wait until the last result

    def assistant() -> Json:
        """A turn's thought, text and calls are items of their own here, and one message to the model."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": ""})
        return messages[-1]

    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            result, others = tool_result(item.call_id or "", _parts(item.output))
            messages.append(result)
            attached += others
            continue
        if attached:
            messages.append({"role": "user", "content": attached})
            attached = []
        if item.type in ("function_call", "custom_tool_call"):
            text = json.dumps({"input": item.input}, ensure_ascii=False)
            arguments = item.arguments if item.type == "function_call" else text
            call = function_call(item.call_id or "", _flat_name(item.namespace, item.name), arguments)
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            assistant()["reasoning"] += "".join(part.get("text", "") for part in _parts(item.content or item.summary))
        elif item.type != "message":
            raise ApiError(400, f"An input item of the type {item.type!r:.40} is not supported.", param="input")
        elif item.role == "assistant":
            assistant()["content"] += _parts(item.content)
        else:
            content = item.content if isinstance(item.content, str) else _parts(item.content)
            messages.append({"role": item.role, "content": content})
    if attached:
        messages.append({"role": "user", "content": attached})
    return messages


def _parts(content: str | list[Part] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [_part(part) for part in content or ()]


def _part(part: Part) -> Json:
    if part.type.endswith("text") or part.type == "refusal":
        return {"type": "text", "text": part.text or part.refusal}
    if part.type == "input_image":
        return image_part(part.image_url)
    if part.type == "input_file":
        return {
            "type": "file",
            "file": part.model_dump(include={"file_id", "file_data", "filename"}, exclude_none=True),
        }
    raise ApiError(400, f"A part of the type {part.type!r:.40} is not supported.", param="input")


class _ResponseWriter(BlockWriter):
    streams_overflow = True  # Codex knows one only as a failed response

    def __init__(self, body: ResponsesRequest, served: Served) -> None:
        super().__init__(served)
        self._tools = {
            _flat_name(one.namespace, one.tool.name): one for one in _offered_tools(body) if not one.is_hosted
        }
        self._markers = thought_markers(self.model.tokenizer)
        self._numbers = itertools.count()
        echoed = body.model_dump(include={"instructions", "max_output_tokens", "temperature", "top_p", "metadata"})
        given = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._head = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "tools": [tool for tool in given.get("tools") or () if tool["type"] in ("function", "custom", "namespace")],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._final(replies[0], blocks_of(replies[0]))

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        yield self._event("created", response=self._head)
        yield from self.keep_alive()

    def keep_alive(self) -> Iterable[str]:
        """An event, since Codex's idle timer does not see comments."""
        yield self._event("in_progress", response=self._head)

    def begin(self, index: int, block: Block) -> Iterable[str]:
        item, part = self._item(block, "in_progress"), _content_part(block)
        if part:
            item["content"] = []
        yield self._event("output_item.added", output_index=index, item=item)
        if part:
            yield self._block_event(index, block, "content_part.added", part=part)

    def extend(self, index: int, block: Block, text: str) -> Iterable[str]:
        if not self._is_custom(block):
            yield self._block_event(index, block, f"{_STREAMED[block.kind]}.delta", delta=text)

    def end(self, index: int, block: Block, cut: bool) -> Iterable[str]:
        if cut and self._is_custom(block):
            return  # Codex runs any call that is `done`, and half of a free text, unlike half of JSON, can be run
        item = self._item(block, "incomplete" if cut else "completed")
        if self._is_custom(block):
            yield self._block_event(index, block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._block_event(index, block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._block_event(
                index, block, "function_call_arguments.done", arguments=block.text, name=item["name"]
            )
        else:
            yield self._block_event(index, block, f"{_STREAMED[block.kind]}.done", text=block.text)
            yield self._block_event(index, block, "content_part.done", part=_content_part(block))
        yield self._event("output_item.done", output_index=index, item=item)

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        yield from self.end_last(replies[0].finish_reason == "length")
        final = self._final(replies[0], self.blocks)
        yield self._event(final["status"], response=final)

    def failure(self, error: ApiError) -> Iterable[str]:
        if error.code == OVERFLOW:  # OpenAI's SDK raises an exception for this event, and not for the next
            fields = {"code": error.code, "message": error.message, "param": "input"} | error.as_json()
            yield event({"type": "error", "sequence_number": next(self._numbers)} | fields, named=True)
        yield _failed(self._head, next(self._numbers), error)

    def _event(self, kind: str, **fields: Any) -> str:
        return _numbered(kind, next(self._numbers), **fields)

    def _block_event(self, index: int, block: Block, kind: str, **fields: Any) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, output_index=index, item_id=_id(block), **fields)

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name].tool.type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _id(block), "status": status}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": [_content_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content_part(block)]}
        tool, namespace = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": salvaged(block.text).get("input", "")}
        return item | {"type": "function_call", "arguments": block.text}

    def _final(self, reply: Reply, blocks: list[Block]) -> Json:
        cut, usage = reply.finish_reason == "length", reply.usage
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(one, "incomplete" if cut and one is blocks[-1] else "completed") for one in blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(reply)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _reasoning_tokens(self, reply: Reply) -> int:
        """Up to and with the marker that closes the thought."""
        if not reply.reasoning or not self._markers:
            return 0
        closing, ids = self._markers[1], reply.token_ids
        return ids.index(closing) + 1 if closing in ids else len(ids)


def _cut_stream(error: ApiError, first: bytes, last: bytes) -> str:
    """The event repeats the response's head from `first`, and continues the numbering of `last`."""
    if not first:
        return _failed({"object": "response", "output": []}, 0, error)
    opening, latest = (from_json(events.rpartition(b"\ndata: ")[2]) for events in (first, last))
    return _failed(opening["response"], latest["sequence_number"] + 1, error)


def _failed(head: Json, number: int, error: ApiError) -> str:
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    details = {"code": OVERFLOW if error.code == OVERFLOW else code, "message": error.message}
    return _numbered("failed", number, response=head | {"status": "failed", "error": details})


def _numbered(kind: str, number: int, **fields: Any) -> str:
    return event({"type": f"response.{kind}", "sequence_number": number} | fields, named=True)


def _id(block: Block) -> str:
    return {"thought": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _content_part(block: Block) -> Json | None:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": []}
    return {"type": "reasoning_text", "text": block.text} if block.kind == "thought" else None


PROTOCOL = Protocol("/v1/responses", router, cut_stream=_cut_stream)
