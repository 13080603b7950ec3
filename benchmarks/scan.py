"""Recall and precision of `gemlet scan` on contracts with planted clauses, and what a checklist costs.

python benchmarks/scan.py quality MODEL --language en [--bare]
python benchmarks/scan.py cost MODEL CONTRACT
"""

import argparse
import re
import statistics
import time
import tomllib
from collections import Counter
from pathlib import Path

import gemlet
from gemlet.documents import Check, Document, Finding, Reader, read, read_bytes, read_checklist

# The labels in the data, in the order of the shipped checklists.
KEYS = "renewal change convenience penalty unlimited indemnity exclusive ip refund assign disclaimer data cap forum"
LABELLED = re.compile(r"(?:\[([a-z ]+)\] )?(.*)")


def quality(model, arguments):
    checks = read_checklist(f"contract-risk-{arguments.language}")
    if arguments.bare:
        checks = [Check(check.name, check.description) for check in checks]
    keys, counts = dict(zip((check.name for check in checks), KEYS.split(), strict=True)), Counter()
    for contract in tomllib.loads(arguments.data.read_text(encoding="utf-8"))["contract"]:
        if contract["language"] != arguments.language:
            continue
        lines = [LABELLED.fullmatch(line).groups("") for line in contract["text"].strip().splitlines()]
        document = read_bytes("\n".join(text for _, text in lines).encode(), f"{contract['name']}.md")
        scan = Reader(model, document, embedder=arguments.embedder).scan(checks)
        planted = {(key, text) for labels, text in lines for key in labels.split()}
        found = {
            (keys[finding.check], next((text for _, text in lines if finding.citation.quote in text), ""))
            for finding in scan.findings
        }
        absent, unmet = set(keys.values()) - {key for key, _ in planted}, {keys[name] for name in scan.unmet}
        counts.update(planted=len(planted), found=len(found), right=len(planted & found), absent=len(absent))
        counts.update(unmet=len(unmet), rightly_unmet=len(absent & unmet))
    print(f"recall {counts['right'] / counts['planted']:.2f}, precision {counts['right'] / counts['found']:.2f}")
    print(dict(counts))


def cost(model, arguments):
    """The runs alternate. A document's vectors are not kept, so every run does all its work."""
    document, checks = read(arguments.contract), read_checklist(f"contract-risk-{arguments.language}")
    half = Document(document.file, document.passages[: arguments.passages])
    runs = {"one check": (half, checks[:1]), "ten checks": (half, checks[:10])}
    runs["one check, twice the text"] = Document(document.file, half.passages * 2), checks[:1]
    Reader(model, Document("", half.passages[:1]), embedder=arguments.embedder).scan(checks[:1])
    seconds, firsts = {name: [] for name in runs}, []
    for _ in range(arguments.rounds):
        for name, (text, chosen) in runs.items():
            start, first = time.perf_counter(), None
            for item in Reader(model, text, embedder=arguments.embedder).scan_stream(chosen):
                first = first or (isinstance(item, Finding) and time.perf_counter() - start)
            seconds[name].append(time.perf_counter() - start)
            firsts += [first] if name == "ten checks" and first else []
            tokens = item.coverage.tokens
            print(f"{name}: {seconds[name][-1]:.1f} s for {tokens:,} tokens", flush=True)
    for name in list(runs)[1:]:
        ratio = statistics.median(one / base for one, base in zip(seconds[name], seconds["one check"], strict=True))
        print(f"{name}: {ratio:.2f} times one check")
    print(f"the first finding of ten checks came after {statistics.median(firsts):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "cost"])
    parser.add_argument("model")
    parser.add_argument("contract", nargs="?")
    parser.add_argument("--embedder")
    parser.add_argument("--language", choices=["en", "zh"], default="en")
    parser.add_argument("--bare", action="store_true", help="leave out the checklist's examples")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data" / "scan.toml")
    parser.add_argument("--passages", type=int, help="time only the first so many")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    {"quality": quality, "cost": cost}[arguments.what](gemlet.load(arguments.model, cache=False), arguments)
