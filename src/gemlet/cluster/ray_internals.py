"""Every use of Ray's private parts, for what it has no option to do. A test fails if a release of Ray moves one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import state, utils, worker
from ray._private.node import Node

SERVE_CONTROLLER = {"name": "SERVE_CONTROLLER_ACTOR", "namespace": "serve"}  # importing them would load all of Serve


def init(*, folder: str | None = None, **options: Any) -> None:
    """`ray.init`, without Ray's logs, its handler of SIGTERM or its API server. Its files go in `folder`."""
    # Otherwise the notice of a dead worker goes to stdout, among the records.
    worker._worker_logs_enabled = False  # noqa: SLF001
    # A new cluster starts the API server even with no dashboard and no usage statistics, and that process asks the
    # clouds' metadata addresses where it is.
    with _disabled(Node, "start_api_server"), _disabled(utils, "set_sigterm_handler"):
        ray.init(_temp_dir=folder, **options)


def free_cpus_by_node() -> list[int]:
    nodes = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return [int(node.get("CPU", 0)) for node in nodes.values()]


def serve_is_running() -> bool:
    try:
        ray.get_actor(**SERVE_CONTROLLER)
    except ValueError:
        return False
    return True


@contextmanager
def _disabled(owner: object, name: str) -> Iterator[None]:
    """The function does nothing during the block. If Ray no longer has it, this raises, so that Ray does not start."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: None)
    try:
        yield
    finally:
        setattr(owner, name, original)
