import csv
import io
import json
import shutil
from pathlib import Path

import jsonschema
import llguidance
import pytest

from gemlet import GemletError
from gemlet.cli import extract as extract_command
from gemlet.documents import extract
from gemlet.documents.qa import record_rows
from gemlet.documents.qa.journal import Journal
from gemlet.documents.qa.quotes import Segment, span_grammar
from tests.documents.qa.conftest import EXAMPLES, paged

pytestmark = pytest.mark.usefixtures("credulous")

PAGES = ("违约金为5000元，逾期\n30 days 的加倍。", "The fee is 1,200.50 dollars  a month")
SCHEMA = {"properties": {"fee": {"x-verbatim": True}, "kind": {"$ref": "#/$defs/k"}}, "$defs": {"k": {"enum": [1, 2]}}}


@pytest.mark.parametrize("limit", [1, 2, 40])
def test_a_random_models_verbatim_values_are_the_sources_own(noise, limit):
    schema = {"properties": {f"field {n * 977}": {"type": "string", "x-verbatim": True} for n in range(16)}}
    fields = [one for one in extract(noise, schema, paged(*PAGES), max_tokens=limit).fields.values() if one.value]
    assert len(fields) >= 4
    assert all(one.value in one.citation.quote and one.citation.quote in PAGES[one.citation.page - 1] for one in fields)


def test_the_sources_words_are_taken_out_of_a_whole_sentence(noise, told):
    told(lambda prompt: "It can be ended with Three months' written notice by either side.")
    schema = {"properties": {"notice": {"x-verbatim": True}}}
    record = extract(noise, schema, paged("6. A party may terminate on three months' written notice."))
    assert record.fields["notice"].value == "three months' written notice"


def test_a_verbatim_amount_cannot_be_respelled():
    grammar = span_grammar([Segment(None, page) for page in PAGES])
    tokenizer = llguidance.LLTokenizer("byte")

    def allowed(text):
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert all(map(allowed, ["5000元", "逾期 30 days", "1,200.50 dollars a"]))
    assert not any(map(allowed, ["5000.00元", "500", "200.50", "dollar", "", " ", "加倍。The", "加倍。 The"]))


def test_the_example_schema_gives_valid_values_with_quotes(noise):
    schema, text = (
        json.loads((EXAMPLES / "risk-clauses.json").read_bytes()),
        (EXAMPLES / "contract.md").read_text("utf-8"),
    )
    record = extract(noise, schema, EXAMPLES / "contract.md", max_tokens=40)
    values = {name: field.value for name, field in record.fields.items() if field.value is not None}
    jsonschema.validate(values, schema)
    assert list(record.fields) == list(schema["properties"]) and len(values) >= 2
    assert all(record.fields[name].citation.quote in text for name in values)


def test_absent_fields_are_null_and_a_later_part_is_reached(noise, told):
    def reply(prompt):
        if "Question: kind" in prompt:
            return '{"kind": null}'
        return "1,200.50 dollars a month" if "dollars" in prompt else "Not in these documents."

    told(reply)
    record = extract(noise, SCHEMA, paged("Filler. " * 15, *PAGES), budget=64, whole=True)
    fee, kind = record.fields.values()
    assert (fee.value, fee.citation.page, record.coverage.method) == ("1,200.50 dollars  a month", 3, "parts")
    assert (kind.value, kind.citation) == (None, None)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"a": 1},
        {"a": {"type": "integer", "x-verbatim": True}},
        {"a": {"items": {"x-verbatim": True}}},
        {"a": {"type": "array", "items": {"type": "integer", "x-verbatim": True}}},
        {"a": {"type": "object", "properties": {"b": {"x-verbatim": True}}}},
    ],
)
def test_bad_schemas_are_refused(noise, fields):
    with pytest.raises(GemletError, match=r"schema|verbatim"):
        extract(noise, {"properties": fields}, paged("Text."))


def test_cells_cannot_become_formulas():
    texts = ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", "\r\n =1", "＝1", "\u200b=1"]
    for text in texts:
        field = {"value": text, "quote": text, "page": 1, "location": text, "check": [text], "cut": False}
        lines = record_rows.csv_header([text]) + record_rows.csv_record(
            {"file": text, "fields": {text: field}, "warnings": [text]}
        )
        header, row = csv.reader(io.StringIO(lines, newline=""))
        assert header[1] == f"'{text}" and row == [f"'{text}"] * 3 + ["1"] + [f"'{text}"] * 3 + [""]
    field |= {"value": -5, "quote": 'a "b", c'}
    assert next(csv.reader([record_rows.csv_record({"file": "", "fields": {"": field}, "warnings": []})]))[1:3] == [
        "-5",
        'a "b", c',
    ]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_journal_of_each_version_is_read_and_damage_costs_only_its_line(tmp_path, version):
    path = Path(shutil.copy(Path(__file__).with_name(f"journal-v{version}.jsonl"), tmp_path))
    assert Journal(path).is_current("a.txt", "ab" * 32) == (version == 4)
    assert Journal(path).files == ["a.txt" if version == 1 else "/papers/a.txt"]
    row = Journal(path).find("a.txt", "ab" * 32)
    assert row["fields"]["penalty"]["value"] == "5000元" and Journal(path).find("a.txt", "cd" * 32) is None
    assert record_rows.record_of(row).fields["penalty"].citation.quote == row["fields"]["penalty"]["quote"]
    path.write_bytes(path.read_bytes().replace(b"5000", b"6000") + b'\n[]\n\xff\n{"version": 1, "rec')
    Journal(path).add("cd" * 32, row, Path("a.txt"))
    assert Journal(path).find("a.txt", "ab" * 32) is None and Journal(path).find("a.txt", "cd" * 32) == row


def test_a_batch_passes_a_bad_file_and_resumes(cli, random_folder, tmp_path, monkeypatch, gemlet_home):
    folder, schema, output = tmp_path / "in", tmp_path / "schema.json", tmp_path / "out.csv"
    folder.mkdir()
    schema.write_text(json.dumps(SCHEMA))
    for name in ("a.txt", "b.pdf", "c.txt", "d.txt"):
        (folder / name).write_bytes(b"%PDF-1.7\n\0" if name == "b.pdf" else f"The fee of {name} is 5.".encode())
    done, fatal, read_bytes = [], {"d.txt"}, extract_command.read_bytes

    def spy(data, name, *more):
        if Path(name).name in fatal:
            raise KeyboardInterrupt
        done.append(Path(name).name)
        return read_bytes(data, name, *more)

    monkeypatch.setattr(extract_command, "read_bytes", spy)
    command = "extract", "--schema", schema, folder, "-m", random_folder, "--max-tokens", 16
    cli(*command, "-o", output, status=130)
    assert not output.exists()
    fatal.clear()
    (folder / "c.txt").write_text("It has changed.")
    err = cli(*command, "-o", output, status=1).err
    assert done == ["a.txt", "b.pdf", "c.txt", "b.pdf", "c.txt", "d.txt"]
    assert "[4/4]" in err and "No record for" in err and "1 of 4 files" in err

    (folder / "b.pdf").unlink()
    resumed = cli(*command).out
    assert len(done) == 6 and not list((gemlet_home / "extract").iterdir())
    assert resumed == cli(*command).out and len(done) == 9
    rows = list(csv.DictReader(io.StringIO(output.read_text("utf-8-sig"))))
    assert [row["file"] for row in rows] == [json.loads(line)["file"] for line in resumed.splitlines()]
    assert "also an input" in cli.error(*command, "-o", schema)
