"""The folders that `gemlet serve --documents` offers.

Clients know a file as "library/path/in/it". Such a name is only ever looked up among the folder's own files, and is
never joined to a path.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fastapi import Request

from gemlet.documents.document import Document
from gemlet.documents.loader import File, label, list_files
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice
from gemlet.documents.retrieval.members import Serving
from gemlet.errors import GemletError
from gemlet.server.errors import ApiError

_WAIT_SECONDS = 0.5

OnIndexing = Callable[[int, int], object]


class Library:
    """All keys share one. Its methods wait for the disk, so they are for worker threads."""

    def __init__(self, name: str, folder: str) -> None:
        self.name, self._folder = name, Path(folder)
        self._lock = threading.Lock()
        self._opened: tuple[object, Corpus] | None = None  # with the state of the files that it was made from
        self._progress = 0, 0

    def corpus(self, uploads: Sequence[Document], embedder: EmbedderChoice, on_indexing: OnIndexing) -> Corpus:
        """The `uploads` and then the files as they are now, after bringing the search index up to date."""

        def report(done: int, total: int) -> None:
            self._progress = done, total
            on_indexing(done, total)

        while not self._lock.acquire(timeout=_WAIT_SECONDS):
            on_indexing(*self._progress)  # a request that waits for another's indexing can be stopped too
        try:
            files = self._files()
            state = [(file, _stamp(file.path)) for file in files]
            if not uploads and self._opened and self._opened[0] == state:
                return self._opened[1]
            self._progress = 0, 0
            sources: list[Document | str] = [*uploads, *(file.name for file in files)]
            serving = Serving(self._name_of, report)
            corpus = Corpus(sources, embedder=embedder, on_unreadable=self._stand_in, serving=serving)
            if not uploads:
                self._opened = state, corpus
            return corpus
        except GemletError as error:  # a file has gone since it was listed
            raise GemletError(self._without_folder(str(error))) from None
        finally:
            self._lock.release()

    def document(self, name: str) -> Document:
        """One file's text, from the index."""
        serving = Serving(self._name_of, lambda done, total: None)
        return Corpus(self._find(name).name, on_unreadable=self._stand_in, serving=serving).document(0)

    def contents(self, name: str, most: int) -> bytes:
        try:
            with Path(self._find(name).path).open("rb") as file:
                data = file.read(most + 1)
        except OSError as error:
            raise GemletError(f"Cannot read {name}: {error.strerror}.") from None
        if len(data) > most:
            raise ApiError(413, f"{name} is over the limit of {most:,} bytes.")
        return data

    def _find(self, name: str) -> File:
        for file in self._files():
            if self._name_of(label(file.name)) == name:
                return file
        raise ApiError(404, f"The library {self.name} has no file {name!r:.300}.", "file_not_found")

    def _files(self) -> list[File]:
        """Without the links that lead out of the folder."""
        files = []
        with suppress(GemletError, OSError):
            files = [file for file in list_files(self._folder) if file.path.startswith(self._prefix)]
        if not files:
            raise GemletError(f"The library {self.name} holds no documents, or the server cannot read its folder.")
        return files

    @property
    def _prefix(self) -> str:
        return str(self._folder / "x").removesuffix("x")

    def _name_of(self, path: str) -> str:
        return f"{self.name}/{path.removeprefix(label(self._prefix))}"

    def _without_folder(self, message: str) -> str:
        return message.replace(self._prefix, f"{self.name}/").replace(label(self._prefix), f"{self.name}/")

    def _stand_in(self, path: Path, error: GemletError | OSError) -> Document:
        """An empty document, so that every answer says that the file was not read."""
        note = self._without_folder(str(error)).removeprefix(self._name_of(label(path)))
        note = label(path) + (note if note.startswith(" ") else f": {note}")
        note = note.replace("; give its --password", "")
        return Document(label(path), [], [note], [note])


class Libraries:
    """Each is named after its folder, with a number if that name is taken."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.by_name: dict[str, Library] = {}
        for folder in dict.fromkeys(folders):
            name = stem = label(Path(folder).name) or "library"
            number = 1
            while name in self.by_name:
                number += 1
                name = f"{stem}-{number}"
            self.by_name[name] = Library(name, folder)

    def find(self, name: str) -> Library:
        if name not in self.by_name:
            raise ApiError(404, f"The server has no library {name!r:.80}.", "library_not_found", "library")
        return self.by_name[name]


def libraries_of(request: Request) -> Libraries:
    libraries: Libraries = request.app.state.libraries
    return libraries


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would treble the cost, for each file at each request)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
