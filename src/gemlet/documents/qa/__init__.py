"""Answers and extracted fields, each with a quote that is a real span of its source."""

from gemlet.documents.qa.extraction import extract
from gemlet.documents.qa.reader import Reader
from gemlet.documents.qa.results import Answer, Citation, Coverage, Field, Record

__all__ = ["Answer", "Citation", "Coverage", "Field", "Reader", "Record", "extract"]
