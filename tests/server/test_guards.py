"""Guards, limits, slow prompts and malformed requests, on a tiny model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import hypothesis
import pytest
import schemathesis

from gemlet.formats import open_checkpoint
from gemlet.server.protocols.completions import _CompletionWriter
from gemlet.tokenizer import load_tokenizer
from tests.api.scripted import Scripted
from tests.server.serving import KEY, in_thread, wait_for

CHAT = "/v1/chat/completions"
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def model(tiny, smollm):
    scripted = Scripted(tiny, "gemma3", load_tokenizer(open_checkpoint(smollm)))
    del scripted.model.engine.backend.logits  # its own random weights speak
    return scripted.model


@pytest.fixture(scope="module")
def server(model):
    limits = {"most_body_bytes": 9999, "most_images": 1, "most_requests": 2, "keep_alive_seconds": 0.01}
    with in_thread(model, keys=[KEY], hosts=["box"], origins=["http://app.test"], **limits) as served:
        yield served


def saying(*parts):
    return json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "box:80"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"host": "other.test"}, 403),
        ({"host": "host.docker.internal.test"}, 403),
        ({"origin": "http://host.docker.internal:3000"}, 403),
        ({"origin": "http://app.test"}, 200),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": "", "authorization": f"bearer {KEY}"}, 200),
    ],
)
def test_who_is_let_in(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_only_the_page_and_health_need_no_key(server):
    answers = [server.http.get(path, headers={"x-api-key": ""}) for path in ("/", "/health", "/page/x", "/metrics")]
    assert [answer.status_code for answer in answers] == [200, 200, 404, 401]
    assert "default-src 'self'" in answers[0].headers["content-security-policy"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (" " * 10000, 413, "9,999 bytes"),
        ([b" " * 6000] * 2, 413, "9,999 bytes"),
        ("[" * 65, 413, "nested"),
        (saying({"type": "text", "text": '\\"' + "[" * 99}), 200, "choices"),
        (saying(PICTURE, PICTURE), 413, "2 images"),
        (saying({"type": "image", "image": "picture.png"}), 400, "data: URLs"),
        (saying({"type": "text", "text": 1}), 400, "string"),
        ("{", 400, "JSON object"),
        ('{"messages": [{"role": "king"}]}', 400, "messages.0.role"),
    ],
    ids=range(9),
)
def test_limits_and_bad_requests(server, body, status, words):
    answer = server.http.post(CHAT, content=body)
    assert (answer.status_code, words in answer.text) == (status, True)


def test_a_slow_prompt_gets_keep_alives_holds_its_place_and_resumes_after_a_disconnect(server, model, monkeypatch):
    engine, steps, go_on = model.engine, [], threading.Event()
    forward = engine.backend.forward

    def held(batch):
        steps.append(len(batch.tokens))
        assert len(steps) < 2 or go_on.wait(60)
        return forward(batch)

    monkeypatch.setattr(engine.backend, "forward", held)
    monkeypatch.setattr(engine, "config", replace(engine.config, step_rows=32))
    body = {"prompt": list(range(100, 300)), "max_tokens": 1}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as answer:
        lines = answer.iter_lines()
        assert next(lines) == ": keep-alive"
        wait_for(lambda: len(steps) == 2)
        assert server.http.post("/v1/completions", json=body | {"n": 2}).status_code == 429
    wait_for(lambda: engine._jobs[0].cancelled)
    go_on.set()
    server.wait_until_idle()
    assert (
        server.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    )
    assert server.metric("gemlet_replies_total", reason="cancelled") == 1


def test_prompts_being_scored_do_not_hold_up_other_requests(model, monkeypatch):
    go_on, many = threading.Event(), 32  # asyncio never has more threads
    monkeypatch.setattr(type(model), "prompt_logprobs", lambda *given: [] if go_on.wait(120) else None)
    waiting, prepare = [], _CompletionWriter.prepare
    monkeypatch.setattr(_CompletionWriter, "prepare", lambda *given: waiting.append(1) or prepare(*given))
    body = {"prompt": [7], "max_tokens": 1}
    scored = body | {"echo": True, "logprobs": 0}
    with in_thread(model) as served, ThreadPoolExecutor(many) as pool:
        try:
            answers = [pool.submit(served.http.post, "/v1/completions", json=scored) for _ in range(many)]
            wait_for(lambda: len(waiting) == many)
            assert served.http.post("/v1/completions", json=body, timeout=60).status_code == 200
        finally:
            go_on.set()
        assert {answer.result().status_code for answer in answers} == {200}


def test_a_short_prompt_passes_a_long_one(server, model, monkeypatch):
    monkeypatch.setattr(model.engine, "config", replace(model.engine.config, step_rows=16))
    with model.generate_stream(list(range(400, 600)), max_tokens=1) as long:
        assert len(model.generate([7, 8, 9], max_tokens=3, ignore_eos=True).token_ids) == 3
        assert not long.reply.token_ids
        assert long._job.sequence.computed <= 2 * 16 + 2 * 4  # whole steps, and then a quarter beside the reply


def test_schemathesis_finds_no_server_error(model, monkeypatch):
    monkeypatch.setattr(model.engine, "config", replace(model.engine.config, context=64))
    with in_thread(model) as served:
        for result in schemathesis.openapi.from_url(f"{served.url}/openapi.json").get_all_operations():

            @hypothesis.settings(
                max_examples=8,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[hypothesis.Phase.generate],
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(result.ok().as_strategy())
            def answers(case):
                assert case.call().status_code < 500

            answers()
