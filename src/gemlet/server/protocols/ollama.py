"""Ollama's chat and generate. Its routes about models are in `ollama_models`."""

import asyncio
import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field, ValidationError
from starlette.responses import Response

from gemlet import hub
from gemlet.api import Chunk, Logprob, Reply, ToolCall
from gemlet.grammar.values import closed
from gemlet.server.catalog import LATEST, Offer
from gemlet.server.errors import ApiError, Json, dump, json_response
from gemlet.server.events import StreamFormat, watch_disconnect
from gemlet.server.protocols.base import Protocol, ReplyResponse, Writer
from gemlet.server.protocols.payloads import Payload, SamplingOptions, function_call, image_part, thinks
from gemlet.server.service import CurrentService, Served, Service, Task
from gemlet.server.settings import parse_keep_alive

chat_router, generate_router = APIRouter(), APIRouter()

# Ways of sampling that gemlet lacks, each with the value that turns it off.
_UNSUPPORTED = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "repeat_last_n": -1}


def tagged(name: str) -> str:
    """Open WebUI adds the tag to a name without one, and then looks for exactly that among the models."""
    return name if ":" in name else name + LATEST


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


def line(data: Json) -> str:
    return dump(data) + "\n"


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


class JsonLines(StreamFormat):
    """Clients parse every line, so a keep-alive cannot be a blank one."""

    content_type = "application/x-ndjson"

    def failure(self, error: ApiError) -> Iterable[str]:
        yield line(error_body(error))


class ModelRequest(Payload):
    model: str | None = None
    keep_alive: float | str | None = None

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep_alive is None else parse_keep_alive(self.keep_alive)


class Options(SamplingOptions):
    """Those that say how to load a model, such as num_ctx, are the operator's to choose, and are ignored."""

    num_predict: int | None = None
    stop: str | list[str] | None = None
    mirostat: int | None = None
    tfs_z: float | None = None
    typical_p: float | None = None
    repeat_last_n: int | None = None


class ReplyRequest(ModelRequest):
    stream: bool | None = None
    format: Literal["", "json"] | Json | None = None
    options: Options | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    def task_options(self) -> Json:
        options = self.options or Options.model_validate({})
        schema = {"type": "object"} if self.format == "json" else None
        if isinstance(self.format, dict) and self.format:
            schema = closed(self.format)  # Ollama writes only the properties that a schema names
        return options.sampling() | {
            "max_tokens": options.num_predict if options.num_predict and options.num_predict > 0 else None,
            "stop": options.stop,
            "schema": schema,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }

    @property
    def thinking(self) -> bool | None:
        return thinks(self.think) if isinstance(self.think, str) else self.think

    def respond(self, service: Service, task: Task, writer: Callable[..., Writer]) -> ReplyResponse:
        ignored = [name for name, off in _UNSUPPORTED.items() if getattr(self.options, name, None) not in (None, off)]
        notice = {"Gemlet-Notice": f"Ignored options: {', '.join(ignored)}."} if ignored else {}
        make_writer = partial(writer, began=time.perf_counter())
        stream = self.stream is not False
        return ReplyResponse(service, self.model, [task], make_writer, stream, notice, self.keep_seconds)


class Function(Payload):
    name: str
    arguments: Json | None = None


class Call(Payload):
    id: str | None = None
    function: Function


class Message(Payload):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatRequest(ReplyRequest):
    messages: list[Message] | None = None
    tools: list[Json] | None = None


class GenerateRequest(ReplyRequest):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: list[int] | None = None
    raw: bool | None = None
    images: list[str] | None = None


@chat_router.post("/api/chat")
async def chat(body: ChatRequest, request: Request, service: CurrentService) -> Response:
    if not body.messages:
        return await _load_or_unload(body, request, service, {"message": {"role": "assistant", "content": ""}})
    system = await _adopt_modelfile(body, service)
    if system and body.messages[0].role != "system":
        body.messages.insert(0, Message(role="system", content=system))
    options = body.task_options() | {"thinking": body.thinking, "tools": body.tools or None}
    *earlier, last = body.messages
    if last.role == "assistant" and not last.tool_calls and any(one.role != "assistant" for one in earlier):
        options["continue_last"] = True
    return body.respond(service, Task(options, _messages(body.messages)), _ChatWriter)


