"""How many threads this process can keep busy."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask, capped by the container's CPU quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hyperthreads share their core's vector units, so a second thread there adds only waiting.
    folder = root / "sys/devices/system/cpu"
    cores = {system_text(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *(math.floor(quota + 0.25) for quota in _quotas(root))]))


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders, of cgroup version 1 or 2, whose limits bind this process."""
    memberships = system_text(root / "proc/self/cgroup")
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)", memberships, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _quotas(root: Path) -> Iterator[float]:
    for group in control_groups("cpu", root):
        fields = system_text(group / "cpu.max").split()
        fields = fields or [system_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
            yield int(fields[0]) / int(fields[1])


def system_text(path: Path) -> str:
    """Of a file under /proc or /sys; empty if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
