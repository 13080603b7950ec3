"""Ollama's API, through its own Python client."""

import json
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest

import gemlet
from gemlet import hub
from gemlet.cli import main
from tests.api.test_raw_prompts import coder
from tests.grammar.wishful import Wishful
from tests.hub.ollama_folder import add
from tests.server.downloaded import (
    ASK,
    EMBEDDER,
    GREEDY,
    LAYOUTS,
    downloaded,
    mock_hub,
    ollama_folder,
    on_demand,
    reply_alone,
)
from tests.server.serving import in_thread
from tests.tokenizer.vocabularies import from_gguf, show

__all__ = ["coder", "downloaded", "mock_hub", "ollama_folder"]

FIRST, SECOND, THIRD = LAYOUTS


def client_of(server):
    return ollama.Client(server.url, trust_env=False, timeout=120)


def refused(status, cause):
    return pytest.raises(ollama.ResponseError, match=f"{re.escape(cause)}.*status code: {status}")


def noted_prompts(model, monkeypatch):
    """What the engine is given, with control tokens in brackets."""
    seen, submit = [], model.engine.submit

    def noting(request, prompt):
        seen.append(show(model.tokenizer, prompt.items))
        return submit(request, prompt)

    monkeypatch.setattr(model.engine, "submit", noting)
    return seen


@pytest.fixture(scope="module")
def four(tiny, gemma4_vocab):
    return Wishful(tiny, "gemma4-dense", from_gguf(gemma4_vocab))


@pytest.fixture
def server(downloaded):
    with on_demand(downloaded, idle_seconds=300) as served:
        yield served


