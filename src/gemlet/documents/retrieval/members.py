"""The documents of a corpus. Files come from the index, which is brought up to date on the way."""

import hashlib
import os
import stat
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from gemlet.documents.document import Document, Passage, on_disk
from gemlet.documents.loader import File, label, load, read_bytes
from gemlet.documents.parse_pool import Run, each_file
from gemlet.documents.readers import ocr
from gemlet.documents.retrieval import terms
from gemlet.documents.retrieval.bm25 import Postings
from gemlet.documents.retrieval.entry import Entry, text_bytes
from gemlet.documents.retrieval.index import Addition, Index, Listed
from gemlet.documents.retrieval.outline import Clause, outline, title
from gemlet.errors import GemletError

OnUnreadable = Callable[[Path, GemletError | OSError], Document | None]

_SETTLED_NS = 3 * 10**9  # a file this new could change again without its times changing
_COMMIT_SECONDS = 1.0
_LACKED_OCR = " without OCR"


class FileSummary(NamedTuple):
    """What is known of a document without decoding its text. The first five are as in `Document`."""

    file: str
    path: str
    private: bool
    warnings: list[str]
    unread: list[str]
    passages: int
    text_bytes: int


class Derived:
    """What has been worked out from a document in memory. It must not refer to the document, or that would never go."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = list(passages)
        self.vectors: dict[tuple[int, int], bytes] = {}  # by embedder and first passage

    @cached_property
    def postings(self) -> Postings:
        return Postings.of(passage.text for passage in self.passages)

    @cached_property
    def text_bytes(self) -> int:
        return text_bytes(self.passages)

    @cached_property
    def title(self) -> str:
        return title(self.passages)

    @cached_property
    def clauses(self) -> dict[str, list[Clause]]:
        clauses: dict[str, list[Clause]] = {}
        for clause in outline(self.passages):
            clauses.setdefault(clause.key, []).append(clause)
        return clauses


_derived: dict[int, Derived] = {}  # by the id of a living document, since a document has no hash


class Loaded:
    """A document that is only in memory."""

    id = None

    def __init__(self, document: Document) -> None:
        derived = _derived.get(id(document))
        if derived is None:
            weakref.finalize(document, _derived.pop, id(document), None)
        if derived is None or derived.passages != document.passages:  # its owner can change that list
            derived = _derived[id(document)] = Derived(document.passages)
        self.document, self.derived, self.vectors = document, derived, derived.vectors
        self.file, self.size = str(document.file), len(document.passages)

    def summary(self) -> FileSummary:
        one = self.document
        return FileSummary(
            one.file, one.path, one.private, one.warnings, one.unread, self.size, self.derived.text_bytes
        )

    def passages(self) -> list[Passage]:
        return self.derived.passages

    def lengths(self) -> bytes:
        return self.derived.postings.lengths.tobytes()

    def title(self) -> str:
        return self.derived.title

    def clauses(self, key: str) -> list[Clause]:
        return self.derived.clauses.get(key, [])


class Indexed:
    """A file with its entry, so that it can be searched even if the index loses it. `id` is None if it never had it."""

    def __init__(self, file: File, entry: Entry, id: int | None) -> None:
        self.file = file.name if file.name.isascii() else label(file.name)
        self.id, self.size = id, len(entry.lengths) // 4
        self._path, self._entry = file.path, entry
        self.vectors: dict[tuple[int, int], bytes] = {}  # those computed here, which the index may not have taken

    @cached_property
    def document(self) -> Document:
        return self._entry.document(self.file, self._path)

    @cached_property
    def derived(self) -> Derived:
        return Derived(self.document.passages)

    def summary(self) -> FileSummary:
        warnings, unread = self._entry.warnings(self.file)
        return FileSummary(self.file, self._path, False, warnings, unread, self.size, self._entry.text_bytes)

    def passages(self) -> list[Passage]:
        return self.document.passages

    def lengths(self) -> bytes:
        return self._entry.lengths

    def title(self) -> str:
        return self._entry.title()

    def clauses(self, key: str) -> list[Clause]:
        return self._entry.clauses(key)


Member = Loaded | Indexed


class Serving(NamedTuple):
    """How a server opens files for its clients. None is then parsed in the server's own process."""

    name_of: Callable[[str], str]  # what clients call a file, in place of its path
    on_progress: Callable[[int, int], object]  # among the changed files; an exception ends the work and loses nothing


def _renamed(member: Member, name: str) -> Member:
    if isinstance(member, Indexed):
        member.file = name  # nothing has been decoded under the old one
        return member
    old = member.document
    warnings, unread = ([name + note.removeprefix(old.file) for note in notes] for notes in (old.warnings, old.unread))
    return Loaded(replace(old, file=name, warnings=warnings, unread=unread))


class _Parsed(NamedTuple):
    entry: Entry
    terms: list[str]


