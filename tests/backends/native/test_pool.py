"""The threads behind an executor."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gemlet.backends.native import _core
from gemlet.errors import CheckpointError
from tests.backends.native.oracles import assert_same_bits
from tests.backends.native.rig import Rig

on_linux = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are observed through /proc")


class Work:
    """A block of many stages with many tasks each."""

    def __init__(self, folder: Path) -> None:
        self.rig = Rig(_core.supported_kernels()[0], folder)
        self.rig.matrix("w", "Q4_0", 512, 512)
        self.x = self.rig.normal(3, 512)
        self.expected = self.rig.run(self.block, self.x)

    @staticmethod
    def block(ops, x):
        for _ in range(10):
            x = ops.rms_norm(ops.linear(x, "w"), None, 1e-6)
        return x

    def check(self, threads: int) -> None:
        assert_same_bits(self.rig.run(self.block, self.x, threads=threads), self.expected)


@pytest.fixture
def work(tmp_path):
    return Work(tmp_path)


def thread_ids() -> set[Path]:
    return set(Path("/proc/self/task").iterdir())


def in_a_fork(action) -> int | None:
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    return status


def eventually(condition) -> bool:
    return any(condition() or time.sleep(0.01) for _ in range(3000))


@pytest.mark.parametrize("threads", [2, 64])
def test_no_task_is_lost_whether_workers_spin_or_sleep(work, threads):
    for pause in np.linspace(0, 0.004, 60):
        work.check(threads)
        time.sleep(pause)


def test_callers_on_several_threads_take_turns(work):
    work.check(2)
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work.check, [2] * 40))


@on_linux
def test_idle_workers_use_no_cpu_and_end_with_their_executor(work):
    before = thread_ids()
    work.check(4)
    workers = thread_ids() - before
    assert len(workers) == min(4, len(os.sched_getaffinity(0))) - 1

    def counters():
        """Each worker's state, its user and system time, and how often it has left a CPU."""
        stats = [(worker / "stat").read_text().rpartition(")")[2].split() for worker in workers]
        switches = [(worker / "status").read_text().split("voluntary_ctxt_switches")[1:] for worker in workers]
        return [(stat[0], stat[11:13], [n.split()[1] for n in ns]) for stat, ns in zip(stats, switches, strict=True)]

    assert eventually(lambda: all(state == "S" for state, *_ in counters()))
    time.sleep(0.05)
    asleep = counters()
    time.sleep(0.5)
    assert counters() == asleep

    work.check(4)
    assert not workers or eventually(lambda: counters() != asleep), "the workers were not woken"
    work.rig.executor.cache_clear()
    assert eventually(lambda: not workers & thread_ids())


@on_linux
def test_no_more_threads_start_than_may_run_at_once(work):
    def confined():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = thread_ids()
        work.check(16)
        assert thread_ids() == before

    assert in_a_fork(confined) == 0


@pytest.mark.parametrize("pause", [0, 0.05], ids=["spinning", "asleep"])
def test_a_forked_child_can_use_and_drop_the_executor(work, pause):
    def use_and_drop():
        work.check(3)
        work.rig.executor.cache_clear()

    for action in (use_and_drop, work.rig.executor.cache_clear):
        work.check(3)
        time.sleep(pause)
        assert in_a_fork(action) == 0
    work.check(3)


def test_a_failed_task_is_raised_and_the_pool_goes_on(work):
    for kept_rows in (0, 300, 1000):  # all tasks fail, some, or only the last
        work.rig.store("short", "F32", (1024, 512), np.zeros((kept_rows, 512), np.float32))
        with pytest.raises(CheckpointError, match="has become shorter"):
            work.rig.run(lambda ops, x: ops.linear(x, "short"), work.x, threads=4)
        work.check(4)
