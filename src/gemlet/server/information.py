"""Routes that generate nothing: models, health, metrics and the tokenizer."""

import asyncio
from datetime import UTC, datetime

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from gemlet.server.errors import Json, json_response
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Service

router = APIRouter()


class TokenizeRequest(Payload):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = False


class DetokenizeRequest(Payload):
    model: str | None = None
    tokens: list[int]


@router.get("/health")
async def health() -> Response:
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(service: CurrentService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(service: CurrentService) -> Response:
    names = [*service.models, *([service.settings.embedder_name] if service.embedder else [])]
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return json_response({"object": "list", "data": [_card(service, name) for name in names]} | paging)


@router.get("/v1/models/{name:path}")
async def model(name: str, service: CurrentService) -> Response:
    """Any name finds a model, as it does in a request for a reply."""
    return json_response(_card(service, name))


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(body: TokenizeRequest, service: CurrentService) -> Response:
    _, model = service.find(body.model)
    encode = model.tokenizer.encode_prompt if body.add_special_tokens else model.tokenizer.encode
    with service.admit():
        tokens = await asyncio.to_thread(encode, body.prompt)
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.context})


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(body: DetokenizeRequest, service: CurrentService) -> Response:
    _, model = service.find(body.model)
    with service.admit():
        return json_response({"prompt": await asyncio.to_thread(model.detokenize, body.tokens)})


def _card(service: Service, requested: str) -> Json:
    """OpenAI's fields and Anthropic's do not clash, so one answer suits both."""
    (name, _), context = service.find(requested), service.engine.context
    task = "generation"
    if service.embedder and requested == service.settings.embedder_name:
        name, context, task = requested, service.embedder.max_tokens, "embedding"
    created = datetime.fromtimestamp(service.started, UTC).isoformat()
    openai = {"id": name, "object": "model", "created": service.started, "owned_by": "gemlet", "max_model_len": context}
    return openai | {
        "type": "model",
        "display_name": name,
        "created_at": created,
        "max_input_tokens": context,
        "lifecycle": "active",
        "task": task,
    }
