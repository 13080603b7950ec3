"""The official SDKs against one server process with real weights."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

import gemlet
from gemlet.cli import main
from tests.server.serving import in_process

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(smollm):
    with in_process(smollm, "--api-key", "second-key", "--threads", 1, "--context", 4096, "--name", "smol") as served:
        yield served


@pytest.fixture(scope="module")
def local(smollm):
    return gemlet.load(smollm, threads=1, device="cpu", cache=False)


def test_every_protocol_gives_the_reply_that_python_does(server, local):
    expected = local.chat(ASK, temperature=0, max_tokens=12)
    assert "Paris" in expected.text
    chat = server.openai.chat.completions.create(messages=ASK, max_tokens=12, **GREEDY)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)
    usage = {"include_usage": True}
    *chunks, last = server.openai.chat.completions.create(
        messages=ASK, max_tokens=12, stream=True, stream_options=usage, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert last.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1
    assert last.timings["first_token_seconds"] > 0
    assert server.openai.responses.create(input=QUESTION, max_output_tokens=12, **GREEDY).output_text == expected.text
    assert server.anthropic.messages.create(messages=ASK, max_tokens=12, **GREEDY).content[0].text == expected.text
    counted = server.anthropic.messages.count_tokens(model="any", messages=ASK)
    assert counted.input_tokens == expected.usage.prompt_tokens


def test_echo_scores_the_prompt_as_the_logits_do(server, local):
    ids = server.http.post("/tokenize", json={"prompt": QUESTION}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == QUESTION
    first, second = server.openai.post(
        "/completions", cast_to=object, body={"prompt": [ids, ids[:3]], "echo": True, "logprobs": 1, "max_tokens": 1}
    )["choices"]
    logits = local.logits(ids).astype(np.float64)
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(len(ids) - 1), ids[1:]]
    assert first["text"].startswith(QUESTION) and first["logprobs"]["token_logprobs"][0] is None
    np.testing.assert_allclose(first["logprobs"]["token_logprobs"][1:-1], expected, atol=1e-4)
    assert second["logprobs"]["text_offset"] == [0, 4, 7, 11]


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions
def test_greedy_replies_in_a_batch_equal_those_alone(server, local):
    def complete(prompt):
        return server.openai.completions.create(prompt=prompt, max_tokens=6, **GREEDY).choices[0].text

    prompts = ["Once upon", "def main(", "The sea " * 40, "北京是", "1, 2, 3,"]
    with ThreadPoolExecutor(5) as pool:
        together = list(pool.map(complete, prompts))
    assert together == [local.generate(prompt, max_tokens=6, temperature=0).text for prompt in prompts]


def test_a_schema_and_a_stop_string(server):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["Paris", "Rome"]}}}
    chat = server.openai.chat.completions.create(messages=ASK, response_format=form, **GREEDY)
    assert json.loads(chat.choices[0].message.content) in ("Paris", "Rome")
    message = server.anthropic.messages.create(messages=ASK, max_tokens=20, stop_sequences=["Paris"], **GREEDY)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")


def test_a_changing_billing_line_is_cached_past_but_another_key_shares_nothing(server):
    def usage(stamp, key):
        texts = [f"x-anthropic-billing-header: cch={stamp};", "Bees must be answered briefly and with great care."]
        system, client = [{"type": "text", "text": text} for text in texts], server.anthropic.with_options(api_key=key)
        used = client.messages.create(system=system, messages=ASK, max_tokens=1, **GREEDY).usage
        return used.input_tokens, used.cache_read_input_tokens

    total = sum(usage("1", "first-key"))
    assert usage("2a3b4c", "first-key") == (1, total - 1)
    assert usage("1", "second-key") == (total, 0)


def test_models_and_errors_have_each_protocols_shape(server):
    assert [m.id for m in server.openai.models.list()] == [m.id for m in server.anthropic.models.list()] == ["smol"]
    long = [{"role": "user", "content": "word " * 5000}]
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.chat.completions.create(messages=long, stream=True, **GREEDY)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic.messages.create(messages=long, max_tokens=1, **GREEDY)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="wrong").messages.create(messages=ASK, max_tokens=1, **GREEDY)
    with pytest.raises(anthropic.NotFoundError, match="/v1 twice"):
        server.anthropic.with_options(base_url=f"{server.url}/v1").messages.create(messages=ASK, max_tokens=1, **GREEDY)
    with pytest.raises(openai.NotFoundError, match="missing /v1"):
        server.openai.with_options(base_url=server.url).chat.completions.create(messages=ASK, **GREEDY)


def test_sigterm_ends_a_stream_with_an_error_and_logs_hold_no_prompt(server):
    """Last, since it stops the server."""
    stream = server.openai.chat.completions.create(
        model="any", messages=ASK, max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    )
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)
    assert server.process.wait() == 0
    assert not any(word in server.log() for word in ("France", "first-key", "Traceback"))


def test_an_address_beyond_loopback_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("GEMLET_API_KEY", raising=False)
    assert main(["serve", "--host", "0.0.0.0", "--port", "0", "-m", "./absent"]) == 1
    assert "--api-key" in capsys.readouterr().err
