"""Which kernel set is used."""

import platform
from pathlib import Path

import pytest

from gemlet.backends.native import _core, targets
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.errors import GemletError


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.delenv("GEMLET_KERNELS", raising=False)
    targets._proven.cache_clear()
    yield
    targets._proven.cache_clear()


@pytest.fixture
def started(monkeypatch) -> list[str]:
    """Makes the CPU offer a set "novel", which is really its best one, and lists the sets that are then run."""
    names, best, executor = [], _core.supported_kernels()[0], _core.Executor

    def start(name, threads):
        names.append(name)
        return executor(best if name == "novel" else name, threads)

    monkeypatch.setattr(_core, "supported_kernels", lambda: ["novel", "portable"])
    monkeypatch.setattr(_core, "Executor", start)
    return names


def choose_in_a_new_process() -> str:
    targets._proven.cache_clear()
    return targets.choose_kernels()


@pytest.mark.skipif(platform.system() != "Linux", reason="the system's own account of the CPU is the oracle")
def test_only_what_the_cpu_has_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512_vnni": {"avx512bw", "avx512_vnni"},
        "avx512": {"avx512bw"},
        "avx_vnni": {"avx_vnni"},
        "avx2": {"avx2", "fma"},
        "neon_i8mm": {"asimddp", "i8mm"},
        "neon_dot": {"asimddp"},
        "portable": set(),
    }
    offered = _core.supported_kernels()
    # An older compiler may have left out the newest sets.
    left_out = {"avx512_vnni", "avx_vnni", "neon_i8mm"} - set(offered)
    expected = [name for name in needs if needs[name] <= flags and name not in left_out]
    assert offered == expected
    assert targets.choose_kernels() == expected[0]


def test_the_environment_can_name_a_set(monkeypatch):
    monkeypatch.setenv("GEMLET_KERNELS", "portable")
    assert targets.choose_kernels() == "portable"
    monkeypatch.setenv("GEMLET_KERNELS", "mmx")
    with pytest.raises(GemletError, match=r"'mmx', but this CPU runs only .*portable"):
        targets.choose_kernels()


def test_a_pass_is_remembered_for_this_build_and_cpu(started, monkeypatch, tmp_path):
    build = tmp_path / "core.so"
    build.write_bytes(b"one build")
    monkeypatch.setattr(_core, "__file__", str(build))
    for change, checks in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: build.write_bytes(b"another build"), 2),
        (lambda: monkeypatch.setattr(targets, "cpu_model", lambda: "another CPU"), 3),
        (lambda: None, 3),
    ]:
        change()
        assert choose_in_a_new_process() == "novel"
        assert started.count("novel") == checks


@pytest.mark.parametrize(("version", "checks"), [("1", 0), ("2", 1), ("", 1)])
def test_the_record_of_a_pass(started, monkeypatch, gemlet_home, version, checks):
    monkeypatch.setattr(targets, "cpu_model", lambda: "some CPU")
    build = Path(_core.__file__).stat()
    (gemlet_home / "novel.checked").write_text(f"{version} {build.st_size} {build.st_mtime_ns} some CPU\n")
    assert targets.choose_kernels() == "novel"
    assert started.count("novel") == checks


def test_a_home_that_cannot_be_written(started, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMLET_HOME", str(tmp_path / "file" / "home"))
    assert targets.choose_kernels() == "novel"


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_set_that_disagrees_is_passed_over(started, monkeypatch, gemlet_home, factor):
    run = NativeBlockRunner.run

    def faulty(self, block, x, **options):
        return run(self, block, x, **options) * (factor if started[-1] == "novel" and len(x) == 7 else 1)

    monkeypatch.setattr(NativeBlockRunner, "run", faulty)
    with pytest.warns(UserWarning, match="novel kernels fail their check"):
        assert targets.choose_kernels() == "portable"
    assert not list(gemlet_home.iterdir())
