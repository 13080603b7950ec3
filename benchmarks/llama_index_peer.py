"""The plain LlamaIndex pipeline of versus_llama_index.py, which runs this in LlamaIndex's own environment.

The argument is JSON with the server's address and the model's settings. Each line of stdin is JSON with a document and
a question, and each line of stdout has the reply and its seconds. A document is indexed at its first question.
"""

import json
import sys
import time
from functools import cache

from llama_index.core import Document, Settings, VectorStoreIndex
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike


@cache
def engine_for(text: str) -> BaseQueryEngine:
    return VectorStoreIndex.from_documents([Document(text=text)]).as_query_engine()


def main() -> None:
    settings = json.loads(sys.argv[1])
    # A prompt can take longer on a CPU than the client would wait, and a retry would be timed too.
    client = settings["client"] | {"timeout": 3600, "max_retries": 0}
    Settings.llm = OpenAILike(model="gemlet", temperature=0, **client, **settings["model"])
    Settings.embed_model = OpenAILikeEmbedding(model_name="gemlet", **client)
    for line in sys.stdin:
        asked, start = json.loads(line), time.perf_counter()
        reply = engine_for(asked["document"]).query(asked["question"])
        print(json.dumps({"reply": str(reply), "seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
