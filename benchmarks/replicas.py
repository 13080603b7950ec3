"""Count cached tokens on two local replicas with and without prefix routing, and failed requests around a kill.

It needs Linux, and runs itself in a network namespace that holds only loopback. Nothing is timed.
"""

import argparse
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import openai
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.cluster.sealing import is_sealed, raise_loopback, sealed
from tests.server.serving import Served, in_process

WORDS = ["the", "buyer", "shall", "pay", "within", "thirty", "days", "of", "notice", "and", "goods", "seller", "may"]
MODES = {
    "Prefix routing, --no-cache": ["--no-cache"],
    "--no-prefix-routing, --no-cache": ["--no-prefix-routing", "--no-cache"],
    "--no-prefix-routing, one disk": ["--no-prefix-routing"],
}


def prose(seed: int, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def hit_rate(server: Served, arguments: argparse.Namespace) -> dict[str, Any]:
    """Every document gets a question in each round, in a new order. All share a system prompt."""

    def ask(document: int, question: int) -> None:
        text = f"{prose(document + 1, arguments.words)}\n\nWhat does clause {question} say?"
        messages = [{"role": "system", "content": prose(0, 100)}, {"role": "user", "content": text}]
        server.openai.chat.completions.create(model="any", messages=messages, max_tokens=4, temperature=0)

    order = random.Random(0)
    with ThreadPoolExecutor(2) as clients:
        for question in range(arguments.questions):
            documents = order.sample(range(arguments.documents), arguments.documents)
            list(clients.map(ask, documents, [question] * len(documents)))
    prompt, cached = (int(server.metric(f"gemlet_{name}_tokens_total")) for name in ("prompt", "cached"))
    replies = [int(server.metric("gemlet_replies_total", replica=number)) for number in "01"]
    return {"prompt_tokens": prompt, "cached_tokens": cached, "replies": replies}


def around_a_kill(server: Served, each: int) -> Counter[str]:
    """Eight clients that never retry, and stream half the time. A replica is killed a quarter of the way in."""
    counts, lock = Counter[str](), threading.Lock()
    processes = psutil.Process(server.process.pid).children(recursive=True)
    (victim,) = (process for process in processes if "-0:Replica" in " ".join(process.cmdline()))

    def client(number: int) -> None:
        draw = random.Random(number)  # clients in step with each other would be between requests all at once
        for turn in range(each):
            kind, tokens = draw.choice(["streamed", "whole"]), draw.randint(8, 32)
            request = {"model": "any", "messages": [{"role": "user", "content": prose(100 * number + turn, 8)}]}
            request |= {"max_tokens": tokens, "stream": kind == "streamed", "extra_body": {"ignore_eos": True}}
            try:
                reply = server.openai.chat.completions.create(**request)
                outcome = "answered" if kind == "whole" or any(c.choices[0].finish_reason for c in reply) else "failed"
            except openai.APIError:
                outcome = "failed"
            with lock:
                counts[f"{kind} {outcome}"] += 1
                if counts.total() == 2 * each:
                    victim.kill()

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(8)))
    return counts


def main() -> None:
    parser = harness.parser(__doc__, "replicas")
    parser.set_defaults(threads=1)
    parser.add_argument("model", type=Path)
    for name, default in {"documents": 8, "words": 600, "questions": 4, "requests": 12}.items():
        parser.add_argument(f"--{name}", type=harness.positive, default=default, help="default: %(default)s")
    parser.add_argument("--only", choices=["hits", "kill"])
    arguments = parser.parse_args()
    if not is_sealed():
        os.execvp("unshare", sealed(*sys.argv))
    raise_loopback()

    common = arguments.model, "--replicas", 2, "--threads", arguments.threads, "--exact-head"
    if arguments.only != "kill":
        table = []
        for mode, options in MODES.items():
            harness.progress(mode)
            with harness.empty_home(), in_process(*common, *options) as server:
                row = hit_rate(server, arguments)
            harness.save(arguments, [{"mode": mode} | row], ["mode"])
            rate = row["cached_tokens"] / row["prompt_tokens"]
            table.append([mode, f"{row['prompt_tokens']:,}", f"{rate:.0%}", row["replies"]])
        harness.print_table(["", "Prompt tokens", "Cached", "Replies by replica"], table)
    if arguments.only != "hits":
        with harness.empty_home(), in_process(*common) as server:
            counts = around_a_kill(server, arguments.requests)
        harness.save(arguments, [{"mode": "kill", **counts}], ["mode"])
        harness.print_table(["Around a kill", "Requests"], sorted(counts.items()))


if __name__ == "__main__":
    main()
