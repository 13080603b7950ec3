"""Perplexity from `gemlet eval perplexity` and from llama-perplexity, on the same chunks of the same files.

python benchmarks/perplexity.py --llama BIN MODEL.gguf TEXT... [--length 512] [--chunks 8]

It fails if they differ by more than 1%.
"""

import json
import re
import sys
from pathlib import Path

import harness
from harness import number

TOLERANCE = 0.01


def main() -> None:
    parser = harness.parser(__doc__, "perplexity", peer=True)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--length", type=harness.positive, default=512)
    parser.add_argument("--chunks", type=harness.positive, default=8)
    arguments = parser.parse_args()
    length, rows = arguments.length, []
    for text in arguments.texts:
        harness.progress(f"gemlet, {text.name}")
        options = ["-m", arguments.model, "--threads", arguments.threads, "--device", "cpu", "--length", length]
        done = harness.run(
            [*harness.GEMLET, "eval", "perplexity", text, *options, "--chunks", arguments.chunks, "--json"]
        )
        scores = json.loads(done.output)["results"][0]["scores"]
        rows.append({"text": text.name, "length": length, "chunks": scores["chunks"], "gemlet": scores["perplexity"]})
        if arguments.llama:
            harness.progress(f"llama.cpp, {text.name}")
            llama = harness.Llama(arguments.llama, arguments.model, arguments.threads)
            options = ["-f", text, "-c", length, "-b", length, "--chunks", scores["chunks"], "--no-warmup"]
            done = harness.run(llama.command("llama-perplexity", *options))
            # It prints the figure so far after each chunk, as in "[1]21.5,[2]19.3,".
            rows[-1]["llama"] = float(re.findall(r"\[\d+\]([\d.]+),", done.output)[-1])
            rows[-1]["difference"] = scores["perplexity"] / rows[-1]["llama"] - 1
    harness.save(arguments, rows, ["text", "length", "chunks"])

    def cells(row: dict) -> list[object]:
        difference = f"{row['difference']:+.2%}" if "llama" in row else ""
        return [
            row["text"],
            f"{row['chunks']} of {length:,}",
            number(row["gemlet"], 2),
            number(row.get("llama"), 2),
            difference,
        ]

    harness.print_table(["Text", "Chunks", "gemlet", "llama.cpp", "Difference"], list(map(cells, rows)))
    if any(abs(row.get("difference", 0)) > TOLERANCE for row in rows):
        sys.exit(f"The two differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
