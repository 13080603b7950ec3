"""Compare a model's shortlisted head with its whole head, on text that the build never saw.

    python benchmarks/shortlist_accuracy.py MODEL TEXT_FILE... [--adapter DIR]

Passages are taken at even distances through each file, and through some modules of Python's standard library. The
shortlist is built first if the model has none. Exits with 1 if the totals miss the bounds that a build must meet.
"""

import argparse
import sysconfig
from pathlib import Path

import numpy as np

from gemlet.adapters import read_adapter
from gemlet.backends.native import NativeBackend
from gemlet.engine import Engine, EngineConfig, LoadedAdapter
from gemlet.formats import open_checkpoint
from gemlet.shortlist.build import ensure_shortlist
from gemlet.shortlist.check import measure, passes
from gemlet.shortlist.store import Accuracy, find_sketch
from gemlet.tokenizer import Tokenizer, load_tokenizer

PASSAGE_TOKENS = 640
MODULES = ("argparse.py", "difflib.py", "http/client.py", "statistics.py", "tarfile.py")


def passages(tokenizer: Tokenizer, text: str, count: int) -> list[list[int]]:
    starts = [len(text) * (2 * index + 1) // (2 * count) for index in range(count)]
    return [tokenizer.encode_prompt(text[start:][: 10 * PASSAGE_TOKENS])[:PASSAGE_TOKENS] for start in starts]


def show(name: str, accuracy: Accuracy) -> None:
    positions, same_top, lost = accuracy
    print(f"| {name} | {positions:,} | {same_top:,} ({same_top / positions:.2%}) | {lost:.1e} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--passages", type=int, default=4, help=f"of {PASSAGE_TOKENS} tokens, from each text")
    parser.add_argument("--adapter", type=Path, help="whose matrices make the hidden states")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    print(ensure_shortlist(args.model, threads=args.threads).message)
    checkpoint = open_checkpoint(args.model)
    backend = NativeBackend(checkpoint.spec, checkpoint.tensors, args.threads, sketch=find_sketch(checkpoint))
    shortlist, tokenizer = backend.shortlist, load_tokenizer(checkpoint)
    if shortlist is None or tokenizer is None:
        parser.exit(1, "This needs a model with a shortlist and a tokenizer.\n")

    library = Path(sysconfig.get_path("stdlib"))
    texts = {path.name: path.read_text("utf-8") for path in args.texts}
    texts["Python's standard library"] = "".join((library / name).read_text("utf-8") for name in MODULES)

    print(
        f"{backend.description}\n\n| Text | Positions | Same top token | Top-64 probability lost |\n|---|---|---|---|"
    )
    engine, results = Engine(backend, EngineConfig()), []
    adapter = args.adapter and LoadedAdapter(backend, read_adapter(args.adapter, checkpoint), "")
    for name, text in texts.items():
        prompts = passages(tokenizer, text, args.passages)
        hidden = np.concatenate([engine.hidden_states(ids, adapter) for ids in prompts])
        results.append(measure(shortlist, backend, hidden))
        show(name, results[-1])
    positions = sum(result.positions for result in results)
    lost = sum(result.lost * result.positions for result in results) / positions
    total = Accuracy(positions, sum(result.same_top for result in results), lost)
    show("All", total)
    return 0 if passes(total) else 1


if __name__ == "__main__":
    raise SystemExit(main())
