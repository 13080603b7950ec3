"""llama-server's own routes, which editors' plug-ins use to complete code."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from pydantic import Field, StrictInt

from gemlet.api import Chunk, Reply
from gemlet.server.errors import Json
from gemlet.server.events import event
from gemlet.server.protocols.base import Protocol, ReplyResponse, Writer
from gemlet.server.protocols.payloads import GenerationRequest, Payload
from gemlet.server.service import CurrentService, Served, Task

infill_router, completion_router = APIRouter(), APIRouter()

_REPLY_ROOM = 128  # tokens that other files leave for a reply without a limit


class NativeRequest(GenerationRequest):
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    n_indent: int = 0
    t_max_predict_ms: int | None = None
    response_fields: list[str] | None = None

    def task_options(self) -> Json:
        return self.options(self.max_tokens, None) | {"stop": self.stop}


class NativeCompletionRequest(NativeRequest):
    prompt: str | list[StrictInt]


class OtherFile(Payload):
    filename: str = ""
    text: str


class InfillRequest(NativeRequest):
    temperature: float | None = 0  # the plug-ins send none, and count on a sampler of llama-server's to keep it low
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = Field(default_factory=list)  # the oldest first
    prompt: str = ""  # the current line, up to the cursor


@completion_router.post("/completion")
async def completion(body: NativeCompletionRequest, service: CurrentService) -> ReplyResponse:
    task = Task(body.task_options(), prompt=body.prompt)
    return ReplyResponse(service, body.model, [task], partial(_NativeWriter, body), body.stream)


@infill_router.post("/infill")
async def infill(body: InfillRequest, service: CurrentService) -> ReplyResponse:
    options = body.task_options() | {"other_files": [(file.filename, file.text) for file in body.input_extra]}
    task = Task(options, prompt=body.input_prefix + body.prompt, suffix=body.input_suffix)
    return ReplyResponse(service, body.model, [task], partial(_InfillWriter, body), body.stream)


class _LineLimits:
    """Ends a suggestion at a line that is indented less than `n_indent`, or with the line in which time runs out."""

    def __init__(self, body: NativeRequest) -> None:
        self._least_indent, self._seconds = body.n_indent, (body.t_max_predict_ms or 0) / 1000
        self._began: float | None = None
        self._indent: int | None = None  # of a new line, for as long as it has nothing else
        self.reached = False

    def admit(self, text: str) -> str:
        """The part of the next text that is within the limits."""
        now = time.monotonic()
        self._began = self._began or now
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            self.reached |= self._indent is not None and self._indent < self._least_indent
            self.reached |= character == "\n" and 0 < self._seconds < now - self._began
            if self.reached:
                return text[:at]
            self._indent = 0 if character == "\n" else None
        return text


class _NativeWriter(Writer):
    def __init__(self, body: NativeRequest, served: Served) -> None:
        super().__init__(served)
        self._fields, self._limits = body.response_fields, _LineLimits(body)
        self._texts: list[str] = []  # one for each chunk
        self._truncated = False

    def has_enough(self, chunk: Chunk) -> bool:
        self._texts.append("" if self._limits.reached else self._limits.admit(chunk.text))
        return self._limits.reached

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._result(replies[0], "".join(self._texts))

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return ()

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        if self._texts[-1]:
            yield event({"content": self._texts[-1], "stop": False})

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        yield event(self._result(replies[0], ""))

    def _result(self, reply: Reply, content: str) -> Json:
        usage, times = reply.usage, reply.timings
        stop_type = "word" if reply.stop_string else "eos"
        if self._limits.reached or reply.finish_reason != "stop":
            stop_type = "limit"
        timings = _timings("prompt", usage.prompt_tokens - usage.cached_tokens, times.first_token_seconds)
        timings |= _timings("predicted", usage.completion_tokens, times.total_seconds - times.first_token_seconds)
        result = {
            "content": content,
            "model": self.name,
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": reply.stop_string or "",
            "truncated": self._truncated,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "timings": timings,
        }
        if not self._fields:
            return result
        by_path = result | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._fields if path in by_path}


class _InfillWriter(_NativeWriter):
    async def fitted(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return [await asyncio.to_thread(self._fit, task) for task in tasks]

    def _fit(self, task: Task) -> Task:
        """Editors send more of other files than a context may hold, and count on the server to drop the oldest."""
        files = task.options["other_files"]
        room = self.model.context - (task.options["max_tokens"] or _REPLY_ROOM)

        def fits(dropped: int) -> bool:
            return len(self.model.prompt_ids(str(task.prompt), suffix=task.suffix, other_files=files[dropped:])) <= room

        if not files or fits(0):
            return task
        self._truncated = True
        dropped = bisect_left(range(len(files)), True, lo=1, key=fits)
        return replace(task, options=task.options | {"other_files": files[dropped:]})


def _timings(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds > 0 else 0.0,
    }


PROTOCOLS = (Protocol("/infill", infill_router), Protocol("/completion", completion_router))
