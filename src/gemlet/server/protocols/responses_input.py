"""A request to OpenAI's Responses API, as a `Task`."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import Field

from gemlet.server.protocols.shapes import (
    Format,
    Generation,
    Shape,
    function_call,
    function_tool,
    image_part,
    schema_of,
    thinks,
    tool_result,
)
from gemlet.server.refusals import Json, Refusal
from gemlet.server.service import Task

# A custom tool takes free text, which the model gives as a function's one argument.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Part(Shape):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    filename: str | None = None


class Item(Shape):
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


class Grammar(Shape):
    definition: str | None = None


class Member(Shape):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Grammar | None = None


class Tool(Member):
    tools: list[Member] = Field(default_factory=list)  # of a namespace


class ToolChoice(Shape):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Text(Shape):
    format: Format | None = None


class Reasoning(Shape):
    effort: str | None = None


class ResponsesRequest(Generation):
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


class Offered(NamedTuple):
    tool: Member
    namespace: str | None

    @property
    def is_hosted(self) -> bool:
        return self.tool.type not in ("function", "custom")


def offered(body: ResponsesRequest) -> list[Offered]:
    return [
        Offered(member, tool.name if tool.type == "namespace" else None)
        for tool in body.tools or ()
        for member in (tool.tools if tool.type == "namespace" else [tool])
    ]


def flat_name(namespace: str | None, name: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name or ""


def task_for(body: ResponsesRequest) -> Task:
    for name in ("previous_response_id", "conversation", "background"):
        if getattr(body, name):
            raise Refusal(400, f"gemlet stores no responses, so `{name}` is not supported.", param=name)
    tools = [_function(one) for one in offered(body) if not one.is_hosted]
    choice: object = body.tool_choice if tools or body.tool_choice not in ("auto", "none") else None
    if isinstance(choice, ToolChoice):
        choice = {"type": "function", "function": {"name": flat_name(choice.namespace, choice.name)}}
    options = {
        "max_tokens": body.max_output_tokens,
        "tools": tools or None,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "schema": schema_of(body.text.format if body.text else None),
        "thinking": thinks(body.reasoning.effort if body.reasoning else None),
    }
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
    return Task(body.sampling() | options, messages + _messages(items))


def _function(one: Offered) -> Json:
    tool, name = one.tool, flat_name(one.namespace, one.tool.name)
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    grammar = f"\nThe input follows this grammar:\n{text}" if (text := tool.format and tool.format.definition) else ""
    return function_tool(name, (tool.description or "") + grammar, _FREE_TEXT)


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
            call = function_call(item.call_id or "", flat_name(item.namespace, item.name), arguments)
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            assistant()["reasoning"] += "".join(part.get("text", "") for part in _parts(item.content or item.summary))
        elif item.type != "message":
            raise Refusal(400, f"An input item of the type {item.type!r:.40} is not supported.", param="input")
        elif item.role == "assistant":
            assistant()["content"] += _parts(item.content)
        else:
            content = item.content if isinstance(item.content, str) else _parts(item.content)
            messages.append({"role": item.role, "content": content})
    return messages + [{"role": "user", "content": attached}] * bool(attached)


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
    raise Refusal(400, f"A part of the type {part.type!r:.40} is not supported.", param="input")
