"""Libraries, a document's text and pages, scans, records and sheets over HTTP, with a model that costs nothing."""

import io
import json

import numpy as np
import pytest
from openpyxl import load_workbook
from PIL import Image

import gemlet
from gemlet.documents import Reader, extract, read_bytes
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.record_rows import row_of
from gemlet.documents.qa.results import finding_json
from gemlet.server.documents import MOST_WIDTH
from gemlet.server.reviews import MOST_SHEET_VALUES
from tests.cli import scripted
from tests.documents.readers.pdfs import pdf
from tests.server.serving import KEY, in_thread
from tests.server.test_files import NOTE, OTHER_KEY, encoded, events, upload

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")

OTHER = {"x-api-key": OTHER_KEY}
SCHEMA = {"properties": {"gate code": {"type": "integer"}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gemlet.load(scripted.write(tmp_path_factory.mktemp("talker")), device="cpu", threads=1)


@pytest.fixture
def http(model, tmp_path, monkeypatch):
    """It offers two folders called "shelf". The first has files that cannot be read, and links that lead out."""
    monkeypatch.setattr(Inquiry, "support", lambda self, statement: self._judged.setdefault(statement, 1.0))
    shelf, second, beside = tmp_path / "shelf", tmp_path / "more" / "shelf", tmp_path / "shelf-private"
    for folder in (shelf / "年度", second, beside):
        folder.mkdir(parents=True)
    (shelf / "年度" / "gate.txt").write_text(NOTE)
    (shelf / "locked.pdf").write_bytes(pdf([(72, 700, "Secret.")], encrypt="sesame"))
    (shelf / "empty.txt").touch()
    (shelf / ".hidden.txt").write_text("The secret gate code is 1.")
    (beside / "secret.txt").write_text("The secret gate code is 2.")
    (shelf / "link.txt").symlink_to(beside / "secret.txt")
    (shelf / "door").symlink_to(beside)
    with in_thread(model, keys=[KEY, OTHER_KEY], libraries=[str(shelf), str(second)]) as served:
        yield served.http


def answer(http, **body) -> dict:
    return events(http.post("/documents/ask", json={"question": "What is the gate code?"} | body))[-1]["result"]


def error_of(response) -> dict:
    return json.loads(response.text.removeprefix("data: "))["error"]


def test_the_name_of_a_keys_store_is_its_own_and_never_changes(http):
    setup = http.get("/documents/setup").json()
    assert setup["libraries"] == ["shelf", "shelf-2"]
    assert setup["store"] == "e604492edf071b77c8e21d1f7f01e432"  # or browsers would lose their conversations
    assert http.get("/documents/setup", headers=OTHER).json()["store"] != setup["store"]
    assert http.get("/documents/setup", headers={"x-api-key": "wrong"}).status_code == 401
    body = {"filename": "名" * 255, "password": "a" * 127, "file_data": encoded(bytes(setup["most_file_bytes"]), "a/b")}
    assert len(json.dumps(body)) <= 32 << 20


def test_a_library_is_read_as_it_is_now_and_shows_no_path(http, tmp_path):
    response = http.post("/documents/ask", json={"library": "shelf", "question": "What is the gate code?"})
    *progress, last = events(response)
    assert {"progress": {"stage": "indexing", "done": 3, "total": 3}} in progress
    assert [hit["file"] for hit in last["result"]["passages"]] == ["shelf/年度/gate.txt"]
    assert last["result"]["coverage"]["unread"] == ["shelf/empty.txt is empty.", "shelf/locked.pdf is encrypted."]
    assert tmp_path.name not in response.text

    (tmp_path / "shelf" / "年度" / "gate.txt").write_text("The gate code is 7777.")
    assert [hit["text"] for hit in answer(http, library="shelf")["passages"]] == ["The gate code is 7777."]
    both = answer(http, library="shelf", documents=[upload(http, NOTE)])
    assert [hit["file"] for hit in both["passages"]] == ["note.txt", "shelf/年度/gate.txt"]
    assert len(answer(http, library="shelf")["passages"]) == 1

    message = error_of(http.post("/documents/read", json={"library": "shelf-2"}))["message"]
    assert message == "The library shelf-2 holds no documents, or the server cannot read its folder."


def test_no_request_names_a_file_outside_a_library(http, tmp_path):
    text = http.post("/documents/text", json={"library": "shelf", "file": "shelf/年度/gate.txt"}).json()
    assert (text["file"], text["passages"][0]["text"]) == ("shelf/年度/gate.txt", NOTE)
    outside = ["shelf/link.txt", "shelf/door/secret.txt", "shelf/../shelf-private/secret.txt", "shelf/.hidden.txt"]
    for route in ("text", "pdfs"):
        for file in (*outside, str(tmp_path / "shelf-private" / "secret.txt"), "shelf/\0", "shelf", ""):
            assert http.post(f"/documents/{route}", json={"library": "shelf", "file": file}).status_code == 404
    for library in ("..", "shelf/door", "shelf-private", str(tmp_path), ""):
        assert error_of(http.post("/documents/read", json={"library": library}))["code"] == "library_not_found"
    assert http.post("/documents/read", json={}).status_code == 400


def test_a_page_is_drawn_where_its_boxes_say_and_only_for_its_key(http):
    def turned(canvas) -> None:
        canvas.setPageRotation(90)
        canvas.drawString(150, 300, NOTE)

    data = pdf([(72, 700, "First.")], turned, encrypt="sesame")
    file = {"filename": "a.pdf", "file_data": encoded(data)}
    assert error_of(http.post("/documents", json=file))["code"] == "password_required"
    assert error_of(http.post("/documents", json=file | {"password": "no"}))["code"] == "wrong_password"
    assert http.post("/documents/pdfs", json=file).status_code == 400
    opened = http.post("/documents/pdfs", json=file | {"password": "sesame"}).json()
    path = f"/documents/pdfs/{opened['id']}"
    assert opened["pages"] == 2

    response = http.get(f"{path}/2?width=800")
    assert response.headers["cache-control"] == "no-store"
    grey = np.asarray(Image.open(io.BytesIO(response.content)).convert("L"))
    assert grey.shape[1] == pytest.approx(800, abs=1)
    ink = np.argwhere(grey < 160) / grey.shape
    (box,) = read_bytes(data, "a.pdf", "sesame").passages[1].boxes
    assert [*ink.min(0), *ink.max(0)] == pytest.approx([box.top, box.left, box.bottom, box.right], abs=0.01)

    statuses = [http.get(f"{path}/{page}").status_code for page in ("0", "3", f"1?width={MOST_WIDTH + 1}")]
    assert statuses == [404, 404, 400]
    assert http.get(f"{path}/1", headers=OTHER).status_code == 404
    assert http.post("/documents/text", json={"document": upload(http, NOTE)}, headers=OTHER).status_code == 404
    assert http.delete(path).status_code == 200
    assert error_of(http.get(f"{path}/1"))["param"] == f"documents.{opened['id']}"


def test_a_scan_gives_what_python_gives(http, model):
    body = {"documents": [upload(http, NOTE)]}
    got = events(http.post("/documents/scan", json=body | {"checks": "Gate: The gate code\nPets: Dogs are allowed"}))
    wanted = Reader(model, read_bytes(NOTE.encode(), "note.txt")).scan(
        {"Gate": "The gate code", "Pets": "Dogs are allowed"}
    )
    findings = [event["finding"] for event in got if "finding" in event]
    assert [one.pop("citation")["passage"] for one in findings] == [NOTE] * len(findings)
    assert findings == list(map(finding_json, wanted.findings)) != []
    assert got[-1]["scan"]["unmet"] == wanted.unmet
    for bad in ({}, {"what": "a", "checks": "b"}, {"checklist": "../calibration"}, {"checks": " "}):
        assert http.post("/documents/scan", json=body | bad).status_code == 400


def test_each_file_gives_a_record_and_the_records_give_a_sheet(http, model):
    got = events(http.post("/documents/extract", json={"library": "shelf", "schema": SCHEMA}))
    assert [note for event in got for note in event.get("unread", ())] == [
        "shelf/empty.txt is empty.",
        "shelf/locked.pdf is encrypted.",
    ]
    (record,) = [event["record"] for event in got if "record" in event]
    wanted = row_of(extract(model, SCHEMA, read_bytes(NOTE.encode(), "shelf/年度/gate.txt")))
    field = record["fields"]["gate code"]
    assert field.pop("citation")["passage"] == NOTE
    assert record == wanted | {"model": "gemlet"}

    book = load_workbook(
        io.BytesIO(http.post("/documents/sheet", json={"records": [record], "schema": SCHEMA}).content)
    )
    assert list(book.active.values) == [("file", "gate code"), ("shelf/年度/gate.txt", 4821)]
    assert http.post("/documents/extract", json={"library": "shelf", "schema": {}}).status_code == 400

    body = {"library": "shelf", "documents": [upload(http, NOTE)], "schema": SCHEMA, "together": True}
    got = events(http.post("/documents/extract", json=body))
    (record,) = [event["record"] for event in got if "record" in event]
    documents = [read_bytes(NOTE.encode(), name) for name in ("note.txt", "shelf/年度/gate.txt")]
    assert record["fields"]["gate code"].pop("citation")["passage"] == NOTE
    assert record == row_of(extract(model, SCHEMA, documents)) | {"model": "gemlet"}
    assert sum("unread" in event for event in got) == 2


def test_a_sheet_needs_no_disk_and_refuses_what_is_not_a_result(http, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    record = {"file": "a", "fields": {"gate code": {"value": {"odd": ["\ud800\0"]}, "quote": "=1"}}}
    assert http.post("/documents/sheet", content=json.dumps({"records": [record], "schema": SCHEMA})).status_code == 200
    for bad in ({}, {"records": [record]}, {"records": [{}], "schema": SCHEMA}, {"findings": [{"score": "high"}]}):
        assert http.post("/documents/sheet", content=json.dumps(bad)).status_code == 400
    wide = {"properties": {str(number): {} for number in range(1000)}}
    records = [{"file": "a", "fields": {}}] * (MOST_SHEET_VALUES // 1000)
    assert http.post("/documents/sheet", json={"records": records, "schema": wide}).status_code == 413
    checks = dict.fromkeys(map(str, range(MOST_SHEET_VALUES + 1)), "a")
    assert http.post("/documents/sheet", json={"findings": [], "checks": checks}).status_code == 413
