"""Schemas, tools and thinking budgets with Qwen's and Mistral's vocabularies and templates."""

import pytest

from tests.chat.test_format import with_template
from tests.grammar.test_tools import WEATHER, F, calls
from tests.grammar.wishful import HELLO, Wishful
from tests.tokenizer.families import NAMES

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
THOUGHT = ["<think>", "\nCount.\n", "</think>", "\n\n"]
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "北\\"}"}}\n', "</tool_call>"]
GREEDY = {"temperature": 0, "max_tokens": 150}


@pytest.fixture(scope="module")
def models(tiny, samples):
    made = {name: Wishful(tiny, "llama", samples[name].from_gguf) for name in NAMES}
    opening = with_template(samples["qwen3"].from_folder, samples.template("Qwen-QwQ-32B"))
    return made | {"opened": Wishful(tiny, "llama", opening)}


@pytest.mark.parametrize("name", NAMES)
def test_schemas_and_choices(models, name):
    space = " " if "mistral" in name else ""
    reply = models[name].says(space + '{"n": 12}').chat(HELLO, schema=SCHEMA, **GREEDY)
    assert (reply.text, reply.parsed, reply.finish_reason) == ('{"n": 12}', {"n": 12}, "stop")
    for choice in ("the", " and"):
        assert models[name].says(space + choice).chat(HELLO, choices=["the", " and"], **GREEDY).text == choice


@pytest.mark.parametrize(("name", "thought"), [("qwen3", THOUGHT), ("opened", ["Count.\n", *THOUGHT[2:]])])
def test_a_schema_applies_after_the_thought(models, name, thought):
    model = models[name].says(*thought, '{"n": 12}')
    reply = model.chat(HELLO, schema=SCHEMA, thinking=True, **GREEDY)
    assert (reply.reasoning, reply.text) == ("Count.\n", '{"n": 12}')
    off = models[name].says(*THOUGHT).chat(HELLO, choices=["yes"], **GREEDY)
    assert (off.reasoning, off.text) == ("", "yes")


@pytest.mark.parametrize(("name", "start"), [("qwen3", ["<think>", "\n"]), ("opened", [])])
def test_a_budget_ends_the_thought(models, name, start):
    reply = models[name].says(*start, "a b c d e f g h").chat(HELLO, thinking_budget=4, choices=["yes"], **GREEDY)
    assert (reply.reasoning, reply.text) == ("a b c" if start else "a b c d", "yes")


@pytest.mark.parametrize(("name", "thought"), [("qwen2.5", []), ("qwen3", []), ("qwen3", THOUGHT)])
def test_qwen_calls_tools_with_its_own_tokens(models, name, thought):
    options = {"tools": [WEATHER, F], "thinking": bool(thought), **GREEDY}
    second = ["\n", "<tool_call>", '\n{"name": "f", "arguments": {}}\n', "</tool_call>", "<|im_end|>"]
    reply = models[name].says(*thought, "Wait.\n", *CALL, *second).chat(HELLO, **options)
    assert calls(reply) == [("weather", {"city": '北"}'}), ("f", {})]
    assert (reply.text, reply.finish_reason) == ("Wait.\n", "tool_calls")
    reply = models[name].says(*thought, *CALL, "<|im_end|>").chat(HELLO, tool_choice="required", **options)
    assert (reply.text, calls(reply)) == ("", [("weather", {"city": '北"}'})])
    model = models[name].says(*thought, *CALL)
    assert model.tokenizer.controls["<tool_call>"] not in model.chat(HELLO, tool_choice="none", **options).token_ids


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["mistral v1", "mistral v3", "tekken"])
def test_mistral_is_prompted_to_call_tools(models, name, choice):
    space = "" if name == "tekken" else " "
    reply = models[name].says(space + "".join(CALL), "</s>").chat(HELLO, tools=[WEATHER], tool_choice=choice, **GREEDY)
    assert (reply.text, calls(reply), reply.finish_reason) == ("", [("weather", {"city": '北"}'})], "tool_calls")


def test_a_prompted_model_cannot_open_a_call_that_nothing_reads(models):
    model = models["tekken"].says("[TOOL_CALLS]")
    reply = model.chat(HELLO, tools=[WEATHER], temperature=0, max_tokens=1)
    assert reply.token_ids != [model.tokenizer.controls["[TOOL_CALLS]"]]
