"""OpenAI's embeddings, and reranking in the form that Cohere, Jina and vLLM share."""

import asyncio
import base64
from collections.abc import Callable
from typing import Literal, TypeVar

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, StrictInt
from starlette.responses import Response

from gemlet.api import Embedder
from gemlet.documents.document import Passage
from gemlet.documents.retrieval.statements import statements
from gemlet.server.errors import ApiError, Json, json_response
from gemlet.server.events import new_id, watch_disconnect
from gemlet.server.protocols.payloads import Payload
from gemlet.server.service import CurrentService, Service
from gemlet.server.settings import MOST_TEXTS
from gemlet.tokenizer.tokenizer import check_text

T = TypeVar("T")
Check = Callable[[int, int], None]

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
    kind = _KINDS.get(name := body.input_type or "document", name)

    def work(embedder: Embedder, check: Check) -> Response:
        vectors = embedder.embed(texts, kind, body.dimensions, check)
        encoded = (
            base64.b64encode(vector.astype("<f4")).decode() if body.encoding_format == "base64" else vector.tolist()
            for vector in vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(encoded)]
        usage = _usage(sum(embedder.count_tokens(text, kind) for text in texts))
        return json_response({"object": "list", "data": data, "model": service.settings.embedder_name, "usage": usage})

    return await _embedding(service, request, len(texts), work)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankRequest, request: Request, service: CurrentService) -> Response:
    """As in a search, a document is as near to the query as its nearest sentence."""
    texts = [check_text(one if isinstance(one, str) else one.text) for one in body.documents]

    def work(embedder: Embedder, check: Check) -> Response:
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
        name = service.settings.embedder_name
        return json_response({"id": new_id("rerank-"), "model": name, "results": results, "usage": _usage(tokens)})

    return await _embedding(service, request, len(texts), work)


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def _embedding(service: Service, request: Request, texts: int, work: Callable[[Embedder, Check], T]) -> T:
    """Only a named embedder serves, since clients keep its vectors and a stand-in's would not compare with them."""
    if not (embedder := service.embedder):
        raise ApiError(404, "This server has no embedding model; start it with --embedder MODEL.", "model_not_found")
    if texts > MOST_TEXTS:
        raise ApiError(413, f"The request has {texts:,} texts, and the limit is {MOST_TEXTS:,}.")
    with service.admit(), watch_disconnect(request.receive) as disconnect:

        def check(done: int, total: int) -> None:
            if service.stopping:
                raise ApiError(503, "The server is stopping.")
            if disconnect.done():
                raise ApiError(499, "The client has left.")

        return await asyncio.get_running_loop().run_in_executor(service.embedding, work, embedder, check)
