"""Process start to first token, against llama-completion, and peak memory for a short prompt against the file's size.

python benchmarks/startup.py --llama BIN MODEL.gguf...

It also times `gemlet --help`.
"""

from pathlib import Path
from statistics import median

import harness
from harness import MIB, number

PROMPT = "The capital of France is"


def compare(model: Path, llama: Path | None, threads: int, repeats: int) -> dict:
    options = ["--threads", threads, "--device", "cpu", "--raw", "--max-tokens", 1, "--temperature", 0]
    commands = {"gemlet": [*harness.GEMLET, "run", "-m", model, *options, PROMPT]}
    if llama:
        # Its quickest start: a small cache, no warm-up and no search for settings that fit.
        options = ["-c", 512, "--no-warmup", "-fit", "off", "-no-cnv", "--no-display-prompt", "-n", 1, "--temp", 0]
        commands["llama"] = harness.Llama(llama, model, threads).command("llama-completion", *options, "-p", PROMPT)
    with model.open("rb") as file:  # so that neither pays for the disk
        while file.read(MIB):
            pass
    rounds = [{name: harness.run(command) for name, command in commands.items()} for _ in range(repeats)]
    row = {"model": model.stem, "file_bytes": model.stat().st_size}
    for name in commands:
        row[f"{name}_runs"] = [runs[name].first_byte_seconds for runs in rounds]
        row[f"{name}_seconds"] = median(row[f"{name}_runs"])
        row[f"{name}_peak_bytes"] = max(runs[name].peak_bytes for runs in rounds)
    return row | {"ratio": row["gemlet_seconds"] / row["llama_seconds"] if llama else None}


def main() -> None:
    parser = harness.parser(__doc__, "startup", peer=True)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--repeats", type=harness.positive, default=5)
    arguments = parser.parse_args()

    harness.compile_sources()
    helps = [harness.run([*harness.GEMLET, "--help"]).first_byte_seconds for _ in range(arguments.repeats)]
    print(f"gemlet --help: {median(helps):.2f} s\n")
    for model in arguments.models:
        rows = harness.save(
            arguments, [compare(model, arguments.llama, arguments.threads, arguments.repeats)], ["model"]
        )
    harness.print_table(
        [
            "Model",
            "gemlet s",
            "llama.cpp s",
            "Ratio",
            "File MB",
            "gemlet peak MB",
            "Over the file",
            "llama.cpp peak MB",
        ],
        [
            [
                row["model"],
                number(row["gemlet_seconds"], 2),
                number(row.get("llama_seconds"), 2),
                number(row["ratio"], 2, "×"),
                number(row["file_bytes"] / 1e6, 0),
                number(row["gemlet_peak_bytes"] / 1e6, 0),
                f"{(row['gemlet_peak_bytes'] - row['file_bytes']) / 1e6:+,.0f}",
                number(row["llama_peak_bytes"] / 1e6, 0) if "llama_peak_bytes" in row else "",
            ]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
