"""Ollama's routes but for chat and generate: embedding, and listing, showing, pulling and deleting models."""

import asyncio
import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemlet import hub
from gemlet.api import Embedder, Model
from gemlet.api.options import sampling_from
from gemlet.api.raw_prompts import find_fim
from gemlet.chat import ChatFormat
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.media.encoder import open_vision
from gemlet.server.catalog import Offer
from gemlet.server.embeddings import Check, embedding_response
from gemlet.server.errors import ApiError, Json, json_response
from gemlet.server.events import Events, send_events, watch_disconnect
from gemlet.server.model_pool import Resident
from gemlet.server.protocols.ollama import JsonLines, ModelRequest, line, nanoseconds, stored_as, tagged
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Left, Service, opening
from gemlet.tokenizer import load_tokenizer

router = APIRouter()

VERSION = "0.32.0"  # of Ollama, whose API this follows. Clients decide by it which fields they may send

_PROGRESS_SECONDS = 0.25
_NEVER = datetime(2318, 1, 1, tzinfo=UTC).timestamp()  # Ollama, too, gives a far date for a model that stays
# Ollama's names for the options that a model's files give defaults for.
_PARAMETERS = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repeat_penalty": "repetition_penalty"}


class NamingRequest(Payload):
    model: str = Field(min_length=1, max_length=512, validation_alias=AliasChoices("model", "name"))
    stream: bool | None = None


class EmbedRequest(ModelRequest):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class OlderEmbedRequest(ModelRequest):
    prompt: str = ""


@router.head("/", include_in_schema=False)
async def heartbeat() -> Response:
    """Ollama's own command asks this before anything else."""
    return Response()


@router.get("/api/version")
async def version() -> Response:
    return json_response({"version": VERSION})


@router.get("/api/tags")
def tags(service: CurrentService) -> Response:
    return json_response({"models": [_entry(offer.name, stored_as(offer)) for offer in service.catalog.offers()]})


@router.get("/api/ps")
async def running(service: CurrentService) -> Response:
    return json_response({"models": [_running_entry(resident) for resident in service.pool.residents()]})


@router.post("/api/show")
async def show(body: NamingRequest, service: CurrentService) -> Response:
    with service.admit():
        return json_response(await asyncio.to_thread(lambda: _shown(service, service.catalog.find(body.model))))


@router.post("/api/embed")
async def embed(body: EmbedRequest, request: Request, service: CurrentService) -> Response:
    """As in Ollama, no prompt goes before a text. But a text that is too long is embedded in pieces, and never cut."""
    texts = [body.input] if isinstance(body.input, str) and body.input else list(body.input or ())
    began = time.perf_counter()

    def work(name: str, embedder: Embedder, check: Check) -> tuple[Json, int]:
        loading = time.perf_counter() - began
        counts = [embedder.count_tokens(text, None) for text in texts]
        if body.truncate is False and max(counts, default=0) > embedder.max_tokens:
            raise ApiError(400, f"The input length exceeds the context length of {embedder.max_tokens} tokens.")
        vectors = embedder.embed(texts, None, body.dimensions or None, check).tolist()
        times = {"total_duration": nanoseconds(time.perf_counter() - began), "load_duration": nanoseconds(loading)}
        return {"model": tagged(name), "embeddings": vectors, "prompt_eval_count": sum(counts)} | times, sum(counts)

    return await embedding_response(service, request, body.model, len(texts), work, body.keep_seconds)


@router.post("/api/embeddings")
async def older_embed(body: OlderEmbedRequest, request: Request, service: CurrentService) -> Response:
    def work(name: str, embedder: Embedder, check: Check) -> tuple[Json, int]:
        if not body.prompt:
            return {"embedding": []}, 0
        vector = embedder.embed(body.prompt, None, on_progress=check)
        return {"embedding": vector.tolist()}, embedder.count_tokens(body.prompt, None)

    return await embedding_response(service, request, body.model, 1, work, body.keep_seconds)


@router.post("/api/pull")
async def pull(body: NamingRequest, service: CurrentService) -> Response:
    if not service.settings.allow_pull:
        raise ApiError(
            403, "Clients may not download models; run `gemlet pull` on the server, or give it --allow-pull."
        )
    return _PullResponse(service, body)


