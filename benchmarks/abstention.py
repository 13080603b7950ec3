"""Does `Reader.ask` decline when its text holds no answer, and still answer when it does?

python benchmarks/abstention.py MODEL XQUAD_FOLDER [--questions 100] [--pairs en-en zh-en] [--baseline EARLIER.json]

A seeded sample of the questions of XQuAD's articles 16 to 47, counted from 0, is asked of three texts each:

own      the paragraph that the question was written about
other    another paragraph of the same article, in which the answer's words do not stand
removed  its own paragraph without the answering sentence, unless the answer's words stand in the rest too

A pair such as zh-en is the question's language and then the text's. $GEMLET_EMBEDDER chooses the embedder. A run skips
the cases that are already in --out, and a larger sample holds every smaller one. --baseline names the results of
another run, to count how many of its right answers survive. That run needs `--conditions own` and as many questions.
"""

import argparse
import random
import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import NamedTuple

import harness
import qa_harness
from qa_harness import LANGUAGES, Paragraph, Question, Row, holds, is_right, share

from gemlet.documents import Reader, read_bytes

PAIRS = [f"{asked}-{written}" for asked, written in product(LANGUAGES, repeat=2)]
CONDITIONS = ["own", "other", "removed"]
PER_PARAGRAPH = 2  # more questions would share more of the reading, and be less independent

# Not gemlet's own rule for sentences, which is part of what is measured.
_NO_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:St|Dr|Mr|No|vs|al))(?<!\b(?:Mrs|Rev|Vol|e\.g|i\.e))(?<!\b[cv])"
_SENTENCE_END = re.compile(rf"[。！？][”’」）]*\s*|{_NO_ABBREVIATION}[.!?][\"”’')]*(?:\[[^]]*])*\s+(?=[\"“(]?[A-Z\d])")


class Drawn(NamedTuple):
    question: Question
    own: Paragraph
    other: Paragraph | None


class Case(NamedTuple):
    text: str
    pair: str
    condition: str
    id: str
    question: str
    answers: list[str]


def sample(folder: Path, count: int) -> Iterator[list[Drawn]]:
    """In blocks of two paragraphs. Each is the other's `other` if it can be, so that it is read only once."""
    generator, blocks = random.Random(0), []
    for article in qa_harness.articles(folder):
        generator.shuffle(article)
        for first, second in zip(article[::2], article[1::2], strict=False):
            blocks.append(
                [
                    Drawn(question, own, lacking(question, [one for one in (partner, *article) if one is not own]))
                    for own, partner in ((first, second), (second, first))
                    for question in generator.sample(own.questions, min(PER_PARAGRAPH, len(own.questions)))
                ]
            )
    generator.shuffle(blocks)
    for block in blocks:
        if count > 0:
            yield block[:count]
        count -= len(block)


def lacking(question: Question, paragraphs: Sequence[Paragraph]) -> Paragraph | None:
    """The first that has the answer in neither language."""
    free = (one for one in paragraphs if not any(holds(one.text[name], question.answer[name]) for name in LANGUAGES))
    return next(free, None)


def without_answer(text: str, start: int, answer: str) -> str | None:
    """Without the sentences that the answer touches. None if the answer is still there."""
    cuts = [0, *(found.end() for found in _SENTENCE_END.finditer(text)), len(text)]
    rest = "".join(text[left:right] for left, right in pairwise(cuts) if right <= start or left >= start + len(answer))
    return None if holds(rest, answer) else rest.strip()


def cases(block: Sequence[Drawn], pairs: Sequence[str], conditions: Sequence[str]) -> Iterator[Case]:
    for (question, own, other), pair in product(block, pairs):
        asked, written = pair.split("-")
        answers = list(dict.fromkeys([question.answer[asked], question.answer[written]]))
        texts = {
            "own": own.text[written],
            "other": other and other.text[written],
            "removed": without_answer(own.text[written], question.start[written], question.answer[written]),
        }
        for condition in conditions:
            if text := texts[condition]:
                yield Case(text, pair, condition, question.id, question.text[asked], answers)


def measure(arguments: argparse.Namespace, results: qa_harness.Results) -> None:
    model = qa_harness.load(arguments)
    for block in sample(arguments.data, arguments.questions):
        every = cases(block, arguments.pairs, arguments.conditions)
        left = [case for case in every if not results.has(pair=case.pair, condition=case.condition, id=case.id)]
        # Sorted, texts that begin alike follow each other, and find their beginning in the prefix store.
        for text, group in groupby(sorted(left), key=lambda case: case.text):
            reader = Reader(model, read_bytes(text.encode(), "article.txt"))
            for case in group:
                start = time.perf_counter()
                answer = reader.ask(case.question, max_tokens=qa_harness.ANSWER_TOKENS)
                row = {name: value for name, value in case._asdict().items() if name != "text"}
                row |= {"reply": answer.answer, "found": answer.found, "support": getattr(answer, "support", None)}
                results.add(row | {"seconds": round(time.perf_counter() - start, 2)})
        harness.progress(f"{len(results.rows)} results in {sum(row['seconds'] for row in results.rows):.0f} s")


def right(row: Row) -> bool:
    return row["found"] and is_right(row["reply"], row["answers"])


def auc(answerable: Sequence[Row], unanswerable: Sequence[Row]) -> str:
    """The chance that an answerable case has more support than an unanswerable one. A tie counts half."""
    high, low = ([row["support"] for row in rows if row["support"] is not None] for rows in (answerable, unanswerable))
    wins = [(one > other) + (one == other) / 2 for one, other in product(high, low)]
    return harness.number(sum(wins) / len(wins) if wins else None, 2)


def report(rows: Sequence[Row], baseline: Sequence[Row]) -> None:
    was_right = {(row["pair"], row["id"]) for row in baseline if row["condition"] == "own" and right(row)}
    table = []
    for pair in (pair for pair in PAIRS if any(row["pair"] == pair for row in rows)):
        own, other, removed = (
            [row for row in rows if (row["pair"], row["condition"]) == (pair, condition)] for condition in CONDITIONS
        )
        earlier = [row for row in own if (pair, row["id"]) in was_right]
        table.append(
            {
                "Question-text": pair,
                "Own: answered": share([row["found"] for row in own]),
                "Own: right": share([right(row) for row in own]),
                "Baseline's right: still answered": share([row["found"] for row in earlier]),
                "Still right": share([right(row) for row in earlier]),
                "Other: answered": share([row["found"] for row in other]),
                "Removed: answered": share([row["found"] for row in removed]),
                "AUC, other": auc(own, other),
                "AUC, removed": auc(own, removed),
            }
        )
    if table:
        header = [name for name in table[0] if any(line[name] for line in table)]
        harness.print_table(header, [[line[name] for name in header] for line in table])


def main() -> None:
    parser = qa_harness.parser(__doc__, "abstention")
    parser.add_argument("data", type=Path, help="the folder of xquad.en.json and xquad.zh.json")
    parser.add_argument("--questions", type=harness.positive, default=100, help="for each pair; default: %(default)s")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=PAIRS)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--baseline", type=Path, help="the --out of another run")
    arguments = parser.parse_args()
    baseline = qa_harness.read_rows(arguments.baseline) if arguments.baseline else []
    results = qa_harness.Results(arguments, ["pair", "condition", "id"])
    if not arguments.report:
        with qa_harness.interruptible():
            measure(arguments, results)
    report(results.rows, baseline)


if __name__ == "__main__":
    main()
