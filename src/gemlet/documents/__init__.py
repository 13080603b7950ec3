"""Read, search and question documents. The names below are public; the modules are private."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemlet.documents.document import Document, Hit, Passage
    from gemlet.documents.loader import read, read_bytes
    from gemlet.documents.qa.extraction import extract
    from gemlet.documents.qa.reader import Conversation, Reader
    from gemlet.documents.qa.results import Answer, Cell, Citation, Coverage, Field, Record
    from gemlet.documents.retrieval.retriever import search

__all__ = [
    "Answer",
    "Cell",
    "Citation",
    "Conversation",
    "Coverage",
    "Document",
    "Field",
    "Hit",
    "Passage",
    "Reader",
    "Record",
    "extract",
    "read",
    "read_bytes",
    "search",
]


def __getattr__(name: str) -> object:
    """Imports on first use, so that reading a file does not wait for what runs a model."""
    if name in __all__:
        for module_name in ("document", "loader", "retrieval.retriever", "qa.results", "qa.reader", "qa.extraction"):
            if hasattr(module := importlib.import_module(f"{__name__}.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
