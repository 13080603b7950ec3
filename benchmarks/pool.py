"""The thread pool: CPU used while idle, and speed with more threads than free cores.

    python benchmarks/pool.py MODEL

Other programs are stood in for by processes that spin. A pool that collapses is far slower than one thread under the
same load, so every thread count is compared with that. The counts alternate, and the figures are medians.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import harness
from harness import number

import gemlet

PROMPT = list(range(100, 164))
IDLE_SECONDS = 2.0
# It ends by itself if this script is killed.
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def speeds(model: gemlet.Model, tokens: int) -> tuple[float, float]:
    timings = model.generate(PROMPT, max_tokens=tokens, temperature=0, ignore_eos=True).timings
    return timings.prompt_tokens_per_second, timings.completion_tokens_per_second


def idle_cpu_seconds(model: gemlet.Model) -> float:
    """Of the whole process, from the moment a reply ends."""
    speeds(model, 2)
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    return time.process_time() - start


def compare(models: dict[int, gemlet.Model], busy: int, tokens: int, repeats: int) -> list[dict]:
    runs = {threads: [] for threads in models}
    with busy_processes(busy):
        for index in range(repeats):
            for threads in sorted(models, reverse=index % 2 == 1):
                runs[threads].append(speeds(models[threads], tokens))
    medians = {threads: [median(column) for column in zip(*found, strict=True)] for threads, found in runs.items()}
    return [
        {"busy": busy, "pool": threads, "prompt": prompt, "decode": decode, "ratio": decode / medians[1][1]}
        for threads, (prompt, decode) in medians.items()
    ]


def main() -> None:
    parser = harness.parser(__doc__, "pool")
    parser.add_argument("model")
    parser.add_argument("--tokens", type=harness.positive, default=64)
    parser.add_argument("--repeats", type=harness.positive, default=3)
    arguments = parser.parse_args()

    cores, settings = arguments.threads, {"device": "cpu", "cache": False, "draft": False, "exact_head": True}
    models = {threads: gemlet.load(arguments.model, threads, **settings) for threads in sorted({1, cores, 4 * cores})}
    for model in models.values():
        speeds(model, 2)
    idle = idle_cpu_seconds(models[cores])

    rows = []
    for busy in sorted({0, (cores + 1) // 2, cores}):
        harness.progress(f"With {busy} busy processes")
        rows += compare(models, busy, arguments.tokens, arguments.repeats)
    harness.save(arguments, [row | {"idle_cpu_seconds": idle} for row in rows], ["busy", "pool"])
    harness.print_table(
        ["Busy processes", "Threads", "Prompt tokens/s", "Decode tokens/s", "Decode against one thread"],
        [
            [row["busy"], row["pool"], number(row["prompt"]), number(row["decode"]), number(row["ratio"], 2, "×")]
            for row in rows
        ],
    )
    print(f"\nCPU used in the {IDLE_SECONDS:.0f} s after a reply: {idle * 1000:.1f} ms")


if __name__ == "__main__":
    main()
