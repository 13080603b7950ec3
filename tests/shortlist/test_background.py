"""First use starts a build in another process, and loaded models take up what it makes."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from filelock import FileLock

import gemlet
from gemlet.backends.native.shortlist import Shortlist
from gemlet.cli import main
from gemlet.errors import GemletError
from gemlet.shortlist import background, build, store
from gemlet.storage import private_folder
from tests.homes import stored

PROMPT = [2, 40, 41]


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    monkeypatch.delenv("GEMLET_AUTO_SHORTLIST")


@pytest.fixture
def started(monkeypatch) -> list[str]:
    """The code of each process that would have been started."""
    codes = []
    monkeypatch.setattr(background, "start_detached", lambda code, **variables: codes.append(code))
    return codes


def load(path, **options):
    return gemlet.load(path, threads=1, device="cpu", cache=False, **options)


def reply(model) -> list[int]:
    return model.generate(PROMPT, max_tokens=3, temperature=0, ignore_eos=True).token_ids


def builders(home) -> list[psutil.Process]:
    found = psutil.process_iter(["cmdline", "environ"])
    ours = [one for one in found if (one.info["environ"] or {}).get("GEMLET_HOME") == str(home)]
    return [one for one in ours if "build_in_background" in " ".join(one.info["cmdline"] or ())]


def wait_for(condition) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_short_process_leaves_a_build_that_holds_nothing_of_it(capped, gemlet_home):
    """Its paths are relative, and its pipes reach their end while the build is still running."""
    code = (
        "import gemlet, sys; model = gemlet.load(sys.argv[1], threads=1, device='cpu'); "
        f"print(model.generate({PROMPT}, max_tokens=3, temperature=0, ignore_eos=True).token_ids)"
    )
    command = [sys.executable, "-W", "error", "-c", code, os.path.relpath(capped.path, gemlet_home.parent)]
    environment = os.environ | {"GEMLET_HOME": gemlet_home.name}
    done = subprocess.run(command, cwd=gemlet_home.parent, env=environment, capture_output=True, text=True, check=True)
    [builder] = builders(gemlet_home)
    try:
        assert not done.stderr and not store.find_sketch(capped.checkpoint)
        assert os.getsid(builder.pid) != os.getsid(0) and builder.cwd() == "/"
        wait_for(lambda: builder.nice() == 19)
        # At that priority it would wait for all other tests on a busy machine, so it is run again at the usual one.
        builder.kill()
        words = builder.info["cmdline"]
        words[-1] = words[-1].replace(f"become_idle({background.MOST_SECONDS})", "")
        subprocess.run(words, cwd="/", env=builder.info["environ"], check=True)
    finally:
        for left in builders(gemlet_home):
            left.kill()
    later = load(capped.path)
    assert later.description.endswith("shortlisted head") and done.stdout == f"{reply(later)}\n"
    assert not store.attempts_path(store.path_for(capped.checkpoint)).exists()


def test_an_idle_process_ends_when_its_time_is_up():
    code = "import time; from gemlet.system import become_idle; become_idle(1); time.sleep(600)"
    assert subprocess.run([sys.executable, "-c", code], start_new_session=True).returncode == -signal.SIGALRM


def test_a_build_starts_once_no_reply_is_being_written(capped, started):
    model = load(capped.path)
    with model.generate_stream(PROMPT, ignore_eos=True) as longer:
        next(longer)
        reply(model)
        assert not started
    assert len(started) == 1
    reply(model)
    reply(load(capped.path))
    assert len(started) == 1


def test_a_loaded_model_takes_it_up_between_replies(capped, started, gemlet_home, monkeypatch):
    searches, lists = [], Shortlist.lists
    monkeypatch.setattr(Shortlist, "lists", lambda *arguments: searches.append(1) or lists(*arguments))
    model = load(capped.path)
    expected = reply(model)
    with model.generate_stream(PROMPT, ignore_eos=True) as running:
        next(running)
        shutil.copytree(capped.home, gemlet_home, dirs_exist_ok=True)
        reply(model)
        next(running)
    assert not searches and "shortlisted" not in model.description
    assert reply(model) == expected
    assert searches and "shortlisted" in model.description


def test_failed_builds_are_tried_again_later_but_not_for_ever(capped, started):
    record, counts = store.attempts_path(store.path_for(capped.checkpoint)), []
    for _ in range(5):
        reply(load(capped.path))
        counts.append(len(started))
        os.utime(record, (0, time.time() - 3601))
    assert counts == [1, 2, 3, 3, 3]


def test_a_damaged_file_is_replaced_and_a_rejection_stands(capped, started, gemlet_home):
    shutil.copytree(capped.home, gemlet_home, dirs_exist_ok=True)
    path = store.path_for(capped.checkpoint)
    sound = path.read_bytes()
    reply(load(capped.path))
    with path.open("wb") as file:
        store.write_header(file, store.Header(False, store.Accuracy(9, 1, 0.5), 0, ""))
    reply(load(capped.path))
    assert not started

    path.write_bytes(sound[: len(sound) // 2])
    model = load(capped.path)
    assert reply(model) == reply(model) and len(started) == 1 and "shortlisted" not in model.description
    path.write_bytes(sound)
    reply(model)
    assert "shortlisted" in model.description


@pytest.mark.parametrize("case", ["exact", "off", "small", "torch", "budget", "busy", "read-only", "bench"])
def test_when_no_build_starts(capped, tiny, started, gemlet_home, tmp_path, monkeypatch, case):
    if case == "off":
        monkeypatch.setenv("GEMLET_AUTO_SHORTLIST", "off")
    elif case == "budget":
        monkeypatch.setenv("GEMLET_MEMORY", "300MB")
    elif case == "busy":
        monkeypatch.setattr(background, "free_memory", lambda: 300_000_000)
    elif case == "read-only":  # permissions would not stop root
        (tmp_path / "file").touch()
        monkeypatch.setenv("GEMLET_HOME", str(tmp_path / "file"))
    if case == "bench":
        assert main(["bench", str(capped.path), "--prompt", "0", "--tokens", "2", "--threads", "1"]) == 0
    elif case == "torch":
        reply(gemlet.load(capped.path, threads=1, device="torch-cpu", cache=False))
    else:
        reply(load(tiny.folder("gemma1") if case == "small" else capped.path, exact_head=case == "exact"))
    assert not started and not stored(gemlet_home)


def test_a_mistyped_setting_is_refused(capped, monkeypatch):
    monkeypatch.setenv("GEMLET_AUTO_SHORTLIST", "never")
    with pytest.raises(GemletError, match="on or off, not 'never'"):
        load(capped.path)


def test_one_build_runs_at_a_time(capped, gemlet_home):
    path = store.lock_path(store.path_for(capped.checkpoint))
    private_folder(path.parent)
    other = FileLock(path)
    other.acquire()
    with pytest.raises(SystemExit):
        build.build_in_background(str(capped.path), 1)
    assert not store.folder().exists()

    def finish() -> None:
        shutil.copytree(capped.home / "shortlists", store.folder())
        other.release()

    outcome = build.ensure_shortlist(capped.path, on_wait=finish)
    assert outcome.kept and not outcome.built


def test_what_a_killed_build_left_is_removed(capped):
    target = store.path_for(capped.checkpoint)
    (private_folder(target.parent) / f".{target.name}.0123456789ab.tmp").touch()
    build.ensure_shortlist(capped.path, threads=1)
    assert list(target.parent.iterdir()) == [target]
