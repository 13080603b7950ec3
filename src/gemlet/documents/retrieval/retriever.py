"""`search`: from a query and some paths to hits."""

import warnings
from collections.abc import Iterable

from gemlet.documents.document import Hit
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Match, OnProgress, Source, check_limit
from gemlet.documents.retrieval.terms import terms
from gemlet.errors import GemletError


def search(
    query: str,
    paths: Source | Iterable[Source],
    limit: int = 10,
    password: str | None = None,
    encoding: str | None = None,
    embedder: EmbedderChoice = None,
    *,
    threads: int | None = None,
    on_progress: OnProgress | None = None,
) -> list[Hit]:
    """The passages of these files, folders and documents that best match `query`, which is plain text.

    `embedder` is a model's name or an `Embedder`, or "none" for words alone. Files and pages that cannot be read are
    named with `warnings.warn`; if no file can be read, that is an error.
    """
    check_limit(limit)
    check_query(query)
    corpus = open_corpus(paths, password, encoding, embedder, threads)
    return [hit_of(corpus, match) for match in corpus.search(query, limit, on_progress)]


def check_query(query: str) -> None:
    if not terms(query):
        raise GemletError("The query has no letters or digits to search for.")


def open_corpus(
    paths: Source | Iterable[Source],
    password: str | None,
    encoding: str | None,
    embedder: EmbedderChoice,
    threads: int | None,
) -> Corpus:
    """Warns of all that could not be read."""
    errors: list[Exception] = []
    corpus = Corpus(
        paths,
        embedder=embedder,
        threads=threads,
        password=password,
        encoding=encoding,
        on_unreadable=lambda _, error: errors.append(error),
    )
    if len(errors) == 1 and not corpus.summaries:
        raise errors[0]
    for error in errors:
        warnings.warn(f"Not searched: {error}", stacklevel=3)
    if not corpus.summaries:
        raise GemletError(
            f"None of the {len(errors)} files could be read." if errors else "No file or folder was named."
        )
    for summary in corpus.summaries:
        for warning in summary.warnings:
            warnings.warn(warning, stacklevel=3)
    return corpus


def hit_of(corpus: Corpus, match: Match) -> Hit:
    passage = match.passage
    return Hit(corpus.summaries[match.document].file, passage.page, passage.location, passage.text, match.score)
