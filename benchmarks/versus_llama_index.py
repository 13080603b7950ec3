"""The same questions through gemlet's `Reader` and a plain LlamaIndex pipeline, on the same model and embedder.

GEMLET_EMBEDDER=EMBEDDER python benchmarks/versus_llama_index.py MODEL XQUAD_FOLDER --python PEER_PYTHON

There are two documents, made of XQuAD's articles 16 to 47: one that gemlet reads whole and one that it searches. Each
article lacks one paragraph, and every third question is about such a paragraph, so the document does not answer it.

LlamaIndex has its default splitter, top-k and prompt, and calls `gemlet serve`. It needs an environment of its own:
    pip install llama-index-core llama-index-llms-openai-like llama-index-embeddings-openai-like
Without --python, only gemlet runs. The systems take turns, and a run replaces their rows in --out for each document.

The script puts itself in a network namespace that has only loopback, so it needs Linux and models that are on disk.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import harness
import qa_harness
from qa_harness import ANSWER_TOKENS, LANGUAGES, Row, holds, is_right

import gemlet
from gemlet.documents import Reader, read_bytes

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.serving import KEY, in_process

SIZES = {"whole": 4000, "searched": 10_000}  # tokens; gemlet's budget is 8,192
WARM_UP = "The lighthouse is painted green. Its lamp was lit in 1874.", "What colour is the lighthouse?"
ISOLATED = "BENCHMARK_ISOLATED"

# LlamaIndex has no signal for "no answer", so a reply's words must tell. gemlet's replies get the same test.
_DECLINING = re.compile(
    r"^\W*$|^empty response|^(unknown|none|n/a)\W*$|\bno (\w+ )?(information|mention|answer)|\b(unable|not possible) to"
    r"|(\bnot|n't|cannot) (be |explicitly |directly |specifically )*"
    r"(know|provide|mention|specif|state|contain|include|give|say|answer|determine|find|found|available|enough)"
    r"|\bnot in (the|these) (context|document|text)"
    r"|不知道|无法(回答|确定|得知)|(没有|未)(提到|提及|提供|说明|给出|相关)",
    re.IGNORECASE,
)

Ask = Callable[[str, str], Row]  # from a document's text and a question


class Trial(NamedTuple):
    text: str
    questions: list[tuple[str, list[str]]]  # each with its answer, or with none if the text lacks it


class Stages:
    """An `on_progress` that times stages, each from its first report until it is done."""

    NAMES = ("calibration", "evidence", "embedding")  # when several are open, the time is the first one's

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._open: set[str] = set()
        self._last = time.perf_counter()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        now = time.perf_counter()
        if name := next((name for name in self.NAMES if name in self._open), None):
            self.seconds[name] = self.seconds.get(name, 0) + now - self._last
        self._last = now
        (self._open.discard if done == total else self._open.add)(stage)


def trials(folder: Path, language: str, count_tokens: Callable[[str], int]) -> dict[str, Trial]:
    """The documents share no article, so neither finds its vectors or its prompts stored by the other."""
    generator = random.Random(0)
    articles = qa_harness.articles(folder)
    generator.shuffle(articles)
    unused, result = iter(articles), {}
    for name, size in SIZES.items():
        kept, left_out, tokens = [], [], 0
        while tokens < size:
            article = next(unused)
            left_out.append(article.pop(generator.randrange(len(article))))
            for paragraph in article:
                if tokens < size:
                    kept.append(paragraph)
                    tokens += count_tokens(paragraph.text[language])
        text = "\n\n".join(paragraph.text[language] for paragraph in kept)
        present = [(one.text[language], [one.answer[language]]) for part in kept for one in part.questions]
        absent = [
            (one.text[language], [])
            for part in left_out
            for one in part.questions
            if not holds(text, one.answer[language])
        ]
        generator.shuffle(present)
        generator.shuffle(absent)
        result[name] = Trial(text, list(chain.from_iterable(zip(present[::2], present[1::2], absent, strict=False))))
    return result


def through_gemlet(model: gemlet.Model, threads: int) -> Ask:
    embedder = gemlet.load_embedder(os.environ["GEMLET_EMBEDDER"], threads=threads)  # untimed, as the server's is
    reader_for = cache(lambda text: Reader(model, read_bytes(text.encode(), "articles.txt"), embedder=embedder))

    def ask(text: str, question: str) -> Row:
        stages, start = Stages(), time.perf_counter()
        answer = reader_for(text).ask(question, max_tokens=ANSWER_TOKENS, on_progress=stages)
        seconds = time.perf_counter() - start - stages.seconds.get("calibration", 0)
        details = {"found": answer.found, "method": answer.coverage.method, "stages": stages.seconds}
        return {"reply": answer.answer, "seconds": seconds, **details}

    return ask


@contextmanager
def through_llama_index(model: gemlet.Model, arguments: argparse.Namespace) -> Iterator[Ask]:
    options = "--embedder", os.environ["GEMLET_EMBEDDER"], "--threads", arguments.threads, "--device", "cpu"
    with in_process(arguments.model, *options, "--no-cache") as server:
        settings = {
            "client": {"api_base": f"{server.url}/v1", "api_key": KEY},
            "model": {"is_chat_model": model.is_chat, "context_window": model.context, "max_tokens": ANSWER_TOKENS},
        }
        command = [arguments.python, Path(__file__).with_name("llama_index_peer.py"), json.dumps(settings)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def ask(text: str, question: str) -> Row:
                print(json.dumps({"document": text, "question": question}), file=peer.stdin, flush=True)
                row = json.loads(peer.stdout.readline() or sys.exit(f"LlamaIndex failed. The server:\n{server.log()}"))
                # A base model answers in its first line, and then goes on to invent more questions.
                return row if model.is_chat else row | {"reply": row["reply"].strip().partition("\n")[0]}

            try:
                yield ask
            finally:
                peer.terminate()


def measure(arguments: argparse.Namespace, results: qa_harness.Results) -> None:
    model = qa_harness.load(arguments)
    every = trials(arguments.data, arguments.language, lambda text: len(model.tokenize(text)))
    with ExitStack() as stack:
        systems = {} if arguments.only_peer else {"gemlet": through_gemlet(model, arguments.threads)}
        if arguments.python:
            systems["LlamaIndex"] = stack.enter_context(through_llama_index(model, arguments))
        # This pages the weights in, and has gemlet calibrate if it has not yet done so for this model.
        once = {system: ask(*WARM_UP).get("stages", {}).get("calibration") for system, ask in systems.items()}
        for name in arguments.documents:
            text, questions = every[name]
            document = {"document": f"{name}, {arguments.language}", "tokens": len(model.tokenize(text))}
            for number, (question, answers) in enumerate(questions[: arguments.questions]):
                for system in list(systems)[:: -1 if number % 2 else 1]:
                    row = {"system": system, "number": number, "question": question, "answers": answers}
                    row |= systems[system](text, question)
                    results.add(document | row | {"calibration": once[system]})
                    harness.progress(f"{name} {number}, {system}, {row['seconds']:.1f} s: {row['reply']!r:.80}")


def mark(row: Row) -> str:
    if not row.get("found", True):
        return "declined"
    if is_right(row["reply"], row["answers"]):
        return "right"
    return "declined" if _DECLINING.search(row["reply"]) else "wrong"


def judging_seconds(row: Row) -> float | None:
    """A document that is read whole needs vectors for nothing else, so there they count too."""
    stages = row["stages"]
    if "evidence" not in stages:
        return None
    return stages["evidence"] + (stages.get("embedding", 0) if row["method"] == "whole" else 0)


def report(rows: Sequence[Row]) -> None:
    outcomes, judging = [], []
    ordered = sorted(rows, key=lambda row: (row["document"], row["system"].lower(), row["number"]))
    for (document, system), group in groupby(ordered, key=lambda row: (row["document"], row["system"])):
        first, *later = group
        present, absent = (
            Counter(mark(row) for row in (first, *later) if bool(row["answers"]) == answerable)
            for answerable in (True, False)
        )
        counts = [present["right"], present["wrong"], present["declined"], absent["wrong"], absent["declined"]]
        median = statistics.median(row["seconds"] for row in later) if later else None
        outcomes.append([document, system, *counts, harness.number(first["seconds"]), harness.number(median, 2)])
        if system == "gemlet" and (spent := judging_seconds(first)) is not None:
            rest = first["seconds"] - spent
            calibration = first["calibration"] or first["stages"].get("calibration")
            times = harness.number(rest), harness.number(spent, 2), f"{spent / rest:.0%}", harness.number(calibration)
            judging.append([document, f"{first['tokens']:,}", first["method"], mark(first), *times])
    header = ["Answerable: right", "Wrong", "Declined", "Unanswerable: wrong", "Declined", "First, s", "Later, s"]
    harness.print_table(["Document", "System", *header], outcomes)
    if judging:
        print()
        header = ["First question", "Without judging, s", "Judging, s", "Added", "Calibration, once, s"]
        harness.print_table(["Document", "Tokens", "Method", *header], judging)


def isolate() -> None:
    """Starts this script again in a network namespace, so that no client can reach anything but the server."""
    if ISOLATED not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {ISOLATED: "1", "HF_HUB_OFFLINE": "1"})


def main() -> None:
    parser = qa_harness.parser(__doc__, "versus_llama_index")
    parser.add_argument("data", type=Path, help="the folder of xquad.en.json and xquad.zh.json")
    parser.add_argument("--python", type=Path, help="that of LlamaIndex's environment")
    parser.add_argument("--only-peer", action="store_true", help="keep gemlet's rows, and run only LlamaIndex")
    parser.add_argument("--questions", type=harness.positive, default=30, help="the most for each document")
    parser.add_argument("--documents", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--language", choices=LANGUAGES, default="en")
    arguments = parser.parse_args()
    if not arguments.report:
        if os.environ.get("GEMLET_EMBEDDER", "none") in ("", "none"):
            parser.error("set GEMLET_EMBEDDER to the embedder that both systems are to use")
        if arguments.only_peer and not arguments.python:
            parser.error("--only-peer needs --python")
        isolate()
    results = qa_harness.Results(arguments, ["document", "system", "number"])
    if not arguments.report:
        with qa_harness.interruptible():
            measure(arguments, results)
    report(results.rows)


if __name__ == "__main__":
    main()