def test_chat_and_generate_give_the_reply_that_python_does(server, downloaded):
    client = client_of(server)
    with gemlet.load(downloaded[SECOND], threads=1, cache=False) as model:
        expected = model.chat(ASK, logprobs=2, **GREEDY)
        sampled = model.chat(ASK, max_tokens=9, seed=7, top_k=20, temperature=1.5, repetition_penalty=1.3)
    whole = client.chat("gemma2:2b", ASK, options=GREEDY, logprobs=True, top_logprobs=2)
    assert (whole.model, whole.message.content, whole.done_reason) == (f"{SECOND}:latest", expected.text, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (expected.usage.prompt_tokens, len(expected.token_ids))
    assert whole.total_duration >= whole.load_duration + whole.prompt_eval_duration + whole.eval_duration
    assert [(one.logprob, len(one.top_logprobs)) for one in whole.logprobs] == [
        (x.logprob, 2) for x in expected.logprobs
    ]

    unlimited = GREEDY | {"num_predict": -1, "seed": -1, "num_ctx": 2}
    *parts, last = client.chat(SECOND, ASK, options=unlimited, stream=True)
    assert "".join(part.message.content for part in parts) == expected.text and not any(part.done for part in parts)
    assert (last.done, last.message.content, last.eval_count) == (True, "", whole.eval_count)
    assert "".join(x.response for x in client.generate(SECOND, "hello", options=GREEDY, stream=True)) == expected.text

    options = ollama.Options(num_predict=9, seed=7, top_k=20, temperature=1.5, repeat_penalty=1.3)
    cut = client.generate(SECOND, "hello", options=options)
    assert (cut.response, cut.done_reason) == (sampled.text, "length")
    stop = expected.text[5:8]
    assert client.generate(SECOND, "hello", options=GREEDY | {"stop": [stop]}).response == expected.text.split(stop)[0]


def test_a_format_is_enforced(server):
    schema = {"type": "object", "properties": {"a": {"enum": ["it"]}}, "required": ["a"]}
    assert json.loads(client_of(server).chat(FIRST, ASK, format=schema).message.content) == {"a": "it"}
    assert client_of(server).generate(FIRST, "a", format="json", options={"num_predict": 1}).response == "{"


def test_a_context_continues_the_conversation(server, downloaded):
    client = client_of(server)
    first = client.generate(FIRST, "你好", system="be brief", options=GREEDY)
    second = client.generate(FIRST, "more", system="be brief", context=first.context, options=GREEDY)
    texts = {"system": "be brief", "user": "你好", "assistant": first.response}
    messages = [*({"role": role, "content": text} for role, text in texts.items()), {"role": "user", "content": "more"}]
    same = client.chat(FIRST, messages, options=GREEDY)
    assert (second.response, second.prompt_eval_count) == (same.message.content, same.prompt_eval_count)
    for foreign in ([2, 105, 2364], [1 << 70]):
        with refused(400, "one that gemlet returned"):
            client.generate(FIRST, "more", context=foreign)


def test_nothing_is_cut_or_dropped_silently(server):
    client = client_of(server)
    with refused(400, "prompt is too long"):
        list(client.chat(FIRST, [{"role": "user", "content": "a" * 3000}], stream=True))
    with refused(400, "`template` is not supported"):
        client.generate(FIRST, "a", template="{{ .Prompt }}")
    with refused(400, "no place for"):
        client.generate(FIRST, "a", raw=True, system="b")
    with refused(400, "no fill-in-the-middle tokens"):
        client.generate(FIRST, "a", suffix="b")
    with refused(400, "such as 30s"):
        client.generate(FIRST, "a", keep_alive="soon")
    body = {"prompt": "a", "options": {"mirostat": 2, "typical_p": 1, "num_predict": 1}}
    answer = server.http.post("/api/generate", json=body)
    assert answer.headers["gemlet-notice"] == "Ignored options: mirostat."
    assert answer.headers["content-type"] == "application/x-ndjson"
    assert server.http.post("/api/chat", json={"messages": 1}).json()["error"].startswith("messages: ")
    assert server.http.post("/api/create").json() == {"error": "There is no route '/api/create'."}


def test_a_slow_stream_is_kept_alive_by_lines_that_the_client_can_read(downloaded):
    with on_demand(downloaded, keep_alive_seconds=0.01) as server, server.service.hold(FIRST) as (_, model):
        with model.engine.step_lock:
            parts = client_of(server).chat(FIRST, ASK, options=GREEDY, stream=True)
            assert [next(parts).message.content for _ in range(2)] == ["", ""]
        assert "".join(part.message.content for part in parts) == reply_alone(downloaded[FIRST])


def weather(city: str) -> str:
    """The weather now.

    Args:
        city: Its name.
    """


def call(city):
    return "<|tool_call>", "call:weather{city:", '<|"|>', city, '<|"|>', "}", "<tool_call|>"


def test_thoughts_and_tool_calls_go_round(four, monkeypatch):
    prompts = noted_prompts(four.model, monkeypatch)
    script = "<|channel>", "thought\nplan", "<channel|>", *call("北京"), *call("Oslo"), "<|tool_response>"
    with in_thread(four.model) as server:
        client = client_of(server)
        four.says(*script)
        whole = client.chat("any", ASK, tools=[weather], think=True)
        calls = [(one.function.name, one.function.arguments) for one in whole.message.tool_calls]
        assert calls == [("weather", {"city": "北京"}), ("weather", {"city": "Oslo"})]
        assert (whole.message.thinking, whole.done_reason) == ("plan", "stop")
        parts = [part.message for part in client.chat("any", ASK, tools=[weather], think="high", stream=True)]
        assert [one for part in parts for one in part.tool_calls or ()] == whole.message.tool_calls
        assert "".join(part.thinking or "" for part in parts) == "plan"

        cut = client.chat("any", ASK, tools=[weather], think=True, options={"num_predict": whole.eval_count - 5})
        assert (cut.message.tool_calls, cut.done_reason) == (whole.message.tool_calls[:1], "length")

        four.says("Mixed.", "<turn|>")
        results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("sun", "snow")]
        assert client.chat("any", [*ASK, whole.message, *results], tools=[weather]).message.content == "Mixed."
        assert re.search("北京.*Oslo.*response:weather.*sun.*response:weather.*snow", prompts[-1])
        client.chat("any", [*ASK, results[0]])
        assert "hello\n\nsun" in prompts[-1]


def test_a_last_message_from_the_assistant_is_continued(four, monkeypatch):
    prompts = noted_prompts(four.model, monkeypatch)
    with in_thread(four.says("<turn|>")) as server:
        for begun in ([], [{"role": "assistant", "content": "One, two,"}], [{"role": "assistant"}]):
            client_of(server).chat("any", [*ASK, *begun])
    assert prompts[1:] == [prompts[0] + "One, two,", prompts[0]]


