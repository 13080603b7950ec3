import numpy as np
import openai
import pytest

import gemlet
from gemlet.server.settings import MOST_TEXTS
from tests.server.serving import in_process, in_thread

TEXTS = ["The tenant may keep a cat.", "本合同一式两份。逾期付款按年利率6%计息。", "Bake for 45 minutes.", ""]


@pytest.fixture(scope="module")
def served(tiny, minilm):
    with in_process(tiny.folder("gemma3"), "--embedder", minilm, "--threads", 1) as running:
        yield running


def test_the_sdk_gets_the_vectors_of_python(served, minilm):
    embedder, texts = gemlet.load_embedder(minilm, 1), [*TEXTS, "A long text. " * 100]
    for options in ({}, {"encoding_format": "float"}):  # left to itself, the SDK asks for base64
        client = served.openai.with_options(_extra_kwargs={"_strict_response_validation": bool(options)})
        found = client.embeddings.create(model="text-embedding-3-small", input=texts, **options)
        assert np.array([one.embedding for one in found.data], np.float32).tobytes() == embedder.embed(texts).tobytes()
        assert (found.model, found.usage.prompt_tokens) == (minilm.name, sum(map(embedder.count_tokens, texts)))
    assert [model.id for model in served.openai.models.list()] == ["gemma3", minilm.name]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_puts_the_answer_first_across_languages(served, path):
    body = {"query": "What is the interest on late payments?", "documents": [*TEXTS[:2], {"text": TEXTS[2]}, ""]}
    results = served.http.post(path, json=body).json()["results"]
    scores = [one["relevance_score"] for one in results]
    assert results[0]["document"] == {"text": TEXTS[1]} and sorted(one["index"] for one in results) == [0, 1, 2, 3]
    assert scores == sorted(scores, reverse=True) and 0.5 < scores[0] <= 1 and scores[-1] == 0
    best = served.http.post(path, json=body | {"top_n": 1, "return_documents": False}).json()["results"]
    assert best == [{"index": 1, "relevance_score": scores[0]}]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": []}, 400, "no text"),
        ({"input": "a", "dimensions": 8}, 400, "not trained for fewer"),
        ({"input": "a", "input_type": "poem"}, 400, "no prompt called"),
        ({"input": ["a"] * (MOST_TEXTS + 1)}, 413, "the limit is 2,048"),
    ],
)
def test_bad_requests_are_named(served, body, status, cause):
    response = served.http.post("/v1/embeddings", json=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_a_server_without_an_embedder_says_how_to_get_one(tiny):
    with (
        in_thread(gemlet.load(tiny.folder("gemma3"), 1)) as served,
        pytest.raises(openai.NotFoundError, match="--embedder"),
    ):
        served.openai.embeddings.create(model="any", input="a")
