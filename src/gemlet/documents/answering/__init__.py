"""Answers and extracted fields, each with a quote that is a real span of its source."""

from gemlet.documents.answering.extracting import extract
from gemlet.documents.answering.reader import Reader
from gemlet.documents.answering.results import Answer, Citation, Coverage, Field, Record

__all__ = ["Answer", "Citation", "Coverage", "Field", "Reader", "Record", "extract"]
