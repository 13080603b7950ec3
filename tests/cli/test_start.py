"""What a start pays for."""

import subprocess
import sys

from gemlet.cli import COMMANDS

# Typer, and what it needs for plain help.
LIGHT = {"gemlet", "typer", "annotated_doc", "click", "shellingham"}


def test_help_imports_no_library_but_the_argument_parser():
    code = (
        "import sys; before = set(sys.modules); from gemlet.__main__ import main; main(); "
        "print(*sys.modules.keys() - before, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    loaded = set(done.stderr.split())
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names <= LIGHT
    assert not loaded & {"asyncio", "importlib.metadata", *(f"gemlet.cli.{name}" for name in COMMANDS)}


def test_a_search_imports_nothing_that_runs_a_model():
    code = "import sys; from gemlet.documents import search; import gemlet.cli.search; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"gemlet.api", "gemlet.engine"} & set(done.stdout.split())
