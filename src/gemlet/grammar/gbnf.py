"""llama.cpp's GBNF as llguidance's Lark. Their expressions are alike, so it is translated a symbol at a time.

llguidance has a converter, which is not used: it misreads some escapes and `.`, merges names that differ in case, and
makes terminals of rules so that `root ::= word "s"` can never end, since a terminal takes as much text as it can.
Here a grammar without recursion is one terminal, and in any other each character is one. Both are exact.
"""

import re
from graphlib import CycleError, TopologicalSorter

from gemlet.errors import GemletError
from gemlet.grammar.schemas import literal
from gemlet.tokenizer.tokenizer import check_text

MOST_GRAMMAR_CHARACTERS = 100_000
MOST_GRAMMAR_RULES = 500  # and groups, unless it is regular: llguidance follows a chain of them until the stack ends
MOST_GRAMMAR_PARTS = 2000  # that may match nothing: llguidance's time grows with the square of a row of those

# llguidance expands a terminal by recursion and without limits. A grammar past either of these is not made into one.
_REGULAR_DEPTH = 64
_REGULAR_SIZE = 100_000

_SYMBOL = re.compile(
    r"""(?P<space>\s+|\#.*)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | (?P<string>"(?:[^"\\]|\\.)*")
    | (?P<set>\[(?:[^\]\\]|\\.)*\])
    | (?P<operator>[()|*+?.]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})""",
    re.VERBOSE | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-^/'}

Symbol = tuple[str, str]  # its kind, which is a group of `_SYMBOL`, and its text


def gbnf_rule(grammar: object) -> str:
    """The body of a rule, followed by the rules that it uses."""
    if not isinstance(grammar, str) or len(grammar) > MOST_GRAMMAR_CHARACTERS:
        raise GemletError(f"grammar must be a string of at most {MOST_GRAMMAR_CHARACTERS:,} characters.")
    rules = _read_rules(check_text(grammar))
    for name in ("root", *(name for symbols in rules.values() for name in _references(symbols))):
        if name not in rules:
            raise GemletError(f"The grammar has no rule named {name!r:.40}.")
    regular = _is_regular(rules)
    if not regular and sum(1 + symbols.count(("operator", "(")) for symbols in rules.values()) > MOST_GRAMMAR_RULES:
        raise GemletError(f"A grammar that recurs or nests deeply may have {MOST_GRAMMAR_RULES} rules and groups.")
    if sum(_may_be_empty(symbol) for symbols in rules.values() for symbol in symbols) > MOST_GRAMMAR_PARTS:
        raise GemletError(f"A grammar may have {MOST_GRAMMAR_PARTS:,} references, groups and repetitions in all.")
    names = {name: f"G{number}" if regular else f"g{number}" for number, name in enumerate(rules)}
    # Forced text is worked out to its end at once, and a few short rules can force more than any memory holds.
    lines = [names["root"], '%llguidance {"no_forcing": true}', 'NEVER: "a" & "b"']
    for name, symbols in rules.items():
        body = " ".join(_lark(symbol, names, regular) for symbol in symbols)
        # llguidance writes out a rule of one alternative wherever it is used, which can double its size at each step.
        lines.append(f"{names[name]}: {body} | NEVER")
    return "\n".join(lines)


def _read_rules(grammar: str) -> dict[str, list[Symbol]]:
    rules: dict[str, list[Symbol]] = {}
    symbols: list[Symbol] | None = None
    at = 0
    while at < len(grammar):
        found = _SYMBOL.match(grammar, at)
        if not found or not (kind := found.lastgroup) or (symbols is None and kind not in ("space", "head")):
            line = grammar.count("\n", 0, at) + 1
            raise GemletError(f"The grammar is not GBNF that gemlet reads, on line {line}: {grammar[at:][:20]!r}.")
        if kind == "head":
            symbols = rules[found[kind]] = []
        elif kind != "space" and symbols is not None:
            symbols.append((kind, found[kind]))
        at = found.end()
    return rules


def _references(symbols: list[Symbol]) -> list[str]:
    return [text for kind, text in symbols if kind == "name"]


def _may_be_empty(symbol: Symbol) -> bool:
    """Any reference, group or repetition counts, whatever it holds."""
    kind, text = symbol
    return kind == "name" or text == '""' or (kind == "operator" and text not in ("|", ")", "."))


def _is_regular(rules: dict[str, list[Symbol]]) -> bool:
    """Whether the grammar has no recursion, and is small enough to be written out as one regular expression."""
    try:
        order = list(TopologicalSorter({name: _references(symbols) for name, symbols in rules.items()}).static_order())
    except CycleError:
        return False
    depths: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for name in order:
        depths[name] = nesting = 1
        for kind, text in rules[name]:
            nesting += {"(": 1, ")": -1}.get(text, 0)
            depths[name] = max(depths[name], nesting + (depths[text] if kind == "name" else 0))
        sizes[name] = sum(sizes[text] if kind == "name" else 1 for kind, text in rules[name])
        if depths[name] > _REGULAR_DEPTH or sizes[name] > _REGULAR_SIZE:
            return False
    return True


def _lark(symbol: Symbol, names: dict[str, str], regular: bool) -> str:
    kind, text = symbol
    if kind == "name":
        return names[text]
    if kind == "string":
        characters = [_unescaped(item) for item in _CHARACTER.findall(text[1:-1])]
        if regular or len(characters) < 2:
            return literal("".join(characters))
        return f"({' '.join(map(literal, characters))})"
    if kind == "set":
        return _character_set(text[1:-1])
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _character_set(text: str) -> str:
    """Every character is written as its number, since Rust's sets have operators that GBNF's lack."""
    negation = "^" if text.startswith("^") else ""
    items = _CHARACTER.findall(text.removeprefix("^"))
    codes = [f"\\x{{{ord(_unescaped(item)):x}}}" for item in items]
    ranges, at = [], 0
    while at < len(items):
        is_range = at + 2 < len(items) and items[at + 1] == "-"
        ranges.append(f"{codes[at]}-{codes[at + 2]}" if is_range else codes[at])
        at += 3 if is_range else 1
    return f"/[{negation}{''.join(ranges)}]/" if ranges or not negation else "/(?s:.)/"


def _unescaped(item: str) -> str:
    if len(item) == 1:
        return item
    if len(item) == 2 and item[1] in _ESCAPES:
        return _ESCAPES[item[1]]
    if len(item) > 2 and (code := int(item[2:], 16)) <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
        return chr(code)
    raise GemletError(f"The grammar has the invalid escape {item!r}.")
