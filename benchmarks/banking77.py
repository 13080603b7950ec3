"""LoRA on Banking77 against transformers with PEFT: time, memory, accuracy, and the export in llama.cpp.

DATA holds banking77_train.csv and banking77_test.csv. `train` gives both sides the same batches and settings. They take
turns of 20 steps, the other one being stopped, so that both meet the same noise. The other jobs need no quiet machine.
"""

import argparse
import csv
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness

from gemlet.chat import ChatFormat
from gemlet.formats import open_checkpoint
from gemlet.tokenizer import load_tokenizer
from gemlet.tuning.settings import Recipe
from gemlet.tuning.training_set import plan_steps

PEER = Path(__file__).with_name("peft_peer.py")
COLUMNS = ["--prompt-column", "text", "--response-column", "category"]
SETTINGS = ["--epochs", 1, "--rank", 16, "--alpha", 96, "--batch-size", 8, "--learning-rate", 5e-4, "--holdout", 0]

# Runs the script that follows, which then stops itself after every 20th update.
PAUSING = """
import itertools, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook as after_update
steps = itertools.count(1)
after_update(lambda *_: None if next(steps) % 20 else signal.raise_signal(signal.SIGSTOP))
target = sys.argv.pop(1)
(runpy.run_path if target.endswith(".py") else runpy.run_module)(target, run_name="__main__")
"""


def sample(arguments: argparse.Namespace, part: str, count: int) -> None:
    """As token ids for the peer, and as CSV for gemlet, laid out so that its shuffle gives the peer's order."""
    with (arguments.data / f"banking77_{part}.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    rows = rows[:count]
    order = [index for step in plan_steps([range(len(rows))], {}, Recipe(epochs=1)) for index in step]
    laid_out = [row.values() for _, row in sorted(zip(order, rows, strict=True))]
    with (arguments.work / f"{part}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "category"), *laid_out])
    checkpoint = open_checkpoint(arguments.model)
    tokenizer = load_tokenizer(checkpoint)
    chat = ChatFormat(tokenizer, checkpoint.spec.family)
    with (arguments.work / f"{part}.jsonl").open("w") as file:
        for row in rows:
            prompt, reply = chat.render([{"role": "user", "content": row["text"]}]), tokenizer.encode(row["category"])
            print(json.dumps(row | {"prompt": prompt, "reply": [*reply, tokenizer.eos_id]}), file=file)


def take_turns(commands: dict[str, list[object]]) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Each command's seconds in each turn, from its start to its exit, and its peak memory."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    turns: dict[str, list[float]] = {name: [] for name in commands}
    peaks: dict[str, int] = {}
    try:
        while waiting := [name for name in commands if name not in peaks]:
            for name in waiting:
                start = time.perf_counter()
                if name in running:
                    os.kill(running[name].pid, signal.SIGCONT)
                else:
                    running[name] = subprocess.Popen([sys.executable, "-c", PAUSING, *map(str, commands[name])])
                _, status, usage = os.wait4(running[name].pid, os.WUNTRACED)
                turns[name].append(time.perf_counter() - start)
                harness.progress(f"{name}, turn {len(turns[name])}: {turns[name][-1]:.1f} s")
                if not os.WIFSTOPPED(status):
                    running[name].returncode, peaks[name] = os.waitstatus_to_exitcode(status), harness.peak_bytes(usage)
                    if running[name].returncode:
                        sys.exit(f"{name} failed.")
    finally:
        for process in running.values():
            process.kill()
    return turns, peaks


def train(arguments: argparse.Namespace) -> dict[str, object]:
    work, threads = arguments.work, ["--threads", arguments.threads]
    if not (work / "f32").exists():
        harness.run([sys.executable, PEER, "unpack", arguments.model, work / "f32"])
    ours = ["gemlet", "train", work / "train.csv", "-m", arguments.model, "-o", work / "gemlet", "--overwrite"]
    theirs = [PEER, "train", work / "f32", work / "peft", "--rows", work / "train.jsonl"]
    turns, peaks = take_turns({"gemlet": [*ours, *COLUMNS, *SETTINGS, *threads], "peft": [*theirs, *threads]})
    ratios = [peer / own for own, peer in zip(turns["gemlet"][:-1], turns["peft"][:-1], strict=True)]
    return {
        "seconds": {name: round(sum(seconds), 1) for name, seconds in turns.items()},
        "ratios of turns": [round(ratio, 2) for ratio in ratios],
        "median ratio": round(statistics.median(ratios), 2),
        "peak MB": {name: round(size / 1e6) for name, size in peaks.items()},
    }


def score(arguments: argparse.Namespace) -> dict[str, object]:
    """Both adapters in PEFT."""
    work, found = arguments.work, {}
    for name in ("peft", "gemlet"):
        rows = ["--rows", work / "test.jsonl", "--threads", arguments.threads]
        done = harness.run([sys.executable, PEER, "score", work / "f32", work / name, *rows])
        found[f"{name}'s adapter in PEFT"] = json.loads(done.output)["exact_match"]
    return found


def export(arguments: argparse.Namespace) -> dict[str, object]:
    """gemlet's adapter in gemlet, and merged into a GGUF file."""
    work, threads, found = arguments.work, ["--threads", arguments.threads], {}

    def in_gemlet(*model: object) -> float:
        done = harness.run([*harness.GEMLET, "eval", "task", work / "test.csv", *COLUMNS, *model, *threads, "--json"])
        return json.loads(done.output)["results"][0]["scores"]["exact_match"]

    found["gemlet's adapter in gemlet"] = in_gemlet("-m", arguments.model, "--adapter", work / "gemlet")
    (exported := work / "banking.gguf").unlink(missing_ok=True)
    done = harness.run([*harness.GEMLET, "convert", arguments.model, exported, "--adapter", work / "gemlet", "--json"])
    found |= {"export": json.loads(done.output), "the export in gemlet": in_gemlet("-m", exported)}
    harness.progress(str(found))
    if arguments.llama:
        rows, same, right = [json.loads(line) for line in (work / "test.jsonl").read_text().splitlines()], 0, 0
        with harness.Llama(arguments.llama, exported, arguments.threads).server(512, "on") as server:
            for row in rows:
                messages = [{"role": "user", "content": row["text"]}]
                text = server.post("/apply-template", messages=messages)["prompt"]
                same += server.post("/tokenize", content=text, add_special=True)["tokens"] == row["prompt"]
                reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=32)
                right += reply["choices"][0]["message"]["content"] == row["category"]
        found |= {"the export in llama.cpp": right / len(rows), "prompts with the same ids": same}
    return found


def main() -> None:
    parser = harness.parser(__doc__, "banking77", peer=True)
    jobs = {"train": train, "score": score, "export": export}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", type=Path, help="Gemma 3 270M, as GGUF")
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a folder for rows, adapters and the export")
    parser.add_argument("--train-rows", type=harness.positive, default=1600)
    parser.add_argument("--test-rows", type=harness.positive, default=1000)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    sample(arguments, "train", arguments.train_rows)
    sample(arguments, "test", arguments.test_rows)
    found = jobs[arguments.job](arguments)
    print(json.dumps(found, indent=1))
    harness.save(arguments, [{"job": arguments.job, **found}], ["job"])


if __name__ == "__main__":
    main()
