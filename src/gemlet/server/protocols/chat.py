"""OpenAI's chat completions."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from gemlet.api import Chunk, Logprob, Reply, ToolCallDelta
from gemlet.server.errors import ApiError, Json
from gemlet.server.events import DONE, event, new_id
from gemlet.server.protocols.base import Protocol, ReplyResponse, Writer
from gemlet.server.protocols.payloads import CompletionOptions, Payload, function_call, thinks
from gemlet.server.service import CurrentService, Served, Task

router = APIRouter()


class ChatMessage(Payload):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class TemplateOptions(Payload):
    enable_thinking: bool | None = None


class ChatRequest(CompletionOptions):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Json] | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: TemplateOptions | None = None
    continue_final_message: bool | None = None
    image_tokens: int | None = None
    pan_and_scan: bool | None = None


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, service: CurrentService) -> ReplyResponse:
    if body.functions:
        raise ApiError(400, "`functions` is not supported; send them as `tools`.", param="functions")
    switch = body.chat_template_kwargs.enable_thinking if body.chat_template_kwargs else None
    choices = body.each_choice(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=body.tools or None,
        tool_choice=body.tool_choice if body.tools or body.tool_choice not in ("auto", "none") else None,
        parallel_tool_calls=body.parallel_tool_calls,
        thinking=thinks(body.reasoning_effort) if switch is None else switch,
        thinking_budget=body.thinking_budget,
        continue_last=body.continue_final_message,
        image_tokens=body.image_tokens,
        pan_and_scan=body.pan_and_scan,
    )
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    tasks = [Task(options, messages) for options in choices]
    return ReplyResponse(service, body.model, tasks, lambda served: _ChatWriter(served, body), body.stream)


class _ChatWriter(Writer):
    def __init__(self, served: Served, body: ChatRequest) -> None:
        super().__init__(served)
        self._body, self._tokenizer = body, self.model.tokenizer
        self._head = {"id": new_id("chatcmpl-"), "created": self.created, "model": self.name}

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, "message": _message(reply), "finish_reason": reply.finish_reason}
            | {"logprobs": self._logprobs(reply.logprobs)}
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices} | self._body.totals(replies)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        for index in range(self._body.n or 1):
            yield self._event([_choice(index, {"role": "assistant", "content": ""})])

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        calls = [_call_delta(call) for call in chunk.tool_calls]
        fields = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
        if (delta := {name: value for name, value in fields.items() if value}) or chunk.logprobs:
            yield self._event([_choice(index, delta) | {"logprobs": self._logprobs(chunk.logprobs)}])

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        for index, reply in enumerate(replies):
            yield self._event([_choice(index, {}) | {"finish_reason": reply.finish_reason}])
        if self._body.wants_usage:
            yield self._event([], **self._body.totals(replies))
        yield DONE

    def _event(self, choices: list[Json], **more: object) -> str:
        return event(self._head | {"object": "chat.completion.chunk", "choices": choices} | more)

    def _logprobs(self, logprobs: list[Logprob] | None) -> Json | None:
        def entry(one: Logprob) -> Json:
            return {"token": one.token, "logprob": one.logprob, "bytes": list(self._tokenizer.piece(one.token_id))}

        if logprobs is None:
            return None
        content = [entry(one) | {"top_logprobs": [entry(other) for other in one.alternatives]} for one in logprobs]
        return {"content": content, "refusal": None}


def _choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _call_delta(call: ToolCallDelta) -> Json:
    """Only a call's first delta has its id and name."""
    if call.id:
        return {"index": call.index} | function_call(call.id, call.name or "", call.arguments)
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        calls = [function_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        message |= {"content": reply.text or None, "tool_calls": calls}
    return message


PROTOCOL = Protocol("/v1/chat/completions", router)
