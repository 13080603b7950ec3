"""The home folder, atomic writes and fingerprints."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import platformdirs
import pytest

from gemlet.checkpoint import open_checkpoint
from gemlet.checkpoint.home import atomic_writer, home, write_atomically
from gemlet.checkpoint.identity import fingerprint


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


def test_a_fingerprint_is_the_same_by_any_path_and_follows_the_spec(tiny, tmp_path):
    (tmp_path / "link.gguf").symlink_to(tiny.gguf("gemma3"))
    checkpoint = open_checkpoint(tiny.gguf("gemma3"))
    assert fingerprint(checkpoint) == fingerprint(open_checkpoint(tmp_path / "link.gguf"))
    assert fingerprint(checkpoint) != fingerprint(replace(checkpoint, spec=replace(checkpoint.spec, eps=1e-5)))


def test_every_edit_of_one_byte_in_any_shard_changes_the_fingerprint(tiny, tmp_path):
    shards = tiny.save(tiny.reference("llama"), "llama-edited-shards", max_shard_size="300KB")
    folder = shutil.copytree(shards, tmp_path / "model")
    seen = [fingerprint(open_checkpoint(folder))]
    for shard in sorted(folder.glob("*.safetensors")) * 2:
        before = shard.stat()
        with shard.open("r+b") as file:
            file.seek(-2000, os.SEEK_END)  # between two sampled places
            file.write(bytes([len(seen)]))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        seen.append(fingerprint(open_checkpoint(folder)))
    assert len(set(seen)) == len(seen) > 4
