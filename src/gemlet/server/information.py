"""Routes that generate nothing: models, health, metrics and the tokenizer."""

import asyncio
from datetime import UTC, datetime

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from gemlet.server import request_log
from gemlet.server.catalog import Offer
from gemlet.server.errors import Json, json_response
from gemlet.server.events import watch_disconnect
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
def models(service: CurrentService) -> Response:
    cards = [_card(service, offer) for offer in service.catalog.offers()]
    paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | paging)


@router.get("/v1/models/{name:path}")
def model(name: str, service: CurrentService) -> Response:
    """A name finds the same model as in a request for a reply."""
    return json_response(_card(service, service.catalog.find(name)))


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(body: TokenizeRequest, request: Request, service: CurrentService) -> Response:
    with service.admit(), watch_disconnect(request.receive) as disconnect:
        async with service.holding(body.model, disconnect.done) as (_, model):
            encode = model.tokenizer.encode_prompt if body.add_special_tokens else model.tokenizer.encode
            tokens = await asyncio.to_thread(encode, body.prompt)
    request_log.current().count(prompt_tokens=len(tokens))
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.context})


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request, service: CurrentService) -> Response:
    with service.admit(), watch_disconnect(request.receive) as disconnect:
        async with service.holding(body.model, disconnect.done) as (_, model):
            return json_response({"prompt": await asyncio.to_thread(model.detokenize, body.tokens)})


def _card(service: Service, offer: Offer) -> Json:
    """OpenAI's fields and Anthropic's do not clash, so one answer suits both."""
    name, resident = offer.name, service.pool.resident(offer.source)
    context = resident.context if resident else offer.source.context
    created = datetime.fromtimestamp(service.started, UTC).isoformat()
    openai = {"id": name, "object": "model", "created": service.started, "owned_by": "gemlet", "max_model_len": context}
    return openai | {
        "type": "model",
        "display_name": name,
        "created_at": created,
        "max_input_tokens": context,
        "lifecycle": "active",
        "task": "embedding" if offer.source.is_embedder else "generation",
        "loaded": resident is not None,
    }
