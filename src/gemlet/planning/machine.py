"""The memory that plans count on."""

import os

from gemlet.planning.sizes import parse_size
from gemlet.system import free_memory


def available_memory() -> int:
    """GEMLET_MEMORY, or else what the system has free."""
    if given := os.environ.get("GEMLET_MEMORY"):
        return parse_size(given, "GEMLET_MEMORY")
    return free_memory()
