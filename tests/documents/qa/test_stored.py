"""What asking and extracting leave on the disk, and what takes it away again."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gemlet
from gemlet.documents import Reader, extract, read
from gemlet.documents.qa import batch, journal
from gemlet.documents.retrieval import index
from gemlet.engine.cache.disk_format import Folder
from tests.documents.readers.pdfs import pdf
from tests.homes import stored_files

pytestmark = pytest.mark.usefixtures("credulous")

SCHEMA = {"properties": {"code": {"enum": ["zanzibar"]}}}


def long_pdf(word: str, **options) -> bytes:
    """With enough tokens for its prompt to be stored."""
    lines = [(50, 750 - 14 * n, f"The {word} clause {n} is binding on both of the parties.") for n in range(45)]
    return pdf(lines, **options)


@pytest.fixture
def papers(tmp_path, monkeypatch, tmp_path_factory) -> Path:
    """An open file, a locked one, and a bad one, which keeps a batch from finishing and deleting its journal."""
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (folder := tmp_path / "in").mkdir()
    (folder / "locked.pdf").write_bytes(long_pdf("treasure", encrypt="sesame"))
    (folder / "open.txt").write_text("The ordinary clause is binding on both of the parties.\n" * 50)
    (folder / "torn.pdf").write_bytes(b"%PDF-1.7\n\0")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return folder


@pytest.fixture
def on_disk(noise, gemlet_home):
    """Whether any file holds a word, as text or as the tokens of a prompt."""

    def holds(word: str) -> bool:
        forms = word.encode(), np.array(noise.tokenize(f" {word} clause"), "<i8").tobytes()
        files = [*stored_files(gemlet_home), *filter(Path.is_file, Path(tempfile.gettempdir()).rglob("*"))]
        return any(form in file.read_bytes() for file in files for form in forms)

    return holds


@pytest.fixture
def run(cli, random_folder, papers):
    def command(name: str, *more, **options):
        start = ["ask", "Why?"] if name == "ask" else ["extract", "--schema", papers.parent / "schema.json"]
        return cli(*start, *more, "-m", random_folder, "--max-tokens", 12, "--threads", 1, **options)

    return command


def test_the_commands_store_nothing_of_a_file_that_needed_its_password(cli, run, papers, on_disk, gemlet_home):
    run("ask", papers / "locked.pdf", "--password", "sesame")
    assert not stored_files(gemlet_home)
    cli("search", "clause", papers, "--password", "sesame")
    run("ask", papers, "--password", "sesame")
    assert "locked.pdf" in run("extract", papers, "--password", "sesame", status=1).out
    assert on_disk("ordinary") and not on_disk("treasure") and not on_disk("locked.pdf")
    assert {file for entry in Folder().entries() for file in entry.header.files} == {str(papers / "open.txt")}
    again = run("extract", papers, "--password", "sesame", status=1).err
    assert "open.txt (done earlier)" in again and "locked.pdf (done earlier)" not in again


def test_python_stores_nothing_of_it_either(random_folder, papers, on_disk, gemlet_home):
    model, locked = gemlet.load(random_folder, device="cpu", threads=1), papers / "locked.pdf"
    for sources in (locked, [papers / "open.txt", read(locked, "sesame")]):
        reader = Reader(model, sources, password="sesame", budget=600, whole=True)
        assert reader.warm() and reader.ask("Why?", max_tokens=2).citations
    for source in (locked, read(locked, "sesame")):
        extract(model, SCHEMA, source, password="sesame", max_tokens=8)
    assert stored_files(gemlet_home) == {index.folder() / "v3.sqlite"} and index.files() == [str(papers / "open.txt")]
    assert not on_disk("treasure")
    locked.write_bytes(long_pdf("treasure"))
    Reader(model, read(locked), password="sesame").warm()
    assert on_disk("treasure")  # so the search above could have found it


def test_the_cache_command_lists_and_clears_all_that_came_from_documents(cli, run, papers, gemlet_home):
    run("ask", papers)
    run("extract", papers, status=1)
    listing, file = cli.json("cache"), str(papers / "open.txt")
    assert listing["index"]["files"] == listing["extractions"]["files"] == listing["entries"][0]["files"] == [file]
    size = listing["bytes"] + listing["index"]["bytes"] + listing["extractions"]["bytes"]
    assert size == sum(file.stat().st_size for file in stored_files(gemlet_home))
    assert "Extracted values" in cli("cache").out
    assert cli.json("cache", "clear")["freed_bytes"] == size
    assert not any(file.stat().st_size for file in stored_files(gemlet_home))


def test_what_was_stored_about_a_file_goes_with_it(cli, run, papers, on_disk):
    (papers / "locked.pdf").write_bytes(long_pdf("treasure"))
    run("ask", papers)
    run("extract", papers, status=1)
    assert on_disk("treasure") and len(journal.journals()[0].files) == 2
    (papers / "locked.pdf").unlink()
    cli.error("ask", "Why?", papers / "locked.pdf")
    assert not on_disk("treasure") and not on_disk("locked.pdf")
    assert journal.journals()[0].files == [str(papers / "open.txt")]
    named = {page for entry in Folder().entries() for page in entry.header.sizes()}
    assert named and {page.name for page in Folder().pages.iterdir()} == named


def test_records_of_version_1_are_kept_only_where_the_text_reads_as_it_did(run, papers, monkeypatch):
    for name in ("a.txt", "b.txt", "c.txt"):
        (papers / name).write_text("Keep it at −20 °C.")
    (papers / "open.txt").unlink()
    run("extract", papers, status=1)
    (place,) = journal.folder().iterdir()
    entries = [json.loads(line) for line in place.read_text().split("\n")[1:]]
    for entry, quote, lost in zip(entries, ["Keep it at −20 °C.", "20 °C.", None], [0, 0, 1], strict=True):
        row = entry["record"]
        row["fields"]["code"] |= {"value": "earlier", "quote": quote, "location": "line 1"}
        row["coverage"]["total_tokens"] -= lost
        del entry["path"], row["coverage"]["unread"]
        entry |= {"version": 1, "check": journal._digest(row)}
    place.write_text("\n".join(map(json.dumps, entries)))
    rows = [json.loads(line) for line in run("extract", papers, status=1).out.splitlines()]
    assert [row["fields"]["code"]["value"] == "earlier" for row in rows] == [True, False, False]
    monkeypatch.setattr(batch.Extractor, "row", None)
    assert run("extract", papers, status=1).err.count("done earlier") == 3
