"""Decode speed with and without drafts, alternating on one loaded model.

python benchmarks/drafts.py MODEL TEXT
python benchmarks/drafts.py MODEL --draft SMALLER --rows chat noise

The rows: copying a passage of TEXT, free text, replies to chat_prompts.txt, and noise, which is sampled almost evenly
from 64 tokens so that drafts fail. The drafting policy was not tuned on these prompts; keep it so.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import harness
from harness import number

import gemlet

ROWS = ("copy", "free", "chat", "noise")
SIDES = ("plain", "drafts")
CUE = 16  # tokens of the passage that start its third copy: a base model needs to have seen one repeat
OPENINGS = ("The history of the town begins", "To make good bread,", "她推开门，看见", "Last night the council voted")
CHAT_PROMPTS = Path(__file__).with_name("chat_prompts.txt").read_text().splitlines()


def timed(model: gemlet.Model, side: str, start: Callable[[], gemlet.Stream]) -> dict:
    # One model serves both sides: two copies lie differently in memory, which alone moves their speeds by some percent.
    model.engine.config = replace(model.engine.config, drafting=side == "drafts")
    with start() as stream:
        for _ in stream:
            pass
    stats = stream.stats
    return {
        "ids": list(stream.reply.token_ids),
        "decoded": stats.completion_tokens + stats.met_stop_token - 1,
        "seconds": stats.last_token_at - stats.first_token_at,
        "drafted": stats.drafted_tokens,
        "accepted": stats.accepted_tokens,
    }


def compare(row: str, model: gemlet.Model, arguments) -> dict:
    """Each round has another prompt, which both sides answer."""
    tokens, length = arguments.tokens, arguments.tokens + 2 * CUE
    repeats = arguments.noise_repeats if row == "noise" else arguments.repeats
    source = harness.leading_tokens(model, arguments.text, (repeats + 1) * length) if row == "copy" else []
    runs, copied = {name: [] for name in SIDES}, []
    for index in range(repeats):
        generate = partial(model.generate_stream, max_tokens=tokens, ignore_eos=True, seed=index)
        if row == "copy":
            passage = source[(index + 1) * length : (index + 2) * length]
            whole, cue = model.detokenize(passage), model.detokenize(passage[:CUE])
            start = partial(generate, f"{whole}\n\n{whole}\n\n{cue}", temperature=0)
        elif row == "chat":
            messages = [{"role": "user", "content": CHAT_PROMPTS[index % len(CHAT_PROMPTS)]}]
            start = partial(
                model.chat_stream, messages, max_tokens=tokens, temperature=arguments.temperature, seed=index
            )
        else:
            sampling = {"temperature": 1.0} if row == "free" else {"temperature": 100.0, "top_p": 1.0}
            start = partial(generate, OPENINGS[index % len(OPENINGS)], top_k=64, **sampling)
        for name in sorted(SIDES, reverse=index % 2 == 1):
            runs[name].append(timed(model, name, start))
        if row == "copy":
            copied.append(sum(a == b for a, b in zip(runs["plain"][-1]["ids"], passage[CUE:], strict=False)) / tokens)

    def total(side: str, key: str) -> float:
        return sum(run[key] for run in runs[side])

    pairs = list(zip(runs["plain"], runs["drafts"], strict=True))
    ratios = [plain["seconds"] / fast["seconds"] for plain, fast in pairs if fast["seconds"]]
    return {
        "row": row,
        "tokens": tokens,
        **{name: total(name, "decoded") / total(name, "seconds") for name in SIDES},
        "total_ratio": total("plain", "seconds") / total("drafts", "seconds"),
        "ratio": median(ratios),
        "ratios": ratios,
        "drafted": total("drafts", "drafted"),
        "accepted": total("drafts", "accepted"),
        "same_tokens": all(plain["ids"] == fast["ids"] for plain, fast in pairs),
        "copied": copied,
    }


def main() -> None:
    parser = harness.parser(__doc__, "drafts")
    parser.add_argument("model")
    parser.add_argument("text", type=Path, nargs="?", help="the source of the passages to copy")
    parser.add_argument("--draft", metavar="MODEL", help="a draft model; without one, drafts are only copied")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["copy", "free", "noise"])
    parser.add_argument("--tokens", type=harness.positive, default=128, help="the most in a reply")
    parser.add_argument("--repeats", type=harness.positive, default=len(CHAT_PROMPTS))
    parser.add_argument("--noise-repeats", type=harness.positive, default=4)
    parser.add_argument("--temperature", type=float, default=0, help="of the chat row")
    parser.add_argument("--exact-head", action="store_true", help="even if a shortlist has been built")
    arguments = parser.parse_args()
    if "copy" in arguments.rows and not arguments.text:
        parser.error("the copy row needs TEXT")

    settings = {"threads": arguments.threads, "device": "cpu", "cache": False, "exact_head": arguments.exact_head}
    model = gemlet.load(arguments.model, draft=arguments.draft or True, **settings)
    model.generate(OPENINGS[0], max_tokens=4)
    labels = {"model": model.description, "draft": Path(arguments.draft or "").name}
    for row in arguments.rows:
        result = compare(row, model, arguments)
        if row == "chat" and arguments.temperature:
            result["row"] = f"chat at {arguments.temperature}"
        rows = harness.save(arguments, [labels | result], ["model", "draft", "row"])
    speeds = ["Plain tokens/s", "With drafts", "Ratio of total times", "Median ratio"]
    harness.print_table(
        ["Model", "Draft model", "Work", *speeds, "Drafts accepted", "Same tokens", "Share truly copied"],
        [
            [
                row["model"],
                row["draft"],
                row["row"],
                number(row["plain"]),
                number(row["drafts"]),
                number(row["total_ratio"], 2, "×"),
                number(row["ratio"], 2, "×"),
                f"{row['accepted']} of {row['drafted']}",
                "yes" if row["same_tokens"] else "no",
                f"{median(row['copied']):.0%}" if row["copied"] else "",
            ]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
