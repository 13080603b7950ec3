"""What can be quoted: a passage's sentences and rows, each with the context that it needs to be judged alone."""

import re
from dataclasses import dataclass
from functools import cached_property

from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.rows import Row, rows_of
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.statements import tidy
from gemlet.documents.sentences import ROW, bounds

_CONTEXT_CHARACTERS = 200
NUMBERING = re.compile(
    r"[#*\s]*(?:(?:\d+\.)+\d*|\d+[、)]|[一二三四五六七八九十]+、|第.{1,8}?[条章节]|(?i:article|section)\s\S+)?\s*"
)
_HEADING = re.compile(r"[^\d:：.。;；!?！？\n]{1,60}")
_REFERS_BACK = re.compile(
    r"(?:(?:[\w ]{1,25}, )?(?i:he|she|it|they|his|her|its|their|this|these|such)\b(?! (?i:agreement|contract|lease)))"
    r"|(?:.{1,10}，)?(?:[他她它该其这此]|上述|前款)"
)
ITEM = re.compile(r"[-*•]\s|[(（]?(?:[a-z]|\d\d?|[ivx]+|[一二三四五六七八九十]+)[.)）、]")


@dataclass(frozen=True, eq=False)
class Statement:
    excerpt: Excerpt
    start: int
    end: int
    context: str = ""  # its heading, the line that opens its list, or the sentence that it refers back to
    row: Row | None = None

    @property
    def quote(self) -> str:
        return self.excerpt.text[self.start : self.end]

    @cached_property
    def text(self) -> str:
        """Standing alone. What is struck out says nothing."""
        return tidy(STRUCK.sub(" ", self.row.spelled_out() if self.row else f"{self.context} {self.quote}"))

    @cached_property
    def terms(self) -> set[str]:
        return subject_terms(self.text)

    @cached_property
    def own_terms(self) -> set[str]:
        return self.terms if self.row or not self.context else subject_terms(STRUCK.sub(" ", self.quote))


def statements_of(excerpt: Excerpt) -> list[Statement]:
    """A heading or a table's header is only context, unless the passage has nothing else."""
    text, offset = excerpt.text, excerpt.repeated
    spans = [(offset + low, offset + high) for low, high in bounds(text[offset:])]
    rows = {row.start: row for row in rows_of(text, offset)}
    found: list[Statement] = []
    heading = lead = before = ""
    for start, end in spans:
        quote, line = text[start:end], text.rfind("\n", 0, start) + 1
        bare = NUMBERING.sub("", quote, count=1).strip("* ")
        if line in rows:
            found.append(Statement(excerpt, start, end, row=rows[line]))
        elif ROW.match(text, line) and rows:
            continue
        elif quote.startswith("#") or (start == offset and text[end : end + 1] == "\n" and _HEADING.fullmatch(bare)):
            heading, lead = f"{bare}:", ""
        elif any(map(str.isalnum, quote)):
            lead = lead if ITEM.match(quote) else ""
            context = f"{heading} {lead or (before if _REFERS_BACK.match(quote) else '')}"
            found.append(Statement(excerpt, start, end, context.strip()))
            before = quote[:_CONTEXT_CHARACTERS]
            lead = quote[-_CONTEXT_CHARACTERS:] if quote.endswith((":", "：")) else lead
    return found or [Statement(excerpt, start, end) for start, end in spans]
