"""Keyword search over files."""

import warnings
from collections.abc import Iterable
from functools import partial

from gemlet.documents.document import Hit
from gemlet.documents.loader import PathName, find_files
from gemlet.documents.parse_pool import each_file
from gemlet.documents.retrieval import index
from gemlet.documents.retrieval.bm25 import rank
from gemlet.documents.retrieval.terms import terms
from gemlet.documents.stored import forget_deleted
from gemlet.errors import GemletError
from gemlet.plaintext import codec_name


def search(
    query: str,
    paths: PathName | Iterable[PathName],
    limit: int = 10,
    password: str | None = None,
    encoding: str | None = None,
) -> list[Hit]:
    """The passages of these files and folders that best match `query`, which is plain text and has no operators.

    Files and pages that cannot be read are named with `warnings.warn`; if no file can be read, that is an error.
    """
    if not isinstance(limit, int) or limit < 1:
        raise GemletError(f"limit must be a whole number of at least 1, not {limit!r}.")
    if not terms(query):
        raise GemletError("The query has no letters or digits to search for.")
    encoding = None if encoding is None else codec_name(encoding)
    forget_deleted()
    files, documents, matches = find_files(paths), [], []
    with each_file(files, partial(index.entry_for, password=password, encoding=encoding)) as entries:
        for entry in entries:
            if isinstance(entry, Exception):
                if len(files) == 1:
                    raise entry
                warnings.warn(f"Not searched: {entry}", stacklevel=2)
                continue
            for warning in entry.document.warnings:
                warnings.warn(warning, stacklevel=2)
            documents.append(entry.document)
            matches.append(entry.postings.matching(query))
    if not documents:
        raise GemletError(f"None of the {len(files)} files could be read.")
    hits = []
    for owner, number, score in rank(matches, limit):
        passage = documents[owner].passages[number]
        hits.append(Hit(documents[owner].file, passage.page, passage.location, passage.text, score))
    return hits
