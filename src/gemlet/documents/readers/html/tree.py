"""A page's tree, from Lexbor's HTML5 parser, and the few CSS properties that change what the page says."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import tinycss2
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser, LexborNode, SelectolaxError

from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.lines import clipped

MOST_DEPTH = 5000  # HTML5 looks through all the open elements at each tag, so the cost would grow with its square
VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"}
_CLOSE_THEMSELVES = {"a", "dd", "dt", "li", "option", "p", "rp", "rt", "td", "th", "tr"}
_TAG = re.compile(r"<(/?)([a-zA-Z][\w:-]*+)[^<>]*+>")
_EMPTY = re.compile(r"<([a-zA-Z][\w:-]*+)[^<>]*+(?<=/)>")

MOST_SELECTORS = 2000  # other than a single class, id or tag: each is a search through the page
_LONGEST_ADDED = 200  # bytes that a rule may write beside each of any number of elements
_NAMES = {
    **{name: name for name in ("display", "visibility", "vertical-align", "font-family", "font-size", "white-space")},
    **{name: name for name in ("position", "top", "left", "clip", "clip-path")},
    **dict.fromkeys(("text-decoration", "text-decoration-line"), "text-decoration"),
    **dict.fromkeys(("list-style", "list-style-type"), "list-style"),
}
# Most styles set only margins and colours, and need not be parsed.
_RELEVANT = re.compile(
    r"display|visibility|line-through|list-style|super|sub\b|symbol|dings|font-size|relative|:\s*pre"
    r"|absolute|clip|content\s*:",
    re.IGNORECASE,
)
_ADDED = re.compile(r"(?<=[^\s>+~:])::?(before|after)$")
_SET_APART = re.compile(r"block|float|absolute|margin|padding")
_NOT_SHOWN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden|(?:opacity|font-size|height)\s*:\s*0(?!\.)")
_SIMPLE = re.compile(r"([a-z][a-z\d]*)?([.#][\w-]+)?")
_OTHER_MEDIA = re.compile(r"\b(?:not|max-|prefers-|forced-|speech|portrait)|<|^(?!.*\b(?:screen|all)\b).*print")

Style = dict[str, str]


def parse(text: str) -> LexborHTMLParser:
    if re.search(r"<\?xml|<html[^<>]*xmlns", text[:2048]):
        # To HTML5, XHTML's <title/> or <script/> is never closed, and swallows the page.
        text = _EMPTY.sub(lambda tag: tag[0] if tag[1].lower() in VOID else f"{tag[0][:-2]}></{tag[1]}>", text)
    if text.count("<") > MOST_DEPTH:
        _check_depth(text)
    return LexborHTMLParser(text, options=LexborDocumentOptions.WO_EVENTS, scripting=True)


def _check_depth(text: str) -> None:
    """An estimate, which is generous to pages that leave their tags open."""
    opened: list[str] = []
    counts: Counter[str] = Counter()
    for tag in _TAG.finditer(text):
        name = tag[2].lower()
        repeats = name in _CLOSE_THEMSELVES and opened[-1:] == [name]
        next_row = name == "tr" and counts["tr"] >= counts["table"]
        if counts[name] and (tag[1] or repeats or next_row):
            last = ""
            while last != name:
                last = opened.pop()
                counts[last] -= 1
        if not tag[1] and name not in VOID and name != "font" and not tag[0].endswith("/>"):
            opened.append(name)
            counts[name] += 1
            if len(opened) - counts["p"] - counts["li"] - counts["a"] > MOST_DEPTH:
                raise UnreadableError(f"has HTML elements nested more than {MOST_DEPTH:,} deep")


class _Declaration(NamedTuple):
    """In the order of the cascade: the greatest wins."""

    important: bool
    specificity: tuple[int, ...]
    position: int
    name: str
    value: str


class Styles:
    """As on a wide screen. Sheets in other files are not fetched."""

    def __init__(self, tree: LexborHTMLParser, notes: list[str]) -> None:
        # By a simple selector or a node's identity; of each property, only the declaration that wins there.
        self._declared: defaultdict[str | int, dict[str, _Declaration]] = defaultdict(dict)
        self._inline: dict[str, list[_Declaration]] = {}
        used = {f".{name}" for node in tree.css("[class]") for name in (node.attrs.get("class") or "").split()}
        searches = 0
        for position, (selector, content) in enumerate(_rules(tree)):
            specificity = _specificity(selector)
            if added := _ADDED.search(selector):
                selector = selector[: added.start()]
            simple = _SIMPLE.fullmatch(selector)
            if not re.search(r"[(\[\\]", selector) and not used.issuperset(re.findall(r"\.[\w-]+", selector)):
                continue
            if added:
                declarations = _added_text(added[1], content, specificity, position)
            else:
                declarations = _declarations(content, specificity, position)
            if not declarations:
                continue
            searches += not simple
            keys: list[str | int] = [selector] if simple else []
            if not simple and searches <= MOST_SELECTORS:
                with suppress(SelectolaxError):  # a browser too passes over a selector that it does not know
                    keys = [node.mem_id for node in tree.css(selector)]
            for key in keys:
                held = self._declared[key]
                for declaration in declarations:
                    held[declaration.name] = max(declaration, held.get(declaration.name, declaration))
        if searches > MOST_SELECTORS:
            notes.append("not all of its many style rules were applied, so hidden text may have been read")

    def of(self, node: LexborNode, tag: str, attributes: dict[str, str]) -> Style:
        """What is set on the element itself, and not inherited."""
        found: list[_Declaration] = []
        if self._declared:
            names = [f".{name}" for name in attributes.get("class", "").split()] + [f"#{attributes.get('id')}"]
            keys: list[str | int] = [node.mem_id, tag, *names, *(tag + name for name in names)]
            for key in keys:
                if key in self._declared:
                    found += self._declared[key].values()
        if inline := attributes.get("style"):
            if inline not in self._inline:
                self._inline[inline] = _declarations(inline, (1 << 20,), 0) if _RELEVANT.search(inline) else []
            found += self._inline[inline]
        return {declaration.name: declaration.value for declaration in sorted(found)}


def _rules(tree: LexborHTMLParser) -> Iterator[tuple[str, str]]:
    """Each selector with its declarations, in order."""
    for sheet in tree.css("style"):
        if _OTHER_MEDIA.search((sheet.attrs.get("media") or "")[:200].lower()):
            continue
        waiting: list[Any] = tinycss2.parse_stylesheet(sheet.text(), skip_comments=True, skip_whitespace=True)[::-1]
        while waiting:
            rule = waiting.pop()
            if rule.type == "error" or rule.content is None:
                continue
            with suppress(RecursionError):  # brackets nested far deeper than in any real sheet
                prelude = tinycss2.serialize(rule.prelude)
                if rule.type == "qualified-rule":
                    content = tinycss2.serialize(rule.content)
                    if _RELEVANT.search(content) or "text-decoration" in content:
                        selectors = [prelude] if "(" in prelude else prelude.split(",")
                        yield from ((selector.strip(), content) for selector in selectors if selector.strip())
                elif rule.lower_at_keyword in ("media", "layer") and not _OTHER_MEDIA.search(prelude[:200].lower()):
                    waiting += tinycss2.parse_rule_list(rule.content, skip_comments=True, skip_whitespace=True)[::-1]


def _specificity(selector: str) -> tuple[int, ...]:
    return selector.count("#"), len(re.findall(r"[.\[:]", selector)), len(re.findall(r"(?:^|[\s>+~])[a-z]", selector))


def _added_text(side: str, content: str, specificity: tuple[int, ...], position: int) -> list[_Declaration]:
    """What a rule writes before or after an element, such as a minus or a currency sign, as a property of that name."""
    if _NOT_SHOWN.search(content.lower()):
        return [_Declaration(False, specificity, position, side, "")]
    found = []
    with suppress(RecursionError):
        for one in tinycss2.parse_blocks_contents(content, skip_comments=True, skip_whitespace=True):
            if one.type == "declaration" and one.lower_name == "content":
                parts = [part for part in one.value if part.type not in ("whitespace", "comment")]
                text = "".join(part.value for part in parts) if all(part.type == "string" for part in parts) else ""
                text = clipped(re.sub("[\ue000-\uf8ff]", "", text), _LONGEST_ADDED)  # those are icons
                text = f" {text} " if text and _SET_APART.search(content.lower()) else text
                found.append(_Declaration(one.important, specificity, position, side, text))
    return found


def _declarations(content: str, specificity: tuple[int, ...], position: int) -> list[_Declaration]:
    found = {}
    with suppress(RecursionError):
        for one in tinycss2.parse_blocks_contents(content, skip_comments=True, skip_whitespace=True):
            if one.type == "declaration" and (name := _NAMES.get(one.lower_name)):
                value = tinycss2.serialize(one.value).strip().lower()
                found[name, one.important] = _Declaration(one.important, specificity, position, name, value)
    return list(found.values())
