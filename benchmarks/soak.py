"""Many clients against gemlet serve for a set time, with disconnects and bad requests.

It fails on an unexpected status or an error in a stream, on KV pages left outside the prefix store, and if resident
memory in the last quarter is more than 10% above that in the second. The store is kept small, so that it fills early.
"""

import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.serving import Served, in_process

WORDS = ["river", "stone", "contract", "合同", "seven", "because", "light", "def", "天气", "under", "42", "."]
BAD = ["{", "[]", "[" * 200, '{"messages": 1}', '{"prompt": [-1]}', '{"input": "a", "temperature": -1}', b"\xff\xfe"]


def request(chance: random.Random) -> tuple[str, dict]:
    opening = random.Random(chance.randrange(4)).choices(WORDS, k=chance.choice([0, 0, 40, 300]))  # often cached
    text, most = " ".join(opening + chance.choices(WORDS, k=chance.randint(1, 30))), chance.randint(1, 32)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
    return chance.choice(
        [
            ("/v1/completions", {"prompt": text, "max_tokens": most, "n": chance.randint(1, 2)}),
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}}),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": text, "max_output_tokens": most}),
        ]
    )


def client(server: Served, seed: int, end: float) -> Counter:
    chance, seen = random.Random(seed), Counter()
    while time.monotonic() < end:
        (path, body), kind = request(chance), chance.choice(["whole", "stream", "stream", "leave", "bad"])
        content = chance.choice(BAD) if kind == "bad" else json.dumps(body | {"stream": kind != "whole"})
        with server.http.stream("POST", path, content=content, timeout=600) as answer:
            good = answer.status_code in ((400, 413) if kind == "bad" else (200,))
            patience = chance.randrange(12) if kind == "leave" else -1
            for number, line in enumerate(answer.iter_lines() if patience else ()):
                good &= kind == "bad" or '"error":{' not in line
                if number == patience:
                    break
        seen[kind if good else f"FAILED {kind} {path} {answer.status_code}"] += 1
    return seen


def main() -> int:
    parser = harness.parser(__doc__, "soak")
    parser.add_argument("model")
    parser.add_argument("--clients", type=harness.positive, default=64)
    parser.add_argument("--seconds", type=harness.positive, default=600)
    arguments = parser.parse_args()
    os.environ["GEMLET_CACHE_MEMORY"] = "128M"
    with harness.empty_home(), in_process(arguments.model, "--threads", arguments.threads, "--no-cache") as server:
        end, memory = time.monotonic() + arguments.seconds, []
        with ThreadPoolExecutor(arguments.clients) as pool:
            futures = [pool.submit(client, server, seed, end) for seed in range(arguments.clients)]
            while time.monotonic() < end or len(memory) < 4:
                time.sleep(1)
                memory.append(server.metric("process_resident_memory_bytes") / harness.MIB)
        seen = sum((future.result() for future in futures), Counter())
        server.wait_until_idle()
        quarter = len(memory) // 4
        row = dict(sorted(seen.items())) | {
            "answers_500": server.metric("gemlet_http_requests_total", status="500"),
            "leaked_bytes": server.metric("gemlet_kv_bytes") - server.metric("gemlet_prefix_store_bytes"),
            "second_quarter_mib": round(statistics.median(memory[quarter : 2 * quarter])),
            "last_quarter_mib": round(statistics.median(memory[-quarter:])),
        }
    harness.save(arguments, [{"model": Path(arguments.model).name} | row], ["model"])
    harness.print_table(["Measure", "Value"], list(row.items()))
    grew = row["last_quarter_mib"] > 1.1 * row["second_quarter_mib"]
    return int(any("FAILED" in name for name in seen) or row["answers_500"] > 0 or row["leaked_bytes"] > 0 or grew)


if __name__ == "__main__":
    sys.exit(main())
