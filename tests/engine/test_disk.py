"""The store on disk survives a restart, and no fault costs more than a recomputation."""

import errno
import gc
import os
import random
import signal
import stat
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from gemlet.backends.base import GLOBAL, LOCAL
from gemlet.engine import snapshot_policy
from gemlet.engine.cache import disk
from gemlet.engine.cache.disk_format import Folder
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.snapshots import Match, Prefix, Scope
from tests.engine.rig import PLENTY, Rig, tokens

DOCUMENT = tokens(700)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def restart(tiny):
    usual = tiny.folder("gemma3")
    return lambda path=usual, disk=PLENTY, **options: Rig(path, memory=PLENTY, disk=disk, **options)


@pytest.fixture(scope="module")
def cold(tiny):
    return Rig(tiny.folder("gemma3"))


def files():
    return sorted(path for path in Folder().root.rglob("*") if path.is_file() and path.name != "lock")


def child(tiny, code):
    prelude = (
        "import os, signal, sys\nfrom tests.engine.rig import *\n"
        "from gemlet.engine import snapshot_policy\nfrom gemlet.engine.cache import disk\n"
        f"rig = Rig({str(tiny.folder('gemma3'))!r}, memory=0, disk=3 << 20, step_rows=64)\n"
    )
    return subprocess.Popen([sys.executable, "-c", prelude + code], cwd=ROOT)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e", "llama", "mistral"])
def test_after_a_restart_only_the_question_is_computed(tiny, restart, layout, kv_type):
    path = tiny.half(layout)
    restart(path, kv_type=kv_type).run(DOCUMENT + tokens(30, 1))
    cold = Rig(path, kv_type=kv_type)
    assert cold.stored_kv == kv_type
    for split in (700, 640, 639, 500):
        rig, prompt = restart(path, kv_type=kv_type), DOCUMENT[:split] + tokens(9, split)
        reply = rig.run(prompt)
        assert (reply.job.stats.cached_tokens, rig.rows) == (split, 9 + 3)
        assert reply.tokens == cold.run(prompt).tokens


@pytest.mark.parametrize("other", [{"weights": "other"}, {"kv_type": "q8"}])
def test_other_weights_or_another_kv_type_find_nothing(restart, other):
    restart().run(DOCUMENT)
    assert restart(**other).run(DOCUMENT).job.stats.cached_tokens == 0


def test_short_prompts_are_not_written(restart):
    restart().run(tokens(snapshot_policy.LEAST_ON_DISK - 1))
    assert files() == []


def test_only_the_owner_can_read_it(restart, gemlet_home):
    previous = os.umask(0)
    try:
        restart().run(DOCUMENT)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in gemlet_home.rglob("*")} == {0o600, 0o700}


def test_questions_share_the_pages_of_their_document(restart):
    restart().run(tokens(1900) + tokens(5, 1))
    alone = Folder().size()
    restart().run(tokens(1900) + tokens(5, 2))
    assert alone < Folder().size() < 1.25 * alone


def test_the_budget_holds_and_the_least_recently_used_go(restart):
    budget = 2 << 20
    for seed in range(8):
        restart(disk=budget).run(tokens(600, seed), 1)
        assert restart(disk=budget).run(tokens(600, 0), 1).job.stats.cached_tokens == 599
        assert Folder().size() <= budget
    assert [restart(disk=budget).run(tokens(600, seed), 1).job.stats.cached_tokens for seed in (7, 1)] == [599, 0]


@pytest.mark.parametrize("seed", range(24))
def test_a_damaged_file_costs_a_recomputation_and_is_replaced(restart, cold, seed):
    restart().run(DOCUMENT, 1)
    choose = random.Random(seed)
    path = choose.choice([path for path in files() if (path.suffix == ".point") == (seed % 2 == 0)])
    data = bytearray(path.read_bytes())
    at = choose.randrange(min(len(data), 1 << choose.randint(4, 20)))
    match seed // 2 % 4:
        case 0:
            data[at] ^= 1 << choose.randrange(8)
            path.write_bytes(data)
        case 1:
            path.write_bytes(data[:at])
        case 2:
            path.write_bytes(choose.randbytes(len(data)))
        case 3:
            path.unlink()
    reply = restart().run(DOCUMENT, 1)
    assert (reply.job.stats.cached_tokens, reply.tokens) == (0, cold.run(DOCUMENT, 1).tokens)
    assert restart().run(DOCUMENT, 1).job.stats.cached_tokens == 699


