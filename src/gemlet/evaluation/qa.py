"""`qa` and `task`: greedy replies to many questions, scored against their references."""

import json
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from gemlet.api import Model, Reply, Stream
from gemlet.chat.messages import Message
from gemlet.errors import CheckpointError, ContextError, GemletError
from gemlet.evaluation.metrics import mean_and_error, score
from gemlet.evaluation.trial import GREEDY, Outcome, Report, keep_prefixes

BATCH = 16
TIMED_ROWS = 5  # run alone, since a first token's time in a batch is mostly spent waiting for other rows
LEAST_REPLY = 32  # tokens
CALL = 64  # more, for rows that have tools: a model spells a call at greater length than its reference does
THOUGHT = 1024  # more, for rows that have reasoning

_NAMED_ROWS = 5  # in a warning


@dataclass(frozen=True)
class Question:
    place: str  # in its file
    messages: Sequence[Message]  # the prompt for a chat
    text: str  # the prompt for continuing
    references: Sequence[str]
    tools: Sequence[Mapping[str, Any]] = ()
    thinking: bool = False
    document: str = ""  # neighbours with the same one share the start of their prompts

    @property
    def images(self) -> list[Mapping[str, Any]]:
        contents = [content for message in self.messages if isinstance(content := message.get("content"), list)]
        return [part for content in contents for part in content if part["type"] != "text"]

    def blind(self) -> "Question":
        def seen(content: Any) -> Any:
            return [part for part in content if part["type"] == "text"] if isinstance(content, list) else content

        return replace(self, messages=[{**each, "content": seen(each.get("content"))} for each in self.messages])


def answer_text(text: str, calls: Sequence[tuple[str, object]]) -> str:
    """A reply with its tool calls, spelled so that equal calls are equal text."""
    lines = [f"{name} {json.dumps(arguments, ensure_ascii=False, sort_keys=True)}" for name, arguments in calls]
    return "\n".join([text.strip(), *lines]).strip()


class _Asked(NamedTuple):
    question: Question
    chat: bool
    length: int  # of the prompt


