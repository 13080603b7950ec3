"""Find pass keys at several depths of a long text: gemlet and llama-server, greedy, on the same token ids.

python benchmarks/passkey.py --llama BIN MODEL.gguf [--context 32768] [--depths 10 50 90]

Each depth has its own named key in one text, so the text is read once and only the questions differ. With
--separate each text holds one key, which is the easier and more usual test, and is read again from that key on.
gemlet's peak memory is recorded beside `gemlet plan`'s total.
"""

import json
import random
import resource
from pathlib import Path
from typing import NamedTuple

import harness
from harness import MIB, number

import gemlet

OWNERS = ("Alice", "Boris", "Chen", "Dmitri", "Elena", "Farid", "Grace", "Hiro", "Ingrid")
OPENING = "Pass keys are hidden in the text below. Remember them.\n\n"
FILLER = "The river runs to the sea. The hills are quiet. Clouds drift over the fields. Night follows day. "
ROOM = 48  # tokens, for a question and its answer
ANSWER_TOKENS = 8


class Case(NamedTuple):
    depth: int
    key: str
    ids: list[int]


def cases(model: gemlet.Model, arguments) -> list[Case]:
    """The deepest first, so that with --separate each text starts as the one before it did."""
    generator, bos = random.Random(arguments.seed), [2]  # Gemma's
    depths = sorted(set(arguments.depths), reverse=True)
    keys = {OWNERS[index]: (depth, str(generator.randrange(10_000, 100_000))) for index, depth in enumerate(depths)}
    opening, filler = model.tokenize(OPENING), model.tokenize(" " + FILLER.strip())

    def text(owners) -> list[int]:
        hidden = {
            keys[o][0]: model.tokenize(f" {o}'s pass key is {keys[o][1]}. Remember it. {o}'s pass key is {keys[o][1]}.")
            for o in owners
        }
        count = (arguments.context - ROOM - 1 - len(opening) - sum(map(len, hidden.values()))) // len(filler)
        if count < 1:
            raise SystemExit("The context is too short for the keys.")
        pieces = [filler] * count
        for depth, ids in hidden.items():
            pieces.insert(count * depth // 100, ids)
        return bos + opening + [token for piece in pieces for token in piece]

    def question(owner: str) -> list[int]:
        return model.tokenize(f"\n\nWhat is {owner}'s pass key? {owner}'s pass key is")

    return [Case(*keys[o], text([o] if arguments.separate else keys) + question(o)) for o in keys]


def main() -> None:
    parser = harness.parser(__doc__, "passkey", peer=True)
    parser.add_argument("model", type=Path)
    parser.add_argument("--context", type=harness.positive, default=32768)
    parser.add_argument("--depths", type=int, nargs="+", default=[5, 25, 50, 75, 95], help="percentages of the text")
    parser.add_argument("--separate", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--attention", choices=("on", "off"), default="on", help="llama.cpp's flash attention")
    arguments = parser.parse_args()
    if len(arguments.depths) > len(OWNERS) or not all(0 <= depth <= 100 for depth in arguments.depths):
        parser.error(f"--depths takes up to {len(OWNERS)} numbers from 0 to 100")

    with harness.empty_home():
        plan = harness.run([*harness.GEMLET, "plan", arguments.model, "--context", arguments.context, "--json"])
        model = gemlet.load(arguments.model, arguments.threads, "cpu")
        asked, rows, peak = cases(model, arguments), [], 0
        for case in asked:
            harness.progress(f"gemlet, depth {case.depth}%")
            reply = model.generate(case.ids, max_tokens=ANSWER_TOKENS, temperature=0)
            peak = peak or harness.peak_bytes(resource.getrusage(resource.RUSAGE_SELF))  # a plan is for one prompt
            row = {"context": arguments.context, "separate": arguments.separate, "depth": case.depth, "key": case.key}
            row |= {"gemlet": reply.text, "gemlet_computed": len(case.ids) - reply.usage.cached_tokens}
            rows.append(row | {"peak_bytes": peak, "planned_bytes": json.loads(plan.output)["total_bytes"]})
    key = ["context", "separate", "depth"]
    harness.save(arguments, rows, key)
    if arguments.llama:
        llama = harness.Llama(arguments.llama, arguments.model, arguments.threads)
        with llama.server(arguments.context, arguments.attention) as server:
            for case, row in zip(asked, rows, strict=True):
                harness.progress(f"llama.cpp, depth {case.depth}%")
                reply = server.complete(case.ids, ANSWER_TOKENS)
                row |= {"llama": reply["content"], "llama_computed": reply["timings"]["prompt_n"]}
                harness.save(arguments, rows, key)

    def verdict(row: dict, engine: str) -> str:
        return "" if engine not in row else "found" if row["key"] in row[engine] else f"missed: {row[engine]!r}"

    harness.print_table(
        ["Depth", "Key", "gemlet", "llama.cpp"],
        [[f"{row['depth']}%", row["key"], verdict(row, "gemlet"), verdict(row, "llama")] for row in reversed(rows)],
    )
    planned = rows[0]["planned_bytes"]
    print(f"\nPeak {number(peak / MIB, 0)} MiB, planned {number(planned / MIB, 0)} MiB ({planned / peak - 1:+.1%}).")


if __name__ == "__main__":
    main()