def test_a_full_disk_gives_one_warning_and_the_right_reply(restart, cold, monkeypatch):
    writer, room = disk.atomic_writer, iter(range(5))

    def filling(path, **options):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return writer(path, **options)

    monkeypatch.setattr(disk, "atomic_writer", filling)
    rig = restart()
    with pytest.warns(UserWarning, match="No space left") as warned:
        replies = [rig.run([*DOCUMENT, token]) for token in (1, 2)]
    assert (len(warned), files()) == (1, [])
    assert replies[1].tokens == cold.run([*DOCUMENT, 2]).tokens


def test_a_home_that_cannot_be_written_is_only_a_warning(restart, cold, gemlet_home):
    (gemlet_home / "prefixes").write_text("a file in the way")
    with pytest.warns(UserWarning, match="could not be stored"):
        assert restart().run(DOCUMENT).tokens == cold.run(DOCUMENT).tokens


@pytest.mark.parametrize(("files_written", "least_cached"), [(3, 0), (45, 512)])
def test_after_a_kill_in_a_write_the_read_resumes(tiny, restart, cold, files_written, least_cached):
    killed = child(
        tiny,
        f"""
snapshot_policy.INTERVAL, replace, left = 512, os.replace, iter(range({files_written} - 1))
os.replace = lambda *names: replace(*names) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
rig.run(tokens(2000))
""",
    )
    assert killed.wait() == -signal.SIGKILL
    assert any(path.suffix == ".tmp" for path in files())
    reply = restart().run(tokens(2000))
    assert reply.job.stats.cached_tokens >= least_cached
    assert reply.tokens == cold.run(tokens(2000)).tokens
    assert not any(path.suffix == ".tmp" for path in files())


def test_two_processes_evict_each_others_entries_and_stay_right(tiny):
    code = f"""
import random, warnings
warnings.simplefilter("error")
cold, hits = Rig({str(tiny.folder("gemma3"))!r}), 0
expected = [cold.run(tokens(600, seed)).tokens for seed in range(6)]
for seed in random.Random(SEED).choices(range(6), k=30):
    reply = rig.run(tokens(600, seed))
    assert reply.tokens == expected[seed]
    hits += reply.job.stats.cached_tokens > 0
assert 0 < hits < 30
"""
    children = [child(tiny, code.replace("SEED", str(seed))) for seed in (1, 2)]
    assert [process.wait() for process in children] == [0, 0]
    assert Folder().size() <= 3 << 20


@pytest.fixture
def many_cores(monkeypatch):
    """Also checks that no thread is left behind."""
    monkeypatch.setattr(disk, "usable_cores", lambda: 4)
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def watch(rig, method):
    """The thread of each call of a back end's method."""
    threads, original = [], getattr(rig.backend, method)
    setattr(rig.backend, method, lambda *arguments: threads.append(threading.get_ident()) or original(*arguments))
    return threads


def test_each_page_is_exported_and_imported_once_on_the_calling_thread(restart, cold, many_cores):
    document, writer, reader = tokens(1920), restart(), restart()
    exports, imports = watch(writer, "export_page"), watch(reader, "import_page")
    writer.run(document, 1)
    assert exports == [threading.get_ident()] * (len(files()) - 1)
    reply = reader.run([*document, 1])
    assert imports == exports
    assert (reply.job.stats.cached_tokens, reply.tokens) == (1920, cold.run([*document, 1]).tokens)


