"""The files that a client may reach: the documents that a walk of the user's paths finds, and nothing else."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import PurePath

from gemlet.documents.formats import SUFFIXES
from gemlet.documents.loader import list_files
from gemlet.errors import GemletError

_SPELLED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # as `label` writes those of a name that is not UTF-8


class Scope:
    """Links in the roots are followed once, here, so a later change to one leads nowhere new.

    Every path that it returns has its links resolved. It uses `os.path`, whose tests never raise.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.roots: list[str] = []
        for path in paths:
            if not _is_there(path):
                raise GemletError(f"There is no file or folder at {path!r}.")
            self.roots.append(os.path.realpath(path))

    def resolve(self, path: str) -> str:
        """A relative path may start in a root, or with a root's own name."""
        if "\0" not in path:
            given = _SPELLED_BYTE.sub(lambda found: chr(int(found[1], 16)), path)
            for base in (*self.roots, *(str(PurePath(root).parent) for root in self.roots)):
                if self._holds(target := os.path.realpath(PurePath(base, given))):
                    return target
        # The same words whether or not something is there, so that they say nothing about the rest of the disk.
        raise GemletError(f"{path!r:.300} is not among the documents; `read` without a path lists them.")

    def files(self, path: str) -> list[str]:
        """The documents at or below `path`, or all if that is empty. What is passed over is named in warnings."""
        places = [self.resolve(path)] if path else self.roots
        return list(dict.fromkeys(file for place in places for file in self._walk(place)))

    def _walk(self, place: str) -> list[str]:
        try:
            if not _is_there(place) or os.path.realpath(place) != place:
                raise GemletError(f"{place} has gone, or has become a link.")
            files = list_files(place)
        except (GemletError, OSError) as error:
            warnings.warn(str(error), stacklevel=1)
            return []
        allowed = [file.path for file in files if file.path == file.name or self._holds(file.path)]
        if refused := len(files) - len(allowed):
            warnings.warn(f"Passed over in {place}: links that lead out of the documents ({refused:,}).", stacklevel=1)
        return allowed

    def _holds(self, target: str) -> bool:
        """Whether it is a root, or a folder or document below one. Like a walk, this leaves out hidden names."""
        path = PurePath(target)
        below = [path.relative_to(root).parts for root in self.roots if path.is_relative_to(root)]
        if not any(not any(part.startswith(".") for part in parts) for parts in below):
            return False
        if target in self.roots or path.suffix.lower() in SUFFIXES:
            return _is_there(target)
        return os.path.isdir(target)  # noqa: PTH112


def _is_there(path: str) -> bool:
    """A pipe or a device does not count, since reading one could wait for ever."""
    return os.path.isdir(path) or os.path.isfile(path)  # noqa: PTH112, PTH113
