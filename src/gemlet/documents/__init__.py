"""Read, search and question documents. The names below are public; the modules are private."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemlet.documents.document import Document, Hit, Passage
    from gemlet.documents.loader import read, read_bytes
    from gemlet.documents.qa.checklists import Check, read_checklist
    from gemlet.documents.qa.extraction import extract
    from gemlet.documents.qa.reader import Conversation, Reader
    from gemlet.documents.qa.results import Answer, Cell, Citation, Coverage, Field, Finding, Record, Reference, Scan
    from gemlet.documents.qa.verification import verify
    from gemlet.documents.retrieval.retriever import search
    from gemlet.documents.review.output import save_review

__all__ = [
    "Answer",
    "Cell",
    "Check",
    "Citation",
    "Conversation",
    "Coverage",
    "Document",
    "Field",
    "Finding",
    "Hit",
    "Passage",
    "Reader",
    "Record",
    "Reference",
    "Scan",
    "extract",
    "read",
    "read_bytes",
    "read_checklist",
    "save_review",
    "search",
    "verify",
]
_MODULES = (
    "document",
    "loader",
    "retrieval.retriever",
    "qa.results",
    "qa.checklists",
    "qa.verification",
    "qa.reader",
    "qa.extraction",
    "review.output",
)


def __getattr__(name: str) -> object:
    """Imports on first use, so that reading a file does not wait for what runs a model."""
    if name in __all__:
        for module_name in _MODULES:
            if hasattr(module := importlib.import_module(f"{__name__}.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
