"""Worker processes: their limits, their ends, and reading folders with them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gemlet import GemletError
from gemlet.documents import parse_pool, read
from tests.documents.mishaps import behave
from tests.documents.readers.pdfs import pdf
from tests.server.serving import wait_for

# With no guard for `__main__`.
SCRIPT = """
import sys
from pathlib import Path
from gemlet.documents.parse_pool import each_file
from tests.documents.mishaps import behave

print("started", flush=True)
with each_file([Path(name) for name in sys.argv[1:]], lambda file, run: run(behave, b"stall", str(file))) as results:
    list(results)
"""


def has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def files_of(folder: Path, contents: dict[str, bytes]) -> list[Path]:
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in contents]


@pytest.mark.parametrize(
    ("data", "limit", "cause"),
    [
        (b"crash", None, r"crashed \(Segmentation fault"),
        (b"bug", None, r"its reader failed \(KeyError in mishaps.py, line \d+\)\.$"),
        (b"grow", ("MOST_MEMORY", 100 << 20), "more memory to read than the limit of 100 MiB"),
        (b"stall", ("MOST_SECONDS", 0), "not read within its limit"),
    ],
)
def test_a_mishap_is_one_error_and_the_next_file_is_read(tmp_path, monkeypatch, data, limit, cause):
    pool = parse_pool.Pool(1)
    _, pid, core_limit = pool.run(behave, b"fine", "a.pdf")
    assert pid != os.getpid() and core_limit == (0, 0)
    with monkeypatch.context() as patch, pytest.raises(GemletError, match=f"b.pdf .*{cause}"):
        if limit:
            patch.setattr(parse_pool, *limit)
        pool.run(behave, data, str(tmp_path / "b.pdf"))
    assert pool.run(behave, b"fine", "c.pdf")[0] == b"fine"
    pool.close()
    assert has_ended(pid)


def test_a_folder_comes_in_order_as_each_file_alone(tmp_path):
    contents = {f"{n}.pdf": pdf(*[[(50, 700, f"File {n}.")]] * (9 - n)) for n in range(5)}
    files = files_of(tmp_path, contents | {"a.txt": b"Tiny.", "b.pdf": b"%PDF-1.7\n\0", "c.txt": b"Long. " * 999})
    with parse_pool.each_file(files, lambda file, run: parse_pool.read_file(file, run, None, None)) as results:
        *first, error, last = results
    assert [*first, last] == [read(file) for file in files if file.name != "b.pdf"] and "b.pdf" in str(error)


@pytest.mark.parametrize(
    ("contents", "apart"),
    [
        ({"a.pdf": b"."}, False),
        ({f"{n}.txt": b"." * 999 for n in range(300)}, False),
        ({"a.pdf": b".", "b.docx": b"."}, True),
        ({"a.txt": b"." * 999_999}, True),
    ],
)
def test_a_small_job_starts_no_worker(tmp_path, contents, apart):
    with parse_pool.each_file(files_of(tmp_path, contents), lambda file, run: run(behave, b"", "")[1]) as pids:
        assert {pid != os.getpid() for pid in pids} == {apart}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, number):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, *files_of(tmp_path, {"a.pdf": b".", "b.pdf": b"."})]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        wait_for((tmp_path / "a.pdf.pid").exists)
        workers = [child.pid for child in psutil.Process(parent.pid).children()]
        parent.send_signal(number)
        assert parent.communicate(timeout=120)[0] == b"started\n"
    wait_for(lambda: all(map(has_ended, workers)))
