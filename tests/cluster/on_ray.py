"""One cluster, started by `gemlet serve --replicas 2` and joined by other commands. The tests run in order.

test_cluster.py runs this file in a network namespace, with the paths of a tiny model and an adapter.
"""

import base64
import ipaddress
import json
import os
import random
import re
import secrets
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import grpc
import openai
import psutil
import pytest

import gemlet
from tests.cluster.sealing import raise_loopback
from tests.server.serving import in_process, wait_for

raise_loopback()
MODEL, ADAPTER = os.environ["TEST_MODEL"], os.environ["TEST_ADAPTER"]
ASK = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
ENDLESS = {"model": "any", "messages": ASK, "max_tokens": 100_000, "extra_body": {"ignore_eos": True, "seed": 1}}
ORIGIN = "https://app.example"
TOKEN = secrets.token_hex(16)
COMMON = "--replicas", 2, "--no-cache", "--exact-head"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--api-key", "second-key", "--adapter", ADAPTER, "--allow-origin", ORIGIN, "--max-body", "1M"
    (library := tmp_path_factory.mktemp("files") / "fees").mkdir()
    (library / "fee.txt").write_text("The fee is 5 dollars.")
    other = shutil.copytree(MODEL, library.with_name("other"))
    options += "--documents", library, "-m", os.path.relpath(other), "--embedder", "none"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        with in_process(os.path.relpath(MODEL), *COMMON, *options) as served:
            yield served


