import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from gemlet import GemletError
from gemlet.cli import main
from gemlet.documents import Document, Passage, read, search
from gemlet.documents.document import Box
from gemlet.documents.retrieval import index, members
from gemlet.documents.retrieval.bm25 import Ranking
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.documents.retrieval.terms import terms
from tests.documents.readers.pdfs import pdf


@pytest.fixture
def papers(tmp_path) -> Path:
    (tmp_path / "a.txt").write_text("乙方应在30日内支付违约金", encoding="utf-8")
    (tmp_path / "b.md").write_text("# Rent\nRent is due monthly.\n# Pets\nNo cats; rent a kennel.")
    (tmp_path / "c.pdf").write_bytes(pdf([(50, 700, "Cover")], [(50, 700, "The deposit is two months of rent")]))
    return tmp_path


@pytest.fixture
def reads(monkeypatch) -> list[str]:
    """The names of the files that get parsed."""
    names, real = [], members.read_bytes
    monkeypatch.setattr(members, "read_bytes", lambda *given: names.append(Path(given[1]).name) or real(*given))
    return names


def stored() -> bytes:
    return b"".join(file.read_bytes() for file in index.folder().glob("*"))


@pytest.mark.parametrize("mode", ["memory", "off"])
def test_nothing_is_stored_when_the_environment_forbids_it(papers, monkeypatch, mode):
    monkeypatch.setenv("GEMLET_CACHE", mode)
    assert search("rent", papers) and not stored()


def test_stored_equals_cold_equals_in_memory(papers, tmp_path_factory):
    (other := tmp_path_factory.mktemp("other") / "d.txt").write_text("rent rent")
    assert len(search("rent", other)) == 1
    cold = search("monthly rent", papers)
    assert search("monthly rent", [papers]) == cold
    texts = [passage.text for file in sorted(papers.iterdir()) for passage in read(file).passages]
    assert [(hit.text, hit.score) for hit in cold] == [(texts[n], s) for n, s in Ranking(texts).best("monthly rent", 9)]
    assert len(cold) == 3


@pytest.mark.parametrize("settled", [False, True])
def test_only_changed_files_are_read_again(papers, reads, settled, monkeypatch):
    monkeypatch.setattr(members, "_SETTLED_NS", -1 if settled else 10**18)
    search("rent", papers)
    search("rent", papers)
    assert reads == ["a.txt", "b.md", "c.pdf"]
    file, before = papers / "b.md", (papers / "b.md").stat()
    file.write_text(file.read_text().replace("cats", "dogs"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [hit.location for hit in search("dogs", papers)] == ["Pets, lines 3-4"]
    assert reads[3:] == ["b.md"] and b"cats" not in stored()


def test_a_deleted_file_leaves_the_index(papers):
    search("rent", papers)
    assert b"kennel" in stored()
    (papers / "b.md").unlink()
    search("rent", papers / "a.txt")
    assert b"kennel" not in stored() and b"deposit" in stored()


def test_the_index_is_private_and_can_be_cleared(papers):
    search("rent", papers)
    assert [path.stat().st_mode & 0o077 for path in (index.folder(), *index.folder().iterdir())] == [0] * 2
    assert main(["cache", "clear"]) == 0 and not stored()


def test_text_behind_a_password_is_not_stored(papers):
    (papers / "d.pdf").write_bytes(pdf([(50, 700, "hidden treasure")], encrypt="sesame"))
    assert [hit.text for hit in search("treasure", papers, password="sesame")] == ["hidden treasure"]
    assert b"treasure" not in stored() and b"kennel" in stored()
    with pytest.warns(UserWarning, match="d.pdf is encrypted"):
        assert search("treasure", papers) == []


def test_a_stored_warning_is_given_again(tmp_path, monkeypatch):
    (tmp_path / "a.pdf").write_bytes(pdf([(50, 700, "rent")], []))
    with pytest.warns(UserWarning, match="nothing on page 2"):
        search("rent", tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=r"^a\.pdf: there is nothing on page 2"):
        assert search("rent", "a.pdf")[0].file == "a.pdf"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-30], lambda data: data.replace(b"ent", b"ant")]
)
def test_a_damaged_entry_is_rebuilt(papers, damage):
    expected = search("rent", papers)
    for file in index.folder().iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert search("rent", papers) == expected


def test_search_works_when_the_index_cannot_be_written(papers):
    expected = search("rent", papers)
    shutil.rmtree(index.folder())
    index.folder().write_text("in the way")
    with pytest.warns(UserWarning, match="was not updated"):
        assert search("rent", papers) == expected


def test_a_killed_process_and_two_at_once_do_no_harm(papers):
    kill = (
        "import os, sys, gemlet.documents as d\n"
        "from gemlet.documents.retrieval import index\n"
        "add = index._add\n"
        "def die(connection, additions):\n"
        "    connection.execute('PRAGMA cache_size = 1')\n"  # so that half of the transaction reaches the file
        "    add(connection, additions), os.kill(os.getpid(), 9)\n"
        "index._add = die\n"
        "d.search(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", kill, "rent", papers]).returncode == -9
    assert len(list(index.folder().iterdir())) == 2  # with its journal
    command = [sys.executable, "-m", "gemlet", "search", "deposit", papers, "--json"]
    for process in [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]:
        [hit] = json.loads(process.communicate()[0])
        assert (hit["file"], hit["page"]) == (str(papers / "c.pdf"), 2)
        assert hit["text"] == "The deposit is two months of rent" and hit["score"] > 0
    assert len(list(index.folder().iterdir())) == 1 and len(index.files()) == 3


