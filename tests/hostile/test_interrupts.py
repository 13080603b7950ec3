"""Ctrl-C ends every command with status 130 and no traceback, and leaves nothing half-written."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import gemlet
from gemlet import hub
from gemlet.engine.cache.disk_format import Folder
from gemlet.tuning import folder
from tests.cli import scripted
from tests.documents.readers.pdfs import pdf
from tests.engine.rig import reconfigure
from tests.hub.conftest import server  # noqa: F401 (a fixture)
from tests.server.serving import KEY, in_process, wait_for

STEP = "gemlet.backends.native.backend:NativeBackend.forward"
RENAME = "os:replace"  # the last thing that a writer does
PAGE = "gemlet.documents.readers.pdf.reader:_read_page"
ADD = "gemlet.documents.retrieval.index:_add"  # within the index's transaction
LONG = "word " * 1000


@pytest.fixture(scope="module")
def talker(tmp_path_factory) -> Path:
    return scripted.write(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def interrupted(tmp_path, gemlet_home):
    """Runs a command line in `tmp_path`, which holds a PDF and a schema, and checks how it ends."""
    (tmp_path / "a.pdf").write_bytes(pdf(*[[(72, 700, f"Rent is due on day {day}.")] for day in range(1, 5)]))
    (tmp_path / "schema.json").write_text(json.dumps({"properties": {"due": {"type": "boolean"}}}))

    def run(moment: str, count: int, *arguments: object, given: str = "") -> None:
        before = set(tmp_path.rglob("*"))
        command = [sys.executable, Path(__file__).with_name("interrupting.py"), moment, count, *arguments]
        done = subprocess.run(map(str, command), input=given, capture_output=True, text=True, cwd=tmp_path, timeout=600)
        assert done.returncode == 130, done.stderr
        assert not any(word in done.stderr for word in ("Traceback", "Error", "Exception", "WENT ON")), done.stderr
        assert set(tmp_path.rglob("*")) == before
        assert not list(gemlet_home.rglob("*.tmp"))

    return run


@pytest.mark.parametrize(
    ("moment", "count", "line"),
    [
        ("import gemlet.cli.terminal", 1, "run Hi"),
        ("import numpy._core._exceptions", 1, "run Hi"),  # by an extension module, which raises ImportError instead
        ("gemlet.backends.native.weights:Weights.matrix", 3, "run Hi"),
        (f"finalizer {STEP}", 2, "run @"),
        (STEP, 2, "chat"),
        (STEP, 2, "bench"),
        (STEP, 2, "ask When? a.pdf"),
        (STEP, 2, "extract --schema schema.json a.pdf -o out.csv"),
        (PAGE, 2, "ask When? a.pdf"),
        ("gemlet.backends.native.weights:Weights.matrix", 3, "serve --port 0"),
    ],
)
def test_commands_that_run_a_model(interrupted, talker, moment, count, line):
    interrupted(moment, count, *line.split(), "-m", talker, "--device", "cpu", given="one\ntwo\n")


@pytest.mark.parametrize(("moment", "line"), [(PAGE, "read a.pdf"), (ADD, "search rent a.pdf")])
def test_reading_and_indexing(interrupted, moment, line):
    interrupted(moment, 1, *line.split())


def test_a_signal_that_comes_as_the_command_ends_changes_nothing():
    """At the second change of handler, which gives the signal back to the system."""
    command = [sys.executable, Path(__file__).with_name("interrupting.py"), "signal:signal", "2", "--help"]
    done = subprocess.run(command, capture_output=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_long_prompt_goes_on_from_where_it_was_stopped(interrupted, talker):
    interrupted(STEP, 5, "run", "-m", talker, "--device", "cpu", "--raw", LONG)
    assert gemlet.load(talker, device="cpu").generate(LONG, max_tokens=1).usage.cached_tokens == 4 * 192


def test_storing_a_prompt_leaves_no_page_without_its_point(interrupted, talker):
    gemlet.load(talker, device="cpu")  # may store that the kernels passed their check
    interrupted(RENAME, 3, "run", "-m", talker, "--device", "cpu", "--raw", LONG[:1000], "--max-tokens", 1)
    assert Folder().size() == 0


@pytest.mark.parametrize(
    ("moment", "count", "line"),
    [
        ("gemlet.conversion.streamer:Streamer.chunks", 3, "convert MODEL out"),
        ("pickle:load", 2, "eval needle -m MODEL -o out.json --plot out.svg"),  # while its worker runs
    ],
)
def test_converting_and_evaluating(interrupted, talker, moment, count, line):
    interrupted(moment, count, *(talker if word == "MODEL" else word for word in line.split()))


def test_training_leaves_a_checkpoint_and_no_adapter(interrupted, talker, gemlet_home):
    step, data = "gemlet.tuning.trainer:Trainer.compute_gradients", Path(__file__).parents[2] / "examples/support.jsonl"
    interrupted(step, 2, "train", data, "-m", talker, "-o", gemlet_home / "out", "--device", "cpu")
    assert {file.name for file in (gemlet_home / "out").iterdir()} == {folder.STATE, folder.PLOT}


def test_building_a_shortlist(interrupted, gemma_270m, gemlet_home):
    interrupted(STEP, 2, "pull", gemma_270m)
    assert not list(gemlet_home.glob("shortlists/*"))


def test_a_download_is_no_model_until_it_is_resumed(interrupted, server, talker):  # noqa: F811
    files = server.repositories["some/model"] = {file.name: file.read_bytes() for file in talker.iterdir()}
    server.most_per_reply = 40_000
    interrupted("gemlet.hub.remote:Repository.stream", 3, "pull", "some/model")
    assert hub.stored_models() == [] and server.sent == 80_000
    assert (hub.resolve("some/model") / "model.safetensors").read_bytes() == files["model.safetensors"]
    assert server.sent == len(files["model.safetensors"])


def test_a_server_with_a_stream_open_and_a_request_half_sent(talker):
    with in_process(talker, "--device", "cpu") as served:
        stream = served.openai.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "@"}], stream=True
        )
        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as slow:
            head = f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: 99\r\n\r\n"
            slow.sendall(head.encode())
            wait_for(lambda: served.metric("gemlet_requests_running"))
            served.process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            assert served.process.wait(300) == 130
        _, *requests = served.log().splitlines()
        assert all(re.search(r"(GET|POST) /\S* \d{3} cause=", line) for line in requests), served.log()


def test_a_long_native_step_is_abandoned_and_can_be_repeated(gemma_270m):
    model, ids = gemlet.load(gemma_270m, threads=1, device="cpu", cache=False), list(range(1000, 2024))
    reconfigure(model.engine, step_rows=len(ids))
    steps = []

    def on_signal(number, frame):
        """Handlers run once when a native call returns, so a second in one place comes from inside it."""
        steps.append((frame.f_code.co_name, frame.f_lasti))
        if steps[-2:] == [("forward", frame.f_lasti)] * 2:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    stream = model.generate_stream(ids, max_tokens=1, logprobs=2, temperature=0)
    former = signal.signal(signal.SIGVTALRM, on_signal)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, former)
    assert next(stream).logprobs == model.generate(ids, max_tokens=1, logprobs=2, temperature=0).logprobs
