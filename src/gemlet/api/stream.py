"""A reply as it is written."""

import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Generic, Self

from gemlet.api.constraints import OutputFormat
from gemlet.api.reply import Chunk, Logprob, Parsed, Reply, Timings, ToolCall, ToolCallDelta, Usage
from gemlet.chat import Delta, ReplyParser
from gemlet.engine import Engine, Job, Token
from gemlet.engine.sampler import Scores
from gemlet.errors import GemletError
from gemlet.tokenizer import Tokenizer


def logprob_of(tokenizer: Tokenizer | None, token: int, scores: Scores) -> Logprob:
    name = tokenizer.name if tokenizer else lambda token: ""
    alternatives = tuple(Logprob(other, name(other), value) for other, value in scores.best)
    return Logprob(token, name(token), scores.chosen, alternatives)


class Transcript:
    """Turns tokens into chunks inside the engine's step, so that a stop string ends the reply at once."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt_ids: Sequence[int],
        stop: list[str],
        logprobs: bool,
        output: OutputFormat,
    ) -> None:
        self._tokenizer = tokenizer
        self._parser = ReplyParser(tokenizer, prompt_ids, stop, output.calls) if tokenizer else None
        self._parse = output.parse
        self.calls = 0
        self.stop_string: str | None = None
        self.logprobs = logprobs
        self.chunks: list[Chunk] = []
        self.unread: deque[Chunk] = deque()

    def take(self, token: Token) -> bool:
        logprobs = [logprob_of(self._tokenizer, token.id, token.scores)] if token.scores else None
        delta = self._parser.feed(token.id) if self._parser else Delta()
        calls = []
        for name, arguments in delta.calls:
            if name is not None:
                self.calls += 1
            calls.append(ToolCallDelta(self.calls - 1, name and f"call_{secrets.token_hex(12)}", name, arguments))
        self._add(Chunk(delta.text, delta.reasoning, [token.id], logprobs, calls))
        return bool(self._parser and self._parser.stopped)

    def finish(self) -> None:
        """Add the text that was held back, and let go of the tokenizer, which a kept stream must not keep alive."""
        if parser := self._parser:
            if (delta := parser.finish()) != Delta():
                self._add(Chunk(delta.text, delta.reasoning, [], [] if self.logprobs else None))
            self.stop_string = parser.stop_string
        self._parser = self._tokenizer = None

    def _add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.unread.append(chunk)

    def parsed(self) -> Any:
        """The value of a reply that has ended by itself."""
        if not self._parse or self.calls or self.stop_string is not None:
            return None
        try:
            return self._parse("".join(chunk.text for chunk in self.chunks))
        except (ValueError, RecursionError) as error:  # a class's own validators are not in its schema
            cause = " ".join(str(error).split())[:300]
            raise GemletError(f"The reply fits the schema, but could not be parsed ({cause}).") from error


class Stream(Generic[Parsed]):
    """`Chunk`s, for `for` or `async for`. Reading any stream of a model advances all its open ones, as one batch."""

    def __init__(self, engine: Engine, job: Job, transcript: Transcript) -> None:
        self._engine, self._job, self._transcript = engine, job, transcript
        self.stats = job.stats
        self._ended_at = 0.0
        self._parsed: Any = None
        self._cancel_if_dropped = weakref.finalize(self, engine.cancel, job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        job, unread = self._job, self._transcript.unread
        self._engine.run_until(lambda: self.ready)
        if not unread and not self._ended_at:
            self._end()
            if job.error:
                raise job.error
        if unread:
            return unread.popleft()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if not self.ready:
            await self._until(lambda: self.ready)
        if (chunk := next(self, None)) is None:
            raise StopAsyncIteration
        return chunk

    async def _until(self, ready: Callable[[], bool]) -> None:
        """Cancelling the task cancels the reply."""
        import asyncio

        try:
            await asyncio.wrap_future(self._engine.when(ready))
        except asyncio.CancelledError:
            self.cancel()
            self._engine.when(lambda: self.ended)  # its pages are freed by a step, which nobody else may take
            raise

    async def wait(self) -> None:
        """Until it has `ended`. Its chunks stay unread."""
        await self._until(lambda: self.ended)

    @property
    def ended(self) -> bool:
        """Whether the engine has finished with it. Some chunks may still be unread."""
        return self._job.finish_reason is not None

    @property
    def ready(self) -> bool:
        """Whether `next` would return without waiting for a step."""
        return bool(self._transcript.unread) or self.ended

    def cancel(self, error: BaseException | None = None) -> None:
        """From any thread, without waiting: it ends before the next step, and reading it then raises `error`."""
        if not self.ended:
            self._engine.cancel(self._job, error)

    def close(self) -> None:
        """Stop the reply if it has not ended. What has been read so far stays in the prefix store."""
        self.cancel()
        self._engine.run_until(lambda: self.ended)
        if not self._ended_at:
            self._end()
        self._transcript.unread.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def aclose(self) -> None:
        self.cancel()
        if not self.ended:
            await self.wait()
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def reply(self) -> Reply[Parsed]:
        """All that has been generated so far."""
        job, stats, chunks = self._job, self.stats, list(self._transcript.chunks)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        first = stats.first_token_at or stats.submitted_at
        sampled = len(token_ids) + stats.met_stop_token
        called = job.finish_reason == "stop" and self._transcript.calls
        return Reply(
            text="".join(chunk.text for chunk in chunks),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            token_ids=token_ids,
            finish_reason=None if not self._ended_at else "tool_calls" if called else job.finish_reason,
            usage=Usage(stats.prompt_tokens, stats.cached_tokens, len(token_ids)),
            timings=Timings(
                first_token_seconds=first - stats.submitted_at,
                total_seconds=(self._ended_at or time.perf_counter()) - stats.submitted_at,
                prompt_tokens_per_second=_rate(stats.prompt_tokens - stats.cached_tokens, stats.started_at, first),
                completion_tokens_per_second=_rate(sampled - 1, first, stats.last_token_at),
            ),
            logprobs=[one for chunk in chunks for one in chunk.logprobs or ()] if self._transcript.logprobs else None,
            stop_string=self._transcript.stop_string,
            tool_calls=_join_calls([delta for chunk in chunks for delta in chunk.tool_calls]),
            parsed=self._parsed,
        )

    def _end(self) -> None:
        # It holds the job, whose error would hold this stream, and so the model, for ever.
        self._cancel_if_dropped.detach()
        self._ended_at = time.perf_counter()
        if self._job.finish_reason == "stop":
            try:
                self._parsed = self._transcript.parsed()
            except GemletError as error:
                self._job.error = error


def complete(streams: Sequence[Stream[Parsed]]) -> list[Reply[Parsed]]:
    """The first error ends them all."""
    try:
        for stream in streams:
            for _ in stream:
                pass
    finally:
        cancel_all(streams)
        for stream in streams:
            stream.close()
    return [stream.reply for stream in streams]


async def acomplete(streams: Sequence[Stream[Parsed]]) -> list[Reply[Parsed]]:
    replies = []
    try:
        for stream in streams:
            await stream.wait()
            replies += complete([stream])
    finally:
        cancel_all(streams)
        for stream in streams:
            await stream.aclose()
    return replies


def cancel_all(streams: Sequence[Stream]) -> None:
    for stream in streams:
        stream.cancel()


def _join_calls(deltas: Sequence[ToolCallDelta]) -> list[ToolCall]:
    runs = (list(run) for _, run in groupby(deltas, key=lambda delta: delta.index))
    return [ToolCall(run[0].id or "", run[0].name or "", "".join(delta.arguments for delta in run)) for run in runs]


def _rate(count: int, start: float, end: float) -> float:
    return count / (end - start) if count > 0 and end > start > 0 else 0.0
