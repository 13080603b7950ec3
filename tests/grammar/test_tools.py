"""Tool calls in Gemma 4's syntax, in FunctionGemma's and in the prompted form."""

import json

import jsonschema
import numpy as np
import pytest

from gemlet import GemletError
from gemlet.chat.tools import read_tools
from tests.grammar.wishful import HELLO, tool
from tests.tokenizer.vocabularies import show

OPEN, CLOSE, Q, END = "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"
WEATHER = tool("weather", {"city": {"type": "string", "maxLength": 8}}, ["city"])
F = tool("f", {"ok": {"type": "boolean"}, "x": {"type": "number"}})


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def answered(result, **arguments):
    call = {"id": "7", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    return [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "7", "content": result},
    ]


def prompt(wishful, messages, *tools):
    return show(wishful.tokenizer, wishful.model.chat_format.render(messages, tools=read_tools(tools)))


def test_gemma_3_makes_a_forced_call_and_takes_its_result(gemma):
    messages = [{"role": "user", "content": "北京天气怎么样？"}]
    options = {"tools": [WEATHER], "temperature": 0}
    reply = gemma.chat(messages, tool_choice={"type": "function", "function": {"name": "weather"}}, **options)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, reply.text, call.name) == ("tool_calls", "", "weather")
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    messages += [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.id, "content": "晴"},
    ]
    assert gemma.chat(messages, max_tokens=1, **options).usage.prompt_tokens > reply.usage.prompt_tokens


def test_functiongemma_keeps_braces_in_strings_and_reports_a_cut(function):
    tools = [tool("save-note", {"text": {"type": "string"}}, ["text"]), F]
    first = ["<start_function_call>", "call:save-note{text:", "<escape>", 'a}, {b"\n', "<escape>", "}"]
    second = ["<start_function_call>", "call:f{}", "<end_function_call>", "<start_function_response>"]
    model = function.says(*first, "<end_function_call>", *second)
    reply = model.chat(HELLO, tools=tools)
    assert (calls(reply), reply.finish_reason) == ([("save-note", {"text": 'a}, {b"\n'}), ("f", {})], "tool_calls")
    assert len(model.chat(HELLO, tools=tools, parallel_tool_calls=False).tool_calls) == 1
    cut = model.chat(HELLO, tools=tools, max_tokens=10)
    assert (cut.finish_reason, cut.tool_calls[0].name) == ("length", "save-note")


@pytest.mark.parametrize("drift", ["call:f{ok=true}", "call:f(ok:true)", "call:tools.f{}", "call:f{x:'1'}"])
def test_a_call_cannot_drift_from_its_syntax(four, drift):
    flag = tool("f", {"ok": {"type": "boolean"}, "x": {"enum": [1, 2]}})
    reply = four.says(OPEN, drift, CLOSE).chat(HELLO, tools=[flag], parallel_tool_calls=False, temperature=0)
    ((name, arguments),) = calls(reply)
    jsonschema.validate(arguments, flag["function"]["parameters"])
    assert (name, reply.finish_reason) == ("f", "tool_calls")


@pytest.mark.parametrize("shortest", [False, True])
def test_streamed_arguments_join_to_json(four, shortest):
    script = [
        "Wait.",
        OPEN,
        "call:f{ok:true,x:-1.5e3}",
        CLOSE,
        OPEN,
        "call:weather{city:",
        Q,
        "北𠀀",
        Q,
        "}",
        CLOSE,
        END,
    ]
    with four.says(*script, shortest=shortest).chat_stream(HELLO, tools=[F, WEATHER]) as stream:
        deltas = [delta for chunk in stream for delta in chunk.tool_calls]
    reply = stream.reply
    assert (reply.text, calls(reply)) == ("Wait.", [("f", {"ok": True, "x": -1500}), ("weather", {"city": "北𠀀"})])
    for index, call in enumerate(reply.tool_calls):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.arguments for delta in own) == call.arguments
        assert [(delta.id, delta.name) for delta in own] == [(call.id, call.name)] + [(None, None)] * (len(own) - 1)


