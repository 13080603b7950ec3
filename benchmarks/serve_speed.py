"""gemlet serve beside llama-server, through /v1/completions, with several greedy clients.

Each round measures tokens a second with all the clients at once, and then the gaps between their tokens from the moment
that a long prompt is sent until its reply. The servers take turns. Prompts differ in every round, so none is cached,
and gemlet does not draft, since a base model's repetitions would flatter it.
"""

import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import harness
import httpx2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.serving import KEY, in_process, wait_for

PROMPT_TOKENS = 32
HEADERS = {"x-api-key": KEY, "Connection": "close"}  # llama-server drops a connection that is used again after a stream


def stream(http: httpx2.Client, prompt: list[int], tokens: int, times: list[float], stop: threading.Event) -> str:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    texts = []
    with http.stream("POST", "/v1/completions", json=body) as answer:
        for line in answer.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                texts.append(json.loads(line[6:])["choices"][0]["text"])
                times.append(time.perf_counter())
            if stop.is_set():
                break
    return "".join(texts)


def measure(http: httpx2.Client, prompts: list[list[int]], long: list[int], tokens: int, compare: bool) -> dict:
    stop, times = threading.Event(), [[] for _ in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        together = list(pool.map(lambda prompt: stream(http, prompt, tokens, [], stop), prompts))
        row = {"tokens_per_second": len(prompts) * tokens / (time.perf_counter() - start)}
        if compare:
            alone = [stream(http, prompt, tokens, [], stop) for prompt in prompts]
            row["equal"] = sum(a == b for a, b in zip(alone, together, strict=True))
        running = [pool.submit(stream, http, p, 1024, own, stop) for p, own in zip(prompts, times, strict=True)]
        wait_for(lambda: all(times))
        start = time.perf_counter()
        stream(http, long, 1, [], stop)
        end = time.perf_counter()
        stop.set()
        for future in running:
            future.result()
    gaps = [b - a for own in times for a, b in pairwise(own) if b > start and a < end]
    return row | {"p99_gap_ms": 1000 * float(np.percentile(gaps, 99)), "long_prompt_seconds": end - start}


def main() -> None:
    parser = harness.parser(__doc__, "serve_speed", peer=True)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("text", type=Path, help="prose to cut prompts from")
    for name, default in {"clients": 8, "tokens": 128, "long": 4096, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=harness.positive, default=default, help="default: %(default)s")
    parser.add_argument("--attention", choices=["on", "off"], default="on", help="llama.cpp's flash attention")
    parser.add_argument("--exact-head", action="store_true", help="do not build the shortlisted head first")
    arguments = parser.parse_args()
    with harness.empty_home(), ExitStack() as stack:
        if not arguments.exact_head:
            subprocess.run([*harness.GEMLET, "pull", arguments.model], check=True, stdout=sys.stderr)
        ours = stack.enter_context(in_process(arguments.model, "--threads", arguments.threads, "--no-draft"))
        harness.progress(ours.log())
        urls = {"gemlet": ours.url}
        if arguments.llama:
            llama, slots = harness.Llama(arguments.llama, arguments.model, arguments.threads), arguments.clients + 1
            peer = llama.server(slots * (arguments.long + 1280), arguments.attention, "-np", slots)
            urls["llama-server"] = f"http://127.0.0.1:{stack.enter_context(peer).port}"
        share = arguments.clients * PROMPT_TOKENS + arguments.long
        text = arguments.text.read_text(encoding="utf-8-sig")[: 12 * share * arguments.rounds]
        bos, *ids = ours.http.post("/tokenize", json={"prompt": text, "add_special_tokens": True}).json()["tokens"]
        if len(ids) < share * arguments.rounds:
            sys.exit(f"{arguments.text} is too short.")
        results = {name: [] for name in urls}
        for turn in range(arguments.rounds):
            part = ids[turn * share :][:share]
            prompts = [[bos, *part[n * PROMPT_TOKENS :][:PROMPT_TOKENS]] for n in range(arguments.clients)]
            for name in list(urls)[:: -1 if turn % 2 else 1]:
                with httpx2.Client(base_url=urls[name], headers=HEADERS, timeout=600) as http:
                    stream(http, [bos], 2, [], threading.Event())  # pages the weights in
                    row = measure(http, prompts, [bos, *part[-arguments.long :]], arguments.tokens, turn == 0)
                results[name].append(row)
                harness.progress(f"{name}: {row}")
    rows = [
        {"server": name} | {key: round(statistics.median(r[key] for r in own if key in r), 1) for key in own[0]}
        for name, own in results.items()
    ]
    harness.save(arguments, rows, ["server"])
    header = ["Server", "Tokens a second", f"Equal to alone, of {arguments.clients}", "p99 gap, ms", "Long prompt, s"]
    harness.print_table(header, [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
