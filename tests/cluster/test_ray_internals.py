"""That Ray still has, and still goes through, each private name that `cluster/ray_internals.py` relies on.

This reads Ray's source, so that it names what has moved without starting Ray. on_ray.py checks the effects.
"""

import ast
import importlib.util
from pathlib import Path

import pytest

import gemlet

RAY = Path(importlib.util.find_spec("ray").origin).parent


def source_of(file: str, function: str) -> str:
    nodes = ast.walk(ast.parse((RAY / file).read_text()))
    found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function]
    assert found, f"Ray's {file} no longer defines {function}"
    return ast.unparse(found[0])


@pytest.mark.parametrize(
    ("file", "function", "use"),
    [
        ("_private/node.py", "start_head_processes", "self.start_api_server("),
        ("_private/node.py", "start_api_server", "ray._private.services.start_api_server("),
        ("_private/services.py", "start_api_server", "dashboard.py"),
        ("_private/utils.py", "set_sigterm_handler", "signal.SIGTERM"),
        ("_private/worker.py", "init", "ray._private.utils.set_sigterm_handler("),
        ("_private/worker.py", "init", "kwargs.pop('_temp_dir'"),
        ("_private/worker.py", "print_worker_logs", "if not _worker_logs_enabled:"),
        ("_private/state.py", "available_resources_per_node", "def available_resources_per_node()"),
    ],
)
def test_ray_still_uses_the_hook(file, function, use):
    assert use in source_of(file, function)


def test_nothing_else_starts_the_process_that_asks_metadata_addresses():
    text = "".join(path.read_text() for path in (RAY / "_private").glob("*.py"))
    assert text.count("services.start_api_server(") == 1


def test_serves_controller_has_the_same_name():
    constants = (RAY / "serve/_private/constants.py").read_text().splitlines()
    assert {'SERVE_CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"', 'SERVE_NAMESPACE = "serve"'} <= set(constants)


def test_only_one_file_names_rays_private_modules():
    files = Path(gemlet.__file__).with_name("cluster").glob("*.py")
    assert [path.name for path in files if "._private" in path.read_text()] == ["ray_internals.py"]
