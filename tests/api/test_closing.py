"""A closed model ends its streams, refuses further work, and holds no memory whoever still refers to it."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import gemlet
from gemlet.api.loader import LoadOptions, load_each
from gemlet.engine.branches import Branch
from tests.api.adapters.making import random_adapter
from tests.engine.rig import tokens
from tests.media.conftest import seeing  # noqa: F401 (a fixture)
from tests.media.models import GEMMA3, part, picture

ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture
def model(tiny):
    return gemlet.load(tiny.folder("gemma3"), 1, "cpu")


def test_open_streams_end_with_an_error_and_keep_what_they_had(model):
    finished = model.generate_stream(tokens(5), max_tokens=2, **ENDLESS)
    started = model.scoped(tenant="a").generate_stream(tokens(5), **ENDLESS)
    read = [next(started).token_ids[0] for _ in range(3)]
    waiting = model.generate_stream(tokens(9))
    with model as same:
        assert same is model and not model.closed
    for stream in (started, waiting):
        with pytest.raises(gemlet.ClosedError, match="closed before the reply ended"):
            list(stream)
        stream.close()
    assert (started.reply.token_ids[:3], started.reply.finish_reason) == (read, "cancelled")
    assert (len(list(finished)), finished.reply.finish_reason) == (2, "length")


def test_every_use_afterwards_is_refused(model):
    copy, scores = model.scoped(tenant="a"), model.engine.scores(tokens(500), 0)
    next(scores)
    model.close()
    model.close()
    for use in (
        lambda: copy.generate([1]),
        lambda: copy.chat([{"role": "user", "content": "a"}]),
        lambda: copy.tokenize("a"),
        lambda: copy.logits([1]),
        lambda: copy.surprise([1], [2]),
        lambda: list(copy.branch_logits([1], [Branch([2])])),
        lambda: list(scores),
        lambda: copy.engine.run_until(lambda: False),
    ):
        with pytest.raises(gemlet.ClosedError, match="has been closed"):
            use()
    assert copy.closed and (repr(copy), copy.context) == ("<gemlet.Model gemma3: closed>", 2048)


def test_what_an_open_stream_has_read_is_on_disk_afterwards(tiny, model):
    stream = model.generate_stream(tokens(600), **ENDLESS)
    next(stream)
    model.close()
    assert gemlet.load(tiny.folder("gemma3"), 1, "cpu").generate(tokens(600), max_tokens=1).usage.cached_tokens == 599


def test_threads_that_are_using_it_get_the_error(model):
    started = threading.Semaphore(0)

    def talk(seed):
        stream = model.generate_stream(tokens(5, seed), **ENDLESS)
        next(stream)
        started.release()
        list(stream)
        while True:
            model.generate(tokens(5), **ENDLESS)

    def score():
        started.release()
        while True:
            model.logits(tokens(300))

    with ThreadPoolExecutor(6) as pool:
        users = [pool.submit(talk, seed) for seed in range(3)] + [pool.submit(score)]
        assert all(started.acquire(timeout=60) for _ in users)
        closers = [pool.submit(model.close) for _ in range(2)]
    assert [type(user.exception()) for user in users] == [gemlet.ClosedError] * 4
    assert [closer.result() for closer in closers] == [None, None]


def test_a_callback_cannot_close_its_own_model(model):
    with pytest.raises(gemlet.GemletError, match="own callbacks"):
        model.generate([1], on_progress=lambda *progress: model.close())
    assert model.generate([1], max_tokens=1, **ENDLESS).finish_reason == "length"


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_nothing_large_outlives_it(seeing, tmp_path, device):  # noqa: F811
    path = seeing.folder(GEMMA3)
    adapters = [None, random_adapter(path, tmp_path / "adapter", 1)]
    models = load_each(path, adapters, LoadOptions(1, device, draft=path, progress=False))
    models += [model.scoped(tenant="a") for model in models]
    messages = [{"role": "user", "content": [part(picture(40, 40))]}]
    streams = [model.chat_stream(messages, regex="[a-z]{50}") for model in models]
    next(streams[-1])
    first, engine = models[0], models[0].engine
    parts = [first.tokenizer, first._vision._encoder, first._grammars, first.chat_format, models[1].adapter]
    parts += [engine.backend.weights, engine.config.draft_model, first.checkpoint.tensors["embedding"].file]
    parts = [weakref.ref(each) for each in parts]
    models[-1].close()
    assert [each() for each in parts] == [None] * len(parts)
    assert engine.pages.live_bytes == [0, 0]


MEASURE = """
import os, sys, gemlet
from gemlet.system import resident_memory

def use(path):
    if "MiniLM" in path:
        model = gemlet.load_embedder(path, 1)
        return model, model.embed("Hi")
    model = gemlet.load(path, 1, "cpu", cache="memory", exact_head=True)
    stream = model.scoped(tenant="a").generate_stream([2, 3])
    return model, stream, next(stream)

kept = [use(sys.argv[1])]  # it stays, and its weights are loaded on the same thread as the others'
for path in sys.argv[2:]:
    before = resident_memory(os.getpid())
    kept.append(use(path))
    loaded = resident_memory(os.getpid())
    kept[-1][0].close()
    print((resident_memory(os.getpid()) - before) / (loaded - before))
"""


def test_the_system_gets_the_memory_back_while_another_model_stays(tiny, gemma_270m, minilm):
    paths = [tiny.folder("gemma3"), gemma_270m, minilm]
    shares = subprocess.check_output([sys.executable, "-c", MEASURE, *paths], text=True).split()
    assert [float(share) < 0.2 for share in shares] == [True, True], shares


def test_an_embedder_stops_between_steps_and_refuses_further_work(tiny_embedder):
    with gemlet.load_embedder(tiny_embedder("bert").folder, 1) as embedder:
        encoder = weakref.ref(embedder._parts.encoder)
        with pytest.raises(gemlet.ClosedError):
            embedder.embed(["one two three"] * 500, on_progress=lambda done, total: embedder.close())
    assert embedder.closed and encoder() is None
    for use in (embedder.embed, embedder.count_tokens):
        with pytest.raises(gemlet.ClosedError, match="has been closed"):
            use("a")
