"""JSON Schemas, patterns and choices as grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gemlet.errors import GemletError
from gemlet.text.exclusive import separate_branches
from gemlet.text.tokenizer import check_text

MOST_DEPTH = 100  # llguidance reads no JSON that is nested much deeper
MOST_CHARACTERS = 1_000_000

# One fixed layout: whitespace cannot run on, and punctuation is forced together with the names around it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def plain_json(value: object, subject: str) -> Any:
    """A copy made only of JSON's types, within the limits."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict)
        copy = json.loads(check_text(text))
    except (TypeError, ValueError, RecursionError):
        raise GemletError(f"{subject} holds something that JSON cannot express.") from None
    if len(text) > MOST_CHARACTERS:
        raise GemletError(f"{subject} is longer than {MOST_CHARACTERS:,} characters.")
    level = [copy]
    for _ in range(MOST_DEPTH):
        level = [x for y in level if isinstance(y, dict | list) for x in (y.values() if isinstance(y, dict) else y)]
    if level:
        raise GemletError(f"{subject} is nested more than {MOST_DEPTH} deep.")
    return copy


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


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