@generate_router.post("/api/generate")
async def generate(body: GenerateRequest, request: Request, service: CurrentService) -> Response:
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(body, request, service, {"response": ""})
    if body.template:
        raise ApiError(400, "`template` is not supported; leave it out, or send a whole prompt with `raw`.")
    prompt, system = body.prompt or "", await _adopt_modelfile(body, service)
    if body.raw or body.suffix:
        if body.images or (body.raw and (body.system or body.context)):
            raise ApiError(400, "A raw prompt has no place for `images`, `system` or `context`, nor a gap for images.")
        task = Task(body.task_options(), prompt=prompt, suffix=body.suffix or None)
        return body.respond(service, task, partial(_GenerateWriter, turns=None, body=body))
    body.system = body.system or system
    turns = [*_unpack_context(body.context or []), prompt]
    messages = [{"role": "system", "content": body.system}] if body.system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns[:-1])]
    task = Task(
        body.task_options() | {"thinking": body.thinking},
        [*messages, {"role": "user", "content": _content(prompt, body.images)}],
    )
    return body.respond(service, task, partial(_GenerateWriter, turns=turns, body=body))


def stored_as(offer: Offer) -> hub.LocalModel:
    """The model under its own name, since those that Ollama has made of one file differ in their Modelfiles."""
    known = hub.find_model(offer.name)
    return known.local if known and known.local and known.local.path == offer.source.path else offer.source.files


async def _adopt_modelfile(body: ReplyRequest, service: Service) -> str:
    """Completes the request's options with the PARAMETERs of a model in Ollama's folder, and gives its SYSTEM."""
    stored = await asyncio.to_thread(lambda: stored_as(service.catalog.generator(body.model)))
    try:
        defaults = Options.model_validate_json(stored.defaults or "{}")
    except ValidationError:
        raise ApiError(400, f"The parameters that Ollama has stored for {stored.name} cannot be read.") from None
    body.options = defaults.model_copy(update=body.options.model_dump(exclude_none=True) if body.options else {})
    return stored.system


async def _load_or_unload(body: ModelRequest, request: Request, service: Service, empty: Json) -> Response:
    """What a request with nothing to answer asks for."""
    offer, unload = await asyncio.to_thread(service.catalog.find, body.model), body.keep_seconds == 0
    if unload:
        service.pool.unload(offer.source)
    else:
        with service.admit(), watch_disconnect(request.receive) as disconnect:
            async with service.loaded(offer, disconnect.done, body.keep_seconds):
                pass
    return json_response(_head(offer.name) | empty | {"done": True, "done_reason": "unload" if unload else "load"})


def _messages(given: Sequence[Message]) -> list[Json]:
    """Few clients keep the ids of calls. A result without one answers the first open call of its tool, or of any."""
    messages: list[Json] = []
    open_calls: dict[str, Call] = {}  # by the id that the call is given here
    for number, one in enumerate(given):
        message: Json = {"role": one.role, "content": _content(one.content or "", one.images)}
        if one.role == "assistant":
            open_calls = {f"call_{number}_{index}": call for index, call in enumerate(one.tool_calls or ())}
            message["reasoning"] = one.thinking
            message["tool_calls"] = [
                function_call(call_id, call.function.name, dump(call.function.arguments or {}))
                for call_id, call in open_calls.items()
            ]
        elif one.role == "tool" and open_calls:
            message["tool_call_id"] = _answered(one, open_calls)
            del open_calls[message["tool_call_id"]]
        elif one.role == "tool":
            message["role"] = "user"  # Ollama lets a result stand without its call, but templates would drop it
        messages.append(message)
    return messages


def _answered(result: Message, open_calls: dict[str, Call]) -> str:
    by_id = (key for key, call in open_calls.items() if call.id and call.id == result.tool_call_id)
    by_name = (key for key, call in open_calls.items() if call.function.name == result.tool_name)
    return next(by_id, None) or next(by_name, None) or next(iter(open_calls))


def _content(text: str, images: Sequence[str] | None) -> str | list[Json]:
    if not images:
        return text
    return [*(image_part(f"data:;base64,{image}") for image in images), {"type": "text", "text": text}]


