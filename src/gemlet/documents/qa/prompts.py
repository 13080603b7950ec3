"""The prompts. Documents come first, so that every request about them shares one stored prefix."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemlet.api import Model, Reply, Stream
from gemlet.documents.qa.excerpts import Excerpt, title_of
from gemlet.documents.qa.questions import language_of
from gemlet.documents.qa.statements import Statement

OnProgress = Callable[[str, int, int | None], None]

NOT_FOUND = "Not in these documents."

THOUGHT_TOKENS = 1024
_EXPRESSION_TOKENS = 400  # more than any grammar of one allows

_SUMMARY = {"en": "Summary:", "zh": "摘要："}
_ASK_FOR_WORDS = "Now give only the words of the documents that answer the question, exactly as they are written."

_INSTRUCTIONS = (
    "Answer questions from the documents below, briefly and in the language of the question. "
    f"If they do not hold the answer, reply: {NOT_FOUND}\n\n"
)

# A base model follows a pattern, not instructions. The quotes show it that answers come from the text.
_EXAMPLE = f"""Document: notice.txt

The library opens at 9 am. Books may be kept for three weeks. 阅览室位于二楼。

Question: How long may books be kept?
Answer: three weeks
Quote: Books may be kept for three weeks.

Question: Who is the librarian?
Answer: {NOT_FOUND}

Question: 阅览室在哪里？
Answer: 二楼
Quote: 阅览室位于二楼。

"""


def format_excerpts(excerpts: Iterable[Excerpt]) -> str:
    blocks, file, page, following = [], None, None, None
    for excerpt in excerpts:
        if excerpt.file != file:
            file, page = excerpt.file, None
            blocks.append(title_of(file))
        if turned := excerpt.page != page and page is not None:
            blocks.append(f"[Page {excerpt.page}]")
        redundant = excerpt.redundant if excerpt.number == following else 0
        text = excerpt.text[redundant:].strip("\n ")  # a leading tab is an empty cell
        blocks.append(f"{blocks.pop()}\n{text}" if redundant and not turned else text)
        page, following = excerpt.page, excerpt.following
    return "\n\n".join(blocks)


def format_statements(statements: Iterable[Statement]) -> str:
    by_file: dict[str, list[str]] = {}
    for statement in statements:
        by_file.setdefault(statement.excerpt.file, []).append(statement.text)
    return "\n\n".join("\n\n".join([title_of(file), *texts]) for file, texts in by_file.items())


def yes_or_no_prompt(text: str, description: str) -> list[dict[str, str]]:
    """The description comes last, so that the text is read once for many."""
    asking = f'Text: "{text}"\n\nDoes the text state or describe the following: "{description}"?'
    return [
        {"role": "system", "content": "You review documents. Answer Yes or No."},
        {"role": "user", "content": asking},
    ]


def json_request(question: str, schema: object) -> str:
    return f"{question} Reply in JSON, with null if the document does not say: {json.dumps(schema, ensure_ascii=False)}"


def opening_turn(text: str, question: str) -> str:
    """For a chat model."""
    return f"{_INSTRUCTIONS}{text}\n\n{question}"


def says_not_found(answer: str) -> bool:
    words = " ".join(re.findall(r"\w+", answer.casefold()))
    return not answer.strip() or words.startswith(("not in these documents", "not in the document"))


class Manner(NamedTuple):
    """How the user wants questions answered."""

    system: str | None = None
    thinking: bool = False
    thinking_budget: int | None = None


@dataclass(frozen=True)
class Prompter:
    """Asks a model questions about one text. Replies are greedy, so the same question gets the same answer."""

    model: Model
    text: str
    on_progress: OnProgress | None = None
    manner: Manner = Manner()  # noqa: RUF009 (it cannot change)
    history: Sequence[tuple[str, str]] = ()  # earlier questions, with their answers
    beside: str = ""  # passages that are repeated before the question, which in a long text is far from them

    def start(self, question: str, answer: str | None = None, *, summary: bool = False, **options: Any) -> Stream:
        """The answer to `question`; or, given that answer, the words of the text that hold it."""
        options |= {"temperature": 0, "on_progress": self.on_progress}
        prompt = self._prompt(question, answer, summary)
        if isinstance(prompt, str):
            options.setdefault("stop", None if options.keys() & {"schema", "choices", "regex"} else "\n")
            return self.model.generate_stream(prompt, **options)
        if self.manner.thinking and options["max_tokens"]:
            options["max_tokens"] += self._thought_tokens + 2  # and its two markers
        return self.model.chat_stream(prompt, **self._thinking, **options)

    def reply(self, question: str, answer: str | None = None, **options: Any) -> Reply:
        with self.start(question, answer, **options) as stream:
            for _ in stream:
                pass
        return stream.reply

    def expression(self, question: str, **form: Any) -> str:
        """`form` is the option that constrains it. A base model's answer starts with a space."""
        if "choices" in form:
            form = {"regex": "|".join(map(re.escape, form["choices"]))}
        asking = f"{question} Reply with only the arithmetic expression." if self.model.is_chat else question
        return self.reply(asking, regex=f" ?(?:{form['regex']})", max_tokens=_EXPRESSION_TOKENS).text.strip()

    def unstored_tokens(self) -> int:
        return self.model.unstored_tokens(self.model.prompt_ids(self._prompt("", None, False), **self._thinking))

    @property
    def _thought_tokens(self) -> int:
        return THOUGHT_TOKENS if self.manner.thinking_budget is None else self.manner.thinking_budget

    @property
    def _thinking(self) -> dict[str, Any]:
        return {"thinking": True, "thinking_budget": self._thought_tokens} if self.manner.thinking else {}

    def _prompt(self, question: str, answer: str | None, summary: bool) -> str | list[dict[str, str]]:
        beside = f"These passages may matter most:\n\n{self.beside}\n\n" if self.beside else ""
        turns = [text for asked, answered in self.history for text in (f"Question: {asked}", answered)]
        system = self.manner.system
        if not self.model.is_chat:
            earlier = "".join(f"Question: {asked}\nAnswer: {answered}\n\n" for asked, answered in self.history)
            asking = _SUMMARY[language_of(question)] if summary else f"Question: {question}\nAnswer:"
            return f"{system}\n\n" * bool(system) + f"{_EXAMPLE}{self.text}\n\n{earlier}{beside}{asking}"
        turns.append(beside + (f"Task, for the documents above: {question}" if summary else f"Question: {question}"))
        turns[0] = opening_turn(self.text, turns[0])
        turns += [] if answer is None else [answer, _ASK_FOR_WORDS]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return [{"role": "system", "content": system}, *messages] if system else messages