@pytest.mark.parametrize("number", [0, 13, 29])
def test_one_damaged_page_among_many_is_found_and_leaks_no_other(restart, cold, many_cores, number):
    document = tokens(1920)
    restart().run(document, 1)
    (entry,) = Folder().entries()
    path = Folder().pages / entry.header.pages[GLOBAL][number]
    path.write_bytes(path.read_bytes()[::-1])
    rig = restart()
    rig.engine.store.shrink(0)
    gc.disable()
    try:
        reply = rig.run(document, 1)
        assert rig.engine.pages.live_bytes == [0, 0]
    finally:
        gc.enable()
    assert (reply.job.stats.cached_tokens, reply.tokens) == (0, cold.run(document, 1).tokens)
    assert restart().run(document, 1).job.stats.cached_tokens == 1919


def test_a_read_that_fails_on_another_thread_keeps_the_entry(restart, cold, many_cores, monkeypatch):
    restart().run(DOCUMENT, 1)
    digest, caller = disk.digest, threading.get_ident()

    def failing(data):
        if threading.get_ident() != caller:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return digest(data)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "digest", failing)
        patch.setattr(snapshot_policy, "LEAST_ON_DISK", PLENTY)
        reply = restart().run(DOCUMENT, 1)
    assert (reply.job.stats.cached_tokens, reply.tokens) == (0, cold.run(DOCUMENT, 1).tokens)
    assert restart().run(DOCUMENT, 1).job.stats.cached_tokens == 699


def test_ctrl_c_between_two_exports_leaves_no_file(restart, many_cores):
    rig, left = restart(), iter(range(9))
    export = rig.backend.export_page

    def interrupted(kind, page):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return export(kind, page)

    rig.backend.export_page = interrupted
    with pytest.raises(KeyboardInterrupt):
        rig.run(DOCUMENT, 1)
    assert files() == []


def test_large_steps_space_the_points_out_and_store_no_more_of_the_window(restart, cold, monkeypatch):
    monkeypatch.setattr(snapshot_policy, "INTERVAL", 256)
    document, rig = tokens(2000), restart(step_rows=1024)
    rig.backend.step_rows = 1024
    rig.run(document, 1)
    headers = sorted((entry.header for entry in Folder().entries()), key=lambda header: header.tokens)
    assert [header.tokens for header in headers] == [1024, 2000]
    reach = rig.backend.spec.window + snapshot_policy.REWIND + snapshot_policy.SMALL_STEP
    assert all(len(header.pages[LOCAL]) <= reach // 64 + 2 for header in headers)
    for split in (1024, 2000 - snapshot_policy.REWIND, 2000):
        prompt = document[:split] + tokens(40, split)
        reply = restart().run(prompt)
        assert (reply.job.stats.cached_tokens, reply.tokens) == (split, cold.run(prompt).tokens)


def test_an_interval_is_at_least_eight_steps():
    assert [snapshot_policy.interval_for(rows) for rows in (192, 256, 1024, 4096)] == [2048, 2048, 8192, 32768]


class PlainPages:
    """All that the store needs of a back end, so that the fixture does not depend on a CPU's kernels."""

    numerics, page_bytes = "fixture", [16, 8]

    def import_page(self, kind, data):
        return data.copy()

    def export_page(self, kind, data):
        return data


@pytest.mark.parametrize(("version", "files"), [(1, []), (2, ["/papers/lease.pdf"])])
def test_each_format_still_opens(gemlet_home, version, files):
    """It holds the tokens 0 to 599 in the scope "tenant". Page `n` is filled with `n`, or `100 + n` if it is local."""
    with tarfile.open(Path(__file__).with_name(f"prefixes-v{version}.tar.gz")) as archive:
        archive.extractall(gemlet_home, filter="data")
    store = disk.DiskStore(Pages(PlainPages()), disk.DiskConfig("weights", "tiny", PLENTY))
    match = store.match(Prefix(np.arange(590, dtype=np.int64), 16, Scope("tenant")), Match())
    assert (match.length, match.snapshot.local_first, match.snapshot.complete_from) == (590, 5, 300)
    assert [page.data.tolist() for page in match.snapshot.pages[GLOBAL]] == [[n] * 16 for n in range(10)]
    assert [page.data.tolist() for page in match.snapshot.pages[LOCAL]] == [[100 + n] * 8 for n in range(5, 10)]
    assert [entry.header.files for entry in Folder().entries()] == [files]