def _pack_context(turns: Sequence[str]) -> list[int]:
    """Clients only hand it back. It holds texts and not tokens, so that it cannot bring control tokens in."""
    data = json.dumps(turns, ensure_ascii=False).encode()
    numbers: list[int] = np.frombuffer(data + b" " * (-len(data) % 4), "<i4").tolist()
    return numbers


def _unpack_context(numbers: Sequence[int]) -> list[str]:
    """The user's and the model's texts in turn."""
    with suppress(ValueError, OverflowError, RecursionError):
        turns = json.loads(np.array(numbers, "<i4").tobytes().decode() or "[]")
        if isinstance(turns, list) and len(turns) % 2 == 0 and all(isinstance(turn, str) for turn in turns):
            return turns
    raise ApiError(400, "`context` must be one that gemlet returned; or send messages to /api/chat.", param="context")


def _head(name: str) -> Json:
    return {"model": tagged(name), "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


class _Writer(JsonLines, Writer):
    def __init__(self, served: Served, began: float) -> None:
        super().__init__(served)
        self._began, self._load_seconds = began, time.perf_counter() - began

    @abstractmethod
    def _said(self, text: str, thought: str, ended: Reply | None = None) -> Json:
        """The fields that hold what the model said. What comes only at the end is taken from `ended`."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        return self._last(reply, reply.text, reply.reasoning) | self._logprobs(reply.logprobs)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return ()

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        if chunk.text or chunk.reasoning or chunk.logprobs:
            yield line(self._part(chunk.text, chunk.reasoning) | self._logprobs(chunk.logprobs))

    def keep_alive(self) -> Iterable[str]:
        yield line(self._part("", ""))

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        yield line(self._last(replies[0], "", ""))

    def _part(self, text: str, thought: str) -> Json:
        return _head(self.name) | self._said(text, thought) | {"done": False}

    def _last(self, reply: Reply, text: str, thought: str) -> Json:
        reading, total = reply.timings.first_token_seconds, reply.timings.total_seconds
        totals = {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._began),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(reading),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": nanoseconds(total - reading),
        }
        return _head(self.name) | self._said(text, thought, reply) | totals

    def _logprobs(self, logprobs: list[Logprob] | None) -> Json:
        def entry(one: Logprob) -> Json:
            return {"token": one.token, "logprob": one.logprob, "bytes": list(self.model.tokenizer.piece(one.token_id))}

        if not logprobs:
            return {}
        return {"logprobs": [entry(one) | {"top_logprobs": list(map(entry, one.alternatives))} for one in logprobs]}


class _ChatWriter(_Writer):
    def _said(self, text: str, thought: str, ended: Reply | None = None) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message["thinking"] = thought
        if ended and (calls := list(_whole_calls(ended.tool_calls))):
            message["tool_calls"] = calls
        return {"message": message}


def _whole_calls(calls: Sequence[ToolCall]) -> Iterable[Json]:
    """A call that was cut off has no form here, and `done_reason` tells of it."""
    for index, call in enumerate(calls):
        with suppress(ValueError):
            function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
            yield {"id": call.id, "function": function}


class _GenerateWriter(_Writer):
    def __init__(self, served: Served, began: float, turns: list[str] | None, body: GenerateRequest) -> None:
        """`turns` is None for a prompt that takes no template."""
        super().__init__(served, began)
        self._turns, self._body = turns, body

    async def fitted(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """A base model has no template, so it continues the text itself."""
        if self._turns is None or self.model.is_chat or self._body.images:
            return tasks
        opening = f"{self._body.system}\n\n" if self._body.system else ""
        return [Task(self._body.task_options(), prompt=opening + "".join(self._turns))]

    def _said(self, text: str, thought: str, ended: Reply | None = None) -> Json:
        said: Json = {"response": text}
        if thought:
            said["thinking"] = thought
        if ended and self._turns is not None:
            said["context"] = _pack_context([*self._turns, ended.text])
        return said


PROTOCOLS = tuple(
    Protocol(path, router, error_body, lambda error, first, last: line(error_body(error)))
    for path, router in (("/api/chat", chat_router), ("/api/generate", generate_router))
)
