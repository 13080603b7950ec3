"""JSON Schemas, patterns and choices as grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gemlet.chat.json_values import MOST_CHARACTERS, plain_json
from gemlet.errors import GemletError
from gemlet.grammar.one_of import separate_branches
from gemlet.tokenizer.tokenizer import check_text

# One fixed layout: whitespace cannot run on, and punctuation is forced together with the names around it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any], *, strict: bool = True) -> str:
    """Unless `strict`, keywords that cannot be enforced are passed over."""
    from llguidance import LLMatcher

    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}

    def rule(schema: Mapping[str, Any]) -> str:
        return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)

    text = rule(schema)
    if strict and '"oneOf"' in text and "oneOf constraints" in LLMatcher.validate_grammar(f"start: {text}"):
        return rule(separate_branches(schema))
    return text


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_rule(pattern: object) -> str:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not 0 < len(pattern) <= MOST_CHARACTERS:
        raise GemletError(f"regex must be a string of 1 to {MOST_CHARACTERS:,} characters.")
    return f"/{regex_to_lark(check_text(pattern), '')}/"


def choices_rule(choices: object) -> str:
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not choices:
        raise GemletError("choices must be a list of at least one string.")
    texts = plain_json([check_text(choice) for choice in choices], "choices")
    # As one terminal, any number of them is a single automaton.
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, texts))
