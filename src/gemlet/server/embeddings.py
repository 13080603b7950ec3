"""OpenAI's embeddings, and reranking in the form that Cohere, Jina and vLLM share."""

import asyncio
import base64
from collections.abc import Callable
from typing import Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, StrictInt
from starlette.responses import Response

from gemlet.api import Embedder
from gemlet.documents.document import Passage
from gemlet.documents.retrieval.statements import statements
from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json, json_response
from gemlet.server.events import new_id, watch_disconnect
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Service
from gemlet.server.settings import MOST_TEXTS
from gemlet.tokenizer.tokenizer import check_text

Check = Callable[[int, int], None]  # for `on_progress`: it raises once the work is no longer wanted
Work = Callable[[str, Embedder, Check], tuple[Json, int]]  # from the model's name; gives the answer and the tokens read

router = APIRouter()

# The names that other services have for the two kinds of text.
_KINDS = {"search_query": "query", "search_document": "document", "passage": "document", "none": None}


class EmbeddingRequest(Payload):
    model: str | None = None
    input: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    input_type: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None


class TextHolder(Payload):
    text: str


class RerankRequest(Payload):
    model: str | None = None
    query: str = Field(pattern=r"\S")
    documents: list[str | TextHolder]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, request: Request, service: CurrentService) -> Response:
    given = [body.input] if isinstance(body.input, str) else body.input
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        raise ApiError(
            400,
            "`input` has token ids, which would be another model's; send text. "
            "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False.",
            param="input",
        )
    if not texts:
        raise ApiError(400, "`input` has no text.", param="input")
    input_type = body.input_type or "document"
    kind = _KINDS.get(input_type, input_type)

    def work(name: str, embedder: Embedder, check: Check) -> tuple[Json, int]:
        vectors = embedder.embed(texts, kind, body.dimensions, check)
        encoded = (
            base64.b64encode(vector.astype("<f4")).decode() if body.encoding_format == "base64" else vector.tolist()
            for vector in vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(encoded)]
        tokens = sum(embedder.count_tokens(text, kind) for text in texts)
        return {"object": "list", "data": data, "model": name, "usage": _usage(tokens)}, tokens

    return await embedding_response(service, request, body.model, len(texts), work)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankRequest, request: Request, service: CurrentService) -> Response:
    """As in a search, a document is as near to the query as its nearest sentence."""
    texts = [check_text(one if isinstance(one, str) else one.text) for one in body.documents]

    def work(name: str, embedder: Embedder, check: Check) -> tuple[Json, int]:
        pairs = [(index, one) for index, text in enumerate(texts) for one in statements(Passage(text, None, ""))]
        query, scores = embedder.embed(body.query, "query"), np.full(len(texts), -1.0)
        for first in range(0, len(pairs), MOST_TEXTS):
            owners, sentences = zip(*pairs[first : first + MOST_TEXTS], strict=True)
            np.maximum.at(
                scores, list(owners), np.einsum("ij,j->i", embedder.embed(sentences, on_progress=check), query)
            )
        results: list[Json] = [
            {"index": index, "relevance_score": float(np.clip(scores[index], 0, 1))}
            | ({} if body.return_documents is False else {"document": {"text": texts[index]}})
            for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
        ]
        tokens = embedder.count_tokens(body.query, "query") + sum(embedder.count_tokens(one) for _, one in pairs)
        return {"id": new_id("rerank-"), "model": name, "results": results, "usage": _usage(tokens)}, tokens

    return await embedding_response(service, request, body.model, len(texts), work)


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def embedding_response(
    service: Service, request: Request, name: str | None, texts: int, work: Work, keep_alive: float | None = None
) -> Response:
    """Loads the embedder that `name` means, and answers with what `work` makes with it on a thread."""
    offer = await asyncio.to_thread(service.catalog.embedder, name)
    if texts > MOST_TEXTS:
        raise ApiError(413, f"The request has {texts:,} texts, and the limit is {MOST_TEXTS:,}.")
    entry = request_log.current()
    entry.fields["model"] = offer.name
    with service.admit(), watch_disconnect(request.receive) as disconnect:

        def respond(embedder: Embedder) -> Response:
            body, tokens = work(offer.name, embedder, lambda done, total: service.check_wanted(disconnect.done))
            entry.count(prompt_tokens=tokens)
            return json_response(body)

        async with service.loaded(offer, disconnect.done, keep_alive) as embedder:
            assert isinstance(embedder, Embedder)
            return await asyncio.get_running_loop().run_in_executor(service.embedding, respond, embedder)
