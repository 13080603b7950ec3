"""Many clients against gemlet serve for a set time, with disconnects, bad requests, and models that come and go.

The time is split into four rounds, and after each every model is unloaded. It fails on an unexpected status or an error
in a stream, on a greedy reply that differs from the one that a new server gives to that request alone, on KV pages left
outside the prefix stores, if resident memory was ever above --memory, and if what is resident without any model grew by
more than 10% from the second round to the last. The stores are kept small, so that they fill early.
"""

import json
import os
import random
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import harness

from gemlet.planning.sizes import parse_size

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.serving import Served, in_process, wait_for

WORDS = ["river", "stone", "contract", "合同", "seven", "because", "light", "def", "天气", "under", "42", "."]
BAD = ["{", "[]", "[" * 200, '{"messages": 1, "prompt": [-1]}', '{"stream": "?"}', b"\xff\xfe"]
ROUNDS = 4


class Case(NamedTuple):
    path: str
    body: str
    greedy: bool


def case(chance: random.Random, model: str, is_chat: bool) -> Case:
    opening = random.Random(chance.randrange(4)).choices(WORDS, k=chance.choice([0, 0, 40, 300]))  # often cached
    text, most = " ".join(opening + chance.choices(WORDS, k=chance.randint(1, 30))), chance.randint(1, 32)
    greedy = chance.random() < 0.75
    options = {"temperature": 0 if greedy else 1}
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
    ollama = {"options": options | {"num_predict": most}}
    requests = [
        ("/v1/completions", {"prompt": text, "max_tokens": most, "n": 1 if greedy else 2}),
        ("/api/generate", {"prompt": text} | ollama),
    ]
    if is_chat:
        requests += [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}}),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": text, "max_output_tokens": most}),
            ("/api/chat", chat | ollama),
        ]
    path, body = chance.choice(requests)
    return Case(path, json.dumps(body | options | {"model": model, "stream": chance.random() < 0.7}), greedy)


def said(value: object, key: str = "") -> str:
    """The model's words in any protocol's answer or event."""
    if isinstance(value, dict):
        return "".join(said(inner, name) for name, inner in value.items())
    if isinstance(value, list):
        return "".join(said(inner) for inner in value)
    return value if isinstance(value, str) and key in ("text", "content", "delta", "response") else ""


def send(server: Served, path: str, body: str | bytes, patience: int = -1) -> tuple[int, str | None]:
    """The status, and the reply unless there was an error. The client leaves after `patience` lines."""
    events = []
    with server.http.stream("POST", path, content=body, timeout=600) as answer:
        for number, line in enumerate(answer.iter_lines() if patience else ()):
            if (data := line.removeprefix("data: ")).startswith("{"):
                events.append(json.loads(data))
            if number == patience:
                break
    failed = any(one.get("error") or one.get("type") == "response.failed" for one in events)
    return answer.status_code, None if failed else said(events)


def client(server: Served, cases: list[Case], seed: int, end: float, replies: dict[Case, list[str]]) -> Counter:
    chance, seen = random.Random(seed), Counter()
    while time.monotonic() < end:
        one, kind = chance.choice(cases), chance.choice(["whole", "whole", "whole", "leave", "bad"])
        body = chance.choice(BAD) if kind == "bad" else one.body
        status, reply = send(server, one.path, body, chance.randrange(12) if kind == "leave" else -1)
        good = status in (400, 413) if kind == "bad" else status == 200 and reply is not None
        seen[kind if good else f"FAILED {kind} {one.path} {status}"] += 1
        if good and kind == "whole" and one.greedy:
            replies[one].append(reply)
    return seen


def resident_mib(server: Served) -> int:
    return round(server.metric("process_resident_memory_bytes") / harness.MIB)


def soak(server: Served, arguments, replies: dict[Case, list[str]]) -> dict:
    models = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    chats = {
        name: "tools" in server.http.post("/api/show", json={"model": name}).json()["capabilities"] for name in models
    }
    chance = random.Random(0)
    cases = [case(chance, name, is_chat) for name, is_chat in chats.items() for _ in range(arguments.cases)]
    at_first = server.metric("gemlet_models_loaded")  # before the log began
    seen, peak, leaked, unloaded = Counter(), 0, 0, []
    for number in range(ROUNDS):
        end, seeds = time.monotonic() + arguments.seconds / ROUNDS, range(number, ROUNDS * arguments.clients, ROUNDS)
        with ThreadPoolExecutor(arguments.clients) as pool:
            futures = [pool.submit(client, server, cases, seed, end, replies) for seed in seeds]
            while wait(futures, timeout=0.5).not_done:
                peak = max(peak, resident_mib(server))
        seen = sum((future.result() for future in futures), seen)
        server.wait_until_idle()
        leaked += server.metric("gemlet_kv_bytes") - server.metric("gemlet_prefix_store_bytes")
        for name in models:
            server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        wait_for(lambda: (log := server.log()).count(" Loaded ") + at_first == log.count(" Unloaded "))
        unloaded.append(resident_mib(server))
    return dict(sorted(seen.items())) | {
        "loads": server.log().count(" Unloaded "),
        "answers_500": server.metric("gemlet_http_requests_total", status="500"),
        "leaked_bytes": leaked,
        "peak_mib": peak,
        "unloaded_mib": unloaded,
    }


def main() -> int:
    parser = harness.parser(__doc__, "soak")
    parser.add_argument("models", nargs="+", metavar="model")
    parser.add_argument("--memory", help="the server's GEMLET_MEMORY; give too little for all of the models")
    parser.add_argument("--context", type=harness.positive, default=2048)
    parser.add_argument("--clients", type=harness.positive, default=64)
    parser.add_argument("--cases", type=harness.positive, default=100, help="different requests for each model")
    parser.add_argument("--seconds", type=harness.positive, default=600)
    arguments = parser.parse_args()
    os.environ["GEMLET_CACHE_MEMORY"] = "64M"
    if arguments.memory:
        os.environ["GEMLET_MEMORY"] = arguments.memory
    options = ["--only", "--no-cache", "--threads", arguments.threads, "--context", arguments.context]
    first, *others = arguments.models
    replies: dict[Case, list[str]] = defaultdict(list)
    with harness.empty_home():
        options += [f"--model={model}" for model in others]
        with in_process(first, *options) as server:
            row = soak(server, arguments, replies)
        with in_process(first, *options) as server:
            ordered = sorted(replies, key=lambda one: json.loads(one.body)["model"])  # so that each loads once
            alone = {one: send(server, one.path, one.body)[1] for one in ordered}
    row["greedy_replies"] = sum(map(len, replies.values()))
    row["greedy_with_text"] = sum(bool(reply) for given in replies.values() for reply in given)
    row["greedy_differing"] = sum(reply != alone[one] for one, given in replies.items() for reply in given)
    harness.save(arguments, [{"model": "+".join(Path(model).name for model in arguments.models)} | row], ["model"])
    harness.print_table(["Measure", "Value"], list(row.items()))
    over = arguments.memory and row["peak_mib"] * harness.MIB > parse_size(arguments.memory, "--memory")
    grew = row["unloaded_mib"][-1] > 1.1 * row["unloaded_mib"][1]
    wrong = row["answers_500"] or row["leaked_bytes"] or row["greedy_differing"]
    return int(bool(any("FAILED" in name for name in row) or wrong or over or grew))


if __name__ == "__main__":
    sys.exit(main())
