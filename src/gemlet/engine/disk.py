"""Resume points on disk. Whatever goes wrong here costs a recomputation and nothing else."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from weakref import WeakValueDictionary

import numpy as np

from gemlet.backends.base import PAGE_TOKENS, Bytes
from gemlet.checkpoint.home import atomic_writer
from gemlet.engine.disk_format import DamagedError, Folder, Header, digest, names_in, read_point
from gemlet.engine.pages import Page, Pages
from gemlet.engine.points import Extent, Keys, Match, Point, Search

# Points are filed under their first so many tokens, so a search opens only those that may help.
_FILING_TOKENS = 256

_LEFT_FREE = 256 << 20  # a cache should not be what fills a disk


class DiskStore:
    def __init__(self, pages: Pages, weights: str, label: str, budget: int, folder: Folder | None = None) -> None:
        """`weights` identifies them; `label` names the model for people."""
        self._pages, self._label, self._budget = pages, label, budget
        self._model = f"{weights}\n{pages.backend.numerics}\n"
        self._folder = folder or Folder()
        self._in_memory: WeakValueDictionary[tuple[int, str], Page] = WeakValueDictionary()
        self._warned = False

    def match(self, search: Search, best: Match) -> Match:
        """Load the point that saves the most, if it saves at least a page more than `best`."""
        if len(search.keys) < max(_FILING_TOKENS, best.length + PAGE_TOKENS):
            return best
        drawer, found = self._drawer(search.keys, search.scope), []
        for name in names_in(self._folder.points):
            with self._reading(name):
                if name.startswith(drawer) and int(name.split("-")[1]) >= best.length + PAGE_TOKENS:
                    header, keys = read_point(self._folder.points / name)
                    extent = Extent(np.frombuffer(keys, "<i8"), search.scope, header.local_first, header.sound_from)
                    shared = extent.shared(search)
                    best = best._replace(shared=max(shared, best.shared))
                    if shared >= best.length + PAGE_TOKENS and extent.resumes(search, shared):
                        found.append((shared, name, header))
        for shared, name, header in sorted(found, key=lambda item: item[:2], reverse=True):
            with self._reading(name):
                point = self._load(name, header, search, shared)
                with suppress(OSError):
                    os.utime(self._folder.points / name)
                return Match(point, shared, best.shared)
        return best

    def save(self, point: Point) -> None:
        if len(point.keys) < _FILING_TOKENS or sum(page.size for page in chain(*point.pages)) > self._budget:
            return
        keys = point.keys.astype("<i8").tobytes()
        whole = len(point.keys) // PAGE_TOKENS
        names = [
            [self._name_page(page, final=number < whole) for number, page in enumerate(pages, first)]
            for first, pages in zip((0, point.local_first), point.pages, strict=True)
        ]
        sizes = self._pages.backend.page_bytes
        header = Header(self._label, len(point.keys), digest(keys), point.local_first, point.sound_from, names, sizes)
        record = header.encode() + keys
        if len(record) + sum(header.sizes().values()) > self._budget:
            return
        with self._warning(), self._writing():
            present = self._folder.sweep(self._budget - len(record), header)
            missing = {
                name: page for name, page in zip(chain(*names), chain(*point.pages), strict=True) if name not in present
            }
            if shutil.disk_usage(self._folder.root).free < sum(page.size for page in missing.values()) + _LEFT_FREE:
                raise OSError("the disk is nearly full")
            for name, page in missing.items():
                with atomic_writer(self._folder.pages / name, durable=False) as file:
                    file.write(self._bytes(page).data)
            with atomic_writer(self._folder.points / self._name(point), durable=False) as file:
                file.write(record)

    def forget(self, point: Point) -> None:
        path = self._folder.points / (point.source or self._name(point))
        with suppress(OSError):
            path.unlink()
            with self._writing():
                self._folder.sweep(self._budget)

    def _drawer(self, keys: Keys, scope: str) -> str:
        return digest(f"{self._model}{scope!r}".encode() + keys[:_FILING_TOKENS].astype("<i8").tobytes()) + "-"

    def _name(self, point: Point) -> str:
        keys = point.keys
        return f"{self._drawer(keys, point.scope)}{len(keys)}-{digest(keys.astype('<i8').tobytes())}.point"

    def _bytes(self, page: Page) -> Bytes:
        return self._pages.backend.export_page(page.kind, page.data)

    def _name_page(self, page: Page, *, final: bool) -> str:
        name = page.digest or digest(self._bytes(page))
        if final:
            page.digest = name
            self._in_memory[page.kind, name] = page
        return name

    def _load(self, name: str, header: Header, search: Search, length: int) -> Point:
        """The part of a stored point that covers `length` positions."""
        end, sizes = -(-length // PAGE_TOKENS), self._pages.backend.page_bytes
        pages = []
        for kind, first in enumerate((0, header.local_first)):
            names = header.pages[kind][: end - first]
            if header.page_bytes != sizes or len(names) != (end - first if sizes[kind] else 0):
                raise DamagedError
            pages.append(tuple(self._in_memory.get((kind, page)) or self._read_page(kind, page) for page in names))
        keys = search.keys[:length].copy()
        return Point(keys, search.scope, header.local_first, header.sound_from, tuple(pages), name)

    def _read_page(self, kind: int, name: str) -> Page:
        path = self._folder.pages / name
        with path.open("rb") as file:
            data = np.empty(self._pages.backend.page_bytes[kind], np.uint8)
            intact = file.readinto(data.data) == len(data) and digest(data) == name
        if not intact:
            path.unlink()  # so that the next save writes it again
            raise DamagedError
        page = self._in_memory[kind, name] = self._pages.load(kind, data)
        page.digest = name
        return page

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError):
            with suppress(OSError):
                (self._folder.points / name).unlink()
        except OSError:
            pass

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._folder.locked():
            try:
                yield
            except BaseException:
                self._folder.sweep(self._budget)  # pages that no point names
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
