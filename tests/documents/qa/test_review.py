"""Workbooks and reports for a reviewer, and a corrected workbook as the truth and as examples."""

import datetime
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from selectolax.lexbor import LexborHTMLParser

from gemlet import GemletError
from gemlet.datasets import Columns
from gemlet.documents import read_bytes
from gemlet.documents.review.corrections import read_sheet
from gemlet.documents.review.examples import read_examples
from gemlet.documents.review.sheets import records_sheet
from gemlet.evaluation import worker
from gemlet.evaluation.extraction import compare
from tests.documents.qa.test_records import first_days

pytestmark = pytest.mark.usefixtures("credulous")

SCHEMA = {
    "properties": {
        "days": {"type": "integer", "description": "When must an invoice be paid?"},
        "signed": {"type": "string"},
        "renews": {"type": "boolean"},
        "forum": {"enum": ["court", "arbitration"]},
        "fees": {"type": "array", "items": {"type": "number"}},
    }
}
DAYS = {"properties": {"days": SCHEMA["properties"]["days"]}}
HOSTILE = "<script>alert(1)</script> <img src=//example.com>"


def row(file, **values):
    return {"file": file, "fields": {name: {"value": value, "quote": str(value)} for name, value in values.items()}}


@pytest.fixture
def extracted(cli, random_folder, told, tmp_path):
    """Writes two records, of which the second has a conflict, under the name that it is given."""
    told(first_days)
    (tmp_path / "schema.json").write_text(json.dumps(DAYS))
    (tmp_path / "a.txt").write_text(f"An invoice must be paid in 20 days. {HOSTILE}")
    (tmp_path / "b.txt").write_text("An invoice must be paid in 30 days.\n\nEach invoice is paid within 45 days.")

    def run(name, **options):
        files = tmp_path / "a.txt", tmp_path / "b.txt"
        cli(
            "extract",
            "--schema",
            tmp_path / "schema.json",
            *files,
            "-m",
            random_folder,
            "-o",
            tmp_path / name,
            **options,
        )
        return tmp_path / name

    return run


def test_a_workbook_has_a_column_for_each_field_and_colours_the_doubtful(extracted):
    sheet = openpyxl.load_workbook(extracted("review.xlsx")).active
    assert [cells[1:] for cells in sheet.values] == [("days",), (20,), (30,)]
    assert "paid in 20 days" in sheet["B2"].comment.text and "line 1" in sheet["B2"].comment.text
    assert (sheet["B2"].fill.fill_type, sheet["B3"].fill.fill_type) == (None, "solid") and "45" in sheet[
        "B3"
    ].comment.text


def test_text_stays_text(tmp_path):
    texts = ["=1+1", "+1", "@SUM(A1)", "#N/A", "007", "2024-01-02", "a\x00b\x1b", "_x0041_", "9" * 20]
    (tmp_path / "a.txt").touch()
    data = records_sheet([row("a.txt", **{"=f": text}) for text in [*texts, "😀" * 20_000]], {"properties": {"=f": {}}})
    (path := tmp_path / "a.xlsx").write_bytes(data)
    book = zipfile.ZipFile(path)
    assert not any(b"<f>" in book.read(name) or b't="e"' in book.read(name) for name in book.namelist())
    *values, long = (record.values["=f"] for record in read_sheet(path).records()[1])
    assert values == texts and long.endswith("too long for a cell]") and len(long.encode("utf-16-le")) <= 2 * 32_767
    shown = "\n".join(passage.text for passage in read_bytes(data, "a.xlsx").passages)
    assert all(f"a.txt\t{text}" in shown for text in texts[:6]) and not read_sheet(path).is_corrected


def test_a_corrected_workbook_is_the_truth_and_is_not_overwritten(cli, extracted, random_folder, monkeypatch):
    path = extracted("review.xlsx")
    extracted("review.xlsx")
    book = openpyxl.load_workbook(path)
    book.save(path)
    assert not read_sheet(path).is_corrected
    book.create_sheet("Notes")["A1"] = "Ask the client."
    book.save(path)
    assert read_sheet(path).is_corrected
    book.active["B3"] = 45
    book.save(path)
    extracted("review.xlsx", status=1)
    monkeypatch.setattr(worker, "measure_apart", worker.measure)
    (result,) = cli.json("eval", "extract", path, "-m", random_folder)["results"]
    assert result["scores"]["fields"]["days"]["exact_match"] == 0.5 and result["scores"]["rows"] == 2
    assert "days" in cli("eval", "extract", path, "-m", random_folder).out


