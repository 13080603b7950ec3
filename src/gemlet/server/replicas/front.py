"""The process that clients talk to. It guards, holds the uploads, and passes all else to a replica."""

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

from gemlet.server import documents
from gemlet.server.app import guarded_app
from gemlet.server.listener import Server
from gemlet.server.metrics import request_counter
from gemlet.server.refusals import Json
from gemlet.server.replicas.client import Client
from gemlet.server.replicas.pool import Member, Pool
from gemlet.server.replicas.replica import Lent
from gemlet.server.replicas.router import Router, blocks_of
from gemlet.server.service import Admission
from gemlet.server.settings import Settings

_ASKING = ("/documents/read", "/documents/ask")
_PROMPTED = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", *_ASKING)
_PASSED_ON = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "server")
_ATTEMPTS = 2  # a request that is itself what kills replicas must not go round them all
_METRICS_SECONDS = 5


class FrontServer(Server):
    def __init__(self, front: "Front", on_ready: Callable[[str], None]) -> None:
        super().__init__(front.app)
        self._pool, self._on_ready = front.runner, on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await self._pool.start()
        await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready("; ".join(sorted({member.description for member in self._pool.up})))


class Front(Admission):
    """Stands in for `Service` where a route or the host needs no model."""

    def __init__(self, pool: Pool, settings: Settings, adapters: Iterable[str], by_prefix: bool) -> None:
        super().__init__(settings)
        self.runner = self._pool = pool
        self._router, self._adapters, self._by_prefix = Router(), list(adapters), by_prefix
        self._requests = request_counter(CollectorRegistry())
        self.app: FastAPI = guarded_app(settings, self._requests)
        self.app.state.service = self
        self.app.router.routes.clear()  # /openapi.json must describe the whole app
        self.app.post("/documents")(documents.upload)
        self.app.delete("/documents/{upload}")(documents.forget)
        self.app.get("/metrics")(self._metrics)
        self.app.router.add_route("/{path:path}", self)  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = None  # for the count of requests: a replica's answer names it
        body, path, tenant = await Request(scope, receive).body(), scope["path"], scope.get("state", {}).get("tenant")
        passed = {key: scope[key] for key in _PASSED_ON if key in scope}
        passed["headers"] = [pair for pair in scope["headers"] if pair[0] != b"origin"]
        blocks: list[bytes] | None = None
        if path in _PROMPTED and scope["method"] == "POST":
            scope["route"], fields = SimpleNamespace(path=path), _fields(body)
            adapter = fields.get("model") if fields.get("model") in self._adapters else ""
            blocks = blocks_of(fields, f"{tenant} {adapter}") if self._by_prefix else []
            if path in _ASKING and isinstance(named := fields.get("documents"), list):
                lent = {one: self.app.state.uploads.use(tenant, one) for one in named if isinstance(one, str)}
                passed["state"] = {"uploads": Lent(lent)}

        client, tried = Client(scope, receive, send), list[Member]()
        try:
            while not client.started and len(tried) < _ATTEMPTS and not self._pool.stopped.done():
                if not (members := [member for member in self._pool.up if member not in tried]):
                    break
                members = [member for member in members if member.load < self.settings.most_requests] or members
                tried.append(member := members[self._router.choose(members, blocks)])
                await self._relay(member, passed, body, client)
                if client.finished:
                    return
        finally:
            client.left.cancel()
        if self._pool.stopped.done():
            await client.fail("The server is stopping.")
        else:
            await client.fail("The replica that was answering has ended." if tried else "No replica is running.")

    async def _relay(self, member: Member, scope: Scope, body: bytes, client: Client) -> None:
        """Until the answer is whole, or the client, the replica or the server is gone."""
        answer: Any = member.handle.options(method_name="answer", stream=True).remote(scope, body)

        async def copy() -> None:
            with suppress(Exception):  # whatever Ray calls it, the replica is lost to this request
                async for messages in answer:
                    for message in messages:
                        await client.send(message)

        copying = asyncio.create_task(copy())
        member.load += 1
        try:
            ends = copying, client.left, member.lost, self._pool.stopped
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            member.load -= 1
            if not client.answered:
                answer.cancel()
            copying.cancel()

    async def _metrics(self) -> Response:
        """Requests are counted here. All else is each replica's own, under the label `replica`."""
        up = Metric("gemlet_replica_up", "Whether a replica is taking requests.", "gauge")
        families = {family.name: family for family in (up, *self._requests.collect())}
        counted_here, members = set(families), list(self._pool.up)
        for number in range(len(self._pool.handles)):
            up.add_sample(up.name, {"replica": str(number)}, sum(member.number == number for member in members))
        for member, found in zip(members, await asyncio.gather(*map(_metrics_of, members)), strict=True):
            for family in (family for family in found if family.name not in counted_here):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"replica": str(member.number)}, sample.value)
        return Response(generate_latest(SimpleNamespace(collect=families.values)), media_type=CONTENT_TYPE_LATEST)


def _fields(body: bytes) -> Json:
    """What is wrong with a body is for the replica to say."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    return {}


async def _metrics_of(member: Member) -> list[Metric]:
    call: Any = member.handle.options(method_name="metrics").remote()
    try:
        async with asyncio.timeout(_METRICS_SECONDS):
            return list(await call)
    except Exception:
        call.cancel()
        return []