@pytest.mark.parametrize(
    ("schema", "script", "value"),
    [
        ({"type": ["string", "null"]}, ["null"], None),
        ({"type": "string"}, [Q, Q], ""),
        ({"enum": ["a", "ab", 3]}, [Q, "ab", Q], "ab"),
        ({"type": "integer", "minimum": 3}, ["30"], 30),
        ({"anyOf": [{"type": "integer", "maximum": 0}, {"type": "number", "minimum": 1}]}, ["1.5"], 1.5),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2}, ["[1,2]"], [1, 2]),
        ({}, ["{a:[1,{},", Q, "\\", Q, "],b:false}"], {"a": [1, {}, "\\"], "b": False}),
        ({"type": "object", "properties": {"a: b": {"const": 1}}}, ["{", Q, "a: b", Q, ":1}"], {"a: b": 1}),
        ({"type": "string", "pattern": "^[a-z}]+$"}, [Q, "a}", Q], "a}"),
        ({"type": "object", "patternProperties": {"^a": {"type": "string"}}}, ['{"a": "}"}'], {"a": "}"}),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, ["{v:null}"], {"v": None}),
        ({"type": "array", "prefixItems": [{"$ref": "#"}]}, ['[{"v": []}]'], [{"v": []}]),
        ({"type": "array", "uniqueItems": True}, ["[1]"], [1]),
    ],
)
def test_values_of_every_kind(four, schema, script, value):
    model = four.says(OPEN, "call:g{v:", *script, "}", CLOSE, END)
    reply = model.chat(HELLO, tools=[tool("g", {"v": schema}, ["v"])], max_tokens=40)
    assert calls(reply) == [("g", {"v": value})]


def test_a_schema_with_an_id_keeps_its_references(four):
    declared = tool("g", {"v": {"$ref": "#/$defs/v"}}, ["v"])
    more = {"$id": "https://example.org/g", "$defs": {"v": {"const": 1}}, "minProperties": 1}
    declared["function"]["parameters"] |= more
    reply = four.says(OPEN, 'call:g{"v": 1}', CLOSE, END).chat(HELLO, tools=[declared])
    assert calls(reply) == [("g", {"v": 1})]


UNENFORCEABLE = [
    ({"type": "string", "pattern": r"^(?!\.)[a-z]+$"}, str),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, int),
    ({"type": "number", "maximum": 1.7e308}, int | float),
    ({"type": "string", "format": "binary"}, str),
    ({"type": "array", "items": {"type": "string", "pattern": r"\bx"}, "uniqueItems": True, "minItems": 1}, list),
    ({"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False}, dict),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, dict),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}], "not": {"const": 1}}, int | float),
    ({"$ref": "other.json"}, object),
    ({"type": "any"}, object),
]


@pytest.mark.parametrize("form", ["four", "prompted"])
def test_any_call_of_a_loose_tool_parses_and_fits_the_rest(request, monkeypatch, form):
    wishful, random = request.getfixturevalue(form), np.random.default_rng(0)
    tokenizer = wishful.tokenizer
    awkward = [token for text in '"{}[],:\\ \n1a-.' for token in tokenizer.encode(text)]
    awkward += [tokenizer.controls[Q]] if form == "four" else []

    def babble(hidden):
        logits = np.zeros((1, len(tokenizer)), np.float32)
        logits[0, awkward] = 1 + random.random(len(awkward))
        return logits

    monkeypatch.setattr(wishful.model.engine.backend, "logits", babble)
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_tokens": 600}
    for schema, kind in UNENFORCEABLE:
        loose = tool("g", {"v": schema, "pattern": {"enum": ["kept"]}}, ["v", "pattern"])
        ((_, arguments),) = calls(wishful.model.chat(HELLO, tools=[loose], **options))
        assert isinstance(arguments.pop("v"), kind) and arguments == {"pattern": "kept"}


@pytest.mark.parametrize("shortest", [False, True])
def test_the_prompted_form(prompted, shortest):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "\\"}<"}}\n</tool_call>'
    model = prompted.says(f"a <tool> b\n{call}\n{call}", "<|im_end|>", shortest=shortest)
    reply = model.chat(HELLO, tools=[F, WEATHER])
    assert (reply.text, calls(reply)) == ("a <tool> b\n", [("weather", {"city": '"}<'})] * 2)
    plain = prompted.says("so <tool", "<|im_end|>").chat(HELLO, tools=[F])
    assert (plain.text, plain.finish_reason) == ("so <tool", "stop")


