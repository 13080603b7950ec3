"""Decode speed with and without drafts copied from the prompt, alternating: copying a passage, and on free text.

python benchmarks/drafts.py MODEL TEXT
"""

from dataclasses import replace
from pathlib import Path
from statistics import median

import harness
from harness import number

import gemlet

ROWS = ("copy", "free")
SIDES = ("plain", "drafts")
CUE = 16  # tokens of the passage that start its third copy: a base model needs to have seen one repeat
OPENINGS = ("The history of the town begins", "To make good bread,", "她推开门，看见", "Last night the council voted")


def timed(model: gemlet.Model, side: str, prompt: str, **options) -> tuple[float, list[int]]:
    # One model serves both sides: two copies lie differently in memory, which alone moves their speeds by some percent.
    model.engine.config = replace(model.engine.config, drafting=side == "drafts")
    reply = model.generate(prompt, ignore_eos=True, **options)
    return reply.timings.completion_tokens_per_second, list(reply.token_ids)


def compare(row: str, model: gemlet.Model, text: Path, tokens: int, repeats: int) -> dict:
    """Each round has another passage or opening, which both sides continue."""
    length = tokens + 2 * CUE
    source = harness.leading_tokens(model, text, (repeats + 1) * length)
    speeds, same, copied = {name: [] for name in SIDES}, [], []
    for index in range(repeats):
        if row == "copy":
            passage = source[(index + 1) * length : (index + 2) * length]
            whole, cue = model.detokenize(passage), model.detokenize(passage[:CUE])
            prompt, options = f"{whole}\n\n{whole}\n\n{cue}", {"temperature": 0}
        else:
            prompt, options = OPENINGS[index % len(OPENINGS)], {"temperature": 1.0, "top_k": 64, "seed": index}
        replies = {}
        for name in sorted(SIDES, reverse=index % 2 == 1):
            speed, replies[name] = timed(model, name, prompt, max_tokens=tokens, **options)
            speeds[name].append(speed)
        same.append(replies["plain"] == replies["drafts"])
        if row == "copy":
            copied.append(sum(a == b for a, b in zip(replies["plain"], passage[CUE:], strict=False)) / tokens)
    ratios = [fast / slow for fast, slow in zip(speeds["drafts"], speeds["plain"], strict=True)]
    result = {"row": row, "tokens": tokens, "ratio": median(ratios), "same_tokens": all(same), "copied": copied}
    return result | {name: median(runs) for name, runs in speeds.items()} | {"runs": speeds}


def main() -> None:
    parser = harness.parser(__doc__, "drafts")
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="the source of the passages")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--tokens", type=harness.positive, default=128)
    parser.add_argument("--repeats", type=harness.positive, default=20)
    parser.add_argument("--exact-head", action="store_true", help="even if a shortlist has been built")
    arguments = parser.parse_args()

    settings = {"threads": arguments.threads, "device": "cpu", "cache": False, "exact_head": arguments.exact_head}
    model = gemlet.load(arguments.model, **settings)
    model.generate(OPENINGS[0], max_tokens=2)
    for row in arguments.rows:
        result = compare(row, model, arguments.text, arguments.tokens, arguments.repeats)
        rows = harness.save(arguments, [{"model": model.description} | result], ["model", "row"])
    harness.print_table(
        ["Model", "Work", "Plain tokens/s", "With drafts", "Ratio", "Same tokens", "Share truly copied"],
        [
            [
                row["model"],
                row["row"],
                number(row["plain"]),
                number(row["drafts"]),
                number(row["ratio"], 2, "×"),
                "yes" if row["same_tokens"] else "no",
                f"{median(row['copied']):.0%}" if row["copied"] else "",
            ]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
