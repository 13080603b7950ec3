"""The kernels compile for each supported chip, which needs no GPU, and fit its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cuda.compiling import TYPES
from tests.backends.cuda.planning import CHIPS

pytestmark = pytest.mark.gpu_kernels

NEEDED = {
    *("row_stage", "product_stage", "experts", "list_entries", "attend", "merge_splits"),
    *("penalise", "find_peaks", "choose_groups", "rank_group"),
    *(f"{kind} times {what}" for kind in [*TYPES, "experts"] for what in ("rows", "a vector")),
    *("heads of 256", "heads of 512", "keys in float16", "keys in int8", "keys in float32"),
}


@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_compile_within_shared_memory(chip, tmp_path):
    # Triton decides once in a process whether it interprets.
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.compiling", chip],
        cwd=Path(__file__).parents[3],
        env=variables | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > CHIPS[chip].shared_bytes] == []
    assert NEEDED - {trait for kernel in kernels for trait in kernel["traits"]} == set()
