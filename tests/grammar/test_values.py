"""Sets, Pydantic's formats and Gemma's own notation, against jsonschema and Gemma 4's template."""

import enum
import json
import random
from itertools import product
from pathlib import Path
from typing import Literal

import jsonschema
import jsonschema_rs
import pydantic
import pytest
from llguidance import LLMatcher

from gemlet import GemletError
from gemlet.chat import ReplyParser
from gemlet.chat.tools import find_markers, read_tools
from gemlet.grammar.strings import FORMATS, text_patterns
from gemlet.grammar.tool_calls import call_grammar
from gemlet.grammar.values import closed, schema_rule
from tests.grammar.accepting import BYTES, acceptor
from tests.grammar.wishful import HELLO, tool


@pytest.mark.parametrize("bounds", [{}, {"minItems": 2}, {"maxItems": 2}, {"minItems": 1, "maxItems": 1}])
@pytest.mark.parametrize(
    ("items", "candidates"),
    [
        ({"enum": ["a", "ab", "a", 1, True]}, ["a", "ab", 1, True, "c"]),
        ({"type": ["boolean", "null"]}, [True, False, None, 0]),
        ({"anyOf": [{"$ref": "#/$defs/low"}, {"const": 10}, {"const": 1}]}, [0, 1, 2, 10]),
    ],
)
def test_a_set_takes_its_items_in_any_order_and_none_twice(items, candidates, bounds):
    unique = {"type": "array", "items": items, "uniqueItems": True} | bounds
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 3}, "sets": {"type": "array", "items": unique}},
        "required": ["sets"],
        "$defs": {"low": {"type": "integer", "minimum": 0, "maximum": 1}},
    }
    accepts, validator = acceptor(schema_rule(schema)), jsonschema.Draft202012Validator(schema)
    for length in range(4):
        for chosen in map(list, product(candidates, repeat=length)):
            for value in ({"sets": [chosen, chosen]}, {"n": 2 + length, "sets": [chosen]}):
                assert accepts(json.dumps(value)) == validator.is_valid(value), value


class Colour(enum.Enum):
    RED = "red"
    BLUE = "蓝"


class Upload(pydantic.BaseModel):
    path: Path
    data: bytes
    encoded: pydantic.Base64Bytes
    colours: set[Colour]
    sizes: frozenset[Literal[1, 2]] | None
    notes: dict[str, set[bool]]


def test_a_class_with_paths_bytes_and_sets(prompted):
    text = '{"path": "a/b", "data": "x", "encoded": "aGk=", "colours": ["蓝", "red"], "sizes": [2], "notes": {"k": []}}'
    parsed = prompted.says(text).chat(HELLO, schema=Upload).parsed
    assert (parsed.path, parsed.data, parsed.encoded, parsed.colours) == (Path("a/b"), b"x", b"hi", set(Colour))
    twice = prompted.says('["red", "red"]').chat(HELLO, schema=pydantic.RootModel[set[Colour]], temperature=0)
    assert twice.text == '["red", "蓝"]'


def test_objects_are_closed_unless_they_are_open_or_combined():
    one, more = {"properties": {"a": {"const": 1}}}, '{"a": 1, "b": 2}'
    assert not acceptor(schema_rule(closed({"items": {"$ref": "#/$defs/x"}, "$defs": {"x": one}})))(f"[{more}]")
    other = {"properties": {"b": {"const": 2}}}
    for schema in (one | {"additionalProperties": True}, {"allOf": [one, other]}, one | {"anyOf": [other]}, {}):
        assert acceptor(schema_rule(closed(schema)))(more)


def test_the_largest_set():
    def numbers(most):
        return {"type": "array", "items": {"enum": list(range(most))}, "uniqueItems": True}

    accepts = acceptor(schema_rule(numbers(64)))
    assert accepts(json.dumps(list(range(64))[::-1])) and not accepts("[63, 0, 63]")
    assert "uniqueItems" in LLMatcher.validate_grammar(f"start: {schema_rule(numbers(65))}")


def test_too_long_a_chain_of_references_is_refused(prompted):
    def chain(count):
        links = {f"a{n}": {"type": "array", "items": {"$ref": f"#/$defs/a{n + 1}"}} for n in range(count)}
        return {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {}}}

    assert prompted.says("[[]]").chat(HELLO, schema=chain(999)).parsed == [[]]
    with pytest.raises(GemletError, match="references"):
        prompted.says().chat(HELLO, schema=chain(5000))


