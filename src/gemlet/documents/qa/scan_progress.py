"""Scanning a file so that an interrupted scan goes on where it stopped, even inside a long document."""

import os
import warnings
from collections.abc import Generator
from pathlib import Path

from gemlet.documents.document import Box
from gemlet.documents.qa.journal import Journal, Row
from gemlet.documents.qa.results import Citation, Finding, Scan, citation_json
from gemlet.documents.qa.scanner import Scanner, provisions_in
from gemlet.documents.qa.sources import Sources

_RUN = 16  # clauses whose findings are journalled together


def resumed(
    scanner: Scanner, sources: Sources, file: Path, sha256: str, journal: Journal, *, may_write: bool
) -> Generator[Finding | Scan, None, None]:
    """What `Scanner.run` would give for the one document of `sources`, which was read from `file`."""
    (summary,) = sources.corpus.summaries
    provisions, findings = provisions_in(sources, sources.excerpts), list[Finding]()
    if summary.private:  # the file may have left findings before it was encrypted
        journal.drop({os.path.realpath(file)}.__contains__)
    for first in range(0, len(provisions), _RUN):
        key, start = f"{sha256} {first} of {len(provisions)}", len(findings)
        if row := journal.find(summary.file, key):
            findings += map(_finding, row["findings"])
            yield from findings[start:]
            continue
        for finding in scanner.findings(provisions, range(first, min(first + _RUN, len(provisions)))):
            findings.append(finding)
            yield finding
        if may_write and not summary.private:
            entries = [
                citation_json(one.citation) | {"check": one.check, "score": one.score} for one in findings[start:]
            ]
            try:
                journal.add(key, {"file": summary.file, "findings": entries, "warnings": []}, file)
            except OSError as error:
                warnings.warn(f"This scan cannot be resumed: {error.strerror}.", stacklevel=1)
                may_write = False
    yield scanner.result(sources, findings, None)


def _finding(entry: Row) -> Finding:
    place = (entry[key] for key in ("file", "page", "location", "quote", "passage"))
    return Finding(entry["check"], entry["score"], Citation(*place, boxes=[Box(**box) for box in entry["boxes"]]))  # type: ignore[misc]
