"""Private: the shortlisted head, which finds the likeliest tokens without reading the whole output matrix.

This module lies on the path to the first token, so it leaves building, and its imports, to `build`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemlet.shortlist import store
from gemlet.shortlist.search import Shortlist

if TYPE_CHECKING:
    from gemlet.backends.base import Backend
    from gemlet.formats import Checkpoint

__all__ = ["Shortlist", "load_shortlist"]


def load_shortlist(checkpoint: Checkpoint, backend: Backend) -> Shortlist | None:
    """None unless a sound one is stored and `backend` is the native one. It never builds."""
    try:
        if not store.folder().is_dir():
            return None
        with store.path_for(checkpoint).open("rb", buffering=0) as file:
            header = store.read_header(file)
            if header is None or not header.kept:
                return None
            from gemlet.backends.native import NativeBackend

            return Shortlist.read(backend, file, header.checksum) if isinstance(backend, NativeBackend) else None
    except OSError:
        return None
