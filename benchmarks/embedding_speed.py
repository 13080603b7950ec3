"""An embedder's speed and vectors against transformers in float32, on the same threads.

python benchmarks/embedding_speed.py EMBEDDER xquad.en.json xquad.zh.json

The texts are the first sentences of the files' paragraphs. transformers gets them sorted by length in batches of 32,
as sentence-transformers would give them. The two take turns, and the ratio is the median of the rounds' own ratios.
The embedder must be a folder of safetensors that pools by the mean and has no dense layers after that.
"""

import json
import time
from pathlib import Path
from statistics import median

import harness
import numpy as np
import torch
import transformers

import gemlet
from gemlet import hub
from gemlet.documents.sentences import bounds

BATCH = 32


def sentences(data: Path) -> list[str]:
    paragraphs = [one["context"] for article in json.loads(data.read_bytes())["data"] for one in article["paragraphs"]]
    return [text[start:end] for text in paragraphs for start, end in list(bounds(text))[:1]]


@torch.inference_mode()
def reference(model, tokenizer, texts: list[str]) -> np.ndarray:
    order, parts = sorted(range(len(texts)), key=lambda at: len(tokenizer(texts[at]).input_ids)), []
    for first in range(0, len(texts), BATCH):
        inputs = tokenizer([texts[at] for at in order[first : first + BATCH]], padding=True, return_tensors="pt")
        mask = inputs.attention_mask
        states = model(input_ids=inputs.input_ids, attention_mask=mask).last_hidden_state
        parts.append(torch.nn.functional.normalize((states * mask[..., None]).sum(1)))
    return torch.cat(parts).numpy()[np.argsort(order)]


def timed(work) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def main() -> None:
    parser = harness.parser(__doc__, "embedding_speed")
    parser.add_argument("embedder")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--texts", type=harness.positive, default=128, help="from each file; default: %(default)s")
    parser.add_argument("--rounds", type=harness.positive, default=3, help="default: %(default)s")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    folder = hub.resolve(arguments.embedder, role="embedder")
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours = gemlet.load_embedder(folder, arguments.threads)
    texts = [text for data in arguments.data for text in sentences(data)[: arguments.texts]]
    texts = [text for text in texts if ours.count_tokens(text) <= ours.max_tokens]
    prompted = [ours.prompts["document"] + text for text in texts]
    reference(model, tokenizer, prompted[:4])
    rounds = []
    for _ in range(arguments.rounds):
        own, vectors = timed(lambda: ours.embed(texts))
        other, expected = timed(lambda: reference(model, tokenizer, prompted))
        rounds.append((own, other))
    unrounded = gemlet.load_embedder(folder, arguments.threads, quantise=False).embed(texts)
    tokens = sum(map(ours.count_tokens, texts))
    row = {
        "Embedder": ours.name,
        "Texts": len(texts),
        "gemlet tokens/s": round(tokens / median(own for own, _ in rounds)),
        "transformers": round(tokens / median(other for _, other in rounds)),
        "Ratio": round(median(other / own for own, other in rounds), 2),
        "Least cosine": f"{(vectors * expected).sum(1).min():.5f}",
        "Not quantised": f"{(unrounded * expected).sum(1).min():.7f}",
    }
    rows = harness.save(arguments, [row], ["Embedder"])
    harness.print_table(list(row), [[str(one[name]) for name in row] for one in rows])


if __name__ == "__main__":
    main()
