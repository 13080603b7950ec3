"""Cores and memory, from made-up /proc and /sys files, and that no other module makes a platform's own calls."""

import ast
import ctypes
import os
import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import gemlet
from gemlet import system
from gemlet.system import free_memory, usable_cores


@pytest.fixture
def cores(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "IS_MAC", False)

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
    monkeypatch.setattr(system, "IS_MAC", False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    for reported, expected in [(10, 10), (None, 1)]:
        monkeypatch.setattr(os, "cpu_count", lambda reported=reported: reported)
        assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({b"hw.perflevel0.physicalcpu": 6, b"hw.perflevel1.physicalcpu": 4, b"hw.physicalcpu": 10}, 6),
        ({b"hw.physicalcpu": 4, b"hw.logicalcpu": 8}, 4),
        ({}, 12),
    ],
    ids=["Apple silicon", "Intel", "no answer"],
)
def test_a_mac_counts_its_performance_cores(tmp_path, monkeypatch, known, expected):
    pointer, size_t = ctypes.POINTER, ctypes.c_size_t

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, pointer(ctypes.c_int32), pointer(size_t), ctypes.c_void_p, size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name not in known or size[0] != 4 or new_value or new_size:
            return -1
        value[0] = known[name]
        return 0

    monkeypatch.setattr(system, "IS_MAC", True)
    monkeypatch.setattr(ctypes, "CDLL", lambda library: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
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


_MEMINFO = "MemTotal: 20000 kB\nMemFree: 10 kB\nMemAvailable:  9000 kB\n" + "\n".join(
    f"{name}: 0 kB" for name in ("Buffers", "Cached", "Shmem", "Active", "Inactive")
)
_V2 = {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/app/memory.max": "max"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (_V2, 9000 * 1024),
        (
            _V2
            | {
                "sys/fs/cgroup/pod/memory.max": "5000",
                "sys/fs/cgroup/pod/memory.current": "4000",
                "sys/fs/cgroup/pod/memory.stat": "anon 3000\ninactive_file 600\nactive_file 400",
            },
            2000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
            },
            1500,
        ),
    ],
)
def test_free_memory_is_the_tightest_limit_with_cached_files_counted_as_free(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))
    for name, text in (files | {"proc/meminfo": _MEMINFO}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_memory(tmp_path) == expected


# Modules, functions, arguments and paths that are missing or different on some platform.
_PLATFORM_SPECIFIC = re.compile(
    r"""(ctypes|fcntl|grp|msvcrt|platform|pty|pwd|resource|termios|tty)(\..*)?
    | sys\.platform
    | os\.(name|uname|sysconf|cpu_count|sched_.*|posix_.*|p(read|write)v?|fork|register_at_fork|nice|killpg)
    | os\.(set(sid|pgid)|gete?[ug]id|getloadavg|statvfs|wait[34]|fchmod|chown|lockf|mkfifo)
    | os\.O_(ASYNC|DIRECT|NONBLOCK|NOFOLLOW|TMPFILE)
    | signal\.(SIG(?!INT|TERM|_)[A-Z0-9]+|pthread_.*|alarm|pause|setitimer)
    | mmap\.(MADV|MAP|PROT)_.*
    | (start_new_session|process_group|pass_fds|preexec_fn)=
    | /(proc|sys|dev|tmp)(/.*)?
    """,
    re.VERBOSE,
)


def platform_specific_names(source: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                names |= {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                names |= {f"{module}.{alias.name}" for alias in aliases}
            case ast.Attribute(value=ast.Name(id="os" | "sys" | "signal" | "mmap" as module), attr=name):
                names.add(f"{module}.{name}")
            case ast.keyword(arg=name):
                names.add(f"{name}=")
            case ast.Constant(value=str(text)) if text.startswith("/"):
                names.add(text)
    return set(filter(_PLATFORM_SPECIFIC.fullmatch, names))


def test_only_the_system_module_differs_by_platform():
    package, found = Path(gemlet.__file__).parent, {}
    for path in package.rglob("*.py"):
        names = platform_specific_names(path.read_text())
        if path.parent == package / "documents/readers/pdf":  # PDFium's interface is ctypes on every platform
            names = {name for name in names if not name.startswith("ctypes")}
        if names and path != package / "system.py":
            found[str(path.relative_to(package))] = names
    assert not found


def test_the_search_for_such_calls_finds_them():
    calls = ["import fcntl", "from os import pread", "sys.platform", "signal.SIGHUP", "open(f'/proc/{pid}/stat')"]
    assert all(map(platform_specific_names, [*calls, "Popen(words, start_new_session=True)"]))
    assert not platform_specific_names("signal.signal(signal.SIGINT, signal.SIG_DFL); os.fsync(1); '/v1/models'")
