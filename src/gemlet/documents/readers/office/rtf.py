"""RTF: the text as Word shows it, then its notes, comments, headers and footers."""

import re
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement

from gemlet.documents.document import Passage
from gemlet.documents.readers.office.content import (
    NOTE,
    OBJECT,
    BlockBuilder,
    Omissions,
    RowFormat,
    Run,
    moved_height,
    passages_at,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.office.equations import from_field, from_office
from gemlet.documents.readers.office.numbering import bullet, note_mark
from gemlet.documents.readers.passages import under_headings
from gemlet.documents.readers.symbols import UNKNOWN, as_drawn, is_symbolic

_DEEPEST = 1000  # groups
_TOKEN = re.compile(rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|\\'([\da-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)", re.DOTALL)
_CODE_PAGES = {77: "mac_roman", 128: "cp932", 129: "cp949", 130: "johab", 134: "gb18030", 136: "cp950", 161: "cp1253"}
_CODE_PAGES |= {162: "cp1254", 163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251"}
_CODE_PAGES |= {222: "cp874", 238: "cp1250"}
_EAST_ASIAN = ("cp932", "cp936", "cp949", "cp950")
_SIGNS = {"tab": "\t", "line": "\n", "emdash": "—", "endash": "–", "bullet": "•", "lquote": "‘", "rquote": "’"}
_SIGNS |= {"ldblquote": "“", "rdblquote": "”", "emspace": " ", "enspace": " ", "qmspace": " ", "~": "\xa0", "_": "-"}
_SIGNS |= {"page": "\n", "column": "\n"}
_STORIES = {"footnote": "footnotes", "annotation": "comments", "shptxt": "text boxes", "dptxbxtext": "text boxes"}
_STORIES |= {part + side: part for part in ("header", "footer") for side in ("", "l", "r", "f")}
# Groups whose text is not shown, among them second copies for older programs.
_UNSEEN = {"info", "colortbl", "nonshppict", "nonesttables", "shprslt", "mmathPict", "xe", "tc", "listtable", "revtbl"}
_UNSEEN |= {"listoverridetable", "pn", "sn", "ftnsep", "ftnsepc", "aftnsep", "aftnsepc", "result", "objdata"}
# Groups whose text is gathered for another use.
_GATHERED = {"fonttbl", "stylesheet", "fldinst", "listtext", "pntext", "ffl", "pict", "sv"}
_OPTIONAL = {"shppict", "shpinst", "nesttableprops", "formfield", "do", "moMath", "moMathPara", *_GATHERED, *_STORIES}
_MATH = re.compile(
    r"m(oMath(?:Para)?|r|e|f|num|den|sS(?:up|ub|ubSup)|sPre|su[bp]|rad|deg|nary|d|func|fName|lim(?:Low|Upp)?|acc|bar"
    r"|m|mr|eqArr|\w+Pr|(?:beg|end|sep)Chr|chr|type)"
)


@dataclass
class _Story:
    builder: BlockBuilder = field(default_factory=BlockBuilder)
    runs: list[Run] = field(default_factory=list)
    row: RowFormat = field(default_factory=RowFormat)


@dataclass
class _Field:
    words: dict[str, int] = field(default_factory=dict)  # of a form's field
    choices: list[str] = field(default_factory=list)
    instruction: str = ""
    has_result: bool = False


@dataclass
class _Group:
    """A group starts with all that holds in the one around it."""

    story: _Story
    row: RowFormat
    opened: str = ""  # the word that gave this very group a purpose
    purpose: str = ""  # one of `_GATHERED`, or "unseen"
    gathered: list[str] = field(default_factory=list)
    in_field: _Field | None = None
    math: Element | None = None
    words: dict[str, int] = field(default_factory=dict)  # those that set the look of characters; never changed in place
    script: str = ""  # "loch", "hich" or "dbch": which of three fonts is meant
    depth: int = 0
    style: int = 0
    is_heading: bool = False
    skipped: int = 1  # the length of what stands in for each Unicode character


def read(data: bytes, notes: list[str]) -> list[Passage]:
    reader = _Reader()
    reader.read(data)
    passages = under_headings(reader.stories.pop("").builder.finished(), "paragraph")
    for name, story in reader.stories.items():
        blocks = story.builder.finished()
        passages += passages_at(name, without_repeats(blocks) if name in ("header", "footer") else blocks)
    notes += reader.omissions.notes()
    return passages


def _tokens(data: bytes) -> Iterator[tuple[str, int | None] | bytes]:
    """Text as its bytes, and each brace or control word with its number."""
    at = 0
    while found := _TOKEN.search(data, at):
        word, digits, byte, sign, brace, text = found.groups()
        at = found.end()
        if word == b"bin":
            at += max(int(digits or 0), 0)
        elif word or brace:
            yield (word or brace).decode(), int(digits) if digits else None
        elif sign and sign not in b"\\{}":
            yield "par" if sign in b"\r\n" else sign.decode("latin-1"), None
        else:
            yield text or sign or bytes([int(byte, 16)])


class _Reader:
    def __init__(self) -> None:
        self.stories, self.omissions = {"": _Story()}, Omissions()
        self._groups: list[_Group] = []
        self._group = _Group(self.stories[""], self.stories[""].row)
        self._names: dict[int, str] = {}  # of fonts
        self._charsets: dict[int, int] = {}
        self._headings: set[int] = set()  # styles
        self._entry = self._usual_font = 0  # the first is the font or style that is being defined
        self._code_page = "cp1252"
        self._sizes: dict[str, int] = {}  # of a picture
        self._notes: Counter[str] = Counter()  # by their kind

    def read(self, data: bytes) -> None:
        pending, skip, is_optional = bytearray(), 0, False
        for token in _tokens(data):
            if isinstance(token, bytes):
                if self._group.purpose not in ("unseen", "pict", "sv"):
                    pending += token[skip:]
                skip = max(skip - len(token), 0)
                continue
            if pending:  # a character may take several bytes, each with its own escape
                self._write(self._decoded(bytes(pending)))
                pending.clear()
            word, amount = token
            if word == "{":
                if len(self._groups) > _DEEPEST:
                    raise ValueError("groups nest too deeply")
                self._groups.append(self._group)
                self._group = copy(self._group)
                self._group.opened = ""
            elif word == "}":
                if self._close():
                    return
            elif is_optional and word not in _OPTIONAL and word not in ("cs", "ts", "ds", "fldrslt"):
                self._group.purpose = "unseen"
            elif self._group.purpose != "unseen" and not (skip and word in _SIGNS):
                self._word(word, amount)
            skip, is_optional = self._group.skipped if word == "u" else 0, word == "*"
        raise ValueError("the file ends inside a group")

    def _font(self) -> int:
        return self._group.words.get("f", self._usual_font)

    def _decoded(self, held: bytes) -> str:
        group = self._group
        font = self._entry if group.purpose == "fonttbl" else self._font()
        if is_symbolic(self._names.get(font, "")):
            return held.decode("latin-1")
        charset = self._charsets.get(font, 1)
        if group.script == "dbch" and charset not in _CODE_PAGES:
            charset = self._charsets.get(group.words.get("dbch", font), 1)
        # Some programs write East Asian text in a Western font, and count on the file's code page.
        is_western = charset == 0 and (self._code_page not in _EAST_ASIAN or group.script == "hich" or len(held) < 2)
        return held.decode("cp1252" if is_western else _CODE_PAGES.get(charset, self._code_page), "replace")

    def _write(self, text: str) -> None:
        group = self._group
        font = self._names.get(self._font(), "")
        if group.purpose == "fonttbl":
            group.gathered.append(text)
            if ";" in text:
                self._names[self._entry] = "".join(group.gathered).partition(";")[0]
                group.gathered.clear()
        elif group.purpose == "stylesheet":
            if text.lstrip().lower().startswith(("heading", "title")):
                self._headings.add(group.style)
        elif group.purpose in ("listtext", "pntext"):
            group.gathered.append(
                bullet(text, font) if "\uf000" < text[:1] < "\uf100" or (is_symbolic(font) and text.strip()) else text
            )
        elif group.purpose:
            group.gathered.append(text)
        elif group.math is not None:
            SubElement(group.math, "r").text = text
        elif not group.words.get("v"):
            struck = any(map(group.words.get, ("strike", "striked", "deleted")))
            group.story.runs.append(
                Run(as_drawn(text, font), struck, group.words.get("height") or group.words.get("moved", 0))
            )
            if group.in_field:
                group.in_field.has_result = True

    def _word(self, word: str, amount: int | None) -> None:
        group, count = self._group, (6 if word in ("up", "dn") else 1) if amount is None else amount
        if word in _SIGNS:
            self._write(_SIGNS[word])
        elif word == "u":
            self._write(chr(count % 0x10000))
        elif word == "uc":
            group.skipped = max(count, 0)
        elif word in _UNSEEN:
            group.purpose = "unseen"
        elif word == "object":
            self.omissions.add("embedded object")
            self._write_as_is(OBJECT)
            group.purpose = "unseen"
        elif word in _GATHERED:
            group.opened, group.purpose, group.gathered = word, word, []
        elif word in _STORIES:
            group.story = self.stories.setdefault(_STORIES[word], _Story())
            group.opened, group.row, group.depth, group.in_field = word, group.story.row, 0, None
        elif word == "ftnalt":
            group.story = self.stories.setdefault("endnotes", _Story())
            group.row = group.story.row
        elif word == "chftn":
            self._mark_note()
        elif word == "field":
            group.opened, group.in_field = word, _Field()
        elif word == "mmath":
            group.opened, group.math = word, Element("math")
        elif group.math is not None and (found := _MATH.fullmatch(word)):
            group.math = group.math if word == "mr" else SubElement(group.math, found[1])
        elif group.purpose == "fonttbl":
            self._entry = count if word == "f" else self._entry
            if word == "fcharset":
                self._charsets[self._entry] = count
        elif group.purpose == "pict":
            self._sizes[word] = count
        elif word in ("fftype", "ffres", "ffdefres") and group.in_field:
            group.in_field.words[word] = count
        elif not self._set_look(word, count) and not group.purpose:
            self._set_layout(word, count)

    def _mark_note(self) -> None:
        """The mark in the text comes before the note says what kind it is, so the note's own mark writes both."""
        for kind in ("footnote", "endnote"):
            if self._group.story is self.stories.get(f"{kind}s") and not self._group.words.get("v"):
                self._notes[kind] += 1
                for story in (self.stories[""], self._group.story):
                    story.runs.append(Run(note_mark(kind, self._notes[kind]), height=NOTE))

    def _set_look(self, word: str, count: int) -> bool:
        group = self._group
        if word in ("f", "v", "strike", "striked", "deleted"):
            group.words = group.words | {word: count}
        elif word in ("super", "sub", "nosupersub"):
            group.words = group.words | {"height": {"super": 1, "sub": -1}.get(word, 0) if count else 0}
        elif word in ("up", "dn"):
            group.words = group.words | {"moved": moved_height(count if word == "up" else -count)}
        elif word == "plain":
            group.words, group.script = {}, ""
        elif word in ("loch", "hich", "dbch"):
            group.script = word
        elif word == "af" and group.script == "dbch":
            group.words = group.words | {"dbch": count}
        elif word in ("s", "cs", "ts", "ds"):
            group.style = count if word == "s" else -1 if group.purpose == "stylesheet" else group.style
        elif word == "deff":
            self._usual_font = count
        elif word in ("ansicpg", "mac"):
            self._code_page = "mac_roman" if word == "mac" or count == 10000 else f"cp{count or 1252}"
        else:
            return False
        return True

    def _set_layout(self, word: str, count: int) -> None:
        group, row = self._group, self._group.row
        match word:
            case "par" | "sect":
                self._end_paragraph(group.depth)
            case "pard":
                group.depth, group.style, group.is_heading = 0, 0, False
            case "intbl":
                group.depth = max(group.depth, 1)
            case "itap":
                group.depth = count
            case "outlinelevel":
                group.is_heading = count < 9
            case "cell" | "nestcell":
                depth = 1 if word == "cell" else max(group.depth, 2)
                self._end_paragraph(depth)
                group.story.builder.end_cell(depth)
            case "row" | "nestrow":
                group.story.builder.end_row(1 if word == "row" else max(group.depth, 2), row)
            case "nesttableprops":
                group.row = RowFormat()
            case "trowd":
                row.edges, row.joined_left, row.joined_above, row.is_header = [0], set(), set(), False
            case "trleft":
                row.edges[0] = count
            case "trhdr":
                row.is_header = True
            case "clmrg" | "clvmrg":
                (row.joined_left if word == "clmrg" else row.joined_above).add(len(row.edges) - 1)
            case "cellx":
                row.edges.append(count)

    def _end_paragraph(self, depth: int) -> None:
        group = self._group
        group.story.builder.add(depth, text_of(group.story.runs), group.is_heading or group.style in self._headings)
        group.story.runs.clear()

    def _close(self) -> bool:
        """Whether that was the end of the document."""
        group, text = self._group, "".join(self._group.gathered) if self._group.opened in _GATHERED else ""
        if group.opened in _STORIES or len(self._groups) == 1:
            self._end_paragraph(0)
        self._group = self._groups.pop()
        if group.opened in ("listtext", "pntext") and not self._group.words.get("v"):
            group.story.runs.append(Run(f"{text.strip().replace(UNKNOWN, '•')} "))
        elif group.opened == "pict":
            sizes, self._sizes = self._sizes, {}
            width = sizes.get("picwgoal", 0) * sizes.get("picscalex", 100)
            self.omissions.add_picture(width / 2000, sizes.get("pichgoal", 0) * sizes.get("picscaley", 100) / 2000)
        elif group.opened == "fldinst" and group.in_field:
            group.in_field.instruction = text
        elif group.opened == "ffl" and group.in_field:
            group.in_field.choices.append(text)
        elif group.opened == "field" and group.in_field and not group.in_field.has_result:
            self._write_as_is(_shown(group.in_field))
        elif group.opened == "mmath" and group.math is not None:
            self._write_as_is(_equation(group.math))
        return not self._groups

    def _write_as_is(self, text: str) -> None:
        words, self._group.words = self._group.words, self._group.words | {"f": -1}
        if text:
            self._write(text)
        self._group.words = words


def _shown(empty: _Field) -> str:
    """What a field with no stored result shows."""
    chosen = empty.words.get("ffres", 25)
    chosen = empty.words.get("ffdefres", 0) if chosen == 25 else chosen
    if "FORMCHECKBOX" in empty.instruction:
        return UNKNOWN if not empty.words else "☒" if chosen else "☐"  # some programs do not save its state
    return empty.choices[min(chosen, len(empty.choices) - 1)] if empty.choices else from_field(empty.instruction)


def _equation(root: Element) -> str:
    """Its groups mirror the elements of a DOCX file's equation, with settings as text."""
    for settings in root.iter():
        for setting in settings if settings.tag.endswith("Pr") else ():
            setting.set("val", "".join(run.text or "" for run in setting))
    return from_office(root, lambda run: run.text or "")
