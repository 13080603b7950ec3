"""One model in several threads and forked processes gives the replies that it gives alone, or a clear error."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import gemlet
from gemlet import fork_guard
from gemlet.engine.cache import disk
from gemlet.engine.cache.disk_format import Folder
from tests.cli import scripted
from tests.media.models import Seeing, part, picture

HANG = 300  # seconds
FORK = multiprocessing.get_context("fork")
SEEDED = {"max_tokens": 12, "seed": 1, "ignore_eos": True}

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    return Seeing(tmp_path_factory.mktemp("seeing")).folder("gemma4-e")


@pytest.fixture
def model(folder):
    return gemlet.load(folder, threads=2, device="cpu")


def every_use(model, number: int):
    """Each builds something on first use: a chat format, a grammar's index, an image encoder."""
    text = f"Number {number % 2}. " * 60
    asked = [{"role": "user", "content": [part(picture(40, 30, number)), {"type": "text", "text": "What is it?"}]}]
    uses = (
        lambda: model.generate(text, **SEEDED).token_ids,
        lambda: model.generate(iter(text.splitlines()), **SEEDED).token_ids,
        lambda: model.generate(text, regex="[a-f]{6}", **SEEDED).text,
        lambda: model.chat(asked, image_tokens=70, **SEEDED).token_ids,
        lambda: model.logits(model.tokenize(text[:40])).tobytes(),
    )
    return uses[number % len(uses)]()


@pytest.fixture(scope="module")
def alone(folder) -> list:
    model = gemlet.load(folder, threads=1, device="cpu", cache=False)
    return [every_use(model, number) for number in range(10)]


def in_children(work, items) -> list:
    """`work` need not be picklable, since the children inherit it."""
    with FORK.Pool(2, _inherit, [work]) as pool:
        return pool.map_async(_call, items, 1).get(HANG)


def _inherit(work):
    global _work
    _work = work


def _call(item):
    return _work(item)


@contextmanager
def held_mid_step(model, release: threading.Event):
    """Another thread stays inside a step until `release` is set. Gives the future of its reply."""
    inside = threading.Event()

    def hold(*progress):
        inside.set()
        release.wait(HANG)

    with ThreadPoolExecutor(1) as other:
        future = other.submit(model.generate, "Number 0. " * 60, on_progress=hold, **SEEDED)
        try:
            assert inside.wait(HANG)
            yield future
        finally:
            release.set()


def test_threads_that_start_together_on_a_new_model(model, alone):
    together = threading.Barrier(10)

    def use(number):
        together.wait(HANG)
        return every_use(model, number)

    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(use, range(10), timeout=HANG)) == alone


def test_a_thread_that_outlives_the_main_one_can_load_a_model(folder):
    work = "threading.main_thread().join(), print(gemlet.load(sys.argv[1]).logits([1, 2]).shape[0])"
    code = f"import sys, threading, gemlet; threading.Thread(target=lambda: ({work})).start()"
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "2\n"


def test_a_pool_forked_from_an_idle_model(model, alone):
    assert every_use(model, 0) == alone[0]
    assert in_children(lambda number: every_use(model, number), range(10)) == alone
    assert every_use(model, 1) == alone[1]


def test_pools_forked_while_other_threads_work(model, alone):
    done = threading.Event()

    def keep_busy(numbers):
        while not done.is_set():
            assert [every_use(model, number) for number in numbers] == [alone[number] for number in numbers]

    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_busy, numbers) for numbers in ((2, 0, 1), (3, 4))]
        try:
            for _ in range(3):
                assert in_children(lambda number: every_use(model, number), range(5)) == alone[:5]
        finally:
            done.set()
        for future in busy:
            future.result(HANG)


def test_a_fork_waits_for_the_step_in_progress(model, alone, monkeypatch):
    release, wait_for = threading.Event(), fork_guard._changed.wait_for

    def releasing(condition, timeout=None):
        if timeout:  # only a fork waits with one
            release.set()
        return wait_for(condition, timeout and HANG)

    monkeypatch.setattr(fork_guard._changed, "wait_for", releasing)
    with held_mid_step(model, release) as future:
        assert in_children(lambda number: every_use(model, number), [1]) == [alone[1]]
    assert future.result().token_ids == alone[0]


def test_a_fork_that_cannot_wait_says_so_and_spares_the_parent(model, alone, monkeypatch):
    monkeypatch.setattr(fork_guard, "PATIENCE_SECONDS", 0)
    with held_mid_step(model, threading.Event()) as future, pytest.raises(gemlet.GemletError, match="spawn"):
        in_children(lambda number: every_use(model, number), [0])
    assert future.result().token_ids == alone[0]


def test_a_child_does_not_keep_the_lock_of_the_disk(model, monkeypatch):
    children, writer, ended = [], disk.atomic_writer, FORK.Event()

    def forking_writer(*arguments, **options):
        if not children:
            children.append(FORK.Process(target=ended.wait, args=[HANG]))
            children[0].start()
        return writer(*arguments, **options)

    monkeypatch.setattr(disk, "atomic_writer", forking_writer)
    model.generate("Number 0. " * 60, max_tokens=1)
    try:
        assert Folder().size()
        Folder().clear()
        assert not Folder().size()
    finally:
        ended.set()
        children[0].join()


def test_an_open_stream_stays_the_parents(model, alone):
    stream = model.generate_stream("Number 0. " * 60, **SEEDED)
    with pytest.raises(gemlet.GemletError, match="cannot be read in a forked process"):
        in_children(lambda _: list(stream), [0])
    assert [token for chunk in stream for token in chunk.token_ids] == alone[0]


def test_the_torch_back_end_refuses_in_a_child(tmp_path):
    model, asked = gemlet.load(scripted.write(tmp_path), device="torch-cpu"), [{"role": "user", "content": "Hi"}]
    with pytest.raises(gemlet.GemletError, match="PyTorch cannot be used after a fork"):
        in_children(lambda _: model.chat(asked).text, [0])
    assert model.chat(asked).text == scripted.GREETING