@dataclass(frozen=True)
class Answering:
    questions: Sequence[Question]
    tuned: bool  # rows for training: asked in the chat format whatever the model, and matched strictly
    raw: bool = False
    max_tokens: int | None = None
    without_image: bool = False

    def run(self, model: Model, report: Report) -> Outcome:
        asked = [self._prepare(model, question) for question in self.questions]
        seeing = [row for row, question in enumerate(self.questions) if self.without_image and question.images]
        blind = [self._prepare(model, self.questions[row].blind(), asked[row].chat) for row in seeing]
        fitting = [row for row, one in enumerate(asked) if one.length < model.context]
        _report_long_rows(asked, model.context)
        references = {reference for question in self.questions for reference in question.references}
        thinks = any(one.chat and one.question.thinking for one in asked)
        limit = self.max_tokens or max(LEAST_REPLY, 2 * max(len(model.tokenize(each)) for each in references))
        if not self.max_tokens:
            limit += THOUGHT * thinks + CALL * any(question.tools for question in self.questions)
        asker = _Asker(limit, one_line=not any("\n" in reference for reference in references))
        longest = max(asked[row].length for row in fitting)
        keep_prefixes(model, BATCH + 2, longest + limit)

        replies: dict[int, Reply] = {}
        total, began = len(fitting) + len(blind), time.perf_counter()
        report(0, total)
        timed = fitting[:: -(-len(fitting) // TIMED_ROWS)]
        for row in timed:
            # In a scope of its own it finds no stored prefix.
            replies.update(asker.ask(model.scoped(tenant=f"timed {row}"), {row: asked[row]}))
            report(len(replies), total)
        for row, reply in asker.ask(model, {row: asked[row] for row in fitting if row not in replies}):
            replies[row] = reply
            report(len(replies), total)
        seconds = time.perf_counter() - began
        blind_replies: dict[int, Reply] = {}
        for row, reply in asker.ask(model, {r: one for r, one in zip(seeing, blind, strict=True) if r in replies}):
            blind_replies[row] = reply
            report(len(replies) + len(blind_replies), total)
        report(total, total)

        marked = [self._mark(one, replies.get(row)) for row, one in enumerate(asked)]
        scores = summary_of(marked)
        if scores["cut"]:
            warnings.warn(
                f"{scores['cut']:,} of {len(asked):,} replies had not ended after {limit:,} tokens (--max-tokens) "
                "or at the end of the context, and were scored as they stood.",
                stacklevel=1,
            )
        unseen = [self._mark(one, blind_replies.get(row)) for row, one in zip(seeing, blind, strict=True)]
        if unseen:
            scores |= {"with_image": summary_of([marked[row] for row in seeing]), "without_image": summary_of(unseen)}
        return Outcome(
            scores=scores,
            lengths={"longest_prompt": max(one.length for one in asked), "max_tokens": limit},
            chat=any(one.chat for one in asked),
            first_token_seconds=median(replies[row].timings.first_token_seconds for row in timed),
            seconds_per_item=seconds / len(fitting),
            predictions=marked + unseen,
        )

    def _prepare(self, model: Model, question: Question, chat: bool = False) -> _Asked:
        # An image has a place only in the chat format.
        chat = chat or (not self.raw and (self.tuned or model.is_chat or bool(question.images)))
        try:
            if not chat:
                return _Asked(question, False, len(model.tokenizer.encode_prompt(question.text)))
            question = replace(question, thinking=question.thinking and model.chat_format.can_think)
            length = model.count_tokens(question.messages, tools=question.tools or None, thinking=question.thinking)
        except CheckpointError:
            raise
        except GemletError as error:
            raise GemletError(f"{question.place}: {error}") from None
        return _Asked(question, True, length)

    def _mark(self, one: _Asked, reply: Reply | None) -> dict[str, Any]:
        question = one.question
        text = _reply_text(reply) if reply else ""
        exact, f1 = score(text, question.references, strict=self.tuned) if reply else (False, 0.0)
        return {
            "place": question.place,
            "images": len(question.images),
            "prediction": text,
            "references": list(question.references),
            "exact_match": exact,
            "f1": f1,
            "prompt_tokens": one.length,
            "finish_reason": reply.finish_reason if reply else "too_long",
        }


@dataclass(frozen=True)
class _Asker:
    max_tokens: int
    one_line: bool  # whether continued text ends with its first line

    def ask(self, model: Model, rows: Mapping[int, _Asked]) -> Iterator[tuple[int, Reply]]:
        """In the order in which they end. A row starts as soon as there is room in the batch."""
        waiting, running = deque(rows.items()), dict[int, Stream]()
        document, reader = "", -1  # the latest document, and the first row that was asked about it

        def can_start() -> bool:
            if not waiting or len(running) >= BATCH:
                return False
            # Once the first row has read a document, the others find it in the prefix store.
            unread = reader in running and not running[reader].stats.first_token_at
            return not (unread and document and waiting[0][1].question.document == document)

        def ended() -> list[int]:
            return [row for row, x in running.items() if x.ended or self._first_line(rows[row], x)]

        while waiting or running:
            while can_start():
                row, one = waiting.popleft()
                running[row] = self._start(model, one)
                if one.question.document != document:
                    document, reader = one.question.document, row
            model.engine.run_until(lambda: can_start() or ended())
            for row in ended():
                stream = running.pop(row)
                if line := self._first_line(rows[row], stream):
                    stream.close()
                deque(stream, maxlen=0)  # raises its error, if it has one
                yield row, replace(stream.reply, text=line, finish_reason="stop") if line else stream.reply

    def _start(self, model: Model, one: _Asked) -> Stream:
        question, limit = one.question, self.max_tokens
        if one.chat:
            tools, thinking = question.tools or None, question.thinking
            return model.chat_stream(question.messages, tools=tools, thinking=thinking, max_tokens=limit, **GREEDY)
        return model.generate_stream(question.text, max_tokens=limit, **GREEDY)

    def _first_line(self, one: _Asked, stream: Stream) -> str:
        """Once it is complete. A stop string would not do, since models often begin with a line break."""
        if one.chat or not self.one_line:
            return ""
        line, ended, _ = stream.reply.text.lstrip().partition("\n")
        return line if ended else ""


def _reply_text(reply: Reply) -> str:
    def parsed(arguments: str) -> object:
        try:
            return json.loads(arguments)
        except ValueError:  # a call that was cut off
            return arguments

    return answer_text(reply.text, [(call.name, parsed(call.arguments)) for call in reply.tool_calls])


def _report_long_rows(asked: Sequence[_Asked], context: int) -> None:
    long = [f"{one.question.place} ({one.length:,} tokens)" for one in asked if one.length >= context]
    named = "; ".join(long[:_NAMED_ROWS]) + f"; and {len(long) - _NAMED_ROWS:,} more" * (len(long) > _NAMED_ROWS)
    if len(long) == len(asked):
        raise ContextError(f"No row leaves room for a reply in the context of {context:,} tokens: {named}.")
    if long:
        warnings.warn(f"Too long for the context of {context:,} tokens, and counted as wrong: {named}.", stacklevel=1)


def summary_of(marked: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"rows": len(marked)}
    for name in ("exact_match", "f1"):
        summary[name], summary[f"{name}_error"] = mean_and_error([row[name] for row in marked])
    reasons = [row["finish_reason"] for row in marked]
    return summary | {"cut": reasons.count("length"), "too_long": reasons.count("too_long")}