def test_a_result_finds_its_call_by_id_or_by_name(four, monkeypatch):
    prompts = noted_prompts(four.model, monkeypatch)
    calls = [{"id": name.upper(), "function": {"name": name, "arguments": {}}} for name in ("a", "b", "c")]
    results = [{"content": "3", "tool_call_id": "C"}, {"content": "2", "tool_name": "b"}, {"content": "1"}]
    messages = [*ASK, {"role": "Assistant", "tool_calls": calls}, *(one | {"role": "tool"} for one in results)]
    with in_thread(four.says("<turn|>")) as server:
        assert server.http.post("/api/chat", json={"messages": messages}).status_code == 200
    assert sorted(re.findall(r"response:(\w)\{value:\D*(\d)", prompts[0])) == [("a", "1"), ("b", "2"), ("c", "3")]


@pytest.mark.parametrize("allowed", [False, True])
def test_a_suffix_makes_a_gap_and_a_raw_prompt_is_text_unless_the_operator_allows(coder, monkeypatch, allowed):
    prompts, raw = noted_prompts(coder.model, monkeypatch), "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    tokens = "⟦<bos>⟧⟦<|fim_prefix|>⟧a⟦<|fim_suffix|>⟧{}⟦<|fim_middle|>⟧"
    with in_thread(coder.model, control_tokens=allowed) as server:
        for request in ({"prompt": "a", "suffix": "<eos>"}, {"prompt": raw, "raw": True}):
            coder.says(coder.tokenizer.encode("it"), "<eos>")
            reply = client_of(server).generate("any", **request)
            assert (reply.response, reply.context) == ("it", None)
    assert prompts == [tokens.format("<eos>"), tokens.format("b") if allowed else f"⟦<bos>⟧{raw}"]


def test_a_base_model_continues_the_prompt(downloaded):
    settings = downloaded[THIRD] / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("chat_template", "chat_templatX"))
    with gemlet.load(downloaded[THIRD], threads=1) as model, in_thread(model) as server:
        assert not model.is_chat
        reply = client_of(server).generate("any", "hello", options=GREEDY, think=True)
        assert reply.response == model.generate("hello", **GREEDY).text
        assert client_of(server).show("any").capabilities == ["completion"]


def test_embeddings_have_no_prompt_and_a_long_text_is_never_cut(server, downloaded):
    client, texts = client_of(server), ["it", "a" * 600 + " and its end"]
    with gemlet.load_embedder(downloaded[EMBEDDER], 1) as embedder:
        found = client.embed(EMBEDDER, texts)
        assert np.array_equal(np.float32(found.embeddings), embedder.embed(texts, None))
        assert found.prompt_eval_count > 600 > embedder.max_tokens
        short = client.embed(EMBEDDER, "it", dimensions=32, truncate=False).embeddings
        assert np.array_equal(np.float32(short), embedder.embed(["it"], None, 32))
        assert np.array_equal(np.float32(client.embeddings(EMBEDDER, "it").embedding), embedder.embed("it", None))
    assert client.embed(EMBEDDER, "").embeddings == client.embeddings(EMBEDDER, "").embedding == []
    with refused(400, "exceeds the context length"):
        client.embed(EMBEDDER, texts, truncate=False)


def test_models_are_listed_and_shown_without_being_loaded(server, downloaded, tiny):
    client = client_of(server)
    listed = {one.model: one for one in client.list().models}
    assert list(listed) == [f"{name}:latest" for name in (FIRST, EMBEDDER, SECOND, THIRD)]
    assert len({one.digest for one in listed.values()}) == 4
    second = listed[f"{SECOND}:latest"]
    assert second.size == sum(file.stat().st_size for file in downloaded[SECOND].glob("[!.]*"))
    assert (second.details.family, second.details.format, second.details.quantization_level) == (
        "gemma2",
        "safetensors",
        "F32",
    )
    shown = client.show(second.model)
    assert shown.modelinfo["gemma2.context_length"] == 2048 and "<start_of_turn>" in shown.template
    assert shown.modelinfo["general.parameter_count"] == tiny.reference("gemma2").num_parameters()
    assert shown.capabilities == ["completion", "tools"] and re.search(r"^top_k +64$", shown.parameters, re.MULTILINE)
    assert client.show(EMBEDDER).capabilities == ["embedding"]
    assert server.http.post("/api/show", json={"name": SECOND}).json()["details"]["family"] == "gemma2"
    assert [one.model for one in client.ps().models] == [f"{FIRST}:latest"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.http.get("/api/version").json()["version"])
    assert server.http.head("/").status_code == 200


