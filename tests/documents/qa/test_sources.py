"""Struck text, tables, boxes and what was left unread, on their way to the model and back to the user."""

import json
import random
import re

import pytest

from gemlet.documents import Document, Passage, Reader, extract
from gemlet.documents.document import Box
from gemlet.documents.qa import quotes, record_rows
from gemlet.documents.qa.prompts import NOT_FOUND, format_excerpts
from gemlet.documents.qa.sources import Sources, fitting
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.server.files import file_text
from tests.documents.qa.conftest import paged, unsupported
from tests.documents.readers.pdfs import pdf

pytestmark = pytest.mark.usefixtures("credulous")

HEADER = "Item\tDebit\tCredit\n"
ROWS = [f"entry{n}x\t\t{n}" for n in range(60)]
TABLE = Document(
    "a.xlsx", [Passage(HEADER + "\n".join(ROWS[n : n + 20]), None, "", len(HEADER) * bool(n)) for n in (0, 20, 40)]
)


def located(model, document: Document, span: str) -> quotes.LocatedSpan:
    return quotes.locate(span, quotes.sentences(Sources(model, Corpus(document), 8192, False).excerpts), span)


@pytest.mark.parametrize(
    ("text", "span", "value", "quote"),
    [
        ("Hello. Pay in ~~30~~ 45 days. Bye.", "30", "~~30~~", "Pay in ~~30~~ 45 days."),
        ("Pay in ~~30 or 60~~ 45 days.", "60~~ 45", "~~30 or 60~~ 45", "Pay in ~~30 or 60~~ 45 days."),
        ("~~It ends. Fees are due.~~ It goes on.", "Fees", "~~It ends. Fees are due.~~", "~~It ends. Fees are due.~~"),
        ("A\tB\tC\n\t\t500\nthe end", "500", "500", "\t\t500"),
        ("Fee. Late\t\t5. Due\t\nthe end", "Due", "Due", "Fee. Late\t\t5. Due\t"),
        ("4.\tRent is due. Pets are not.", "Pets", "Pets", "Pets are not."),
    ],
)
def test_a_quote_keeps_marks_and_empty_cells(noise, text, span, value, quote):
    place = located(noise, paged(text), span)
    assert (place.span, place.citation.quote) == (value, quote)


def test_a_value_cannot_start_or_end_inside_a_figure(noise):
    document = paged("Keep 1½ or 10^3 at −20 °C for 5-7 days.")
    assert not any(located(noise, document, span).aligned for span in ("20 °C", "Keep 1", "10"))
    assert all(located(noise, document, span).aligned for span in ("−20 °C", "1½", "10^3", "7 days"))


def test_a_struck_figure_is_no_support():
    assert unsupported("30 days or 45, not ~~60~~", ["in ~~30~~ 45 days"]) == ["30"]
    assert unsupported("103 and 11", ["10³ and 1½"]) == ["103", "11"]


def test_a_citation_has_the_page_and_boxes_of_its_own_lines(noise):
    boxes = Box(1, 0, 0.9, 1, 1, 0, 12), Box(2, 0, 0, 1, 0.1, 13, 30), Box(2, 0, 0.1, 1, 0.2, 31, 38)
    document = Document("a.pdf", [Passage("Rent is paid\nmonthly. Pets are\nbanned.", 1, "page 1, clause 4", 0, boxes)])
    found = [located(noise, document, span).citation for span in ("monthly", "banned")]
    assert [(one.page, one.location) for one in found] == [(1, "page 1, clause 4"), (2, "page 2, clause 4")]
    assert [one.boxes for one in found] == [list(boxes[:2]), list(boxes[1:])]


@pytest.mark.parametrize("budget", [64, 150, 300, 8192])
def test_every_prompt_has_the_header_once_and_each_row_whole(noise, budget):
    texts = [format_excerpts(part) for part in Sources(noise, Corpus(TABLE), budget, True).parts]
    assert all(text.count(HEADER) == 1 and len(noise.tokenize(text)) <= budget for text in texts)
    assert [row for text in texts for row in text.partition(HEADER)[2].split("\n")] == ROWS


def test_a_row_that_a_search_finds_has_its_header(noise):
    part = fitting(Sources(noise, Corpus(TABLE), 64, False).best("entry37x"), 64)
    assert HEADER in format_excerpts(part) and ROWS[37] in format_excerpts(part)


def test_halving_loses_no_word_and_no_mark(noise):
    rng = random.Random(0)
    for _ in range(30):
        runs = [" ".join(f"w{rng.randrange(99)}" for _ in range(rng.choice([1, 5, 90]))) for _ in range(6)]
        text = "".join(f"~~{run}~~ " if rng.random() < 0.5 else run + rng.choice(" \n\t") for run in runs)
        pieces = [one.text[one.repeated :] for one in Sources(noise, Corpus(paged(text)), 64, True).excerpts]
        for pattern in (r"(w\d+)", r"~~([^~]+)~~"):
            found = [run for piece in pieces for run in re.findall(pattern, piece)]
            assert " ".join(found) == " ".join(re.findall(pattern, text))


def test_a_header_stands_once_in_a_file_part_and_in_an_entry(cli, tmp_path):
    assert HEADER + "\n".join(ROWS) in file_text(TABLE)
    rows = "".join(f"<tr><td>entry {n}<td><td>{n}" for n in range(400))
    (file := tmp_path / "a.html").write_text(f"<table><tr><th>Item<th>Debit<th>Credit{rows}</table>")
    assert all(entry["text"].count(HEADER) == 1 for entry in cli.json("read", file)["pages"])


def test_the_boxes_of_an_entry_point_into_its_text(cli, tmp_path):
    lines = [f"Line {n} says that the rent is due on the first day of each month." for n in range(45)]
    (file := tmp_path / "a.pdf").write_bytes(pdf([(50, 750 - 14 * n, line) for n, line in enumerate(lines)]))
    entries = cli.json("read", file)["pages"]
    assert [entry["text"][box["start"] : box["end"]] for entry in entries for box in entry["boxes"]] == lines


def test_answers_and_records_name_what_was_not_read(noise, told):
    told(lambda prompt: NOT_FOUND)
    note = "a.pdf: page 2 is a picture."
    document = Document("a.pdf", paged("Rent is due. " * 30).passages, [note], [note])
    for budget, question in [(8192, "Rent?"), (64, "Rent?"), (64, "Zebra?")]:
        answer = Reader(noise, document, budget=budget).ask(question)
        assert not answer.found and answer.coverage.unread == [note]
        assert note in str(answer.coverage) and "everything" not in str(answer.coverage)
    row = record_rows.row_of(extract(noise, {"properties": {"fee": {"x-verbatim": True}}}, document))
    assert row["coverage"]["unread"] == [note] and note in record_rows.csv_record(row)


def test_an_answer_names_the_files_that_failed(cli, random_folder, tmp_path):
    (tmp_path / "a.txt").write_text("Rent is due.")
    (tmp_path / "b.pdf").write_bytes(b"%PDF-1.7\n\0")
    out, err = cli("ask", "Why?", tmp_path, "-m", random_folder, "--max-tokens", 2, "--json")
    (note,) = json.loads(out)["coverage"]["unread"]
    assert "b.pdf" in note and f"Not read: {note}" in err and "Read everything" not in err
