"""The prompts. Documents come first, so that every request about them shares one stored prefix."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gemlet.api import Model, Reply, Stream
from gemlet.documents.qa.excerpts import Excerpt, title_of

OnProgress = Callable[[str, int, int | None], None]

NOT_FOUND = "Not in these documents."

ASK_FOR_QUOTE = "Copy the sentence of the documents that proves this answer, word for word."
ASK_FOR_WORDS = "Now give only the words of the documents that answer the question, exactly as they are written."

_INSTRUCTIONS = (
    "Answer questions from the documents below, briefly and in the language of the question. "
    f"If they do not hold the answer, reply: {NOT_FOUND}\n\n"
)

# A base model follows a pattern, not instructions.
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


def says_not_found(answer: str) -> bool:
    words = " ".join(re.findall(r"\w+", answer.casefold()))
    return not answer.strip() or words.startswith(("not in these documents", "not in the document"))


class Prompter:
    """Asks a model questions about one text. Replies are greedy, so the same question gets the same answer."""

    def __init__(self, model: Model, text: str, on_progress: OnProgress | None = None) -> None:
        self.model, self._text, self._on_progress = model, text, on_progress

    def start(self, question: str, answer: str | None = None, request: str = ASK_FOR_QUOTE, **options: Any) -> Stream:
        """The answer to `question`; or, given that answer, what `request` asks for."""
        options |= {"temperature": 0, "on_progress": self._on_progress}
        asking = f"{self._text}\n\nQuestion: {question}"
        if not self.model.is_chat:
            quoting = "" if answer is None or request == ASK_FOR_WORDS else f" {answer}\nQuote:"
            options.setdefault("stop", None if "schema" in options else "\n")
            return self.model.generate_stream(f"{_EXAMPLE}{asking}\nAnswer:{quoting}", **options)
        turns: Sequence[str] = [_INSTRUCTIONS + asking, *([] if answer is None else [answer, request])]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return self.model.chat_stream(messages, **options)

    def reply(self, question: str, answer: str | None = None, **options: Any) -> Reply:
        with self.start(question, answer, **options) as stream:
            for _ in stream:
                pass
        return stream.reply