EXAMPLES = {
    "date": ["2024-02-29", "2000-02-29", "1999-12-31"],
    "time": ["23:59:59.5+08:00"],
    "date-time": ["2026-01-31T08:00:00Z"],
    "duration": ["P1Y2M3DT4H5M6S", "PT90M", "P2W"],
    "email": ["first.last+tag@mail.example.org"],
    "hostname": ["a-b.example"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://u@example.org:8/a%20b?q=1&r=/#top", "file:///a", "urn:x:y"],
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_takes_its_examples_and_writes_only_valid_strings(name):
    rule = "TEXT\nTEXT: " + " & ".join(text_patterns({"format": name}))
    assert all(map(acceptor(rule), EXAMPLES[name]))
    validator, generator = jsonschema_rs.validator_for({"format": name}, validate_formats=True), random.Random(0)
    start = LLMatcher(BYTES, f"start: {rule}")
    for _ in range(40):
        matcher, text = start.deep_copy(), ""
        while not (matcher.is_stopped() or (matcher.is_accepting() and generator.random() < 0.2)):
            allowed = [code for code, bias in enumerate(matcher.compute_logit_bias()[:128]) if bias]
            marks = [code for code in allowed if not chr(code).isalnum()]
            code = generator.choice(marks if marks and generator.random() < 0.3 else allowed)
            matcher.consume_token(code)
            text += chr(code)
        assert validator.is_valid(text) or "--" in text, text  # that validator also applies IDNA's rules to "--"


STRING, OPEN = {"type": "string"}, {"type": "object", "additionalProperties": True}
LISTED = {"properties": {"b": {"type": "integer"}, "d": STRING, "no": False}, "required": ["b"]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29", ""]),
        ({"type": ["string", "null"], "format": "uri"}, ["http://a/b?c"], ["a b"]),
        (STRING | {"format": "path"}, ['C:\\a "b"'], [1]),
        (STRING | {"pattern": r"^\d*$", "maxLength": 2}, ["", "12"], ["123", "a", "１"]),
        (STRING | {"pattern": r'"b/\$'}, ['a\n"b/$c'], ["b/$"]),
        (STRING | {"pattern": "^a$|^b$"}, ["a", "b"], ["ab"]),
        (OPEN, [{}, {"src/a.py": "x", "First name": {"名": [1, "y"]}}], [[]]),
        (OPEN | LISTED, [{"a": "x", "b": 1, "bb": "y", "d": "", "e": 2}, {"b": 1}], [{"a": 1}, {"b": 1, "d": 1}]),
        (OPEN | LISTED, [{"b": 1, "e": "x"}], [{"b": 1, "no": 1}, {"b": "x"}]),
        (LISTED | {"additionalProperties": STRING}, [{"a": "x", "b": 1}], [{"a": 1, "b": 1}]),
        ({"type": "object", "required": ["k"]}, [{"j": "x", "k": "y"}], [{"j": "x"}]),
        ({"allOf": [STRING], "description": "?"}, ["x"], [1]),
        (
            {"type": "array", "prefixItems": [STRING, {"const": 1.5}], "minItems": 2, "maxItems": 2},
            [["x", 1.5]],
            [["x"]],
        ),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"], []], [["a", "a"]]),
    ],
)
def test_a_call_may_be_written_as_gemmas_template_writes_it(four, schema, good, bad, strict):
    accepts = template_acceptor(four, schema, strict)
    assert [accepts(value) for value in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"format": "uri-reference"}, "a"),
        (OPEN | {"propertyNames": STRING}, {"a": "b"}),
        ({"type": "array", "items": STRING, "uniqueItems": True}, ["a"]),
    ],
)
def test_what_a_loose_tool_is_not_held_to_leaves_its_notation(four, schema, value):
    assert template_acceptor(four, schema, False)(value)


def template_acceptor(four, schema, strict):
    """Also checks that an accepted call is read back as the value."""
    declared, markers = [tool("g", {"v": schema}, ["v"], strict=strict)], find_markers(four.tokenizer)
    lark = call_grammar(read_tools(declared), markers, parallel=False, triggered=False)
    matcher = four.model._grammars.compile(lark, "")

    def accepts(value):
        call = {"id": "1", "function": {"name": "g", "arguments": {"v": value}}}
        ids = four.model.chat_format.render([*HELLO, {"role": "assistant", "tool_calls": [call]}])
        ids, own = ids[ids.index(markers.opening) : ids.index(markers.closing) + 1], matcher.deep_copy()
        if own.try_consume_tokens(ids) < len(ids):
            return False
        parser = ReplyParser(four.tokenizer, [], calls=markers)
        assert json.loads("".join(piece.arguments for x in ids for piece in parser.feed(x).calls)) == {"v": value}
        return own.is_accepting()

    return accepts
