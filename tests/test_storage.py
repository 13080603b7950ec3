"""The home folder, atomic writes and locks."""

import fcntl
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from gemlet.storage import atomic_writer, folder_lock, home, write_atomically


def test_the_home_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for given, expected in [
        ("here", tmp_path / "here"),
        ("~/there", Path.home() / "there"),
        ("", Path(platformdirs.user_cache_dir("gemlet"))),
    ]:
        monkeypatch.setenv("GEMLET_HOME", given)
        assert home() == expected


def test_new_files_and_folders_are_for_the_owner_only(tmp_path):
    tmp_path.chmod(0o755)
    write_atomically(path := tmp_path / "a/b/file", b"text")
    assert path.read_bytes() == b"text"
    assert [place.stat().st_mode & 0o777 for place in (path, *path.parents[:3])] == [0o600, 0o700, 0o700, 0o755]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(path := tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_lock_is_private_and_waits_for_the_flock_that_earlier_releases_take(tmp_path):
    with folder_lock(folder := tmp_path / "new", 1):
        assert [place.stat().st_mode & 0o777 for place in (folder, folder / "lock")] == [0o700, 0o600]
    with (folder / "lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(TimeoutError, match=f"another process has held {folder} for"), folder_lock(folder, 0.05):
            pass


def test_a_child_that_was_forked_under_a_lock_neither_keeps_nor_releases_it(tmp_path):
    code = """if True:
        import contextlib, os, pathlib, sys
        from gemlet.storage import folder_lock

        def is_free():
            with contextlib.suppress(TimeoutError), folder_lock(pathlib.Path(sys.argv[1]), 0):
                return True
            return False

        reader, writer = os.pipe()
        with folder_lock(pathlib.Path(sys.argv[1]), 0):
            if not os.fork():  # leaves the block
                sys.exit()
            os.wait()
            print(is_free(), flush=True)
            if not os.fork():  # stays in it for as long as its parent lives
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
        print(is_free())
    """
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["False", "True"]
