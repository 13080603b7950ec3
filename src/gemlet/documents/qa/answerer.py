"""One question's way to an answer: evidence first, then the model, then a check of each sentence that it writes."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from gemlet.api import Stream
from gemlet.documents.qa.aggregates import aggregate, asks_for_count
from gemlet.documents.qa.arithmetic import work_out
from gemlet.documents.qa.claims import Checker, Verdict, cite, merged
from gemlet.documents.qa.evidence import Evidence, Inquiry
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.listing import PARTIAL, list_all
from gemlet.documents.qa.operations import Worked
from gemlet.documents.qa.prompts import (
    NOT_FOUND,
    THOUGHT_TOKENS,
    Manner,
    OnProgress,
    Prompter,
    format_excerpts,
    format_statements,
    says_not_found,
)
from gemlet.documents.qa.questions import as_question, asks_for_several, language_of, subject_terms, summary_topic
from gemlet.documents.qa.results import Answer, Citation, Method, Reference
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.sources import BUDGET, Sources, cost_of, fitting, hits_of, pack
from gemlet.documents.qa.statements import NUMBERING, Statement
from gemlet.documents.qa.verification import Verifier, is_repeated
from gemlet.documents.sentences import bounds

MOST_TURNS = 8  # of a conversation, that a question sees
_WORTH_ANOTHER_TRY = 0.7  # with less support, an answer from elsewhere more likely means that there is none
_REPEATED = 0.5  # the share of a claim's words that a quote must have, for the claim to be repeating it
_OPENINGS = 5
_BESIDE_TOKENS = 600
_INSTRUCTION_TOKENS = 300
_SOME_ROWS = {"en": " (Only some of the table's rows were read.)", "zh": "（只读取了表格的部分行。）"}

Turn = tuple[str, str]  # a question and its answer


@dataclass
class _Draft:
    """What has passed its check so far."""

    text: str = ""
    citations: list[Citation] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    cut: bool = False
    strayed: bool = False  # its first claim failed, so the evidence alone is worth another try
    reasoning: str = ""
    claims: int = 0
    quoted_claims: int = 0
    partial: bool = False


class Answerer:
    def __init__(
        self,
        sources: Sources,
        manner: Manner,
        history: Sequence[Turn],
        question: str,
        max_tokens: int,
        on_progress: OnProgress | None,
    ) -> None:
        self._sources, self._manner, self._history = sources, manner, history[-MOST_TURNS:]
        self._question, self._max_tokens, self._on_progress = question, max_tokens, on_progress
        self._topic = summary_topic(question)  # None unless a summary is asked for
        earlier = next((asked for asked, _ in reversed(self._history) if subject_terms(asked)), "")
        self._inquiry = Inquiry(sources, as_question(self._topic) if self._topic else question, earlier, on_progress)
        self._verifier, self._references = Verifier(sources.corpus, None), list[Reference]()

    def run(self) -> Generator[str | Answer, None, None]:
        sources, inquiry = self._sources, self._inquiry
        if self._topic is None and (worked := aggregate(sources, inquiry) or work_out(inquiry, self._prompter_on)):
            yield worked.text
            yield self._computed(worked)
            return
        if self._topic is None and (listed := (yield from list_all(sources, inquiry))):
            yield listed
            return
        if self._topic != "" and not inquiry.evidence:
            yield NOT_FOUND
            yield self._answer(_Draft(), [], sources.method)
            return
        evidence = inquiry.evidence if self._topic is None else []
        parts, method = self._plan(evidence)
        seen = [excerpt for part in parts for excerpt in part]
        if len(parts) == 1:
            draft = yield from self._write(self._prompter(seen, evidence), evidence, seen)
        else:
            draft = self._in_parts(parts, evidence)
            yield from filter(None, [draft.text])
        if not draft.text and draft.strayed and evidence and evidence[0].support >= _WORTH_ANOTHER_TRY:
            earlier, prompter = draft.left_out, self._prompter_on([found.statement for found in evidence])
            draft = yield from self._write(replace(prompter, manner=self._manner, history=self._history), evidence, [])
            draft.left_out = earlier if not draft.text else draft.left_out
        if not draft.text and (self._topic is not None or inquiry.asks_for_clause):
            draft = self._in_own_words(seen)
            yield draft.text
        elif inquiry.asks_for_clause and (omitted := self._omitted(draft.text)):
            draft.text += (words := "".join(f" {' '.join(one.quote.split())}" for one in omitted))
            draft.citations += map(cite, omitted)
            yield words
        if draft.text and self._counts_part_of_a_table(evidence, seen):
            draft.text += (note := _SOME_ROWS[language_of(self._question)])
            draft.partial = True
            yield note
        elif draft.text and self._topic is None and not inquiry.asks_for_clause and asks_for_several(self._question):
            draft.text += (note := f"\n\n{PARTIAL[language_of(self._question)]}")
            draft.partial = True
            yield note
        if not draft.text:
            yield NOT_FOUND
        yield self._answer(draft, seen, method)

    def _plan(self, evidence: Sequence[Evidence]) -> tuple[list[list[Excerpt]], Method]:
        sources = self._sources
        if self._topic is not None or sources.method != "search" or is_stored(sources, self._manner):
            return sources.parts, sources.method_for_all
        hits = self._inquiry.hits()
        scored = {hit.number: hit for hit in hits}
        first = (scored.get(found.statement.excerpt.number, found.statement.excerpt) for found in evidence)
        return [fitting([*first, *hits], sources.budget)], "search"

    def _prompter(self, part: Sequence[Excerpt], evidence: Sequence[Evidence]) -> Prompter:
        """What is left of the context goes to the best passages again, and then to the latest turns."""
        model, manner = self._sources.model_for(part), self._manner
        thought = (manner.thinking_budget or THOUGHT_TOKENS) if manner.thinking else 0
        left = model.context - cost_of(part) - _INSTRUCTION_TOKENS - self._max_tokens - thought
        left -= len(model.tokenize(f"{manner.system or ''}{self._question}"))
        beside: list[Excerpt] = []
        if cost_of(part) > BUDGET and left > _BESIDE_TOKENS:
            numbers = {excerpt.number for excerpt in part}
            own = (found.statement.excerpt for found in evidence if found.statement.excerpt.number in numbers)
            beside = fitting(own, _BESIDE_TOKENS)
        history, left = list(self._history), left - cost_of(beside)
        while history and sum(len(model.tokenize(" ".join(turn))) + 16 for turn in history) > left:
            del history[0]
        return Prompter(model, format_excerpts(part), self._on_progress, manner, history, format_excerpts(beside))

    def _prompter_on(self, statements: Sequence[Statement]) -> Prompter:
        model = self._sources.model_for(statement.excerpt for statement in statements)
        return Prompter(model, format_statements(statements), self._on_progress)

    def _write(
        self, prompter: Prompter, evidence: Sequence[Evidence], read: Sequence[Excerpt]
    ) -> Generator[str, None, _Draft]:
        """Yields each sentence once it has passed, so nothing is shown and then taken back."""
        checker, draft, held = Checker(self._sources, self._inquiry, evidence, read), _Draft(), ""
        with prompter.start(self._question, summary=self._topic is not None, max_tokens=self._max_tokens) as stream:
            for gap, claim in _claims(stream):
                if says_not_found(claim):
                    break
                verdict = checker.check(claim, first=not draft.text)
                verdict = self._with_references(claim, verdict)
                if verdict.faults:
                    draft.left_out += [] if verdict.refuses else verdict.faults
                    if evidence and not draft.text:
                        draft.strayed = not verdict.refuses
                        break
                    continue
                held += gap + claim if held or draft.text else claim
                if verdict.says_something:
                    draft.text += held
                    draft.citations += verdict.citations
                    draft.claims, draft.quoted_claims = draft.claims + 1, draft.quoted_claims + bool(verdict.citations)
                    yield held
                    held = ""
        draft.cut, draft.reasoning = stream.reply.finish_reason == "length", stream.reply.reasoning or ""
        return draft

    def _with_references(self, claim: str, verdict: Verdict) -> Verdict:
        """A clause's number must be that of the clause that says it, unless the quote itself gives that number."""
        if verdict.refuses:
            return verdict
        said = subject_terms(claim)
        quotes = [one.quote for one in verdict.citations if shared(said, subject_terms(one.quote)) >= _REPEATED]
        found = [
            one for one in self._verifier.references(claim) if one.verdict == "found" or not is_repeated(one, quotes)
        ]
        self._references += found
        wrong = [one.cited for one in found if one.verdict != "found"]
        return Verdict([], wrong) if wrong and not verdict.faults else verdict

    def _in_parts(self, parts: list[list[Excerpt]], evidence: Sequence[Evidence]) -> _Draft:
        """The findings of each part are merged a prompt at a time, until one is left."""
        sources, seen = self._sources, [excerpt for part in parts for excerpt in part]
        drafts = [_finished(self._write(self._prompter(part, evidence), evidence, part)) for part in parts]
        notes = list({draft.text: draft for draft in drafts if draft.text}.values())
        while len(notes) > 1:
            groups = pack(notes, lambda note: len(sources.model.tokenize(note.text)) + 1, sources.room, least=2)
            notes = []
            for group in groups:
                text = "\n\n".join(note.text for note in group)
                joined = replace(group[0], text=text, citations=[one for note in group for one in note.citations])
                if len(group) > 1:
                    findings = f"Document: findings from each part\n\n{text}"
                    prompter = Prompter(sources.model_for(seen), findings, self._on_progress, self._manner)
                    drafts.append(written := _finished(self._write(prompter, evidence, seen)))
                    joined = written if written.text else joined
                notes.append(joined)
        final = notes[0] if notes else _Draft(strayed=any(draft.strayed for draft in drafts))
        return replace(final, cut=any(draft.cut for draft in drafts))

    def _in_own_words(self, seen: Sequence[Excerpt]) -> _Draft:
        """A summary or a clause as the documents have it, for when the model writes none."""
        spread = (self._inquiry.of(excerpt)[:1] for excerpt in seen[:: -(-len(seen) // _OPENINGS)])
        chosen = [found.statement for found in self._inquiry.evidence] if self._topic != "" else [*chain(*spread)]
        text = " ".join(" ".join(one.quote.split()) for one in chosen)
        return _Draft(text, list(map(cite, chosen)), claims=len(chosen), quoted_claims=len(chosen))

    def _omitted(self, text: str) -> list[Statement]:
        """The sentences of a clause that was asked for whose figures a paraphrase has dropped."""
        given, statements = facts_in(text), (found.statement for found in self._inquiry.evidence)
        return [
            one
            for one in statements
            if not all(given & values for values in figures_in(NUMBERING.sub("", one.quote, count=1)).values())
        ]

    def _counts_part_of_a_table(self, evidence: Sequence[Evidence], seen: Sequence[Excerpt]) -> bool:
        if not evidence or not evidence[0].statement.row or not asks_for_count(self._question):
            return False
        excerpt, numbers = evidence[0].statement.excerpt, {one.number[:2] for one in seen}
        document, number, _ = excerpt.number
        passages = self._sources.corpus.document(document).passages
        first = next(at for at in range(number, -1, -1) if not at or not passages[at].repeated)
        last = next((at for at in range(number + 1, len(passages)) if not passages[at].repeated), len(passages))
        return not all((document, at) in numbers for at in range(first, last))

    def _computed(self, worked: Worked) -> Answer:
        answer = self._answer(_Draft(worked.text, worked.citations), worked.read, self._sources.method, worked.support)
        return replace(answer, working=worked.working)

    def _answer(self, draft: _Draft, seen: Sequence[Excerpt], method: Method, support: float | None = None) -> Answer:
        if support is None and self._topic is not None and draft.text:
            support = round(draft.quoted_claims / draft.claims, 3)
        elif support is None:
            support = self._inquiry.best_support()
        seen = list({excerpt.number: excerpt for excerpt in seen}.values())
        return Answer(
            answer=draft.text or NOT_FOUND,
            citations=merged(draft.citations),
            found=bool(draft.text),
            check=list(dict.fromkeys(draft.left_out)),
            cut=draft.cut,
            coverage=self._sources.coverage(seen, method),
            passages=hits_of(seen),
            support=support,
            nearest=[] if draft.text else hits_of(self._inquiry.nearest()),
            reasoning=draft.reasoning,
            model=self._sources.model.name,
            references=list(dict.fromkeys(self._references)),
            partial=draft.partial,
        )


def is_stored(sources: Sources, manner: Manner) -> bool:
    """Whether a prompt of everything would take less reading than the hits of a search."""
    if not sources.fits:
        return False
    prompter = Prompter(sources.model_for(sources.excerpts), format_excerpts(sources.excerpts), manner=manner)
    return prompter.unstored_tokens() <= sources.budget // 4


def _claims(stream: Stream) -> Iterator[tuple[str, str]]:
    """Each sentence as soon as the next has begun, with the white space before it."""
    text = ""
    for chunk in stream:
        text += chunk.text
        while len(spans := list(bounds(text))) > 1:
            yield text[: spans[0][0]], text[slice(*spans[0])]
            text = text[spans[0][1] :]
    for start, end in bounds(text):
        yield text[:start], text[start:end]


def _finished(writing: Generator[str, None, _Draft]) -> _Draft:
    while True:
        try:
            next(writing)
        except StopIteration as end:
            draft: _Draft = end.value
            return draft
