"""Questions about a set of documents."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from functools import cached_property
from typing import NamedTuple

from gemlet.api import Model
from gemlet.api.options import whole_number
from gemlet.documents.document import Document
from gemlet.documents.qa.figures import unsupported
from gemlet.documents.qa.prompts import NOT_FOUND, OnProgress, Prompter, format_excerpts, says_not_found
from gemlet.documents.qa.quotes import MOST_QUOTES, cite
from gemlet.documents.qa.results import Answer, Citation
from gemlet.documents.qa.sources import BUDGET, Sources, hits_of, pack
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text

ANSWER_TOKENS = 400


class _Stopped(Exception):
    pass


class _PartAnswer(NamedTuple):
    text: str  # empty if nothing was found
    cut: bool


class Reader:
    """Several threads may ask at once. Questions are independent: none sees an earlier one."""

    def __init__(
        self,
        model: Model,
        sources: Source | Iterable[Source] | Corpus,
        *,
        budget: int = BUDGET,
        whole: bool = False,
        password: str | None = None,
        encoding: str | None = None,
        embedder: EmbedderChoice = None,
    ) -> None:
        if not isinstance(sources, Corpus):
            sources = Corpus(sources, embedder=embedder, password=password, encoding=encoding, on_disk=model.uses_disk)
        self._model, self._sources = model, Sources(model, sources, budget, whole)

    @cached_property
    def documents(self) -> list[Document]:
        corpus = self._sources.corpus
        return [corpus.document(position) for position in range(len(corpus.summaries))]

    def warm(self, *, stop: threading.Event | None = None, on_progress: OnProgress | None = None) -> bool:
        """Read or embed what every question will need. False if `stop` ends it, which loses nothing."""

        def report(stage: str, done: int, total: int | None) -> None:
            if stop and stop.is_set():
                raise _Stopped
            if on_progress:
                on_progress(stage, done, total)

        try:
            if self._sources.method == "search":
                self._sources.corpus.embed(report)
            for part in self._sources.fixed_parts:
                Prompter(self._sources.model_for(part), format_excerpts(part), report).reply("", max_tokens=0)
        except _Stopped:
            return False
        return True

    def ask(self, question: str, *, max_tokens: int = ANSWER_TOKENS, on_progress: OnProgress | None = None) -> Answer:
        (answer,) = deque(self.ask_stream(question, max_tokens=max_tokens, on_progress=on_progress), maxlen=1)
        assert isinstance(answer, Answer)
        return answer

    def ask_stream(
        self, question: str, *, max_tokens: int = ANSWER_TOKENS, on_progress: OnProgress | None = None
    ) -> Generator[str | Answer, None, None]:
        """Pieces of the answer's text, and then the `Answer`. Closing it stops the model."""
        whole_number("max_tokens", max_tokens, 1)
        if not check_text(question).strip():
            raise GemletError("The question is empty.")
        return self._answer(question.strip(), max_tokens, on_progress)

    def _answer(
        self, question: str, max_tokens: int, on_progress: OnProgress | None
    ) -> Generator[str | Answer, None, None]:
        parts = self._sources.parts_for(question, on_progress)
        seen = [excerpt for part in parts for excerpt in part]
        notes: list[str] = []
        citations: list[Citation] = []
        cut = False
        for part in parts:
            prompter = Prompter(self._sources.model_for(part), format_excerpts(part), on_progress)
            result = yield from _answer_part(prompter, question, max_tokens, streaming=len(parts) == 1)
            cut |= result.cut
            if result.text:
                notes.append(result.text)
                citations += cite(prompter, part, question, result.text, MOST_QUOTES)

        notes = list(dict.fromkeys(notes))
        while len(notes) > 1:
            groups = pack(notes, lambda note: len(self._model.tokenize(note)) + 1, self._sources.budget, least=2)
            notes = []
            for group in groups:
                text = "\n\n".join(group)
                if len(group) > 1:
                    prompter = Prompter(
                        self._sources.model_for(seen), f"Document: findings from each part\n\n{text}", on_progress
                    )
                    result = yield from _answer_part(prompter, question, max_tokens, streaming=False)
                    text, cut = result.text or text, cut or result.cut
                notes.append(text)
        answer = notes[0] if notes else NOT_FOUND
        if len(parts) != 1 or not notes:
            yield answer
        check = unsupported(answer, (excerpt.text for excerpt in seen))
        coverage = self._sources.coverage(seen)
        yield Answer(answer, list(dict.fromkeys(citations)), bool(notes), check, cut, coverage, hits_of(seen))


def _answer_part(
    prompter: Prompter, question: str, max_tokens: int, *, streaming: bool
) -> Generator[str, None, _PartAnswer]:
    """With `streaming`, yields the text as it comes, except while it may yet turn out to say that nothing was found."""
    text, shown = "", 0
    with prompter.start(question, max_tokens=max_tokens) as stream:
        for chunk in stream:
            text += chunk.text
            settled = text.strip()
            if len(settled) < len(NOT_FOUND) + 2:
                continue
            if not shown and says_not_found(settled):
                return _PartAnswer("", False)
            if streaming and settled[shown:]:
                yield settled[shown:]
            shown = len(settled)
    text = text.strip() if shown or not says_not_found(text) else ""
    if streaming and text[shown:]:
        yield text[shown:]
    return _PartAnswer(text, stream.reply.finish_reason == "length")
