"""The process that clients talk to. It checks requests, holds the uploads, and passes all else to a replica."""

import asyncio
import json
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet.cluster.client import Client
from gemlet.cluster.pool import LiveReplica, Pool
from gemlet.cluster.replica import ForwardedUploads
from gemlet.cluster.router import Router, blocks_of
from gemlet.server import documents
from gemlet.server.app import guarded_app
from gemlet.server.errors import Json
from gemlet.server.listener import Server
from gemlet.server.metrics import request_counter
from gemlet.server.protocols import PROTOCOLS
from gemlet.server.service import BaseService
from gemlet.server.settings import Settings

_PROMPT_PATHS = (*(protocol.path for protocol in PROTOCOLS), *documents.FORWARDED_PATHS)
_FORWARDED_KEYS = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "server")
_ATTEMPTS = 2  # a request that is itself what kills replicas must not go round them all
_METRICS_SECONDS = 5


class FrontServer(Server):
    def __init__(self, front: "Front", on_ready: Callable[[str], None]) -> None:
        super().__init__(front.app)
        self._pool, self._on_ready = front.pool, on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await self._pool.start()
        await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready("; ".join(sorted({replica.description for replica in self._pool.up})))


class Front(BaseService):
    """Takes the place of `Service` in the process that has no model."""

    def __init__(self, pool: Pool, settings: Settings, models: Iterable[str], by_prefix: bool) -> None:
        """`models` are the names, besides the default, whose prompts the router keeps apart."""
        super().__init__(settings)
        self.pool = pool
        self._router, self._models, self._by_prefix = Router(), list(models), by_prefix
        self._requests = request_counter(CollectorRegistry())
        self.app: FastAPI = guarded_app(settings, self._requests)
        self.app.state.service = self
        self.app.router.routes.clear()  # /openapi.json must describe the whole app
        self.app.include_router(documents.front_router)
        self.app.get("/metrics")(self._metrics)
        for path in (*_PROMPT_PATHS, "/{path:path}"):  # the first are named so that the log can say what was refused
            self.app.router.add_route(path, self)  # type: ignore[arg-type]

    def stop(self) -> None:
        super().stop()
        self.pool.stop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = None  # for the count of requests: a replica's answer names it
        body = await Request(scope, receive).body()
        forwarded, blocks = self._prepare(scope, body)
        client, tried = Client(scope, receive, send), list[LiveReplica]()
        try:
            while not client.started and len(tried) < _ATTEMPTS and not self.pool.stopped.done():
                if not (replicas := [replica for replica in self.pool.up if replica not in tried]):
                    break
                replicas = [replica for replica in replicas if replica.load < self.settings.most_requests] or replicas
                tried.append(replica := replicas[self._router.choose(replicas, blocks)])
                await self._relay(replica, forwarded, body, client)
                if client.finished:
                    return
        finally:
            client.left.cancel()
        if self.pool.stopped.done():
            await client.fail("The server is stopping.")
        else:
            await client.fail("The replica that was answering has ended." if tried else "No replica is running.")

    def _prepare(self, scope: Scope, body: bytes) -> tuple[Scope, list[bytes] | None]:
        """The scope that a replica gets, and the prompt's blocks for the router if the request has a prompt."""
        forwarded = {key: scope[key] for key in _FORWARDED_KEYS if key in scope}
        forwarded["headers"] = [pair for pair in scope["headers"] if pair[0] != b"origin"]
        if scope["path"] not in _PROMPT_PATHS or scope["method"] != "POST":
            return forwarded, None
        scope["route"] = SimpleNamespace(path=scope["path"])
        fields, tenant = _fields(body), scope["state"]["tenant"]
        if scope["path"] in documents.FORWARDED_PATHS and isinstance(named := fields.get("documents"), list):
            uploads = {one: self.app.state.uploads.use(tenant, one) for one in named if isinstance(one, str)}
            forwarded["state"] = {"uploads": ForwardedUploads(uploads)}
        model = fields.get("model") if fields.get("model") in self._models else ""
        return forwarded, blocks_of(fields, f"{tenant} {model}") if self._by_prefix else []

    async def _relay(self, replica: LiveReplica, scope: Scope, body: bytes, client: Client) -> None:
        """Until the answer is whole, or the client, the replica or the server is gone."""
        answer: Any = replica.handle.options(method_name="answer", stream=True).remote(scope, body)

        async def copy() -> None:
            with suppress(Exception):  # whatever Ray calls it, the replica is lost to this request
                async for messages in answer:
                    for message in messages:
                        await client.send(message)

        copying = asyncio.create_task(copy())
        replica.load += 1
        try:
            ends = copying, client.left, replica.lost, self.pool.stopped
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            replica.load -= 1
            if not client.answered:
                answer.cancel()
            copying.cancel()

    async def _metrics(self) -> Response:
        """Requests are counted here. All else is each replica's own, under the label `replica`."""
        up = Metric("gemlet_replica_up", "Whether a replica is taking requests.", "gauge")
        families = {family.name: family for family in (up, *self._requests.collect())}
        counted_here, replicas = set(families), list(self.pool.up)
        for number in range(len(self.pool.handles)):
            up.add_sample(up.name, {"replica": str(number)}, sum(replica.number == number for replica in replicas))
        for replica, found in zip(replicas, await asyncio.gather(*map(_metrics_of, replicas)), strict=True):
            for family in (family for family in found if family.name not in counted_here):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"replica": str(replica.number)}, sample.value)
        return Response(generate_latest(SimpleNamespace(collect=families.values)), media_type=CONTENT_TYPE_LATEST)


def _fields(body: bytes) -> Json:
    """What is wrong with a body is for the replica to say."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    return {}


async def _metrics_of(replica: LiveReplica) -> list[Metric]:
    call: Any = replica.handle.options(method_name="metrics").remote()
    try:
        async with asyncio.timeout(_METRICS_SECONDS):
            return list(await call)
    except Exception:
        call.cancel()
        return []