def test_examples_have_the_prompts_that_extraction_uses(cli, extracted, told, random_folder, tmp_path):
    prompts = told(first_days)
    path = extracted("review.xlsx")
    book = openpyxl.load_workbook(path)
    book.active["B3"] = 45
    book.save(path)
    first, second = read_examples(path, Columns())
    assert first.messages[0]["content"] == prompts[0]
    assert [one.messages[1]["content"] for one in (first, second)] == ['{"days": 20}', '{"days": 45}']
    err = cli("train", path, "-m", random_folder, "-o", tmp_path / "adapter", "--epochs", 1, "--threads", 1).err
    assert "Examples: 2," in err and (tmp_path / "adapter" / "adapter_model.safetensors").exists()
    book.active["B3"] = 99
    book.save(path)
    with pytest.warns(UserWarning, match="row 3, days: '99' is not in"):
        assert len(read_examples(path, Columns())) == 1


def test_a_sheet_as_people_leave_it(tmp_path):
    (tmp_path / "a.txt").touch()
    expected = {"days": 1500, "signed": "2024-03-01", "renews": False, "forum": "court", "fees": [5, 7.5]}
    (path := tmp_path / "a.xlsx").write_bytes(records_sheet([row("a.txt", **expected)], SCHEMA))
    assert read_sheet(path).records()[1][0].values == expected
    book = openpyxl.load_workbook(path)
    for column, value in zip("BCDE", [" 1,500 ", datetime.datetime(2024, 3, 1), "否", "Court"], strict=True):
        book.active[f"{column}2"] = value
    book.active["B1"] = "Days "
    book.active.insert_rows(2)
    book.active.insert_rows(1)
    book.active.insert_cols(1)
    book.active["A1"] = "Reviewed in May"
    book.save(path)
    assert read_sheet(path).records()[1][0].values == expected
    (table := tmp_path / "a.csv").write_text(
        'File;days;signed;renews;forum;fees\n\na.txt;1500;2024-03-01;FALSE;court;"[5, 7.5]"'
    )
    assert read_sheet(table).records(SCHEMA)[1][0].values == expected
    for value in ("1,5", "1.500,00", "30 days"):
        book.active["C4"] = value
        book.save(path)
        with pytest.raises(GemletError, match="cell C4"):
            read_sheet(path).records()
    path.write_bytes(b"PK\x03\x04")
    with pytest.raises(GemletError, match="cannot be read"):
        read_sheet(path)


def test_a_workbook_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").touch()
    schema, (record,) = read_sheet(Path(__file__).with_name("review-v1.xlsx")).records()
    assert (schema, record.values) == (DAYS, {"days": 30})


def test_values_are_compared_by_what_they_mean():
    assert compare("1 March 2024", "2024-03-01") == compare(["b", "A"], ["a", "b."]) == compare(None, None) == (True, 1)
    assert compare("2024-11-23", "11/23/2024") == (True, 1) and compare("2024-11-23", "11/24/2024") == (False, 0)
    assert compare([1, 2, 3], [1]) == (False, 0.5) and compare(None, "x") == compare(30, 31) == (False, 0)


def report(path):
    page = LexborHTMLParser(path.read_text())
    assert not page.css("script, img, link, [src], [href]") and "default-src 'none'" in path.read_text()
    return [(one.css_first("h2").text(), [mark.text() for mark in one.css("mark")]) for one in page.css("article")]


def test_a_report_of_records_puts_the_doubtful_first(extracted):
    path = extracted("review.html")
    assert report(path) == [
        ("days: 30", ["An invoice must be paid in 30 days.", "Each invoice is paid within 45 days."]),
        ("days: 20", ["An invoice must be paid in 20 days."]),
    ]
    assert HOSTILE in LexborHTMLParser(path.read_text()).body.text()


def test_findings_and_citations_for_review(cli, random_folder, tmp_path):
    (lease := tmp_path / "lease.txt").write_text(
        "1. Either party may terminate this agreement.\n2. The Tenant must not keep animals."
    )
    (checks := tmp_path / "checks.txt").write_text(f"End: termination\n{HOSTILE}: an insurance policy")
    for name in ("found.html", "found.xlsx", "found.csv"):
        cli("scan", "--checklist", checks, lease, "-m", random_folder, "-o", tmp_path / name)
        cli("verify", "Clause 2 bans keeping animals. Clause 7 is new.", lease, "-o", tmp_path / f"cited-{name}")
    assert report(tmp_path / "found.html") == [
        (str(lease), []),
        ("End", ["1. Either party may terminate this agreement."]),
    ]
    assert report(tmp_path / "cited-found.html") == [
        ("Clause 7", []),
        ("Clause 2", ["2. The Tenant must not keep animals."]),
    ]
    assert re.search(r'"Clause 7","missing"', (tmp_path / "cited-found.csv").read_text())
    assert [cells[1] for cells in openpyxl.load_workbook(tmp_path / "cited-found.xlsx").active.values] == [
        "verdict",
        "found",
        "missing",
    ]
    book = openpyxl.load_workbook(tmp_path / "found.xlsx")
    assert book["Nothing met"]["B2"].value == HOSTILE
    book.active["G2"] = "No"
    book.save(tmp_path / "found.xlsx")
    (example,) = read_examples(tmp_path / "found.xlsx", Columns())
    assert '"termination"' in example.messages[1]["content"] and example.messages[2]["content"] == "No"
