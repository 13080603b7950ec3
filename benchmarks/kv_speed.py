"""Speed with 8-bit keys and values against 16-bit, alternating: reading a prompt, then decoding at its depth.

python benchmarks/kv_speed.py MODEL... [--depth 4096]
"""

from pathlib import Path
from statistics import median

import harness
from harness import number

import gemlet
from gemlet.cli.bench import WARM_UP_TOKENS, measure

KV_TYPES = ("f16", "q8")


def compare(path: Path, arguments) -> list[dict]:
    models = [gemlet.load(path, arguments.threads, "cpu", kv_type=kind, cache=False, draft=False) for kind in KV_TYPES]
    for model in models:
        measure(model, WARM_UP_TOKENS, 0)
    rounds = [[measure(model, arguments.depth, arguments.tokens) for model in models] for _ in range(arguments.repeats)]
    return [
        {"model": path.stem, "depth": arguments.depth, "work": work}
        | {kind: median(getattr(pair[side], work) for pair in rounds) for side, kind in enumerate(KV_TYPES)}
        | {"ratio": median(getattr(narrow, work) / getattr(wide, work) for wide, narrow in rounds)}
        for work in ("prompt", "decode")
    ]


def main() -> None:
    parser = harness.parser(__doc__, "kv_speed")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--depth", type=harness.positive, default=4096)
    parser.add_argument("--tokens", type=harness.positive, default=48)
    parser.add_argument("--repeats", type=harness.positive, default=3)
    arguments = parser.parse_args()
    for path in arguments.models:
        rows = harness.save(arguments, compare(path, arguments), ["model", "depth", "work"])
    harness.print_table(
        ["Model", "Depth", "Work", "16-bit tokens/s", "8-bit", "Ratio"],
        [
            [row["model"], row["depth"], row["work"], *map(number, map(row.get, KV_TYPES)), f"{row['ratio']:.2f}×"]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
