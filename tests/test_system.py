"""The default number of threads, from made-up /proc and /sys files."""

import os

import pytest

from gemlet.system import usable_cores


@pytest.fixture
def cores(tmp_path, monkeypatch):
    def count(files: dict[str, str], cpus=range(8)) -> int:
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(text + "\n"))
        return usable_cores(tmp_path)

    return count


def test_the_affinity_mask_alone(cores):
    assert cores({}, cpus=[0, 2, 5]) == 3


def test_a_system_without_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    for reported, expected in [(10, 10), (None, 1)]:
        monkeypatch.setattr(os, "cpu_count", lambda reported=reported: reported)
        assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(("cpus", "expected"), [(range(8), 4), ([0, 4], 1), ([0, 1, 4], 2)])
def test_hyperthreads_count_once(cores, cpus, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert cores({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, cpus) == expected


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("max 100000", 8),
        ("300000 100000", 3),
        ("250000 100000", 2),
        ("190000 100000", 2),
        ("10000 100000", 1),
        ("6400000 100000", 8),
        ("100000 0", 8),
        ("nonsense", 8),
    ],
)
def test_cgroup_2(cores, limit, expected):
    assert cores({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": limit}) == expected


def test_the_tightest_ancestor_binds(cores):
    limits = {"a": "500000 100000", "a/b:c": "150000 50000", "a/b:c/d": "max 100000", "other": "100000 100000"}
    files = {f"sys/fs/cgroup/{group}/cpu.max": limit for group, limit in limits.items()}
    assert cores({"proc/self/cgroup": "0::/a/b:c/d", **files}) == 3


@pytest.mark.parametrize(("quota", "expected"), [("200000", 2), ("-1", 8)])
@pytest.mark.parametrize("folder", ["docker/abc", "."], ids=["as the host sees it", "mounted as the root"])
def test_cgroup_1(cores, quota, expected, folder):
    files = {
        "proc/self/cgroup": "5:cpuset:/pinned\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n0::/",
        f"sys/fs/cgroup/cpu/{folder}/cpu.cfs_quota_us": quota,
        f"sys/fs/cgroup/cpu/{folder}/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu/pinned/cpu.cfs_quota_us": "100000",
        "sys/fs/cgroup/cpu/pinned/cpu.cfs_period_us": "100000",
    }
    assert cores(files) == expected


@pytest.mark.parametrize("groups", ["", "nonsense", "0::/caf\udce9"])
def test_odd_group_lists(cores, groups):
    assert cores({"proc/self/cgroup": groups}) == 8
