"""What unmerged adapters cost: prompt and decode speed with none, with one, and with several in one batch.

    python benchmarks/adapter_speed.py MODEL ADAPTER...

The cases take turns on one engine, so that a change in the machine's load reaches them alike. Tokens are random, and
nothing is cached or drafted. Exits with 1 if a reply in the mixed batch differs from the same reply alone.
"""

import argparse
import random
import time
from statistics import median

from gemlet import Model
from gemlet.api.loader import LoadOptions, load_each
from gemlet.cli.bench import measure


def together(models: list[Model], tokens: int) -> tuple[float, list[list[int]]]:
    """Tokens a second over a stream for each of `models`, and the replies."""
    start = time.perf_counter()
    streams = [reply_of(model, seed, tokens) for seed, model in enumerate(models)]
    for stream in streams:
        list(stream)
    return len(models) * tokens / (time.perf_counter() - start), [stream.reply.token_ids for stream in streams]


def reply_of(model: Model, seed: int, tokens: int):
    prompt = [random.Random(seed).randrange(model.vocab_size)]
    return model.generate_stream(prompt, max_tokens=tokens, ignore_eos=True, temperature=1, top_k=64, seed=seed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("adapters", nargs="+")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--exact-head", action="store_true")
    args = parser.parse_args()

    options = {"threads": args.threads, "exact_head": args.exact_head, "device": "cpu", "cache": False, "draft": False}
    models = load_each(args.model, [None, *args.adapters], LoadOptions(**options, auto_shortlist=False))
    mixed = [models[index % len(models)] for index in range(args.streams)]
    names = ["No adapter", *args.adapters, "All in turn"]
    runs: dict[tuple[int, str], list[float]] = {}
    for _ in range(1 + args.repeats):  # the first warms up
        for row, model in enumerate(models):
            runs.setdefault((row, "prompt"), []).append(measure(model, args.prompt, 0).prompt)
            runs.setdefault((row, "decode"), []).append(measure(model, 1, args.tokens).decode)
            runs.setdefault((row, "batch"), []).append(together([model] * args.streams, args.tokens)[0])
        speed, replies = together(mixed, args.tokens)
        runs.setdefault((len(models), "batch"), []).append(speed)

    def cell(row: int, work: str) -> str:
        if (row, work) not in runs:
            return ""
        own, plain = (median(runs[index, work][1:]) for index in (row, 0))
        return f"{own:,.1f}" + f" ({own / plain - 1:+.0%})" * bool(row)

    print(f"{models[0].description}; tokens/s, the median of {args.repeats}\n")
    print(f"| | Prompt of {args.prompt} | Decode | Decode, {args.streams} streams |\n|---|---|---|---|")
    for row, name in enumerate(names):
        print(f"| {name} | {' | '.join(cell(row, work) for work in ('prompt', 'decode', 'batch'))} |")

    alone = (reply_of(model, seed, args.tokens) for seed, model in enumerate(mixed))
    same = replies == [[token for chunk in stream for token in chunk.token_ids] for stream in alone]
    print(f"\nThe replies of the mixed batch {'equal' if same else 'DIFFER from'} those made alone.")
    return 0 if same else 1


if __name__ == "__main__":
    raise SystemExit(main())
