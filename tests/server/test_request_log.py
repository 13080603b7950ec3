"""One line for each request, and nothing in it that a client wrote."""

import base64
import logging
import re
import threading

import pytest

from tests.api.test_raw_prompts import coder
from tests.server.serving import KEY, in_thread, wait_for

__all__ = ["coder"]

SECRET = "secret"
CHAT = "/v1/chat/completions"
SAYING = {"messages": [{"role": "user", "content": SECRET}], "model": SECRET}


@pytest.fixture(scope="module")
def server(coder):
    with in_thread(coder.model, keys=[KEY], origins=["http://app.test"], most_body_bytes=20_000) as served:
        yield served


@pytest.fixture
def line(caplog):
    """Gives the only line since the last time, without its seconds."""
    caplog.set_level(logging.INFO, "gemlet.server")

    def take():
        (record,) = wait_for(lambda: [one for one in caplog.records if one.name == "gemlet.server"])
        caplog.clear()
        text, seconds = record.getMessage().split(" seconds=")
        assert float(seconds) >= 0 and SECRET not in text.lower() and KEY not in text
        return text

    return take


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_its_model_tokens_and_cache_hits(server, coder, line, stream):
    body = {"model": SECRET, "prompt": f"{stream}{SECRET}" * 9, "max_tokens": 3}
    coder.says(coder.tokenizer.encode("ab"), "<eos>", coder.tokenizer.encode("abc"))
    read, head = len(coder.model.prompt_ids(body["prompt"])), "POST /v1/completions 200"
    server.http.post("/v1/completions", json=body | {"stream": stream})
    model = f"model={server.service.settings.name}"  # as /v1/models lists it
    assert line() == f"{head} cause=stop {model} prompt_tokens={read} cached_tokens=0 completion_tokens=2"
    cached = server.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert line() == f"{head} cause=length {model} prompt_tokens={read} cached_tokens={cached} completion_tokens=3"
    assert cached


@pytest.mark.parametrize(
    ("method", "path", "more", "expected"),
    [
        ("GET", f"/health?q={SECRET}", {}, "GET /health 200 cause=ok"),
        ("GET", f"/v1/models/{SECRET}", {}, r"GET /v1/models/\{name:path\} 200 cause=ok"),
        ("GET", f"/{SECRET}", {}, "GET other 404 cause=not_found"),
        ("PROPFIND", "/health", {}, "OTHER /health 405 cause=method_not_allowed"),
        ("DELETE", f"/documents/{SECRET}", {}, r"DELETE /documents/\{\w+\} 404 cause=document_not_found.*"),
        ("POST", CHAT, {"headers": {"x-api-key": SECRET}}, f"POST {CHAT} 401 cause=invalid_api_key"),
        ("POST", "/api/chat", {"headers": {"x-api-key": SECRET}}, "POST /api/chat 401 cause=invalid_api_key"),
        ("POST", CHAT, {"headers": {"host": SECRET}}, f"POST {CHAT} 403 cause=host_not_allowed"),
        ("POST", CHAT, {"headers": {"origin": f"http://{SECRET}"}}, f"POST {CHAT} 403 cause=origin_not_allowed"),
        (
            "OPTIONS",
            CHAT,
            {"headers": {"origin": f"http://{SECRET}", "access-control-request-method": "POST"}},
            f"OPTIONS {CHAT} 400 cause=bad_request",
        ),
        ("POST", CHAT, {"content": SECRET * 4000}, f"POST {CHAT} 413 cause=body_too_large"),
        (
            "POST",
            CHAT,
            {"json": SAYING | {"logit_bias": {SECRET: 1}}},
            f"POST {CHAT} 400 cause=bad_request field=logit_bias",
        ),
        (
            "POST",
            "/infill",
            {"json": {"input_prefix": "", "input_suffix": "", "grammar": f"root ::= {SECRET}"}},
            r"POST /infill 400 cause=bad_request model=\S+ at=grammar.gbnf.gbnf_rule",
        ),
        (
            "POST",
            "/v1/responses",
            {"json": {"input": SECRET * 3000, "stream": True, "tools": [{"type": SECRET}]}},
            r"POST /v1/responses 200 cause=context_length_exceeded model=\S+ skipped_tools=1",
        ),
    ],
    ids=range(14),
)
def test_every_request_has_a_line_with_its_cause(server, line, method, path, more, expected):
    server.http.request(method, path, **more)
    assert re.fullmatch(expected, text := line()), text


def test_a_client_that_leaves(server, coder, line, monkeypatch):
    go_on, forward = threading.Event(), coder.model.engine.backend.forward
    monkeypatch.setattr(coder.model.engine.backend, "forward", lambda batch: go_on.wait(60) and forward(batch))
    coder.says(coder.tokenizer.encode("abc"))
    try:
        with server.http.stream("POST", "/v1/completions", json={"prompt": SECRET, "stream": True}):
            pass
        assert line().startswith("POST /v1/completions 200 cause=client_left")
    finally:
        go_on.set()
    server.wait_until_idle()


def test_work_on_documents_has_its_tokens(server, coder, line):
    upload = {"filename": f"{SECRET}.txt", "file_data": base64.b64encode(f"A {SECRET}.".encode()).decode()}
    held = server.http.post("/documents", json=upload).json()["id"]
    assert line() == "POST /documents 200 cause=ok"
    coder.says(coder.tokenizer.encode("a" * 9))
    assert "[DONE]" in server.http.post("/documents/read", json={"documents": [held]}).text
    assert re.fullmatch(r"POST /documents/read 200 cause=ok model=\S+ prompt_tokens=[1-9]\d* .*", text := line()), text
