"""The ASGI application: its routes, and the guards before them."""

from collections.abc import Mapping, Sequence
from typing import cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.telemetry import TelemetryConfig
from prometheus_client import Counter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from gemlet import hub
from gemlet.api import Embedder, Model
from gemlet.documents.retrieval.corpus import EmbedderChoice
from gemlet.server import documents, embeddings, information, ollama_models, page_files
from gemlet.server.catalog import Catalog, Offer, offers_of
from gemlet.server.errors import ApiError
from gemlet.server.guards import Guards
from gemlet.server.libraries import Libraries
from gemlet.server.model_pool import ModelPool
from gemlet.server.model_source import Source
from gemlet.server.protocols import PROTOCOLS, error_response
from gemlet.server.request_log import RequestLog
from gemlet.server.service import Service
from gemlet.server.settings import Settings
from gemlet.server.uploads import Uploads
from gemlet.system import use_one_heap

_ROUTERS = (
    *(protocol.router for protocol in PROTOCOLS),
    ollama_models.router,
    embeddings.router,
    information.router,
    documents.router,
    page_files.router,
)


def create_app(
    model: Model,
    settings: Settings | None = None,
    adapted: Mapping[str, Model] | None = None,
    embedder: EmbedderChoice = None,
) -> FastAPI:
    """Serves models that are already loaded, and no others. Those in `adapted` share the engine of `model`."""
    settings, adapted, pool = settings or Settings(), adapted or {}, ModelPool()
    source = Source(settings.name, hub.model_at(model.checkpoint.path), pinned=True)
    pool.adopt(source, [model, *adapted.values()])
    return _app(settings, offers_of(source, adapted), pool, embedder, None)


def loading_app(
    named: Sequence[Offer], settings: Settings, embedder: EmbedderChoice, on_demand: float | None
) -> FastAPI:
    """Loads the first of `named`, and as many of the others as fit. `on_demand` is that of `Catalog`."""
    use_one_heap()  # models are loaded and unloaded on many threads
    pool = ModelPool()
    app = _app(settings, named, pool, embedder, on_demand)
    first = named[0].source
    pool.adopt(first, models := first.load())  # on this thread, so that Ctrl-C stops it
    app.state.description = cast(Model, models[0]).description
    for source in (offer.source for offer in named if offer.source is not first):
        if not pool.resident(source) and pool.has_room(source):
            pool.adopt(source, source.load())
    return app


def _app(
    settings: Settings, named: Sequence[Offer], pool: ModelPool, embedder: EmbedderChoice, on_demand: float | None
) -> FastAPI:
    if isinstance(embedder, Embedder):  # searches use it without a hold, so it stays
        name = settings.embedder_name or embedder.name
        source = Source(name, hub.model_at(embedder.checkpoint.path), is_embedder=True, pinned=True)
        pool.adopt(source, [embedder])
        named = [*named, Offer(name, source)]
    service = Service(settings, Catalog(named, on_demand), pool, embedder)
    app = guarded_app(settings, service.metrics.requests)
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)
    return app


def guarded_app(settings: Settings, requests: Counter) -> FastAPI:
    """An app with the guards and the handlers of errors, but no routes yet."""
    # FastAPI's own pages of documentation load scripts from other hosts, and its telemetry can record requests.
    silent: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(title="gemlet", docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=silent)
    app.state.uploads = Uploads()
    app.state.libraries = Libraries(settings.libraries)
    app.exception_handler(RequestValidationError)(_invalid)
    app.exception_handler(HTTPException)(_unroutable)
    app.add_middleware(Guards, settings=settings, requests=requests)
    if settings.origins:
        app.add_middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"])
    if settings.log_requests:
        app.add_middleware(RequestLog)
    return app


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    # Of a union's complaints, the deepest comes from the alternative that was meant.
    worst = max(error.errors(), key=lambda one: len(one["loc"]))
    # The other steps of a location name alternatives, and are no part of the request.
    steps = [str(step) for step in worst["loc"][1:] if step != "str" and "[" not in str(step)]
    if worst["type"] == "json_invalid" or not steps:
        return error_response(ApiError(400, "The request's body must be a JSON object."), request.url.path)
    where = ".".join(steps)[:200]
    return error_response(ApiError(400, f"{where}: {worst['msg'][:300]}.", param=where), request.url.path)


async def _unroutable(request: Request, error: HTTPException) -> Response:
    path, message = request.scope["path"], f"{error.detail}."
    if error.status_code == 404:
        known = request.app.openapi()["paths"]
        message = f"There is no route {path!r:.80}."
        if path.startswith("/v1/v1/"):
            message = "The path has /v1 twice; this client adds it itself, so remove /v1 from the base URL."
        elif f"/v1{path}" in known:
            message = "The path is missing /v1; add /v1 to the end of the base URL."
    response = error_response(ApiError(error.status_code, message), path)
    response.headers.update(error.headers or {})
    return response