@pytest.fixture
def address(server, monkeypatch):
    """Of the server's cluster, with all that a command needs to join it."""
    for name, value in {"AUTH_MODE": "token", "AUTH_TOKEN": TOKEN, "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(f"RAY_{name}", value)
    (head,) = started(server.process, "gcs_server")
    return f"127.0.0.1:{listening(head)[0].port}"


def started(parent, title=""):
    found = []
    for process in psutil.Process(parent.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if (words := process.cmdline()) and title in words[0]:
                found.append(process)
    return found


def listening(process):
    with suppress(psutil.NoSuchProcess):  # Ray ends idle workers when it likes
        return [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    return []


def words_of(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from process.cmdline()


def replica(server, number):
    (process,) = started(server.process, f"-{number}:Replica")
    return process


def busy(server):
    """The replicas that are writing a reply."""
    return [number for number in (0, 1) if server.metric("gemlet_requests_running", replica=str(number))]


def have_both_replied(server):
    """To be waited for, like all of a replica's metrics: one that is slow to give them is left out."""
    return all(server.metric("gemlet_replies_total", replica=number) for number in "01")


def prose(seed, words):
    return " ".join(random.Random(seed).choices(["red", "fox", "sea", "old", "law", "tea", "map", "sun"], k=words))


def cached(client, text, question):
    messages = [{"role": "user", "content": f"{text}\n{question}"}]
    usage = client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY).usage
    return usage.prompt_tokens_details.cached_tokens


def hits(server):
    """Of second questions about three texts: in this order, taking turns sends each to the other replica."""
    texts = [prose(seed, 600) for seed in range(3)]
    assert all(cached(server.openai, text, "Who?") < 64 for text in texts)
    return sum(cached(server.openai, text, "When?") >= 600 for text in texts)


def command(*words):
    return [sys.executable, "-m", "gemlet", *map(str, words)]


def test_both_sdks_stream_what_python_gives(server):
    plain, tuned = (
        gemlet.load(MODEL, threads=1, adapter=adapter, cache=False).chat(ASK, temperature=0, max_tokens=12).text
        for adapter in (None, ADAPTER)
    )
    assert plain != tuned
    for name, expected in [("any", plain), ("tuned", tuned)]:
        request = GREEDY | {"model": name, "messages": ASK, "max_tokens": 12}
        chunks = server.openai.chat.completions.create(stream=True, **request)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with server.anthropic.messages.stream(**request) as stream:
            assert "".join(stream.text_stream) == expected
    assert server.openai.responses.create(input=ASK, max_output_tokens=12, **GREEDY).output_text == plain
    wait_for(lambda: have_both_replied(server))
    wait_for(lambda: server.metric("gemlet_http_requests_total", route="/v1/messages", status="200") == 2)


def test_the_guards_the_page_and_errors_are_the_same(server):
    refused = [{"x-api-key": "wrong"}, {"host": "other.example"}, {"origin": "https://other.example"}]
    assert [server.http.get("/v1/models", headers=one).status_code for one in refused] == [401, 403, 403]
    allowed = server.http.get("/v1/models", headers={"origin": ORIGIN})
    assert (allowed.status_code, allowed.headers.get_list("access-control-allow-origin")) == (200, [ORIGIN])
    bodies = [b" " * (2 << 20), b"[" * 100, b"{", b"[]", b'{"model": [], "messages": 1}', b"\xff"]
    answers = [server.http.post("/v1/chat/completions", content=body) for body in bodies]
    assert [answer.status_code for answer in answers] == [413, 413, 400, 400, 400, 400]
    assert "<html" in server.http.get("/", headers={"x-api-key": ""}).text
    assert server.http.head("/").status_code == 200
    assert "/v1/messages" in server.http.get("/openapi.json").json()["paths"]
    assert "missing /v1" in server.http.post("/chat/completions").text
    assert server.http.get("/v1/messages").status_code == 405


def test_ray_is_closed_to_the_network_and_has_no_dashboard(server):
    processes = [psutil.Process(server.process.pid), *started(server.process)]
    assert not any(word.endswith("dashboard/dashboard.py") for word in words_of(processes))
    places = [place for process in processes for place in listening(process)]
    open_ports = [one.port for one in places if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback]
    assert len(places) > len(open_ports) and len(open_ports) <= 2  # Serve's own, one in each replica
    for port in open_ports:
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_prefix_goes_to_its_replica_and_keys_share_none(server):
    assert hits(server) == 3
    other = server.openai.with_options(api_key="second-key")
    assert [cached(other, prose(seed, 600), "Who?") < 64 for seed in range(3)] == [True] * 3


def test_each_replica_has_every_model_and_library_and_a_request_is_logged_once(server):
    body = {"model": "other", "messages": ASK, "options": {"num_predict": 2}}
    for _ in range(2):
        last = json.loads(server.http.post("/api/chat", json=body).text.splitlines()[-1])
        assert (last["model"], last["eval_count"]) == ("other:latest", 2)
        question = {"library": "fees", "question": "What fee?", "max_tokens": 2}
        assert '"result"' in server.http.post("/documents/ask", json=question).text
    assert "`gemlet pull" in server.http.post("/api/chat", json=body | {"model": "gemma4:31b"}).json()["error"]
    assert server.http.post("/api/chat", json=body, headers={"x-api-key": "wrong"}).status_code == 401
    upload = server.http.post("/documents", json={"file_data": base64.b64encode(b"Mine.").decode(), "filename": "a"})
    assert "Mine." in server.http.post("/documents/text", json={"document": upload.json()["id"]}).text
    assert "5 dollars" in server.http.post("/documents/text", json={"library": "fees", "file": "fees/fee.txt"}).text
    wait_for(lambda: sorted(re.findall(r"POST /api/chat (\d+)", server.log())) == ["200", "200", "401", "404"])


def test_a_client_that_leaves_ends_its_work(server):
    with server.openai.chat.completions.create(stream=True, **ENDLESS):
        wait_for(lambda: busy(server))
    assert wait_for(lambda: server.metric("gemlet_replies_total", reason="cancelled")) == 1
    wait_for(lambda: not busy(server))


def test_another_server_joins_without_routing_and_leaves_nothing(server, address):
    before = set(started(server.process, "ray::Serve"))
    with in_process(MODEL, *COMMON, "--ray-address", address, "--no-prefix-routing", "--quiet") as joined:
        assert len(started(server.process, "ServeReplica")) == 4
        assert hits(joined) == 0
        joined.process.send_signal(signal.SIGINT)
        assert joined.process.wait() == 130
        assert len(joined.log().splitlines()) == 2, joined.log()
    wait_for(lambda: set(started(server.process, "ray::Serve")) == before)


@contextmanager
def second_node(address, hidden):
    """As another machine would be: with a name, a GEMLET_HOME and a folder `hidden` of its own. Yields its process."""
    apart = 'hostname second && mount -t tmpfs none "$GEMLET_HOME" && mount -t tmpfs none "$0" && exec "$@"'
    start = sys.executable, Path(__file__).with_name("node.py"), address
    with psutil.Popen(
        ["unshare", "--mount", "--uts", "sh", "-c", apart, hidden, *start], stdout=subprocess.PIPE
    ) as node:
        try:
            assert node.stdout.readline() == b"ready\n"
            yield node
        finally:
            switch_off(node)


def switch_off(node):
    for process in [node, *node.children(recursive=True)] if is_alive(node) else []:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_replicas_spread_over_two_nodes_and_outlive_one(server, address, tmp_path):
    spread = *COMMON, "--ray-address", address, "--threads", 2
    hidden = shutil.copytree(MODEL, tmp_path / "first" / "model")
    with second_node(address, hidden.parent) as node:
        refused = subprocess.run(command("serve", "--port", 0, "-m", hidden, *spread), capture_output=True, text=True)
        assert refused.returncode == 1 and f"The node second has no {hidden}" in refused.stderr, refused.stderr
        with in_process(MODEL, *spread) as joined:
            assert len(started(node, "ServeReplica")) == 1
            assert hits(joined) == 3
            wait_for(lambda: have_both_replied(joined))
            switch_off(node)
            for _ in range(2):
                assert joined.openai.chat.completions.create(messages=ASK, max_tokens=2, **GREEDY).choices
            wait_for(lambda: joined.metric("gemlet_replica_up") == 1)


@contextmanager
def held_at_work(line, output):
    """Yields an `extract` that has made a record and has taken a file that it had not done earlier, and its stderr.

    It announces each file before it reads it. With long paths a small pipe holds only a few such lines, so it cannot
    finish, however late the test acts.
    """
    with (
        output.open("w") as out,
        subprocess.Popen(line, stdout=out, stderr=subprocess.PIPE, text=True, pipesize=4096) as process,
    ):
        said = ""
        while len(re.findall(r"\d/41\] .*\.txt\n", said)) < 3:  # one more than it works on at a time
            said += (more := process.stderr.readline())
            assert more, said
        yield process, said


def test_extract_gives_the_same_records_after_a_killed_worker_and_an_interruption(server, address, tmp_path):
    (folder := tmp_path.joinpath(*["in" * 100] * 4)).mkdir(parents=True)
    for number in range(40):
        (folder / f"{number:02}.txt").write_text(f"The fee is {number}. {prose(number, 20 + 300 * (number % 3))}.")
    (folder / "05.pdf").write_bytes(b"%PDF-1.7\n\0")
    (schema := tmp_path / "schema.json").write_text(json.dumps({"properties": {"fee": {"x-verbatim": True}}}))
    alone = command("extract", "--schema", schema, folder, "-m", MODEL, "--max-tokens", 8, "--exact-head")
    spread = [*alone, "--replicas", "2", "--ray-address", address]
    expected = subprocess.run(alone, capture_output=True, text=True, env=os.environ | {"GEMLET_CACHE": "memory"})
    assert len(expected.stdout.splitlines()) == 40

    with held_at_work(spread, out := tmp_path / "out.jsonl") as (first, err):
        first.terminate()
        assert "Traceback" not in err + first.stderr.read() and first.wait() == 143
    wait_for(lambda: not started(server.process, "ray::_Worker"))
    with held_at_work(spread, out) as (second, err):
        started(server.process, "ray::_Worker")[0].kill()
        err += second.stderr.read()
    assert out.read_text().splitlines() == expected.stdout.splitlines() and second.returncode == 1
    assert ".txt (done earlier)" in err and "another takes its place" in err and "1 of 41 files" in err
    assert subprocess.run(alone, capture_output=True, text=True).stderr.count("(done earlier)") == 40


def test_service_and_uploads_outlive_a_replica(server):
    data = base64.b64encode(b"The fee is 5 dollars.").decode()
    uploads = [server.http.post("/documents", json={"file_data": data, "filename": name}) for name in "ab"]
    question = {"documents": [one.json()["id"] for one in uploads], "question": "What fee?", "max_tokens": 2}
    assert server.http.post("/documents/ask", json=question, headers={"x-api-key": "second-key"}).status_code == 404
    with server.anthropic.messages.stream(**ENDLESS) as stream:
        (number,) = wait_for(lambda: busy(server))
        replica(server, number).kill()
        with pytest.raises(anthropic.APIStatusError, match="replica that was answering has ended"):
            list(stream)
    for _ in range(2):
        assert server.openai.chat.completions.create(messages=ASK, max_tokens=2, **GREEDY).choices
        assert '"result"' in server.http.post("/documents/ask", json=question).text
    assert server.http.get("/health").status_code == 200
    wait_for(lambda: server.metric("gemlet_replica_up") == 2 and f"Replica {number} is back" in server.log())


def test_a_reply_that_is_not_streamed_is_made_again(server):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.openai.chat.completions.create, **ENDLESS | {"max_tokens": 3000})
        (number,) = wait_for(lambda: busy(server))
        replica(server, number).kill()
        assert reply.result().usage.completion_tokens == 3000
    wait_for(lambda: server.log().count("has ended") == 2)


def test_sigterm_ends_streams_and_every_process(server):
    processes = started(server.process)
    (folder,) = {word for word in words_of(processes) if word.startswith("--temp_dir=")}
    stream = server.openai.chat.completions.create(stream=True, **ENDLESS)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)
    assert server.process.wait() == 0
    wait_for(lambda: not any(map(is_alive, processes)))
    assert not Path(folder.partition("=")[2]).exists()
    assert not any(word in server.log() for word in ("France", "first-key", TOKEN, "Traceback")), server.log()


@pytest.mark.parametrize(
    ("name", "title"), [("serve", "gcs_server"), ("serve", "ray::Serve"), ("extract", "ray::_Work")]
)
def test_ctrl_c_while_a_cluster_starts_leaves_nothing(name, title, tmp_path):
    """As from a terminal, the signal goes to the whole process group."""
    (schema := tmp_path / "schema.json").write_text(json.dumps({"properties": {"fee": {"type": "string"}}}))
    (many := tmp_path / ("in" * 100)).mkdir()
    for number in range(40):  # more than can be announced before stderr is read, so that `extract` cannot finish first
        (many / f"{number}.txt").write_text(prose(0, 2000))
    own = {"serve": ["--port", 0], "extract": ["--schema", schema, many, "-o", tmp_path / "out.csv"]}
    line = command(name, *own[name], "-m", MODEL, *COMMON)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, start_new_session=True, pipesize=4096) as process:
        wait_for(lambda: started(process, title))
        processes = started(process)
        (head,) = started(process, "gcs_server")
        folder = Path(re.search(r"/tmp/gemlet-\w+", " ".join(head.cmdline()))[0])
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in said and "Error" not in said, said
    wait_for(lambda: not any(map(is_alive, processes)))
    assert not folder.exists() and len(list(tmp_path.iterdir())) == 2


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