def test_ollamas_own_models_run_with_their_modelfiles_and_share_their_memory(
    server, downloaded, ollama_folder, tmp_path
):
    file = tmp_path / "tiny.gguf"
    assert main(["convert", str(downloaded[SECOND]), str(file), "--type", "f32", "--no-check"]) == 0
    add(ollama_folder, "plain:latest", file)
    add(ollama_folder, "mario:latest", file, system=b"be mario", params=b'{"num_predict": 5, "stop": ["!"]}')
    (tmp_path / "foreign").write_bytes(b"not a model")
    add(ollama_folder, "llava:7b", tmp_path / "foreign")
    client, told = client_of(server), [{"role": "system", "content": "be mario"}, *ASK]
    with gemlet.load(file, threads=1, cache=False) as model:
        plain, mario = model.chat(ASK, **GREEDY), model.chat(told, max_tokens=5, **GREEDY)
    assert client.chat("plain", ASK, options=GREEDY).message.content == plain.text
    for reply in (client.chat("mario", ASK, options=GREEDY), client.chat("mario", told, options=GREEDY)):
        assert (reply.message.content, reply.prompt_eval_count) == (mario.text, mario.usage.prompt_tokens)
    longer = client.generate("mario", "hello", options=GREEDY | {"num_predict": 7})
    assert (longer.model, longer.prompt_eval_count, longer.eval_count) == ("mario:latest", mario.usage.prompt_tokens, 7)
    assert re.search(r'^stop +"!"$', client.show("mario").parameters, re.MULTILINE)
    assert {"plain:latest", "mario:latest"} < {one.model for one in client.list().models}
    assert len(client.ps().models) == 2
    with refused(404, "cannot run llava:7b"):
        client.chat("llava:7b", ASK)


def test_keep_alive_loads_keeps_and_unloads(server):
    client = client_of(server)

    def minutes_left():
        models, now = client.ps().models, datetime.now(UTC)
        return {one.name.removesuffix(":latest"): (one.expires_at - now) / timedelta(minutes=1) for one in models}

    assert client.generate(SECOND).done_reason == client.chat(THIRD, keep_alive="2h").done_reason == "load"
    client.chat(THIRD, ASK, options=GREEDY)  # which leaves its time as it is
    left = minutes_left()
    assert 0 < left[SECOND] <= 5 and 110 < left[THIRD] <= 120 and left[FIRST] > 1e6
    client.embed(EMBEDDER, "it", keep_alive=-1)
    assert minutes_left()[EMBEDDER] > 1e6
    assert {client.generate(name, keep_alive=0).done_reason for name in (FIRST, EMBEDDER)} == {"unload"}
    client.embed(EMBEDDER, "it", keep_alive=0)
    assert set(minutes_left()) == {SECOND, THIRD}


def test_pull_and_delete_are_refused_by_default(server, mock_hub, downloaded):
    with refused(403, "--allow-pull"):
        client_of(server).pull("gemma-4-31b")
    with refused(403, "--allow-delete"):
        client_of(server).delete(SECOND)
    assert not mock_hub.requests and hub.on_disk(SECOND)


def test_pull_and_delete_where_they_are_allowed(downloaded, mock_hub):
    with on_demand(downloaded, allow_pull=True, allow_delete=True) as server:
        client = client_of(server)
        with refused(400, ""):
            client.pull(str(downloaded[SECOND]))
        assert not mock_hub.requests
        assert list(client.pull("gemma4:31b", stream=True))[-1].status == client.pull(THIRD).status == "success"
        with pytest.raises(ollama.ResponseError, match="me/nothing"):
            list(client.pull("me/nothing", stream=True))
        assert client.chat("gemma4:31b", ASK, options=GREEDY).message.content == reply_alone(hub.on_disk("gemma-4-31b"))
        assert client.delete("gemma4:31b").status == "success"
        assert not hub.on_disk("gemma-4-31b") and len(client.ps().models) == 1
        for name, status in {"gemma4:31b": 404, "any": 404, str(downloaded[SECOND]): 404, FIRST: 400}.items():
            with refused(status, ""):
                client.delete(name)
    assert all(map(hub.on_disk, downloaded))
