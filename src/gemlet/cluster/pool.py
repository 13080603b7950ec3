"""Deploying the replicas, knowing which of them are up, and removing them."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from gemlet.cluster.connection import Share, ignore_signals, last_line
from gemlet.cluster.ray_internals import serve_is_running
from gemlet.cluster.replica import Build, Replica
from gemlet.cluster.router import Target
from gemlet.errors import GemletError
from gemlet.server.errors import log

_RELOAD_SECONDS = 30  # before a replacement that could not load the model tries again
_REMOVAL_SECONDS = 30  # a cluster that has died never answers


@contextmanager
def deployed(count: int, share: Share, build: Build) -> Iterator["Pool"]:
    """Each replica is an application of its own, with no HTTP route, so a shared cluster's proxies do not expose it."""
    deployment = serve.deployment(
        Replica,
        ray_actor_options=share.reserved,
        max_ongoing_requests=1 << 20,  # the app has its own limit, and its own answer beyond it
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
        logging_config={"enable_access_log": False},
    )
    run = secrets.token_hex(4)
    names = [f"gemlet-{run}-{number}" for number in range(count)]
    logging.getLogger("ray.serve").addFilter(lambda record: False)  # Serve sets its level and handlers itself
    started_serve = not serve_is_running()
    try:
        try:
            if started_serve:
                serve.start(proxy_location="Disabled")
            handles = serve.run_many([serve.RunTarget(deployment.bind(share, build), name, None) for name in names])
        except Exception as error:
            raise GemletError(f"Ray Serve could not start the replicas: {last_line(error)}") from None
        yield Pool(handles)
    finally:
        ignore_signals()
        if share.memory is None:  # a cluster that gemlet started is about to end as a whole
            remover = threading.Thread(target=_remove, args=(names, started_serve), daemon=True)
            remover.start()
            remover.join(_REMOVAL_SECONDS)


def _remove(names: list[str], started_serve: bool) -> None:
    """Serve goes too if it was started for these alone: without its proxies it would puzzle the next user."""
    try:
        if started_serve and serve.status().applications.keys() <= set(names):
            serve.shutdown()  # type: ignore[no-untyped-call]
        else:
            for name in names:
                serve.delete(name)
    except Exception as error:
        log.warning("The applications %s may still be on the cluster: %s", ", ".join(names), last_line(error))


class LiveReplica(Target):
    """One process of a replica, from when it has loaded the model."""

    def __init__(self, number: int, handle: DeploymentHandle[Any], description: str) -> None:
        super().__init__()
        self.number, self.handle, self.description = number, handle, description
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Pool:
    """The replicas as the front sees them. Only the event loop touches it."""

    def __init__(self, handles: list[DeploymentHandle[Any]]) -> None:
        self.handles = handles
        self.up: list[LiveReplica] = []
        self._supervisors: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns when all have loaded the model, and raises as soon as one cannot."""
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[None] = loop.create_future()
        loaded: list[asyncio.Future[None]] = [loop.create_future() for _ in self.handles]
        self._supervisors = [asyncio.create_task(self._supervise(*pair)) for pair in enumerate(loaded)]
        await asyncio.gather(*loaded)

    def stop(self) -> None:
        """End every reply, now and from now on."""
        if not self.stopped.done():
            self.stopped.set_result(None)

    async def _supervise(self, number: int, loaded: asyncio.Future[None]) -> None:
        while True:
            try:
                await self._follow(number, loaded)
            except Exception as error:
                failed = isinstance(error, GemletError)
                problem = str(error) if failed else f"Replica {number} has ended: {last_line(error)}"
                if not loaded.done():
                    return loaded.set_exception(GemletError(problem))
                log.warning("%s", problem if failed else f"Replica {number} has ended; Ray Serve will replace it.")
                await asyncio.sleep(_RELOAD_SECONDS if failed else 2)

    async def _follow(self, number: int, loaded: asyncio.Future[None]) -> None:
        """Follows one process of a replica until it ends. The call waits for as long as the replica has no process."""
        handle, replica = self.handles[number], None
        reports: Any = handle.options(method_name="reports", stream=True).remote()
        try:
            async for kind, text in reports:
                if kind == "failed":
                    raise GemletError(text)
                if kind == "log":
                    log.warning("Replica %d: %s", number, text)
                    continue
                self.up.append(replica := LiveReplica(number, handle, text))
                if loaded.done():
                    log.warning("Replica %d is back.", number)
                else:
                    loaded.set_result(None)
        finally:
            reports.cancel()
            if replica:
                self.up.remove(replica)
                replica.lost.set_result(None)
