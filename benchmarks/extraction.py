"""Does `extract` leave a field null when the text does not give it, and still find those that it does give?

python benchmarks/extraction.py MODEL [--schema examples/terms.json] [--languages en] [--baseline EARLIER.json]

The texts of benchmarks/data/extraction.toml are model-written and model-labelled. Ten are not contracts, so all their
fields should be null, and seven are short contracts with known values. $GEMLET_EMBEDDER chooses the embedder. A run
skips the texts that are already in --out. --baseline names the results of another run, to print beside these.
"""

import argparse
import json
import time
import tomllib
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path

import harness
import qa_harness
from qa_harness import LANGUAGES, Row, holds, share

from gemlet.documents import extract, read_bytes

HERE = Path(__file__).parent
DATA = tomllib.loads((HERE / "data/extraction.toml").read_text(encoding="utf-8"))


def texts(languages: Sequence[str]) -> list[Row]:
    """The two kinds take turns, so that a short run has both."""
    kinds = (
        [text | {"kind": kind} for text in DATA[kind] if text["language"] in languages]
        for kind in ("unrelated", "contract")
    )
    return list(filter(None, chain.from_iterable(zip_longest(*kinds))))


def measure(arguments: argparse.Namespace, schema: Row, results: qa_harness.Results) -> None:
    model = qa_harness.load(arguments)
    for text in texts(arguments.languages)[: arguments.texts]:
        case = {"schema": arguments.schema.name, "text": text["name"], "kind": text["kind"]}
        if results.has(**case):
            continue
        start = time.perf_counter()
        document = read_bytes(text["text"].encode(), "document.txt")  # its real name would give its kind away
        record = extract(model, schema, document, max_tokens=qa_harness.ANSWER_TOKENS)
        rows = [
            case
            | {"language": text["language"], "field": name, "label": text.get("values", {}).get(name)}
            | {"value": field.value, "support": getattr(field, "support", None)}
            for name, field in record.fields.items()
        ]
        results.add(*rows)
        harness.progress(f"{text['name']}, {time.perf_counter() - start:.1f} s: {[row['value'] for row in rows]}")


def right(row: Row) -> bool:
    value, label = row["value"], row["label"]
    if isinstance(label, list):
        return isinstance(value, str) and any(holds(value, phrase) for phrase in label)
    return value == label


def summary(rows: Sequence[Row]) -> list[str]:
    present = [row for row in rows if row["label"] is not None]
    return [
        share([row["value"] is None for row in rows if row["kind"] == "unrelated"]),
        share([right(row) for row in present]),
        share([row["value"] is not None and not right(row) for row in present]),
        share([row["value"] is None for row in present]),
        share([row["value"] is not None for row in rows if row["kind"] == "contract" and row["label"] is None]),
    ]


def report(runs: dict[str, list[Row]], schema: str) -> None:
    table = [
        [run, " and ".join(languages), *summary(chosen)]
        for run, rows in runs.items()
        for languages in (*([language] for language in LANGUAGES), LANGUAGES)
        if (chosen := [row for row in rows if row["schema"] == schema and row["language"] in languages])
        if {row["language"] for row in chosen} == set(languages)
    ]
    header = ["Run", "Texts", "Unrelated: null", "Present: right", "Wrong", "Lost", "Absent: filled"]
    harness.print_table(header, table)


def main() -> None:
    parser = qa_harness.parser(__doc__, "extraction")
    parser.add_argument("--schema", type=Path, default=HERE.parent / "examples/risk-clauses.json")
    parser.add_argument("--texts", type=harness.positive, help="only the first so many")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=LANGUAGES)
    parser.add_argument("--baseline", type=Path, help="the --out of another run")
    arguments = parser.parse_args()
    schema = json.loads(arguments.schema.read_bytes())
    if unknown := schema["properties"].keys() - {name for text in DATA["contract"] for name in text["values"]}:
        parser.error(f"the contracts have no labels for {', '.join(sorted(unknown))}")
    runs = {arguments.baseline.name: qa_harness.read_rows(arguments.baseline)} if arguments.baseline else {}
    results = qa_harness.Results(arguments, ["schema", "text", "field"])
    if not arguments.report:
        with qa_harness.interruptible():
            measure(arguments, schema, results)
    report(runs | {arguments.out.name: results.rows}, arguments.schema.name)


if __name__ == "__main__":
    main()