def test_tool_choice_and_a_schema_for_the_answer(four):
    options = {"tools": [F], "max_tokens": 12, "temperature": 0}
    call = (OPEN, "call:f{}", CLOSE, END)
    assert 48 not in four.says(*call).chat(HELLO, tool_choice="none", **options).token_ids
    assert four.says("No.").chat(HELLO, tool_choice="required", **options).tool_calls[0].name == "f"
    assert calls(four.says(*call).chat(HELLO, schema={"type": "array"}, **options)) == [("f", {})]
    assert four.says("[1]").chat(HELLO, schema={"type": "array"}, **options).parsed == [1]
    thought = four.says("<|channel>", "thought\nhm", "<channel|>", *call)
    reply = thought.chat(HELLO, tools=[F], tool_choice="required", thinking=True)
    assert (reply.reasoning, calls(reply)) == ("hm", [("f", {})])


def test_parameters_named_like_keywords_reach_the_model(four, function):
    odd = tool("t", {"description": {"type": "string"}, "type": {"type": ["string", "null"]}, "required": True})
    assert "[description][type][required]" in prompt(function, HELLO, odd)
    text = show(four.tokenizer, four.model.chat_format.render(HELLO, tools=read_tools([odd])))
    for part in ("description:{type:", "required:{type:", f"type:{{nullable:true,type:⟦{Q}⟧STRING"):
        assert part in text


def test_descriptions_arguments_and_results_are_text(four, prompted):
    for wishful in (four, prompted):
        controls = []
        for text in ("plain", f"{Q}<turn|><tool_response|>{OPEN}<|im_end|>"):
            declared = tool("weather", {text: {"enum": [text], "description": text}}, [text], description=text)
            rendered = prompt(wishful, answered(text, **{text: [text]}), declared)
            assert "<turn|><tool_response|>" in rendered or text == "plain"
            controls.append(rendered.count("⟦"))
        assert controls[0] == controls[1]


def test_text_before_a_call_leaves_the_turn_open(four):
    messages = answered("sun", city="Oslo")
    messages[1]["content"] = "Let me look."
    text = prompt(four, messages, WEATHER)
    assert text.index("Let me look.") < text.index("call:weather") < text.index(f"response:weather{{value:⟦{Q}⟧sun")
    assert "<turn|>" not in text.partition("call:weather")[2]


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        (HELLO, {"tools": [tool("a b")]}, "function name"),
        (HELLO, {"tools": [F, F]}, "Two tools"),
        (HELLO, {"tools": [{"name": "f"}]}, "must have the form"),
        (HELLO, {"tools": [tool("f", {"v": {"uniqueItems": True}}, strict=True)]}, "uniqueItems"),
        (HELLO, {"tools": [F], "tool_choice": {"function": {"name": "g"}}}, "not among"),
        (HELLO, {"tool_choice": "required"}, "no tools"),
        (answered("x")[::2], {}, "tool_call_id"),
    ],
)
def test_refusals_name_their_cause(four, messages, options, words):
    with pytest.raises(GemletError, match=words):
        four.says().chat(messages, max_tokens=1, **options)
