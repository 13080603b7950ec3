"""A file that takes for ever to parse holds up nothing else."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

import gemlet
from gemlet.server import files, listener
from tests.cli import scripted
from tests.documents.mishaps import behave
from tests.documents.test_parse_pool import has_ended
from tests.server.serving import in_thread, wait_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gemlet.load(scripted.write(tmp_path_factory.mktemp("talker")), device="cpu", threads=1)


@pytest.fixture
def stalling(monkeypatch, tmp_path):
    """Gives a request for a route, and a function that waits for the process id of the worker that has its file."""
    monkeypatch.setattr(files, "read_bytes", behave)

    def request(route: str, name: str = "a"):
        data, note = base64.b64encode(b"stall").decode(), tmp_path / f"{name}.pid"
        body = {"filename": str(tmp_path / name), "file_data": data}
        if route == "/v1/chat/completions":
            body = {"messages": [{"role": "user", "content": [{"type": "file", "file": body}]}]}
        elif route != "/documents":
            part = {"type": "document", "title": body["filename"], "source": {"type": "base64", "data": data}}
            body = {"messages": [{"role": "user", "content": [part]}]}
        return body, lambda: int(wait_for(lambda: note.exists() and note.read_text()))

    return request


@pytest.mark.parametrize("route", ["/documents", "/v1/chat/completions", "/v1/messages/count_tokens"])
def test_a_client_that_leaves_ends_its_worker(model, stalling, route):
    body, worker = stalling(route)
    with in_thread(model) as served:
        with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as client:
            text = json.dumps(body)
            client.sendall(f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n".encode())
            client.sendall(text.encode())
            pid = worker()
        wait_for(lambda: has_ended(pid))


def test_uploads_neither_hold_up_a_completion_nor_keep_the_server_from_stopping(model, stalling, monkeypatch):
    monkeypatch.setattr(listener, "GRACE_SECONDS", 0.5)
    uploads = [stalling("/documents", str(n)) for n in range(6)]
    with ThreadPoolExecutor(6) as clients, in_thread(model) as served:
        answers = [clients.submit(served.http.post, "/documents", json=body) for body, _ in uploads]
        pids = [worker() for _, worker in uploads]
        assert served.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200
        crashed = served.http.post("/documents", json={"file_data": base64.b64encode(b"crash").decode()})
        assert crashed.status_code == 400 and "crashed" in crashed.text
    assert [answer.result().status_code for answer in answers] == [503] * 6
    wait_for(lambda: all(map(has_ended, pids)))