def test_a_full_disk_loses_only_the_new_entry(papers, reads, monkeypatch):
    expected, connect = search("rent", papers), sqlite3.connect
    (papers / "d.txt").write_text("A long annex. " * 20_000)

    def full(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # which means: no more than it has
        return connection

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not updated: database or disk is full"):
        patch.setattr(sqlite3, "connect", full)
        assert search("annex", papers)
    (papers / "d.txt").unlink()
    assert search("rent", papers) == expected and reads == ["a.txt", "b.md", "c.pdf"]


def test_an_index_of_version_3_is_still_understood():
    """If this fails because terms or the layout changed, raise `database.VERSION` and write a new fixture."""
    index.folder().mkdir()
    shutil.copy(Path(__file__).with_name("index-v3.sqlite"), index.folder() / "v3.sqlite")
    stored = index.Index()
    first = stored.listing()["/papers/lease.pdf", ".pdf"].id
    entry = stored.entries([first])[first]
    text, box = "第五条 Fees\nPayments\t1,200 ＥＵＲ 違約金", Box(2, 0.125, 0.25, 0.5, 0.275, 9, 31)
    warnings = ["a.pdf: OCR read page 2.", "a.pdf: page 3 is damaged."]
    assert entry.document("a.pdf", "") == Document(
        "a.pdf", [Passage(text, 2, "page 2", 0, (box,))], warnings, warnings[1:]
    )
    assert [clause.kind for clause in entry.clauses("5")] == ["article"]
    assert [ids.tolist() for ids in stored.occurrences(terms(text))[1]] == [[first]] * len(terms(text))
    assert stored.vectors(7, [first]) == {first: b"a vector"}


@pytest.mark.parametrize("fixture", ["entry-v1.bin", "entry-v2.bin"])
def test_an_earlier_index_is_rebuilt_and_none_of_its_text_survives(papers, fixture):
    index.folder().mkdir()
    shutil.copy(Path(__file__).with_name(fixture), index.folder() / ("ab" * 16))
    assert b"Payments" in stored()
    assert [hit.text for hit in search("payments 违约金", papers / "a.txt")] == ["乙方应在30日内支付违约金"]
    assert b"Payments" not in stored()


def test_an_entry_gives_back_all_that_was_read(papers, reads):
    for file in sorted(papers.iterdir()) * 2:
        assert Corpus(file).document(0) == read(file)
    assert len(reads) == 3


def test_an_entry_serves_only_the_encoding_that_it_was_read_in(tmp_path, capsys):
    (file := tmp_path / "a.txt").write_bytes(b"rent \xe4")
    for encoding, text in [("cp1252", "rent ä"), ("cp1251", "rent д"), ("cp1252", "rent ä")]:
        assert [hit.text for hit in search("rent", file, encoding=encoding)] == [text]
        for command in (["read"], ["search", "rent"]):
            assert main([*command, str(file), "--encoding", encoding]) == 0 and text in capsys.readouterr().out
    assert main(["read", str(tmp_path), "--encoding", "klingon"]) == 1
    assert capsys.readouterr().err.count("not an encoding") == 1


def test_the_command_shows_the_part_that_matches(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("filler " * 100 + "ＧＰＵ memory", encoding="utf-8")
    assert main(["search", "gpu", str(tmp_path)]) == 0
    place, excerpt = capsys.readouterr().out.strip().split("\n")
    assert "a.txt, line 1" in place and excerpt.startswith("  …") and excerpt.endswith("ＧＰＵ memory")


@pytest.mark.parametrize(("query", "limit", "cause"), [("*?", 1, "no letters"), ("rent", 0, "limit")])
def test_bad_arguments_are_named(papers, query, limit, cause):
    with pytest.raises(GemletError, match=cause):
        search(query, papers, limit)


def test_a_word_hyphenated_at_a_line_end_is_found(tmp_path):
    (tmp_path / "a.txt").write_text("Early termi-\nnation of a long-\nterm lease")
    assert [len(search(query, tmp_path)) for query in ("termination", "term", "tenant")] == [1, 1, 0]


def test_no_text_that_was_edited_out_survives(tmp_path):
    generator, versions = random.Random(0), dict.fromkeys(range(200), 0)
    for edited in (versions, *(generator.sample(range(200), 40) for _ in range(8))):
        for number in edited:
            versions[number] += 1
            filler = " rent" * generator.randrange(200)
            (tmp_path / f"{number}.txt").write_text(f"SECRET{number}x{versions[number]}y{filler}")
        search("rent", tmp_path)
        found = {tuple(map(int, pair)) for pair in re.findall(rb"SECRET(\d+)x(\d+)y", stored())}
        assert found <= set(versions.items()) and len(found) > 150


def test_a_wrong_encoding_costs_an_unchanged_file_nothing(papers, reads, monkeypatch):
    monkeypatch.setattr(members, "_SETTLED_NS", -1)
    expected = search("违约金", papers / "a.txt")
    with pytest.raises(GemletError):
        search("违约金", papers / "a.txt", encoding="ascii")
    assert search("违约金", papers / "a.txt") == expected and len(reads) == 2
