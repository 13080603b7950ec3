"""Every call that differs by platform: cores, memory, hardware, processes and signals. A port starts here.

The command imports this module at every start, so the functions import the slower libraries themselves.
"""

import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen

IS_MAC = sys.platform == "darwin"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KILLED_STATUS = -signal.SIGKILL  # of a child that the system ended, as it does when memory runs out
SHORT_TEMPORARY_FOLDER = "/tmp"  # TMPDIR may be too long for the path of a socket, which has about 100 bytes

# What the drivers of NVIDIA, AMD, WSL and Jetson create.
_GPU_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
# For cgroup versions 2 and 1: the limit, the use, and the prefix of the counters that include child groups.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask, capped by the container's CPU quota. On a Mac, the performance cores."""
    # Every stage of a step waits for its slowest thread. An Intel Mac may know only the second name.
    if IS_MAC and (count := _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")):
        return count
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hyperthreads share their core's vector units, so a second thread there adds only waiting.
    folder = root / "sys/devices/system/cpu"
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *(math.floor(quota + 0.25) for quota in _cpu_quotas(root))]))


def total_memory() -> int:
    """All the memory that this process could have: the machine's, capped by the container's limit."""
    import psutil

    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _memory_limits(Path("/")))])


def free_memory(root: Path = Path("/")) -> int:
    """How much more this process can take before the system swaps or kills it. Cached file pages count as free."""
    import psutil

    left = (max(0, limit - used) for limit, used in _memory_limits(root))
    return min([int(psutil.virtual_memory().available), *left])


def resident_memory(pid: int) -> int:
    """Of another process, or 0 if it has ended."""
    import psutil

    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def peak_memory() -> int:
    """The most that this process has had resident, which psutil reports only on Windows."""
    import resource

    # On Linux, ru_maxrss starts from the size of the parent.
    if kibibytes := _counter(_read(Path("/proc/self/status")), "VmHWM:"):
        return kibibytes * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if IS_MAC else 1024)


def _sysctl(name: str) -> int:
    """A number that macOS keeps under `name`, or 0 if it has none."""
    import ctypes

    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    failed = sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else value.value


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _control_groups("cpu", root):
        fields = _read(group / "cpu.max").split()
        fields = fields or [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
            yield int(fields[0]) / int(fields[1])


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each control group that has one, and the group's use apart from cached files."""
    for group in _control_groups("memory", root):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit = _read(group / limit_file)
            # "No limit" is "max" in version 2, and nearly 2**63 in version 1.
            if limit.isdigit() and int(limit) < 1 << 60:
                use, counters = _read(group / use_file), _read(group / "memory.stat")
                cached = sum(_counter(counters, f"{prefix}{kind}_file") for kind in ("active", "inactive"))
                yield int(limit), max(0, int(use) - cached) if use.isdigit() else 0


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders, of cgroup version 1 or 2, whose limits bind this process."""
    memberships = _read(root / "proc/self/cgroup")
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)", memberships, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _read(path: Path, most_bytes: int = -1) -> str:
    """The text of a file under /proc or /sys, which is empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            return os.fsdecode(file.read(most_bytes)).strip()
    except OSError:
        return ""


def _counter(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+([0-9]+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def cpu_model() -> str:
    """A line that changes with the model of CPU. It is stored in the records of the kernels' self-checks."""
    text = _read(Path("/proc/cpuinfo"), 512)  # the first CPU's lines; reading them all is slow on a large machine
    if not text:
        return os.uname().machine
    return " ".join(" ".join(line.split()) for line in text.splitlines() if line.startswith(("model name", "CPU part")))


def has_gpu_driver() -> bool:
    if IS_MAC:
        return os.uname().machine == "arm64"
    return any(Path(node).exists() for node in _GPU_NODES)


def describe_machine() -> dict[str, Any]:
    """For records of results. It holds nothing that names the computer or its user."""
    import platform

    import psutil

    named = re.search(r"model name : (.*)", cpu_model())
    return {
        "cpu": named[1] if named else platform.processor() or platform.machine(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
    }


def read_at(descriptor: int, offset: int, count: int) -> bytes:
    """Reads without moving the file's position, so that threads can share the descriptor."""
    return os.pread(descriptor, count, offset)


def on_fork(**hooks: Callable[[], None]) -> None:
    """Registers functions to call `before` a fork, `after_in_parent` and `after_in_child`."""
    os.register_at_fork(**hooks)


def interrupt_later(seconds: float) -> None:
    """Sends the signal of Ctrl-C to the calling thread after a delay."""
    threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()


def start_python(
    code: str, *, quiet: bool = False, keep_open: tuple[int, ...] = (), **variables: str
) -> "Popen[bytes]":
    """A fresh interpreter that runs `code` with this one's import path. Ctrl-C reaches only the parent.

    Its stdin is a pipe. So is its stdout, unless it is `quiet`: then both stdout and stderr are discarded. It inherits
    the descriptors in `keep_open`, and has `variables` added to its environment.
    """
    import subprocess

    return subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL if quiet else subprocess.PIPE,
        stderr=subprocess.DEVNULL if quiet else None,
        pass_fds=keep_open,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))} | variables,
        # A terminal may stop a background group that writes to it, so a child that shares stderr leaves the session.
        start_new_session=not quiet,
        process_group=0 if quiet else None,
    )


def start_detached(code: str, **variables: str) -> None:
    """Runs `code` like `start_python`, in a process that outlives this one and is no child of it.

    It holds none of this process's descriptors, nor its terminal or working folder. Nothing is started from a
    program that embeds Python, since that program would be run again.
    """
    import subprocess

    if not Path(sys.executable or "").name.lower().startswith("python"):
        return
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    # The shell ends at once, so nothing is left for this process to wait for.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-c", code],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=os.environ | {"PYTHONPATH": path} | variables,
        start_new_session=True,
        check=False,
    )


def become_idle(most_seconds: int) -> None:
    """For a process of `start_detached`: it is expendable, and runs when others have no use for the CPU.

    On a busy machine it could hold its memory for ever that way, so it is killed after `most_seconds`.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(most_seconds)
    become_expendable(19)
    # Linux may share the CPU between sessions first, and a process's own priority then counts only within its session.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def become_expendable(niceness: int) -> None:
    """This process yields the CPU to others, is the first to be killed when memory runs out, and dumps no core."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(niceness)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def end_with_parent(parent: int) -> None:
    """Ends a child of `start_python` when its parent ends, even by being killed. The parent must not write to stdin.

    The parent's end closes this process's stdin, which sends SIGIO. On Linux that is fatal, also while a library holds
    the interpreter's lock. The thread is for other systems, and for a pipe that a fork of the parent keeps open.
    """
    import fcntl

    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def use_one_heap() -> None:
    """Call before starting threads. glibc otherwise gives them heaps of their own, whose ends it cannot trim."""
    import ctypes

    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(-8, 1)  # M_ARENA_MAX


def return_freed_memory() -> None:
    """glibc keeps freed blocks for later. macOS and musl return them by themselves, and lack this call."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
