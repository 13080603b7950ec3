"""Starting or joining a cluster, working out each replica's share of it, and leaving nothing behind."""

import importlib.util
import logging
import math
import os
import secrets
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import psutil

from gemlet.errors import GemletError, needs_extra
from gemlet.planning.sizes import available_memory
from gemlet.system import SHORT_TEMPORARY_FOLDER, STOP_SIGNALS, usable_cores

T = TypeVar("T")

_OBJECT_STORE_BYTES = 1 << 30  # only requests and files in transit lie there; Ray would take 30% of the memory
_KILL_SECONDS = 30  # a process that is stuck in the kernel never ends


@dataclass(frozen=True)
class Share:
    """One replica's part of a cluster."""

    threads: int
    gpus: float
    memory: int | None  # known only on a cluster that gemlet started
    paths: Sequence[str]  # that its node must have

    @property
    def reserved(self) -> dict[str, Any]:
        """Ray's options for an actor. A cluster that gemlet started has no other users, so no core is reserved."""
        return {"num_cpus": self.threads if self.memory is None else 0, "num_gpus": self.gpus}

    def load(self, load: Callable[[int], T]) -> T:
        """Calls `load` with the number of threads, in the replica's process. Errors name a joined cluster's node."""
        if 0 < self.gpus < 1:  # or each would keep prompts in half of the whole card
            os.environ.setdefault("GEMLET_CACHE_MEMORY", "1G")
        if self.memory is not None:
            os.environ["GEMLET_MEMORY"] = f"{max(1, self.memory >> 20)}M"  # or each would plan for all of it
            return load(self.threads)
        node = socket.gethostname()
        for path in self.paths:
            if not Path(path).exists():
                raise GemletError(
                    f"The node {node} has no {path}; put it at that path on every node, or name a model on the hub."
                )
        try:
            return load(min(self.threads, usable_cores()))  # Ray counts hyperthreads
        except (GemletError, OSError) as error:
            raise GemletError(f"On the node {node}: {error}") from None


@dataclass(frozen=True)
class Cluster:
    replicas: int
    address: str | None = None  # None starts one on this machine

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("ray"):
            raise GemletError(needs_extra("--replicas", "ray"))

    @contextmanager
    def connect(self, threads: int | None, device: str, paths: Sequence[str]) -> Iterator[Share]:
        """On the main thread. However the block ends, so does every process that was started for it."""
        memory = available_memory() // self.replicas if self.address is None else None
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, handler := signal.getsignal(number))
                if handler == signal.SIG_DFL:
                    signal.signal(number, _exit)
            try:
                with _signals_held():
                    if self.address is None:
                        _start(self.replicas, stack)
                    else:
                        _join(self.address, stack)
                signal.signal(signal.SIGTERM, _exit)  # Ray's core has installed a handler of its own
                yield Share(self._threads(threads), self._gpus(device), memory, paths)
            finally:
                ignore_signals()

    def _threads(self, wanted: int | None) -> int:
        if self.address is None:
            return wanted or max(1, usable_cores() // self.replicas)
        from gemlet.cluster import ray_internals

        return threads_each(ray_internals.free_cpus_by_node(), self.replicas, wanted)

    def _gpus(self, device: str) -> float:
        import ray

        free = int(ray.available_resources().get("GPU", 0)) if device in ("auto", "cuda", "torch-cuda") else 0
        # Rounded down to Ray's unit, so that the fractions fit into one.
        return math.floor(1e4 / math.ceil(self.replicas / free)) / 1e4 if free else 0


def threads_each(free: Sequence[int], replicas: int, wanted: int | None) -> int:
    """The most that every replica can have, given the free CPUs of each node. Ray itself would wait for ever."""
    for threads in [wanted] if wanted else range(max(free, default=0), 0, -1):
        if sum(cpus // threads for cpus in free) >= replicas:
            return threads
    raise GemletError(
        f"The cluster has no room for --replicas {replicas} with --threads {wanted or 1} (free CPUs: {sum(free)})."
    )


def ignore_signals() -> None:
    """Until `connect` ends, so that a second Ctrl-C cannot leave half a cluster behind."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def last_line(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _signals_held() -> Iterator[None]:
    """A first signal takes effect after the block, since an exception in the middle of `ray.init` can crash Ray.

    A second does so at once: Ray tries for minutes to join something that accepts connections and is no cluster.
    """
    handlers = {number: handler for number in STOP_SIGNALS if callable(handler := signal.getsignal(number))}
    held: list[signal.Signals] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(signal.Signals(number))
        if len(held) > 1:
            handlers[held[0]](held[0], frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            handlers[held[0]](held[0], None)


def _init(failure: str, **options: Any) -> None:
    from gemlet.cluster import ray_internals

    try:
        with warnings.catch_warnings(action="ignore"):
            ray_internals.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        raise GemletError(f"{failure}: {last_line(error)}") from None


def _start(replicas: int, stack: ExitStack) -> None:
    os.environ |= {
        # Despite its name this holds on Linux too, where it binds Ray's own services to loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Serve's replicas listen on every address regardless, and other users can reach loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_SERVE_ENABLE_HA_PROXY": "0",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    }
    # Ray's sockets go inside this folder.
    temporary = tempfile.TemporaryDirectory(prefix="gemlet-", dir=SHORT_TEMPORARY_FOLDER, ignore_cleanup_errors=True)
    folder = stack.enter_context(temporary)
    stack.enter_context(_reaping(folder))
    _init(
        "Ray did not start",
        address="local",
        include_dashboard=False,
        num_cpus=replicas,
        resources={"TPU": 0},  # detecting one would ask a cloud's metadata address
        object_store_memory=_OBJECT_STORE_BYTES,
        folder=folder,
    )


@contextmanager
def _reaping(folder: str) -> Iterator[None]:
    """Ends all Ray's processes. Ray waits neither for its workers nor for what an interrupted start leaves."""
    import ray

    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - earlier
        ray.shutdown()
        _kill_all(started, folder)


def _kill_all(known: Collection[object], folder: str) -> None:
    """Returns when the `known` processes, and all that Ray started with this folder, have ended.

    Ray goes on starting processes while it is stopped. They are nobody's descendants by then, and one that lived
    would create the folder again.
    """
    marks = {f"--temp-dir={folder}", f"--temp_dir={folder}"}
    deadline, found = time.monotonic() + _KILL_SECONDS, True
    while found and time.monotonic() < deadline:
        time.sleep(0.02)
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (process in known or marks & set(process.cmdline())) and process.status() != psutil.STATUS_ZOMBIE:
                    found = True
                    process.kill()


def _join(address: str, stack: ExitStack) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise GemletError(f"--ray-address must be auto or the head's HOST:PORT, not {address!r:.80}.")
        try:
            socket.create_connection((host.strip("[]"), int(port)), 5).close()  # Ray would try for minutes
        except (OSError, UnicodeError):
            raise GemletError(f"No Ray cluster answers at {address}.") from None
    import ray

    stack.callback(ray.shutdown)
    _init(f"Cannot join the Ray cluster at {address}", address=address)
