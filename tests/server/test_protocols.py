"""Thoughts and tool calls in each protocol, from a model whose replies are dictated."""

import asyncio
import json
from dataclasses import replace
from itertools import product

import openai
import pytest
from openai.types.responses import ResponseFailedEvent

from gemlet.cluster.client import Client
from tests.grammar.wishful import Wishful
from tests.server.serving import in_thread
from tests.tokenizer.vocabularies import from_gguf

ASK = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def four(tiny, gemma4_vocab):
    return Wishful(tiny, "gemma4-dense", from_gguf(gemma4_vocab))


@pytest.fixture(scope="module")
def server(four):
    with in_thread(four.model) as served:
        yield served


def calls(four, name, argument="city"):
    call = f"call:{name}{{{argument}:", '<|"|>', "北京", '<|"|>', "}"
    four.says("<|channel>", "thought\nplan", "<channel|>", "<|tool_call>", *call, "<tool_call|>", "<|tool_response>")


def test_chat_completions(server, four):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    calls(four, "weather")
    with server.openai.chat.completions.stream(model="m", messages=ASK, tools=tools, reasoning_effort="low") as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "plan")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "北京"})


def test_messages(server, four):
    request = {"model": "m", "max_tokens": 99, "tools": [{"name": "weather", "input_schema": CITY}]}
    calls(four, "weather")
    with server.anthropic.messages.stream(messages=ASK, thinking={"type": "adaptive"}, **request) as stream:
        message = stream.get_final_message()
    thought, call = message.content
    assert (thought.thinking, call.input, message.stop_reason) == ("plan", {"city": "北京"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    turns = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    four.says("Sunny.", "<turn|>")
    answer = server.anthropic.messages.create(messages=turns, **request)
    assert (answer.content[0].text, answer.stop_reason) == ("Sunny.", "end_turn")


@pytest.mark.parametrize(
    ("name", "argument", "expected"),
    [
        ("weather", "city", {"type": "function_call", "name": "weather"}),
        ("maps__find", "city", {"type": "function_call", "name": "find", "namespace": "maps"}),
        ("patch", "input", {"type": "custom_tool_call", "name": "patch", "input": "北京"}),
    ],
)
def test_responses_call_every_local_kind_of_tool_and_skip_hosted_ones(server, four, name, argument, expected):
    function = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
    namespace = {"type": "namespace", "name": "maps", "description": "", "tools": [function | {"name": "find"}]}
    request = {
        "model": "m",
        "tools": [function, namespace, {"type": "custom", "name": "patch"}, {"type": "web_search"}],
    }
    calls(four, name, argument)
    stream = server.openai.responses.create(input=ASK, reasoning={"effort": "low"}, stream=True, **request)
    assert "web_search" in stream.response.headers["gemlet-notice"]
    thought, call = list(stream)[-1].response.output
    assert thought.content[0].text == "plan" and expected.items() <= call.model_dump().items()
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "sun"}
    four.says("Sunny.", "<turn|>")
    with server.openai.responses.stream(input=[*ASK, thought, call, result], **request) as stream:
        assert stream.get_final_response().output_text == "Sunny."


def test_a_strict_tool_is_refused_in_every_protocol(server):
    tool, schema = {"name": "f", "strict": True}, {"type": "object", "properties": {"v": {"uniqueItems": True}}}
    function = tool | {"parameters": schema}
    for path, body in {
        "chat/completions": {"messages": ASK, "tools": [{"type": "function", "function": function}]},
        "responses": {"input": ASK, "tools": [{"type": "function"} | function]},
        "messages": {"messages": ASK, "tools": [tool | {"input_schema": schema}]},
    }.items():
        answer = server.http.post(f"/v1/{path}", json=body | {"max_tokens": 1, "max_output_tokens": 1})
        assert (answer.status_code, "uniqueItems" in answer.text) == (400, True)


def test_only_a_full_context_is_reported_as_one(server, four, monkeypatch):
    four.says('"' + " again" * 99)
    body = {"messages": ASK, "max_tokens": 99, "output_config": {"format": {"type": "json_schema", "schema": {}}}}
    loop = server.http.post("/v1/messages", json=body).json()
    assert loop["stop_reason"] == "max_tokens" and loop["usage"]["output_tokens"] < 64
    monkeypatch.setattr(four.model.engine, "config", replace(four.model.engine.config, context=30))
    assert server.http.post("/v1/messages", json=body).json()["stop_reason"] == "model_context_window_exceeded"


def as_messages(path, *texts):
    turns = [{"role": "user", "content": text} for text in texts]
    return {"prompt": " ".join(texts)} if path == "completions" else {"input": turns, "messages": turns}


def text_of(path, answer):
    assert answer.status_code == 200, answer.text
    body = answer.json()
    if path in ("responses", "messages"):
        return (body["output"][0] if path == "responses" else body)["content"][0]["text"]
    return body["choices"][0]["text"] if path == "completions" else body["choices"][0]["message"]["content"]


PATHS = ["chat/completions", "completions", "responses", "messages"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("fields", "wish", "text"),
    [
        ({"grammar": 'root ::= "Good " ("day" | "night")'}, "Good night, you", "Good night"),
        ({"json_schema": {"properties": {"a": {"const": True}}}}, '{"a": true, "b": 1}', '{"a": true}'),
        ({"n_predict": 2}, "one two three", "one two"),
        ({"n_predict": -1, "top_k": -1, "seed": -1, "grammar": ""}, " go" * 20, " go" * 20),
    ],
)
def test_llama_servers_options(server, four, path, fields, wish, text):
    four.says(wish, "<turn|>")
    body = as_messages(path, "Hi") | {"max_tokens": -1, "max_output_tokens": -1, "temperature": 0} | fields
    assert text_of(path, server.http.post(f"/v1/{path}", json=body)) == text


def test_a_found_tool_is_named_in_its_result(server):
    def count(content):
        call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [content]}
        turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        tools = [{"name": "weather", "input_schema": CITY, "defer_loading": True}]
        return server.anthropic.messages.count_tokens(model="m", messages=turns, tools=tools).input_tokens

    said = {"type": "text", "text": "The tool weather is available."}
    assert count({"type": "tool_reference", "tool_name": "weather"}) == count(said)