@router.delete("/api/delete")
def delete(body: NamingRequest, service: CurrentService) -> Response:
    if not service.settings.allow_delete:
        raise ApiError(403, "Clients may not delete models; run `gemlet rm` on the server, or give it --allow-delete.")
    if not (offer := service.catalog.known(body.model)):
        raise ApiError(404, "The server has no model of that name.", "model_not_found", "model")
    if offer in service.catalog.named:
        raise ApiError(400, f"The server was started with {offer.name}, so it cannot be deleted.")
    hub.remove(offer.name)
    service.pool.unload(offer.source)
    return Response()


class _PullResponse(JsonLines, Response):
    """A download ends when the client leaves, and the next one goes on from there."""

    def __init__(self, service: Service, body: NamingRequest) -> None:
        super().__init__()
        self._service, self._body = service, body
        self._status: Json = {"status": "pulling manifest"}

    def keep_alive(self) -> Iterable[str]:
        yield line(self._status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(), watch_disconnect(receive) as disconnect:
            download = asyncio.get_running_loop().run_in_executor(self._service.waiting, self._pull, disconnect.done)

            async def read() -> Events:
                await asyncio.shield(download)
                return Events(line({"status": "success"}), last=True)

            if self._body.stream is False:
                await Response((await read()).text, media_type="application/json")(scope, receive, send)
            else:
                await send_events(send, read, self, _PROGRESS_SECONDS)

    def _pull(self, left: Left) -> None:
        def report(done: int, total: int | None) -> None:
            self._service.check_wanted(left)
            digest = hashlib.sha256(f"{self._body.model} {total}".encode()).hexdigest()  # clients draw a bar for each
            status = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
            self._status = status | {"total": total or done, "completed": done}

        hub.pull(self._body.model, report)


def _entry(name: str, files: hub.LocalModel) -> Json:
    entry = {"name": tagged(name), "model": tagged(name), "size": files.size, "digest": files.digest}
    return entry | {"modified_at": files.modified.isoformat(), "details": _details(files)}


def _details(files: hub.LocalModel) -> Json:
    millions = files.parameters / 1e6
    return {
        "parent_model": "",
        "format": "safetensors" if files.path.is_dir() else "gguf",
        "family": files.family,
        "families": [files.family],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.3g}M",
        "quantization_level": files.quantization,
    }


def _running_entry(resident: Resident) -> Json:
    """`requests` and `processor` are gemlet's own, for `gemlet ps`."""
    return _entry(resident.source.name, resident.source.files) | {
        "size": resident.used_bytes,
        "size_vram": 0,
        "context_length": resident.context,
        "expires_at": datetime.fromtimestamp(min(resident.expires_at, _NEVER), UTC).isoformat(),
        "requests": resident.requests,
        "processor": resident.model.description if isinstance(resident.model, Model) else "native",
    }


def _shown(service: Service, offer: Offer) -> Json:
    files, resident = stored_as(offer), service.pool.resident(offer.source)
    information = {
        "general.architecture": files.family,
        "general.basename": offer.name,
        "general.parameter_count": files.parameters,
        f"{files.family}.context_length": resident.context if resident else offer.source.context,
        f"{files.family}.embedding_length": files.width,
    }
    shown = {"modified_at": files.modified.isoformat(), "details": _details(files), "model_info": information}
    with opening(offer):
        abilities = {"capabilities": ["embedding"]} if offer.source.is_embedder else _abilities(files)
    return {"modelfile": "", "parameters": "", "template": "", "system": files.system} | shown | abilities


@lru_cache(64)
def _abilities(files: hub.LocalModel) -> Json:
    """From its tokenizer, without its weights: editors ask this of every model at once."""
    checkpoint = open_checkpoint(files.path)
    tokenizer = load_tokenizer(checkpoint)
    chat_format = ChatFormat(tokenizer, checkpoint.spec.family) if tokenizer and tokenizer.template else None
    has = {
        "completion": True,
        "tools": chat_format,
        "thinking": chat_format and chat_format.can_think,
        "insert": find_fim(tokenizer),
        "vision": _sees(checkpoint),
    }
    sampling = sampling_from({}, checkpoint)
    parameters = {name: getattr(sampling, own) for name, own in _PARAMETERS.items()} | json.loads(
        files.defaults or "{}"
    )
    pairs = [
        (name, one) for name, value in parameters.items() for one in (value if isinstance(value, list) else [value])
    ]
    return {
        "capabilities": [name for name, present in has.items() if present],
        "template": chat_format.source if chat_format else "",
        "parameters": "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in pairs),
    }


def _sees(checkpoint: Checkpoint) -> bool:
    with suppress(GemletError):
        open_vision(checkpoint, progress=False, download=False)
        return True
    return False
