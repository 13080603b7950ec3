"""`gemlet search`: the passages of documents that best match a query."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from gemlet.cli.options import EmbedderOption, EncodingOption, JsonOption, PasswordOption, ThreadsOption, check_order
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import explained_if_slow, json_text, notice, printable, unwrapped
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.retriever import check_query, hit_of, open_corpus
from gemlet.documents.retrieval.terms import fold, offsets, terms

_SHOWN = 240  # characters of a passage
_LEAD = 40  # of them before a match


def command(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Words or a question, as plain text.")],
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="The most passages to show.")] = 10,
    embedder: EmbedderOption = None,
    threads: ThreadsOption = None,
    password: PasswordOption = None,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the passages that best match QUERY, by its words and its meaning."""
    check_order([query, *paths], "the query")
    check_query(query)
    with explained_if_slow("Indexing the documents, which makes later searches quick..."):
        corpus = open_corpus(paths, password, encoding, embedder, threads)
    progress = Progress(sys.stderr)
    try:
        matches = corpus.search(query, limit, progress)
    finally:
        progress.clear()
    hits = [hit_of(corpus, match) for match in matches]
    if as_json:
        print(json_text([asdict(hit) for hit in hits]))
        return
    for hit, match in zip(hits, matches, strict=True):
        shown = _excerpt(hit.text, query, corpus.cited_at(query, match.document, match.number))
        print(printable(f"{hit.file}, {hit.location} (score {hit.score:.1f})\n  {shown}\n"))
    if not hits:
        notice("No passage matches.")


def _excerpt(text: str, query: str, cited: int | None) -> str:
    """The part of `text` from where a `cited` clause starts, or else the one that has the most of the query's terms."""
    before = None if cited is None else len(unwrapped(text[:cited]))
    text, wanted = unwrapped(text), set(terms(query))
    folded, origins = fold(text), offsets(text)
    starts = [0, *sorted(max(0, origins[at] - _LEAD) for term in wanted if (at := folded.find(term)) >= 0)]
    starts = starts if before is None else [before]
    start = max(starts, key=lambda start: len(wanted.intersection(terms(text[start : start + _SHOWN]))))
    end = start + _SHOWN
    for found in STRUCK.finditer(text):  # struck text is never shown without its marks
        start = found.start() if found.start() < start < found.end() else start
        end = found.end() if found.start() < end < found.end() else end
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
