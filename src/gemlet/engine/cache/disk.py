"""Snapshots on disk. Whatever goes wrong here costs a recomputation and nothing else."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gemlet.backends.base import PAGE_TOKENS, Bytes
from gemlet.engine.cache.disk_format import DamagedError, Folder, Header, digest, names_in, read_snapshot
from gemlet.engine.cache.pages import Page, Pages, pages_for
from gemlet.engine.cache.snapshots import Extent, Match, Prefix, Scope, Snapshot, Tokens
from gemlet.pipeline import run_pipeline
from gemlet.storage import atomic_writer
from gemlet.system import usable_cores

T = TypeVar("T")
R = TypeVar("R")

# Snapshots are filed under their first so many tokens, so a search opens only those that may help.
_FILING_TOKENS = 256

_LEFT_FREE = 256 << 20  # a cache should not be what fills a disk

# Pages on their way to or from the disk: two for each thread, within so many bytes.
_IN_FLIGHT_BYTES = 128 << 20


class DiskConfig(NamedTuple):
    weights: str  # their fingerprint
    label: str  # names the model for people
    budget: int  # bytes


class DiskStore:
    def __init__(self, pages: Pages, config: DiskConfig) -> None:
        self._pages, self._label, self._budget = pages, config.label, config.budget
        self._model = f"{config.weights}\n{pages.backend.numerics}\n"
        self._folder = Folder()
        self._in_memory: WeakValueDictionary[tuple[int, str], Page] = WeakValueDictionary()
        self._warned = False

    def match(self, prefix: Prefix, best: Match) -> Match:
        """Load the snapshot that saves the most, if it saves at least a page more than `best`."""
        found, best = self._candidates(prefix, best)
        for shared, name, header in sorted(found, key=lambda item: item[:2], reverse=True):
            with self._reading(name):
                snapshot = self._load(name, header, prefix, shared)
                with suppress(OSError):
                    os.utime(self._folder.snapshots / name)
                return Match(snapshot, shared, best.shared)
        return best

    def longest(self, prefix: Prefix, best: Match) -> int:
        return max((shared for shared, _, _ in self._candidates(prefix, best)[0]), default=best.length)

    def _candidates(self, prefix: Prefix, best: Match) -> tuple[list[tuple[int, str, Header]], Match]:
        """The (length, name, header) of each snapshot worth loading, and `best` with what any of them shares."""
        if len(prefix.tokens) < max(_FILING_TOKENS, best.length + PAGE_TOKENS):
            return [], best
        start, found = self._name_start(prefix.tokens, prefix.scope), []
        for name in names_in(self._folder.snapshots):
            with self._reading(name):
                if name.startswith(start) and int(name.split("-")[1]) >= best.length + PAGE_TOKENS:
                    header, tokens = read_snapshot(self._folder.snapshots / name)
                    extent = Extent(np.frombuffer(tokens, "<i8"), prefix.scope, header.local_first, header.sound_from)
                    shared = extent.shared(prefix)
                    best = best._replace(shared=max(shared, best.shared))
                    if shared >= best.length + PAGE_TOKENS and extent.resumes(prefix, shared):
                        found.append((shared, name, header))
        return found, best

    def save(self, snapshot: Snapshot) -> None:
        if len(snapshot.tokens) < _FILING_TOKENS or sum(page.size for page in chain(*snapshot.pages)) > self._budget:
            return
        tokens = snapshot.tokens.astype("<i8").tobytes()
        # A page's name is known only once it is exported, and room must be made before it is written. So that one
        # export serves for both, pages without a name count as new, under stand-ins of a digest's length.
        names = [[page.digest or f"{id(page):032x}" for page in pages] for pages in snapshot.pages]
        sizes = self._pages.backend.page_bytes
        header = Header(
            self._label,
            len(snapshot.tokens),
            digest(tokens),
            snapshot.local_first,
            snapshot.complete_from,
            names,
            sizes,
        )
        header = replace(header, files=list(snapshot.scope.files))
        record_bytes = len(header.encode()) + len(tokens)
        if record_bytes + sum(header.sizes().values()) > self._budget:
            return
        with self._warning(), self._writing():
            present = self._folder.sweep(self._budget - record_bytes, header)
            missing = sum(size for name, size in header.sizes().items() if name not in present)
            if shutil.disk_usage(self._folder.root).free < missing + _LEFT_FREE:
                raise OSError("the disk is nearly full")
            whole = len(snapshot.tokens) // PAGE_TOKENS
            names = [
                self._write_pages(kind, snapshot.pages[kind], whole - first, present)
                for kind, first in enumerate((0, snapshot.local_first))
            ]
            with atomic_writer(self._folder.snapshots / self._name(snapshot), durable=False) as file:
                file.write(replace(header, pages=names).encode() + tokens)

    def forget(self, snapshot: Snapshot) -> None:
        path = self._folder.snapshots / (snapshot.source or self._name(snapshot))
        with suppress(OSError):
            path.unlink()
            with self._writing():
                self._folder.sweep(self._budget)

    def _name_start(self, tokens: Tokens, scope: Scope) -> str:
        owner = f"{scope.tenant}\0{scope.adapter}" if scope.adapter else scope.tenant
        return digest(f"{self._model}{owner!r}".encode() + tokens[:_FILING_TOKENS].astype("<i8").tobytes()) + "-"

    def _name(self, snapshot: Snapshot) -> str:
        tokens = snapshot.tokens
        return f"{self._name_start(tokens, snapshot.scope)}{len(tokens)}-{digest(tokens.astype('<i8').tobytes())}.point"

    def _write_pages(self, kind: int, pages: Sequence[Page], final: int, present: set[str]) -> list[str]:
        """Write those that are not `present`, and return all names. Nothing will change the first `final` pages."""
        names = [page.digest or "" for page in pages]

        def write(item: tuple[int, Bytes]) -> tuple[int, str]:
            index, data = item
            if (name := names[index] or digest(data)) not in present:
                with atomic_writer(self._folder.pages / name, durable=False) as file:
                    file.write(data.data)
            return index, name

        def note(result: tuple[int, str]) -> None:
            index, name = result
            names[index] = name
            if index < final:
                pages[index].digest = name
                self._in_memory[kind, name] = pages[index]

        wanted = [index for index, name in enumerate(names) if name not in present]
        exported = ((index, self._pages.backend.export_page(kind, pages[index].data)) for index in wanted)
        self._transfer(kind, len(wanted), exported, write, note)
        return names

    def _load(self, name: str, header: Header, prefix: Prefix, length: int) -> Snapshot:
        """The part of a stored snapshot that covers `length` positions."""
        end, sizes = pages_for(length), self._pages.backend.page_bytes
        pages = []
        for kind, first in enumerate((0, header.local_first)):
            names = header.pages[kind][: end - first]
            if header.page_bytes != sizes or len(names) != (end - first if sizes[kind] else 0):
                raise DamagedError
            pages.append(self._read_pages(kind, names))
        tokens = prefix.tokens[:length].copy()
        return Snapshot(tokens, prefix.scope, header.local_first, header.sound_from, tuple(pages), name)

    def _read_pages(self, kind: int, names: Sequence[str]) -> tuple[Page, ...]:
        found = {name: page for name in names if (page := self._in_memory.get((kind, name)))}
        size = self._pages.backend.page_bytes[kind]
        buffers: list[Bytes] = []  # used again, since fresh memory costs a page fault for every 4 KiB

        def read(item: tuple[str, Bytes]) -> tuple[str, Bytes]:
            name, data = item
            path = self._folder.pages / name
            with path.open("rb") as file:
                intact = file.readinto(data.data) == size and digest(data) == name
            if not intact:
                path.unlink()  # so that the next save writes it again
                raise DamagedError
            return item

        def load(item: tuple[str, Bytes]) -> None:
            name, data = item
            found[name] = self._in_memory[kind, name] = self._pages.load(kind, data)
            found[name].digest = name
            buffers.append(data)

        wanted = [name for name in dict.fromkeys(names) if name not in found]
        empty = ((name, buffers.pop() if buffers else np.empty(size, np.uint8)) for name in wanted)
        self._transfer(kind, len(wanted), empty, read, load)
        return tuple(found[name] for name in names)

    def _transfer(
        self, kind: int, count: int, items: Iterable[T], work: Callable[[T], R], take: Callable[[R], None]
    ) -> None:
        """`work` hashes and uses files, on other threads. The back end is called only from `items` and `take`."""
        if count:
            in_flight = min(2 * self._cores, max(2, _IN_FLIGHT_BYTES // self._pages.backend.page_bytes[kind]))
            run_pipeline(items, work, take, threads=min(self._cores, in_flight, count), in_flight=in_flight)

    @cached_property
    def _cores(self) -> int:
        return usable_cores()

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError):
            with suppress(OSError):
                (self._folder.snapshots / name).unlink()
        except OSError:
            pass

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._folder.locked():
            try:
                yield
            except BaseException:
                self._folder.sweep(self._budget)  # pages that no snapshot names
                raise

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                cause = error.strerror or error
                warnings.warn(f"A prompt could not be stored in {self._folder.root}: {cause}.", stacklevel=1)
