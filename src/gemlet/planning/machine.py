"""How much more memory this process can take before the system swaps or kills it."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gemlet.planning.sizes import KIB, parse_size
from gemlet.system import control_groups, system_text

# For cgroup versions 2 and 1: the limit, the use, and the prefix of the counters that include child groups.
_GROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def available_memory(root: Path = Path("/")) -> int:
    """Cached file pages count as available and swap does not. GEMLET_MEMORY overrides the answer."""
    if given := os.environ.get("GEMLET_MEMORY"):
        return parse_size(given, "GEMLET_MEMORY")
    system = _counter(system_text(root / "proc/meminfo"), "MemAvailable:")
    return min([_without_proc() if system is None else system * KIB, *_left_in_groups(root)])


def _left_in_groups(root: Path) -> Iterator[int]:
    for group in control_groups("memory", root):
        for limit_file, use_file, prefix in _GROUP_FILES:
            limit = system_text(group / limit_file)
            # "No limit" is "max" in version 2, and nearly 2**63 in version 1.
            if limit.isdigit() and int(limit) < 1 << 60:
                use, counters = system_text(group / use_file), system_text(group / "memory.stat")
                cached = sum(_counter(counters, f"{prefix}{kind}_file") or 0 for kind in ("active", "inactive"))
                yield max(0, int(limit) - max(0, int(use) - cached if use.isdigit() else 0))


def _without_proc() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _free_percentage() // 100


def _free_percentage() -> int:
    """What macOS's `memory_pressure` reports. Its count of free pages is near zero on any machine in use."""
    if sys.platform == "darwin":
        import ctypes

        level, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        read = ctypes.CDLL(None).sysctlbyname
        failed = read(b"kern.memorystatus_level", ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t())
        if not failed and 0 < level.value <= 100:
            return level.value
    return 100


def _counter(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}\s+([0-9]+)", text, re.MULTILINE)
    return int(match[1]) if match else None
