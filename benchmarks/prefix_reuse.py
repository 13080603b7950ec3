"""Seconds to the first token on a long document: cold, for a new question in the same process, and after a restart.

python benchmarks/prefix_reuse.py --llama BIN MODEL.gguf TEXT

A restart includes the start of the process; "cold" includes loading the model. llama-server keeps nothing across a
restart by itself, so its slot is saved and restored through its API. If that reuses nothing, it reads it all again.
"""

import json
import time
from pathlib import Path
from statistics import median

import harness
from harness import number

import gemlet
from gemlet.engine.cache.disk_format import Folder
from gemlet.system import peak_memory

STAGES = {"cold": "Cold", "running": "New question, same process", "restart": "New question after a restart"}
QUESTIONS = (
    "Who is the first person named in the text?",
    "Where does most of it take place?",
    "What happens at the very end?",
    "Which word occurs most often?",
    "How would you sum it up in a line?",
    "When was it probably written?",
    "Why might a reader find it hard?",
)
MOST_REPEATS = (len(QUESTIONS) - 1) // 2

Runs = dict[str, list[tuple[float, int]]]  # by stage: seconds, and the prompt tokens that were computed


def ours(arguments) -> tuple[Runs, list[str]]:
    """Also returns the prompts, and prints what the document costs."""
    start = time.perf_counter()
    model = gemlet.load(arguments.model, threads=arguments.threads, device="cpu", draft=False)
    loading = time.perf_counter() - start
    document = model.detokenize(harness.leading_tokens(model, arguments.text, arguments.tokens))
    prompts = [f"{document}\n\nQuestion: {question}\nAnswer:" for question in QUESTIONS]

    def ask(prompt: str, earlier: float = 0.0) -> tuple[float, int]:
        start = time.perf_counter()
        with model.generate_stream(prompt, max_tokens=1, temperature=0) as stream:
            next(iter(stream))
            seconds = time.perf_counter() - start
            for _ in stream:
                pass
        return earlier + seconds, stream.reply.usage.prompt_tokens - stream.reply.usage.cached_tokens

    def restart(prompt: str) -> tuple[float, int]:
        options = ["--threads", arguments.threads, "--device", "cpu", "--raw", "--max-tokens", 1, "--temperature", 0]
        done = harness.run([*harness.GEMLET, "run", "-m", arguments.model, *options, "--json"], given=prompt)
        usage = json.loads(done.output)["usage"]
        return done.first_byte_seconds, usage["prompt_tokens"] - usage["cached_tokens"]

    runs = {"cold": [ask(prompts[0], loading)], "running": [ask(p) for p in prompts[1 : 1 + arguments.repeats]]}
    deep = model.generate(prompts[0], max_tokens=33, ignore_eos=True).timings.completion_tokens_per_second
    read = runs["cold"][0][1] / (runs["cold"][0][0] - loading)
    harness.print_table(
        ["Reading, tokens/s", "Decode at that depth, tokens/s", "Peak memory, MiB", "On disk, MiB"],
        [
            [
                number(read),
                number(deep),
                number(peak_memory() / harness.MIB, 0),
                number(Folder().size() / harness.MIB, 0),
            ]
        ],
    )
    return runs | {"restart": [restart(prompt) for prompt in prompts[-arguments.repeats :]]}, prompts


def theirs(arguments, prompts: list[str], folder: Path) -> Runs:
    llama = harness.Llama(arguments.llama, arguments.model, arguments.threads)
    settings = (arguments.tokens + 256, arguments.attention, "--slot-save-path", folder)

    def ask(server: harness.LlamaServer, prompt: str, start: float) -> tuple[float, int]:
        computed = server.complete(prompt, 1)["timings"]["prompt_n"]
        return time.perf_counter() - start, computed

    start = time.perf_counter()
    with llama.server(*settings) as server:
        runs = {"cold": [ask(server, prompts[0], start)]}
        runs["running"] = [ask(server, prompt, time.perf_counter()) for prompt in prompts[1 : 1 + arguments.repeats]]
        if arguments.no_llama_restart:
            return runs
        server.post("/slots/0?action=save", filename="slot")
    start = time.perf_counter()
    with llama.server(*settings) as server:
        server.post("/slots/0?action=restore", filename="slot")
        return runs | {"restart": [ask(server, prompts[-1], start)]}


def summary(engine: str, runs: Runs, tokens: int) -> list[dict]:
    rows = []
    for stage, timings in runs.items():
        seconds, computed = median(run[0] for run in timings), max(run[1] for run in timings)
        row = {"engine": engine, "stage": stage, "tokens": tokens, "seconds": seconds, "computed_tokens": computed}
        rows.append(row | {"sooner": runs["cold"][0][0] / seconds, "runs": timings})
    return rows


def main() -> None:
    parser = harness.parser(__doc__, "prefix_reuse", peer=True)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=harness.positive, default=16384)
    parser.add_argument("--repeats", type=int, choices=range(1, MOST_REPEATS + 1), default=MOST_REPEATS)
    parser.add_argument("--attention", choices=("on", "off"), default="on", help="llama.cpp's flash attention")
    parser.add_argument("--no-llama-restart", action="store_true", help="it may cost a second cold read")
    arguments = parser.parse_args()

    harness.compile_sources()
    key = ["engine", "stage", "tokens"]
    with harness.empty_home() as home:
        runs, prompts = ours(arguments)
        rows = harness.save(arguments, summary("gemlet", runs, arguments.tokens), key)
        if arguments.llama:
            rows = harness.save(
                arguments, summary("llama-server", theirs(arguments, prompts, home), arguments.tokens), key
            )
    harness.print_table(
        ["Engine", "Document", "Request", "Seconds", "Tokens computed", "Sooner than cold"],
        [
            [
                row["engine"],
                f"{row['tokens']:,}",
                STAGES[row["stage"]],
                number(row["seconds"], 2),
                f"{row['computed_tokens']:,}",
                number(row["sooner"], 1, "×"),
            ]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
