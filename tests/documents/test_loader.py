import io
import json
import random
import zipfile

import pytest

from gemlet import GemletError
from gemlet.cli import main
from gemlet.documents import read_bytes
from gemlet.documents.loader import find_files
from tests.documents.readers.pdfs import pdf

PDF = pdf([(50, 700, "one")], [(50, 700, "two")])


def zipped(name: str, data: bytes) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return file.getvalue()


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
BAD = {
    "empty.pdf": (b"", "is empty"),
    "cut.pdf": (PDF[:300], "damaged"),
    "page.pdf": (b"<html>Please sign in</html>", "not a PDF"),
    "text.docx": (b"hello", "not a DOCX"),
    "cut.docx": (zipped("word/document.xml", b"<a/>")[:40], "damaged"),
    "broken.docx": (zipped("word/document.xml", b"<a>"), "damaged"),
    "broken.xlsx": (zipped("xl/workbook.xml", b"<a>"), "damaged"),
    "other.docx": (zipped("a.txt", b"a"), "ZIP archive"),
    "huge.docx": (zipped("word/document.xml", b" " * (20 << 20)), "expands to 20 MiB"),
    "entities.docx": (zipped("word/document.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><a>&e10;</a>'), "damaged"),
    "locked.xlsx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(512), "encrypted"),
    "noise.txt": (random.Random(0).randbytes(4096), "nor text"),
    "zeros.txt": (bytes(100) + b"\1" + bytes(99), "nor text"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_sentence(name, tmp_path, capsys):
    data, cause = BAD[name]
    (tmp_path / name).write_bytes(data)
    assert main(["read", str(tmp_path / name)]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and name in err and cause in err


def test_a_mislabelled_file_is_read_for_what_it_is():
    document = read_bytes(PDF, "a.docx")
    assert [passage.text for passage in document.passages] == ["one", "two"]
    assert "is a PDF" in document.warnings[0]


def test_a_file_of_white_space_is_named():
    assert read_bytes(b" \n", "a.txt").warnings == ["a.txt: it holds no text."]


def test_folders_are_expanded_in_order_and_once(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.TXT", "a.md", "sub/c.csv", ".hidden.txt", "~$lock.docx", "clip.mp4"):
        (tmp_path / name).write_text("x")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="clip.mp4, loop"):
        found = find_files([tmp_path / "b.TXT", tmp_path])
    assert [file.name for file in found] == ["b.TXT", "a.md", "c.csv"]
    with pytest.raises(GemletError, match="no file or folder"):
        find_files([tmp_path / "absent"])


def test_the_command_goes_on_past_a_bad_file(tmp_path, capsys):
    (tmp_path / "a.pdf").write_bytes(b"")
    (tmp_path / "b.pdf").write_bytes(PDF)
    assert main(["read", str(tmp_path), "--json"]) == 1
    out, err = capsys.readouterr()
    assert [(page["page"], page["text"]) for page in json.loads(out)["pages"]] == [(1, "one"), (2, "two")]
    assert "a.pdf is empty" in err and "1 of 2 files" in err


def test_a_document_cannot_steer_the_terminal(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a\x1b[2Jb")
    assert main(["read", str(tmp_path / "a.txt")]) == 0
    assert capsys.readouterr().out == "[line 1]\na\\x1b[2Jb\n\n"