@pytest.mark.parametrize("path", ["chat/completions", "responses", "custom", "messages"])
def test_a_call_that_is_cut_off_is_taken_back_as_history(server, four, path):
    properties = {"input": {"type": "string"}, "n": {"type": "array"}}
    function = {"name": "f", "parameters": {"properties": properties}}
    body = {
        "chat/completions": {"tools": [{"type": "function", "function": function}]},
        "responses": {"tools": [{"type": "function"} | function]},
        "custom": {"tools": [{"type": "custom", "name": "f"}]},
        "messages": {"tools": [{"name": "f", "input_schema": function["parameters"]}]},
    }[path]
    more = "}" if path == "custom" else ",n:[true,-1.5e999]}"
    route = "/v1/" + path.replace("custom", "responses")
    script = ["<|tool_call>", "call:f{input:", '<|"|>', 'a"𠀀', '<|"|>', more, "<tool_call|>", "<|tool_response>"]

    def post(turns, limit):
        limits = {"max_tokens": limit, "max_output_tokens": limit}
        answer = server.http.post(route, json=body | limits | {"messages": turns, "input": turns})
        assert answer.status_code == 200, answer.text
        return json.loads(answer.text, parse_constant=pytest.fail)

    tokens = len(four.says(*script).chat(ASK, tools=[{"type": "function", "function": function}]).token_ids)
    for limit in range(tokens, 0, -1 if path == "chat/completions" else -3):  # all go the same way to the prompt
        four.says(*script)
        reply = post(ASK, limit)
        if path == "chat/completions":
            said = [reply["choices"][0]["message"]]
            results = [{"role": "tool", "tool_call_id": x["id"], "content": "?"} for x in said[0].get("tool_calls", ())]
        elif path == "messages":
            said = [{"role": "assistant", "content": reply["content"]}]
            blocks = [{"type": "tool_result", "tool_use_id": x["id"]} for x in reply["content"]]
            results = [{"role": "user", "content": blocks}]
        else:
            said = reply["output"]
            results = [{"type": f"{x['type']}_output", "call_id": x["call_id"], "output": "?"} for x in said]
        post([*ASK, *said, *(results if limit % 2 else ()), *ASK], 1)  # some clients answer a broken call


def test_half_of_a_free_text_is_never_given_as_a_finished_call(server, four):
    four.says("<|tool_call>", "call:sh{input:", '<|"|>', "rm -r one two three four five six")
    tools = [{"type": "custom", "name": "sh"}]
    events = list(server.openai.responses.create(model="m", input=ASK, tools=tools, max_output_tokens=11, stream=True))
    assert [event.type for event in events[-2:]] == ["response.output_item.added", "response.incomplete"]
    assert events[-1].response.output[0].input.startswith("rm -r")


def test_an_overflow_is_told_as_each_client_knows_it(server, four, monkeypatch):
    monkeypatch.setattr(four.model.engine, "config", replace(four.model.engine.config, context=30))
    for path, stream in product(PATHS, [False, True]):
        answer = server.http.post(
            f"/v1/{path}", json=as_messages(path, "a " * 40) | {"max_tokens": 1, "stream": stream}
        )
        assert "prompt is too long" in answer.text and "exceeds the context window" in answer.text
        if (path, stream) == ("responses", True):
            last = json.loads(answer.text.rpartition("data: ")[2])
            assert (answer.status_code, last["type"]) == (200, "response.failed")
            assert last["response"]["error"]["code"] == "context_length_exceeded"
        else:
            assert answer.status_code == 400
    with pytest.raises(openai.APIError, match="context is 30") as caught:
        list(server.openai.responses.create(model="m", input="a " * 40, stream=True))
    assert caught.value.code == "context_length_exceeded"


def test_the_front_ends_a_cut_responses_stream_with_a_failed_response(server, four):
    four.says("one", " two\ndata: three")
    whole = server.http.post("/v1/responses", json={"model": "m", "input": "Count.", "stream": True}).text
    events = [f"{event}\n\n".encode() for event in whole.split("\n\n")[:-1]]
    created = json.loads(events[0].partition(b"data: ")[2])["response"]

    async def cut_after(pieces):
        sent = asyncio.Queue()
        client = Client({"path": "/v1/responses"}, asyncio.Event().wait, sent.put)
        headers = [(b"content-type", b"text/event-stream")]
        await client.send({"type": "http.response.start", "route": "/v1/responses", "headers": headers})
        for piece in pieces:
            await client.send({"type": "http.response.body", "body": piece, "more_body": True})
        await client.fail("Gone.")
        *_, last = (sent.get_nowait() for _ in range(sent.qsize()))
        name, _, data = last["body"].partition(b"\ndata: ")
        assert name == b"event: response.failed" and not last.get("more_body")
        return json.loads(data)

    error = {"code": "server_error", "message": "Gone."}
    for count in range(2, len(events)):
        failed = asyncio.run(cut_after([b"".join(events[:2]), b"".join(events[2:count])]))
        assert ResponseFailedEvent.model_validate(failed).sequence_number == count
        assert failed["response"] == created | {"status": "failed", "error": error}
    assert asyncio.run(cut_after([]))["response"]["error"] == error
