"""Holding each article or clause that a text cites against the documents that it is cited from.

A citation is right if no other clause of that document fits the citing sentence clearly better, and if the two do not
contradict each other. The clauses are rivals, so this needs no fixed bar for how close a paraphrase must be.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from gemlet.api import Model
from gemlet.documents.document import Document
from gemlet.documents.qa.articles import Article, Articles
from gemlet.documents.qa.calibration import cosine_range
from gemlet.documents.qa.citing import Citing, citing_sentences
from gemlet.documents.qa.contradictions import contradiction
from gemlet.documents.qa.judge import Judge
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.questions import language_of, subject_terms
from gemlet.documents.qa.results import Reference
from gemlet.documents.qa.signals import Signals
from gemlet.documents.qa.statements import NUMBERING
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.documents.retrieval.labels import Label, Mention, mentions, written
from gemlet.documents.retrieval.names import naming
from gemlet.documents.retrieval.outline import LISTED
from gemlet.documents.retrieval.statements import tidy
from gemlet.documents.retrieval.terms import fold
from gemlet.documents.sentences import bounds
from gemlet.tokenizer.tokenizer import check_text

# These were chosen on other sentences than those that `benchmarks/verify.py` reports on. A fit is the share of a
# sentence's words that a clause has, plus their nearness: 0 for an unrelated text, and 1 for an answer in other words.
_NEARNESS_WEIGHT = 0.5
_NEAR_BEST = 0.76  # the share of another clause's fit that the cited one must have
_LEAST_FIT = 0.3
_LEAST_FIT_BY_WORDS = 0.1
_MANY = 300  # clauses
_NO_WORD = 0.1  # by which a clause falls short, at least, if it lacks the sentence's words
_STEEPNESS = 2.5
_DENIED = -3.0  # the log-odds at which the model's no overrules a fit

_RIVALS = 4
_PASSAGES = 3  # whose clauses are the rivals, when the words are in another language
_DOCUMENTS = 8  # with the cited number, that are tried when none is named
_SENTENCES = 8  # of a clause, that are embedded
_JUDGED_CHARACTERS = 1500
_TITLE = re.compile(r"《(?:中华人民共和国)?([^《》]+?)(?:(?<=典)\W?.{2,4}编)?(?:\([^()]*\))?》$")
_ITEMS = re.compile(r"\(([a-z]|[ivx]{2,4})\)")
_LAW = re.compile(r"\b(?:act|law|code|regulations?|directive|convention|treaty)\b|法|条例|解释|细则|公约")


class _Weighed(NamedTuple):
    support: float
    article: Article
    claim: str
    better: Article | None
    reason: str


class Verifier:
    """For one text, or one thread's texts. Without a `model`, words and vectors alone decide."""

    def __init__(self, corpus: Corpus, model: Model | None, on_progress: OnProgress | None = None) -> None:
        self._corpus, self._model, self._on_progress = corpus, model, on_progress
        self._judge = model and Judge(model, on_progress)
        self._articles = cache(lambda at: Articles(corpus.document(at), at))
        self._range = cache(lambda *languages: cosine_range(self._signals, *languages))

    def references(self, text: str) -> Iterator[Reference]:
        """In the order in which the text cites them."""
        sentences, named = list(citing_sentences(text)), None
        for done, sentence in enumerate(sentences):
            if self._on_progress:
                self._on_progress("verify", done, len(sentences))
            found = []
            for citing in sentence:
                own = self._named(citing.mention)
                named = own or named
                found += [self._reference(citing, readings, own, named) for readings in citing.mention.clauses]
            yield from _with_cross_references(found)
        if self._on_progress and sentences:
            self._on_progress("verify", len(sentences), len(sentences))

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self._model, self._corpus.embedder)

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        return self._corpus.names()

    def _named(self, mention: Mention) -> set[int] | None:
        """The documents that it may be to. None if it names none, and empty if it names one that is not here."""
        found = naming(mention, f"{mention.before} {mention.after}", self._names)
        if not found.guessed and (named := _TITLE.search(fold(mention.before))) and found.only:
            # 《社会保险法》 only ends like 保险法, whereas an abbreviation leaves characters out.
            return {at for at in found.only if _abbreviates(named[1], "".join(self._names[at]))}
        if not found.guessed:
            return found.only
        # A law of another name may still be one whose title is in the other language.
        unknown = naming(mention, "", self._names).only or ()
        return {at for at in unknown if not (title := self._names[at][1]) or _LAW.search(title)}

    def _reference(
        self, citing: Citing, readings: Sequence[Label], own: set[int] | None, earlier: set[int] | None
    ) -> Reference:
        """A citation that names no document is to the one that was last named, unless another bears it out."""
        articles, wanted = self._cited(readings, own), subject_terms(citing.claims[0])
        cited = citing.written or written(*readings[-1], chinese=language_of(citing.sentence) == "zh")
        articles = [one for one in articles if all(_has_item(one.text, item) for item in _ITEMS.findall(cited))]
        articles.sort(key=lambda one: (one.document not in (earlier or ()), -len(wanted & subject_terms(one.text))))
        weighed = [self._weigh(article, claim) for article in articles[:_DOCUMENTS] for claim in citing.claims]
        if earlier and not any(one.support >= 0.5 for one in weighed):
            weighed = [one for one in weighed if one.article.document in earlier]
        if not weighed:
            return self._missing(citing, cited, earlier if own is None else own)
        best = max(weighed, key=lambda one: one.support)
        if best.support < 0.5:  # of its claims, the first is the whole of what it is cited for
            best = next(one for one in weighed if one.article is best.article)
        words = self._articles(best.article.document).cite(best.article, best.claim)
        if best.support >= 0.5:
            return Reference(cited, citing.sentence, "found", "", best.support, words)
        if not best.better:
            return Reference(cited, citing.sentence, "mismatch", best.reason, best.support, words)
        fitting = self._articles(best.better.document).cite(best.better, best.claim)
        return Reference(
            cited, citing.sentence, "mismatch", best.reason, best.support, words, best.better.name, fitting
        )

    def _cited(self, readings: Sequence[Label], only: set[int] | None) -> list[Article]:
        """By the most precise reading that there is. A statute's paragraphs have no numbers, but can be counted."""
        for key, kind in readings:
            found = [(at, one) for at, one in self._corpus.clauses(key) if only is None or at in only]
            # An item of some list in a statute is not its Article 3.
            found = [(at, one) for at, one in found if one.kind != LISTED or not self._numbers_by(at, kind, key)]
            found.sort(key=lambda entry: (entry[1].kind != kind, entry[1].kind == LISTED))
            articles = [self._articles(at).of(one) for at, one in found]
            if articles and key != readings[0].key:
                paragraph = int(readings[0].key.rpartition(".")[2])
                return [one for one in articles if paragraph <= _parts(one.text)]
            if articles:
                return articles
        return []

    def _numbers_by(self, document: int, kind: str, key: str) -> bool:
        return "." not in key and any(one.clause.kind == kind for one in self._articles(document).all)

    def _missing(self, citing: Citing, cited: str, only: set[int] | None) -> Reference:
        if only is not None and not only:
            return Reference(cited, citing.sentence, "missing", "Its source is not among the documents.", 0.0, None)
        documents = sorted(range(len(self._names)) if only is None else only)
        reason = f"It is not in {self._names[documents[0]][0] if len(documents) == 1 else 'the documents'}."
        if any(self._corpus.summaries[at].unread for at in documents):
            reason += " It may be in a part that could not be read."
        claim = citing.claims[0]
        fits = [self._fits(claim, at, []) for at in documents] if claim and len(documents) <= _DOCUMENTS else []
        fit, best = max(((fit, one) for found in fits for one, fit in found.items()), default=(0.0, None))
        if not best or not self._is_worth_naming(claim, best, fit):
            return Reference(cited, citing.sentence, "missing", reason, 0.0, None)
        fitting = self._articles(best.document).cite(best, claim)
        return Reference(cited, citing.sentence, "missing", reason, 0.0, None, best.name, fitting)

    def _weigh(self, article: Article, claim: str) -> _Weighed:
        if not claim:  # nothing is said of it, so it need only exist
            return _Weighed(0.5, article, claim, None, "")
        articles = self._articles(article.document)
        fits = self._fits(claim, article.document, articles.within(article))
        own, closest = max((fit, one) for one, fit in fits.items() if one.overlaps(article))
        other, rival = max(((fit, one) for one, fit in fits.items() if not one.overlaps(article)), default=(0.0, None))
        lead = own / max(_NEAR_BEST * other, self._least_fit(claim, article)) - 1
        if _lacks_words(claim, article):
            lead = min(lead, -_NO_WORD)
        support = round(0.5 + 0.5 * math.tanh(_STEEPNESS * lead), 3)
        if support < 0.5:
            better = rival if rival and other > own and self._is_worth_naming(claim, rival, other) else None
            return _Weighed(support, article, claim, better, "It says something else.")
        if reason := contradiction(claim, article.text, articles.has) or self._denial(claim, closest):
            is_right = rival and other > _NEAR_BEST * own and not contradiction(claim, rival.text)
            return _Weighed(round(support / 4, 3), article, claim, rival if is_right else None, reason)
        return _Weighed(support, article, claim, None, "")

    def _denial(self, claim: str, article: Article) -> str:
        language, text = language_of(article.text), tidy(article.text)
        if not self._judge or language != language_of(claim) or max(len(text), len(claim)) > _JUDGED_CHARACTERS:
            return ""
        if self._judge.knows(language) and self._judge.log_odds(text, [claim], language)[0] < _DENIED:
            return "It is on that subject, but the model finds that it does not say this."
        return ""

    def _is_worth_naming(self, claim: str, article: Article, fit: float) -> bool:
        return fit >= self._least_fit(claim, article, 0) and not _lacks_words(claim, article)

    def _least_fit(self, claim: str, article: Article, rivals: int | None = None) -> float:
        """To be the best of a few clauses shows little, so with fewer `rivals` it takes up to twice as much."""
        least = _LEAST_FIT if self._corpus.embedder else _LEAST_FIT_BY_WORDS
        if language_of(claim) != language_of(article.text):  # words then add nothing to a fit
            return least
        rivals = len(self._articles(article.document).all) if rivals is None else rivals
        return least * (2 - min(rivals / _MANY, 1))

    def _fits(self, claim: str, document: int, own: Sequence[Article]) -> dict[Article, float]:
        """Of some clauses of a document, and of the likeliest others."""
        articles = self._articles(document)
        shares, rivals = articles.by_words(claim, _RIVALS)
        if articles.all and language_of(claim) != language_of(articles.all[len(articles.all) // 2].text):
            hits = self._corpus.search(claim, 4 * _PASSAGES, self._on_progress)
            numbers = [hit.number for hit in hits if hit.document == document][:_PASSAGES]
            rivals = [one for number in numbers for one in articles.in_passage(number)]
        rivals += articles.beside(own[0]) if own else []  # a wrong number is most often one out
        own = sorted(own, key=lambda one: -shares.get(one.clause, 0.0))[: 2 * _RIVALS]
        return {one: shares.get(one.clause, 0.0) + self._nearness(claim, one) for one in [*own, *rivals]}

    def _nearness(self, claim: str, article: Article) -> float:
        if not self._corpus.embedder:
            return 0.0
        sentences = [tidy(article.text[start:end]) for start, end in bounds(article.text)]
        texts = sentences[:_SENTENCES] + ([tidy(article.text)[:_JUDGED_CHARACTERS]] if len(sentences) > 1 else [])
        low, high = self._range(language_of(claim), language_of(article.text))
        return _NEARNESS_WEIGHT * (max(self._signals.cosines(claim, texts)) - low) / max(high - low, 1e-3)


def _lacks_words(claim: str, article: Article) -> bool:
    """One word in common, out of several, is most often a party's name."""
    said = subject_terms(claim)
    common = len(said & subject_terms(article.text))
    return language_of(claim) == language_of(article.text) and common < min(2, len(said) / 2)


def _parts(text: str) -> int:
    """At most so many paragraphs or numbered parts."""
    paragraphs = sum(bool(line.strip()) and not line.lstrip().startswith("（") for line in text.split("\n"))
    return max([paragraphs, *map(int, re.findall(r"\((\d{1,3})\)", fold(text)))])


def _has_item(text: str, letter: str) -> bool:
    return bool(re.search(rf"\({letter}\)|^\W*{letter}[.)]", fold(text), re.MULTILINE))


def _abbreviates(short: str, name: str) -> bool:
    rest = iter(fold(name))
    return all(character in rest for character in short if character.isalnum())


def is_repeated(reference: Reference, quotes: Iterable[str]) -> bool:
    """Whether a quote makes the same reference. A number that starts one of its lines is its own, and no reference."""
    lines = (NUMBERING.sub("", line, count=1) for quote in quotes for line in quote.split("\n"))
    return bool(_numbers_in(reference.cited) & set().union(*map(_numbers_in, lines)))


def _numbers_in(text: str) -> set[str]:
    return {readings[-1].key for mention in mentions(fold(text)) for readings in mention.clauses}


def _with_cross_references(references: Sequence[Reference]) -> Iterator[Reference]:
    """A sentence that rightly reports one clause may repeat that clause's own references."""
    quotes = [one.citation.quote for one in references if one.verdict == "found" and one.citation]
    for one in references:
        if one.verdict == "mismatch" and is_repeated(one, quotes):
            one = Reference(one.cited, one.sentence, "found", "", 0.5, one.citation)
        yield one


def verify(
    text: str | Document,
    sources: Source | Iterable[Source] | Corpus,
    *,
    model: Model | None = None,
    password: str | None = None,
    encoding: str | None = None,
    embedder: EmbedderChoice = None,
    on_progress: OnProgress | None = None,
) -> list[Reference]:
    """Each article or clause that `text` cites, in order, with its verdict. A `model` gives a second opinion."""
    if not isinstance(sources, Corpus):
        on_disk = not model or model.uses_disk
        sources = Corpus(sources, embedder=embedder, password=password, encoding=encoding, on_disk=on_disk)
    return list(Verifier(sources, model, on_progress).references(text_of(text)))


def text_of(memo: str | Document) -> str:
    if isinstance(memo, Document):
        return "\n\n".join(passage.text[passage.repeated :] for passage in memo.passages)
    return check_text(memo)
