"""What the benchmarks of answers share: XQuAD's held-out articles, the marking of replies, and files of results."""

import argparse
import json
import os
import re
import signal
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import harness

import gemlet

LANGUAGES = ("en", "zh")
HELD_OUT = slice(16, 48)  # the articles before these are for development
ANSWER_TOKENS = 48  # room for a chat model to repeat the question before it answers

Row = dict[str, Any]

_HAN = "\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|\d+(?:,\d\d\d(?!\d))*(?:\.\d+)*|[^\W\d_{_HAN}]+")


class Question(NamedTuple):
    """The last three are by language."""

    id: str
    text: dict[str, str]
    answer: dict[str, str]
    start: dict[str, int]  # of the answer, in its paragraph


class Paragraph(NamedTuple):
    text: dict[str, str]  # by language
    questions: list[Question]


def articles(folder: Path) -> list[list[Paragraph]]:
    """XQuAD's files are translations of each other, in the same order."""

    def by_language(values: Iterator[Any]) -> dict[str, Any]:
        return dict(zip(LANGUAGES, values, strict=True))

    def question(*versions: Row) -> Question:
        (identity,) = {one["id"] for one in versions}
        return Question(
            identity,
            by_language(one["question"].strip() for one in versions),
            by_language(one["answers"][0]["text"] for one in versions),
            by_language(one["answers"][0]["answer_start"] for one in versions),
        )

    def paragraph(*versions: Row) -> Paragraph:
        questions = list(map(question, *(one["qas"] for one in versions)))
        return Paragraph(by_language(one["context"] for one in versions), questions)

    files = [json.loads((folder / f"xquad.{name}.json").read_bytes())["data"][HELD_OUT] for name in LANGUAGES]
    return [list(map(paragraph, *(one["paragraphs"] for one in versions))) for versions in zip(*files, strict=True)]


def words(text: str) -> list[str]:
    """SQuAD's, with a Chinese character as a word, and a figure as one word without its commas."""
    found = _WORD.findall(unicodedata.normalize("NFKC", text).lower())
    return [word.replace(",", "") for word in found if word not in ("a", "an", "the")]


def holds(text: str, phrase: str) -> bool:
    wanted = words(phrase)
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(words(text))} "


def is_right(reply: str, answers: Sequence[str]) -> bool:
    """It holds an answer, or has all of an answer's figures and an F1 with it of over a half."""

    def is_close(said: Counter[str], wanted: Counter[str]) -> bool:
        has_figures = all(word in said for word in wanted if word[0].isdigit())
        return has_figures and 4 * (said & wanted).total() > said.total() + wanted.total()

    return any(holds(reply, one) or is_close(Counter(words(reply)), Counter(words(one))) for one in answers)


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.0%})" if flags else ""


def parser(description: str, name: str) -> argparse.ArgumentParser:
    result = harness.parser(description, name)
    result.add_argument("model")
    result.add_argument("--report", action="store_true", help="only print the results that are in --out")
    return result


def load(arguments: argparse.Namespace) -> gemlet.Model:
    harness.progress(f"gemlet is {Path(gemlet.__file__).parent}")
    return gemlet.load(arguments.model, threads=arguments.threads, device="cpu", cache="memory", progress=False)


def read_rows(path: Path) -> list[Row]:
    return json.loads(path.read_bytes())["rows"]


class Results:
    """The rows in the file of `--out`, which are of one model and one embedder. Each is saved as it comes."""

    def __init__(self, arguments: argparse.Namespace, key: Sequence[str]) -> None:
        self._arguments, self._key = arguments, key
        self._setup = {"model": arguments.model, "embedder": os.environ.get("GEMLET_EMBEDDER", "")}
        self.rows = read_rows(arguments.out) if arguments.report or arguments.out.exists() else []
        if self.rows and not arguments.report:
            if any(row[name] != value for row in self.rows for name, value in self._setup.items()):
                sys.exit(f"{arguments.out} has the results of another model or embedder, so give another --out.")
            harness.progress(f"{arguments.out} already has {len(self.rows)} results. Delete it if gemlet has changed.")

    def has(self, **wanted: object) -> bool:
        return any(wanted.items() <= row.items() for row in self.rows)

    def add(self, *rows: Row) -> None:
        self.rows = harness.save(self._arguments, [row | self._setup for row in rows], self._key)


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the block, and the script goes on to report what it has."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
        return
    harness.progress("Interrupted, so these results are only a part of those asked for.")
