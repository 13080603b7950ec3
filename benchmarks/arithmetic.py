"""Exact answers to arithmetic questions about the tables of financial reports, from TAT-QA (Zhu and others).

python benchmarks/arithmetic.py MODEL tatqa_dev.json [--questions 100] [--free]

The questions are the first arithmetic ones in the file, and each is asked of its table and paragraphs as one Markdown
file. The second half of the file is for development (--develop). With --free, the model answers from the same prompt
as it likes, with no evidence, expression or check. A reply is exact if one of its figures equals the answer to two
decimals, whatever unit it names. A run skips the questions that are already in --out.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import harness
import qa_harness
from qa_harness import Row, share

from gemlet.documents import Reader, read_bytes
from gemlet.documents.qa.prompts import Prompter, format_excerpts
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus


def cases(reports: list[Row]) -> Iterator[tuple[str, Row]]:
    for report in reports:
        rows = ["| " + " | ".join(cell.replace("|", "/") for cell in row) + " |" for row in report["table"]["table"]]
        rows.insert(1, "|" + "---|" * len(report["table"]["table"][0]))
        text = "\n\n".join([*(paragraph["text"] for paragraph in report["paragraphs"]), "\n".join(rows)])
        yield from ((text, one) for one in report["questions"] if one["answer_type"] == "arithmetic")


def is_exact(reply: str, answer: float) -> bool:
    figures = re.findall(r"(?<![\d.,])([-−]?)\$?(\d[\d,]*(?:\.\d+)?)", reply)
    values = (float(digits.replace(",", "")) * (-1 if sign else 1) for sign, digits in figures)
    return any(abs(value - float(answer)) < 0.0051 for value in values)


def measure(arguments, results: qa_harness.Results) -> None:
    model, reports = qa_harness.load(arguments), json.loads(arguments.data.read_bytes())
    half = len(reports) // 2
    for text, one in islice(cases(reports[half:] if arguments.develop else reports[:half]), arguments.questions):
        if results.has(id=one["uid"]):
            continue
        document, limit = read_bytes(text.encode(), "report.md"), {"max_tokens": qa_harness.ANSWER_TOKENS}
        row = {"id": one["uid"], "question": one["question"], "answer": one["answer"]}
        if arguments.free:
            prompter = Prompter(model, format_excerpts(Sources(model, Corpus(document), None, False).excerpts))
            row |= {"reply": prompter.reply(one["question"], **limit).text, "found": True, "working": ""}
        else:
            answer = Reader(model, document).ask(one["question"], **limit)
            row |= {"reply": answer.answer, "found": answer.found, "working": answer.working}
        results.add(row)


def main() -> None:
    parser = qa_harness.parser(__doc__, "arithmetic")
    parser.add_argument("data", type=Path)
    parser.add_argument("--questions", type=harness.positive, default=100, help="default: %(default)s")
    parser.add_argument("--free", action="store_true")
    parser.add_argument("--develop", action="store_true")
    arguments = parser.parse_args()
    results = qa_harness.Results(arguments, ["id"])
    if not arguments.report:
        with qa_harness.interruptible():
            measure(arguments, results)
    exact = [is_exact(row["reply"], row["answer"]) for row in results.rows]
    declined, worked = (
        [bool(test(row)) for row in results.rows] for test in (lambda r: not r["found"], lambda r: r["working"])
    )
    wrong = [not right and not none for right, none in zip(exact, declined, strict=True)]
    harness.print_table(
        ["Exact", "Wrong", "Declined", "Computed"], [list(map(share, (exact, wrong, declined, worked)))]
    )


if __name__ == "__main__":
    main()
