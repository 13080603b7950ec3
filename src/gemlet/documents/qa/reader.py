"""Questions about a set of documents."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import cached_property

from gemlet.api import Model
from gemlet.api.options import whole_number
from gemlet.documents.document import Document
from gemlet.documents.qa.answerer import Answerer, Turn, is_stored
from gemlet.documents.qa.checklists import Checks, checks_of
from gemlet.documents.qa.prompts import Manner, OnProgress, Prompter, format_excerpts
from gemlet.documents.qa.results import Answer, Finding, Scan
from gemlet.documents.qa.scanner import Scanner
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text

ANSWER_TOKENS = 400

AnswerStream = Generator[str | Answer, None, None]


class _Stopped(Exception):
    pass


class _Asking:
    def __init__(self, sources: Sources, manner: Manner) -> None:
        self._sources, self._manner = sources, manner

    def ask(self, question: str, *, max_tokens: int = ANSWER_TOKENS, on_progress: OnProgress | None = None) -> Answer:
        (answer,) = deque(self.ask_stream(question, max_tokens=max_tokens, on_progress=on_progress), maxlen=1)
        assert isinstance(answer, Answer)
        return answer

    def ask_stream(
        self, question: str, *, max_tokens: int = ANSWER_TOKENS, on_progress: OnProgress | None = None
    ) -> AnswerStream:
        """Pieces of the answer's text, and then the `Answer`. Closing it stops the model."""
        whole_number("max_tokens", max_tokens, 1)
        if not check_text(question).strip():
            raise GemletError("The question is empty.")
        return self._answer(question.strip(), max_tokens, on_progress)

    def _answer(self, question: str, max_tokens: int, on_progress: OnProgress | None) -> AnswerStream:
        yield from Answerer(self._sources, self._manner, [], question, max_tokens, on_progress).run()


class Conversation(_Asking):
    """Made by `Reader.conversation`, for one thread at a time. A question whose answer is not read is forgotten."""

    def __init__(self, sources: Sources, manner: Manner, turns: Iterable[Turn]) -> None:
        super().__init__(sources, manner)
        self.turns = [(check_text(question), check_text(answer)) for question, answer in turns]

    def _answer(self, question: str, max_tokens: int, on_progress: OnProgress | None) -> AnswerStream:
        answerer = Answerer(self._sources, self._manner, self.turns, question, max_tokens, on_progress)
        with closing(answerer.run()) as items:
            for item in items:
                if isinstance(item, Answer):
                    self.turns.append((question, item.answer))
                yield item


class Reader(_Asking):
    """Several threads may ask at once. Questions are independent: none sees an earlier one."""

    def __init__(
        self,
        model: Model,
        sources: Source | Iterable[Source] | Corpus,
        *,
        budget: int | None = None,
        whole: bool = False,
        password: str | None = None,
        encoding: str | None = None,
        embedder: EmbedderChoice = None,
        system: str | None = None,
        thinking: bool = False,
        thinking_budget: int | None = None,
    ) -> None:
        thinking = thinking or bool(whole_number("thinking_budget", thinking_budget, 0))
        if thinking and not (model.is_chat and model.chat_format.can_think):
            raise GemletError("This model cannot think.")
        if not isinstance(sources, Corpus):
            sources = Corpus(sources, embedder=embedder, password=password, encoding=encoding, on_disk=model.uses_disk)
        manner = Manner(None if system is None else check_text(system), thinking, thinking_budget)
        super().__init__(Sources(model, sources, budget, whole), manner)
        self._reads_ahead = model.engine.store is not None

    @cached_property
    def documents(self) -> list[Document]:
        corpus = self._sources.corpus
        return [corpus.document(position) for position in range(len(corpus.summaries))]

    def conversation(self, turns: Sequence[Turn] = ()) -> Conversation:
        """Its questions see the earlier ones, starting with `turns`, which are pairs of a question and its answer."""
        return Conversation(self._sources, self._manner, turns)

    def scan(self, checks: Checks, *, on_progress: OnProgress | None = None) -> Scan:
        """Every clause that meets a check. `checks` may be one description, or map names to descriptions."""
        (scan,) = deque(self.scan_stream(checks, on_progress=on_progress), maxlen=1)
        assert isinstance(scan, Scan)
        return scan

    def scan_stream(
        self, checks: Checks, *, on_progress: OnProgress | None = None
    ) -> Generator[Finding | Scan, None, None]:
        """Each `Finding` as soon as its clause has been read, and then the `Scan`."""
        sources = self._sources
        return Scanner(sources.model, sources.corpus.embedder, checks_of(checks), on_progress).run(sources)

    def warm(
        self, *, stop: threading.Event | None = None, on_progress: OnProgress | None = None, ahead: bool = True
    ) -> bool:
        """Read or embed what questions will need. False if `stop` ends it, which loses nothing.

        With `ahead`, documents that are over the budget but fit the context are then read too, so that later questions
        see all of them.
        """
        sources = self._sources

        def report(stage: str, done: int, total: int | None) -> None:
            if stop and stop.is_set():
                raise _Stopped
            if on_progress:
                on_progress(stage, done, total)

        searched = sources.method == "search"
        try:
            if searched:
                sources.corpus.embed(report)
            if not searched or (ahead and self._reads_ahead and sources.fits):
                for part in sources.parts:
                    prompter = Prompter(sources.model_for(part), format_excerpts(part), report, self._manner)
                    prompter.reply("", max_tokens=0)
                # A store that is too small would have them read again after every question.
                self._reads_ahead = self._reads_ahead and (not searched or is_stored(sources, self._manner))
        except _Stopped:
            return False
        return True
