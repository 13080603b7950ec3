"""Users' files to checked questions. This needs no model, so a mistake in the data shows before one is loaded."""

import ast
import random
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from gemlet.chat.messages import Turn, read_turns
from gemlet.datasets import Columns, Row
from gemlet.datasets.conversations import as_text, reply_weights
from gemlet.datasets.reader import place_images
from gemlet.datasets.records import read_records, read_text
from gemlet.documents.review.corrections import is_workbook
from gemlet.documents.review.examples import read_examples
from gemlet.errors import GemletError
from gemlet.evaluation.haystack import language_of
from gemlet.evaluation.qa import Question, answer_text
from gemlet.tokenizer.tokenizer import check_text

_QUESTIONS = ("question", "query", "问题")
_CONTEXTS = ("context", "document", "passage", "文档")
_ANSWERS = re.compile(r"(answers?|答案)[ _]?\d*")
_FILE_NAME = re.compile(r"[^\n]{1,250}\.(txt|md|html?|pdf|docx|xlsx)", re.IGNORECASE)

# Before the question; after it in a chat; after it for a model that continues text.
_WORDING = {
    "en": ("Question: ", "\nAnswer in as few words as possible, without a sentence around them.", "\nAnswer:"),
    "zh": ("问题：", "\n请只给出答案本身，越短越好，不要写成句子。", "\n答案："),
}


def read_questions(path: Path) -> list[Question]:
    if is_workbook(path):
        raise GemletError(f"{path} is a workbook; score a corrected sheet with `gemlet eval extract` or `task`.")
    questions, unanswerable = [], []
    document = cache(lambda name: read_text(path.parent / name))
    for place, fields in _unfolded(path):
        try:
            if fields.get("is_impossible") is True or fields.get("answers") in ([], {"text": [], "answer_start": []}):
                unanswerable.append(place)
                continue
            name = next((name for name in _CONTEXTS if name in fields), None)
            context = _text(fields.get(name or "")).strip()
            if name == "document" and _FILE_NAME.fullmatch(context):
                context = document(context).strip()
            questions.append(_question(place, context, fields, path.parent))
        except GemletError as error:
            raise GemletError(f"{place}: {error}") from None
    if not questions:
        raise GemletError(f"{path} has no questions that have an answer.")
    bare = [question.place for question in questions if not question.document and not question.images]
    for note, places in ("are marked as having no answer, left out", unanswerable), ("have no context or image", bare):
        if places:
            warnings.warn(f"Questions that {note}: {len(places):,}, the first being {places[0]}.", stacklevel=1)
    return questions


def read_tasks(path: Path, columns: Columns) -> list[Question]:
    return list(map(_task, read_examples(path, columns)))


def sample(questions: Sequence[Question], limit: int | None, seed: int) -> list[Question]:
    """In the file's order. With one seed, a larger sample holds every row of a smaller one."""
    order = list(range(len(questions)))
    random.Random(seed).shuffle(order)
    return [questions[index] for index in sorted(order[:limit])]


def check_images(questions: Sequence[Question]) -> None:
    seen = set()
    for question in questions:
        for part in question.images:
            from gemlet.media.image_files import read_image

            if (key := repr(part)) not in seen:
                seen.add(key)
                try:
                    read_image(part)
                except GemletError as error:
                    raise GemletError(f"{question.place}: {error}") from None


def _unfolded(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A record for each question. SQuAD nests them in `data`, `paragraphs` and `qas`, and is often a single line."""

    def unfold(place: str, record: object, context: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        if not isinstance(record, dict):
            raise GemletError(f"{place}: A row must be a JSON object, not {as_text(record)!r:.40}.")
        fields = {**context, **{name.strip().casefold(): value for name, value in record.items()}}
        inner = next((name for name in ("data", "paragraphs", "qas") if isinstance(fields.get(name), list)), None)
        if inner is None or any(name in fields for name in _QUESTIONS):
            yield place, fields
            return
        shared = {name: fields[name] for name in (*_CONTEXTS, "image", "images") if name in fields}
        for index, item in enumerate(fields[inner]):
            yield from unfold(f"{place}, {inner}[{index}]", item, shared)

    for place, record in read_records(path):
        try:
            yield from unfold(place, record, {})
        except RecursionError:
            raise GemletError(f"{place}: The JSON is nested too deeply.") from None


def _question(place: str, context: str, fields: Mapping[str, Any], folder: Path) -> Question:
    asking = next((name for name in _QUESTIONS if name in fields), None)
    answering = list(filter(_ANSWERS.fullmatch, fields))
    if not asking or not answering:
        found = ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "none"
        raise GemletError(f"A row needs the fields 'question' and 'answer' or 'answers', and this one has {found}.")
    if not (question := _text(fields[asking]).strip()):
        raise GemletError("The question is empty.")
    answers = [answer.strip() for name in answering for answer in _answers(fields[name], name == "answers")]
    if not any(answers):
        raise GemletError("The answer is empty.")
    label, request, lead = _WORDING[language_of(question)]
    text = f"{context}\n\n" * bool(context) + label + question
    messages = [{"role": "user", "content": text + request}]
    place_images(messages, fields.get("images", fields.get("image")), folder)
    return Question(place, messages, text + lead, list(dict.fromkeys(filter(None, answers))), document=context)


def _answers(value: object, several: bool) -> list[str]:
    """Text, a list, or SQuAD's objects. A table spells a list of `answers` as JSON or as Python does."""
    if several and isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip())
        if not isinstance(value, list | dict):
            raise GemletError(
                "The answers begin like a list but are not JSON; for plain text, name the field 'answer'."
            )
    if isinstance(value, dict):
        if "text" not in value:
            raise GemletError("An answer that is an object needs a 'text'.")
        return _answers(value["text"], False)
    return [answer for item in value for answer in _answers(item, False)] if isinstance(value, list) else [_text(value)]


def _text(value: object) -> str:
    """A list stands for paragraphs."""
    return check_text("\n\n".join(map(as_text, value)) if isinstance(value, list) else as_text(value))


def _task(row: Row) -> Question:
    """The reference is the last reply that training would learn, and the prompt is all that comes before it."""
    if not row.messages:
        raise GemletError(f"{row.place}: Plain text has no reply to score; measure it with `gemlet eval perplexity`.")
    runs = groupby(range(len(row.messages)), key=lambda index: row.messages[index]["role"] == "assistant")
    replies = [list(run) for is_reply, run in runs if is_reply]
    last = [run for run, weight in zip(replies, reply_weights(row.messages), strict=True) if weight][-1]
    *before, reply = read_turns(row.messages[: last[-1] + 1])
    asked = max((index for index, turn in enumerate(before) if turn.role == "user"), default=0)
    return Question(
        place=row.place,
        messages=row.messages[: last[0]],
        text="\n\n".join(map(_words, before)),
        references=[answer_text(_words(reply), [(call.name, call.arguments) for call in reply.calls])],
        tools=row.tools,
        thinking=any(turn.reasoning for turn in (*before[asked:], reply)),
    )


def _words(turn: Turn) -> str:
    return "".join(part for part in turn.parts if isinstance(part, str))