class Opener:
    """Opens files. With no `index`, nothing is read from one or written to one."""

    def __init__(
        self, index: Index | None, password: str | None, encoding: str | None, serving: Serving | None = None
    ) -> None:
        self._index, self._password, self._encoding, self._serving = index, password, encoding, serving
        self._reading = f"{terms.VERSION} {encoding or 'guessed'}"
        self._has_ocr = cache(ocr.installed)
        # Changes that the index has yet to be given.
        self._stale: list[int] = []
        self._stamps: dict[int, str] = {}
        self._additions: list[tuple[Indexed, Addition]] = []

    def open(self, files: Sequence[File], on_unreadable: OnUnreadable | None) -> list[Member]:
        listing = self._index.listing() if self._index else {}
        listed = [listing.get(file[1:]) for file in files]
        usable = [one.id for one in listed if one and self._is_current(one.reading)]
        entries = self._index.entries(usable) if self._index and usable else {}
        members: list[Member | None] = []
        changed: dict[Path, tuple[int, Listed | None]] = {}
        for file, known in zip(files, listed, strict=True):
            if known and known.id in entries and known.stamp and known.stamp == _stamp(file.name):
                members.append(Indexed(file, entries[known.id], known.id))
            else:
                changed[Path(file.name)] = len(members), known
                members.append(None)

        def work(path: Path, run: Run) -> tuple[Member, str | None, Addition | None]:
            at, known = changed[path]
            return self._read(files[at], run, known, entries.get(known.id) if known else None)

        due = time.monotonic() + _COMMIT_SECONDS
        try:
            with each_file(list(changed), work, bool(self._serving)) as outcomes:
                for done, ((path, (at, known)), outcome) in enumerate(zip(changed.items(), outcomes, strict=True), 1):
                    # A wrong --encoding must not cost an unchanged file its vectors.
                    failed = isinstance(outcome, Exception)
                    unchanged = failed and known and known.stamp and known.stamp == _stamp(files[at].name)
                    if known and not unchanged and (isinstance(outcome, Exception) or outcome[0].id != known.id):
                        self._stale.append(known.id)
                    if not isinstance(outcome, Exception):
                        members[at] = self._keep(*outcome)
                    elif on_unreadable is None:
                        raise outcome
                    elif stand_in := on_unreadable(path, outcome):
                        members[at] = Loaded(stand_in)
                    if time.monotonic() > due:
                        self._commit()
                        due = time.monotonic() + _COMMIT_SECONDS
                    if self._serving:
                        self._serving.on_progress(done, len(changed))
        finally:
            self._commit()
        if self._serving:
            return [_renamed(member, self._serving.name_of(member.file)) for member in members if member]
        return [member for member in members if member]

    def _is_current(self, reading: str) -> bool:
        """Pages that were left unread get another chance once OCR is installed."""
        return reading == self._reading or (reading == self._reading + _LACKED_OCR and not self._has_ocr())

    def _read(
        self, file: File, run: Run, known: Listed | None, entry: Entry | None
    ) -> tuple[Member, str | None, Addition | None]:
        """The member, and either a new stamp for its entry or a new entry. Several threads are in here at once."""
        path, now = Path(file.name), time.time_ns()
        try:
            status = path.stat()
        except OSError as error:
            raise GemletError(f"Cannot read {path}: {error.strerror}.") from None
        data = load(path)
        arguments = data, file.name, self._password, self._encoding
        if not self._index or not stat.S_ISREG(status.st_mode):  # a pipe's text is never stored
            return Loaded(on_disk(run(read_bytes, *arguments), path)), None, None
        stamp = _stamp_of(status) if now - status.st_ctime_ns > _SETTLED_NS else None
        digest = hashlib.sha256(data).hexdigest()
        if known and entry and known.digest == digest:
            return Indexed(file, entry, known.id), stamp, None
        parsed = run(_parse, *arguments)
        if isinstance(parsed, Document):
            return Loaded(on_disk(parsed, path)), None, None
        reading = self._reading + _LACKED_OCR if parsed.entry.notes and not self._has_ocr() else self._reading
        return (
            Indexed(file, parsed.entry, None),
            None,
            Addition(file.path, file.suffix, stamp, digest, reading, *parsed),
        )

    def _keep(self, member: Member, stamp: str | None, addition: Addition | None) -> Member:
        if stamp and member.id is not None:
            self._stamps[member.id] = stamp
        if addition and isinstance(member, Indexed):
            self._additions.append((member, addition))
        return member

    def _commit(self) -> None:
        stale, stamps, additions = self._stale, self._stamps, self._additions
        self._stale, self._stamps, self._additions = [], {}, []
        if self._index and (stale or stamps or additions):
            ids = self._index.update(stale, stamps, [addition for _, addition in additions])
            for (member, _), given in zip(additions, ids or (), strict=False):
                member.id = given


def _parse(data: bytes, name: str, password: str | None, encoding: str | None) -> _Parsed | Document:
    """A file that needs its password gets no entry."""
    document = read_bytes(data, name, password, encoding)
    if document.private:
        return document
    lengths, joined = [], []
    for passage in document.passages:
        found = terms.terms(passage.text)
        lengths.append(len(found))
        joined.append(" ".join(found))
    return _Parsed(Entry.of(document, lengths), joined)


def _stamp(name: str) -> str | None:
    try:
        return _stamp_of(os.stat(name))  # noqa: PTH116 (a Path would treble the cost)
    except OSError:
        return None


def _stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
