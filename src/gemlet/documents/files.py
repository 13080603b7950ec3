"""From the paths that a user names to the files to read."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from gemlet.documents.formats import IMAGE_SUFFIXES, SUFFIXES
from gemlet.documents.readers import ocr
from gemlet.errors import GemletError, needs_extra

PathName = str | os.PathLike[str]


def find_files(paths: PathName | Iterable[PathName]) -> list[Path]:
    """Each file once, in the order given; a folder stands for the documents below it, sorted by name."""
    found: dict[str, Path] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given)
        if not os.fspath(given) or not path.exists():
            raise GemletError(f"There is no file or folder at {os.fspath(given)!r}.")
        files = _documents_in(path) if path.is_dir() else [path]
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    if not found:
        raise GemletError("No file or folder was named.")
    return list(found.values())


def _documents_in(folder: Path) -> list[Path]:
    documents: list[Path] = []
    others: list[Path] = []
    for file in sorted(_walk(folder)):
        (documents if file.suffix.lower() in SUFFIXES and file.is_file() else others).append(file)
    if not ocr.installed() and (pictures := sum(file.suffix.lower() in IMAGE_SUFFIXES for file in documents)):
        documents = [file for file in documents if file.suffix.lower() not in IMAGE_SUFFIXES]
        cause = needs_extra("reading their text", "ocr")
        if not documents:
            raise GemletError(f"{folder} holds no documents but pictures, and {cause}")
        warnings.warn(f"Passed over the pictures in {folder} ({pictures:,}), since {cause}", stacklevel=3)
    if not documents:
        raise GemletError(f"{folder} holds no documents ({', '.join(SUFFIXES)}).")
    if others:
        named = ", ".join(file.name for file in others[:3]) + f" and {len(others) - 3} more" * (len(others) > 3)
        warnings.warn(f"Passed over in {folder}, as not documents: {named}.", stacklevel=3)
    return documents


def _walk(folder: Path) -> Iterator[Path]:
    """Leaves out hidden names and Office's lock files. A link to a folder is listed, not followed."""
    for entry in folder.iterdir():
        if entry.name.startswith((".", "~$")):
            continue
        if entry.is_dir() and not entry.is_symlink() and os.access(entry, os.R_OK | os.X_OK):
            yield from _walk(entry)
        else:
            yield entry
