"""OpenAI's completions, which also score a prompt."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from pydantic import Field, StrictInt

from gemlet.api import Chunk, Logprob, Reply
from gemlet.server.errors import ApiError, Json
from gemlet.server.events import DONE, event, new_id
from gemlet.server.protocols.base import Protocol, ReplyResponse, Writer
from gemlet.server.protocols.payloads import CompletionOptions
from gemlet.server.service import CurrentService, Served, Service, Task
from gemlet.server.settings import MOST_CHOICES

router = APIRouter()

Prompt = str | list[int]

_UNSCORED = float("inf")  # a prompt's first token follows nothing


class CompletionRequest(CompletionOptions):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None


@router.post("/v1/completions")
async def completions(body: CompletionRequest, service: CurrentService) -> ReplyResponse:
    if body.best_of not in (None, body.n or 1):
        raise ApiError(400, "`best_of` is not supported.", param="best_of")
    if body.suffix and body.echo:
        raise ApiError(400, "`echo` cannot go with `suffix`.", param="echo")
    many = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: list[Prompt] = body.prompt if many else [body.prompt]  # type: ignore[assignment,list-item]
    if (count := len(prompts) * (body.n or 1)) > MOST_CHOICES:
        raise ApiError(413, f"The request asks for {count} replies, and the limit is {MOST_CHOICES}.")
    if body.echo and body.logprobs is not None and body.max_tokens == 1:
        # Harnesses that score a prompt drop the last entry unseen, so there must be one even for a stop token.
        body.ignore_eos = True
    choices = body.each_choice(max_tokens=body.max_tokens, logprobs=body.logprobs)
    tasks = [Task(options, prompt=prompt, suffix=body.suffix) for prompt in prompts for options in choices]
    writer = partial(_CompletionWriter, service, body, prompts)
    return ReplyResponse(service, body.model, tasks, writer, body.stream)


class _CompletionWriter(Writer):
    def __init__(self, service: Service, body: CompletionRequest, prompts: list[Prompt], served: Served) -> None:
        super().__init__(served)
        self._body, self._prompts = body, prompts
        self._scoring, self._control_tokens = service.scoring, service.settings.control_tokens
        self._head = {"id": new_id("cmpl-"), "object": "text_completion", "created": self.created, "model": self.name}
        self._echoes: list[tuple[str, list[Logprob]]] = []  # by choice
        self._written: Counter[int] = Counter()  # characters in the tokens listed so far, by choice

    async def prepare(self, cancelled: Callable[[], bool]) -> None:
        run = asyncio.get_running_loop().run_in_executor
        for prompt in self._prompts:
            echo = await run(self._scoring, self._echo, prompt, cancelled) if self._body.echo else ("", [])
            self._echoes += [echo] * (self._body.n or 1)

    async def fitted(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """An empty suffix is the end of a file to an editor, and no suffix at all to clients that always send one."""
        if self._body.suffix == "" and (self._body.echo or not self.model.can_infill):
            return [replace(task, suffix=None) for task in tasks]
        return tasks

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, text + reply.text, scores + (reply.logprobs or []), reply.finish_reason)
            for index, ((text, scores), reply) in enumerate(zip(self._echoes, replies, strict=True))
        ]
        return self._head | {"choices": choices} | self._body.totals(replies)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        for index, (text, scores) in enumerate(self._echoes if self._body.echo else ()):
            yield event(self._head | {"choices": [self._choice(index, text, scores)]})

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        if chunk.text or chunk.logprobs:
            yield event(self._head | {"choices": [self._choice(index, chunk.text, chunk.logprobs or [])]})

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        for index, reply in enumerate(replies):
            yield event(self._head | {"choices": [self._choice(index, "", [], reply.finish_reason)]})
        if self._body.wants_usage:
            yield event(self._head | {"choices": []} | self._body.totals(replies))
        yield DONE

    def _echo(self, prompt: Prompt, cancelled: Callable[[], bool]) -> tuple[str, list[Logprob]]:
        model, count = self.model, self._body.logprobs
        text = prompt if isinstance(prompt, str) else model.detokenize(prompt)
        ids = model.prompt_ids(prompt, control_tokens=self._control_tokens) if isinstance(prompt, str) else prompt
        if count is None or not ids or cancelled():
            return text, []
        first = Logprob(ids[0], model.tokenizer.name(ids[0]), _UNSCORED)
        return text, [first, *model.prompt_logprobs(ids, count, cancelled)]

    def _choice(self, index: int, text: str, scores: list[Logprob], reason: str | None = None) -> Json:
        choice: Json = {"index": index, "text": text, "finish_reason": reason, "logprobs": None}
        if self._body.logprobs is None:
            return choice
        offsets = []
        for one in scores:
            offsets.append(self._written[index])
            self._written[index] += sum(byte & 0xC0 != 0x80 for byte in self.model.tokenizer.piece(one.token_id))
        logprobs = {
            "tokens": [one.token for one in scores],
            "token_logprobs": [None if one.logprob == _UNSCORED else one.logprob for one in scores],
            "top_logprobs": [None if one.logprob == _UNSCORED else _likeliest(one) for one in scores],
            "text_offset": offsets,
        }
        return choice | {"logprobs": logprobs}


def _likeliest(one: Logprob) -> dict[str, float]:
    """The token itself is always among them. If two tokens are spelt alike, the likelier one is kept."""
    best: dict[str, float] = {}
    for other in (*one.alternatives, one):
        best.setdefault(other.token, other.logprob)
    return best


PROTOCOL = Protocol("/v1/completions", router)
