"""Byte counts as people write them, and the memory that plans can count on."""

import os
import re

from gemlet.errors import GemletError
from gemlet.system import free_memory

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}


def parse_size(text: str, name: str) -> int:
    """`16G`, `16GB` and `16GiB` are all 16 × 2³⁰, as memory is sold. `name` is the setting's, for the error."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise GemletError(f"{name} must be a size such as 16G or 512M, not {text[:40]!r}.")
    return size


def format_size(size: float) -> str:
    for letter, unit in reversed(_UNITS.items()):
        if (value := size / unit) >= 1:
            return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {letter}iB"
    return f"{size:.0f} B"


def available_memory() -> int:
    """GEMLET_MEMORY, or else what the system has free."""
    if given := os.environ.get("GEMLET_MEMORY"):
        return parse_size(given, "GEMLET_MEMORY")
    return free_memory()
