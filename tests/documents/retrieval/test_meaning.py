"""Search with an embedder."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemlet
from gemlet.documents import Passage, read, search
from gemlet.documents.retrieval import fusion, index, vectors
from gemlet.documents.retrieval.statements import statements
from tests.documents.readers.pdfs import pdf

CONTRACT = Path(__file__).parents[3] / "examples/contract.md"


class Counting:
    """Lists the sentences that it embeds."""

    def __init__(self, folder) -> None:
        self._embedder, self.texts = gemlet.load_embedder(folder, 1), []
        self.fingerprint, self.dimensions = self._embedder.fingerprint, self._embedder.dimensions

    def embed(self, texts, kind):
        self.texts += texts if kind == "document" else []
        return self._embedder.embed(texts, kind)


@pytest.fixture
def counting(tiny_embedder) -> Counting:
    return Counting(tiny_embedder("bert").folder)


@pytest.fixture
def long_file(tmp_path) -> Path:
    (file := tmp_path / "long.md").write_text("".join(f"# Part {n}\nThe fee is {n}. Pay it.\n" for n in range(100)))
    return file


@pytest.mark.parametrize(
    ("query", "location"),
    [
        ("How do I cancel the deal?", "3. Termination"),
        ("逾期付款的利息是多少？", "2. Payment"),
        ("Which court hears disputes?", "6. 争议解决"),
        ("供货期限是几天", "1. Delivery"),
        ("200,000", "4. Liability"),
    ],
)
def test_paraphrases_and_the_other_language_are_found(minilm, query, location):
    assert location in search(query, CONTRACT, embedder=minilm)[0].location


def test_vectors_are_computed_once_for_each_file_and_embedder(counting, tiny_embedder, long_file):
    cold = search("fee", long_file, embedder=counting)
    assert len(counting.texts) == 300
    assert search("fee", long_file, embedder=counting) == cold and len(counting.texts) == 300
    other = Counting(tiny_embedder("roberta").folder)
    assert search("fee", long_file, embedder=other) != cold and len(other.texts) == 300
    assert search("fee", long_file, embedder=counting) == cold and len(counting.texts) == 300
    assert search("fee", read(long_file), embedder=counting) == cold
    long_file.write_text("A new fee.")
    assert len(search("fee", long_file, embedder=counting)) == 1 and counting.texts[600:] == ["A new fee."]


def test_an_interrupted_embedding_goes_on_where_it_stopped(counting, long_file, monkeypatch):
    def interrupt(stage, done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search("fee", long_file, embedder=counting, on_progress=interrupt)
    reports = []
    resumed = search("fee", long_file, embedder=counting, on_progress=lambda *report: reports.append(report))
    assert len(counting.texts) == 300 and reports[0][1] > 50 and reports[-1] == ("embedding", 100, 100)
    monkeypatch.setenv("GEMLET_CACHE", "off")
    assert search("fee", long_file, embedder=counting) == resumed


def test_other_files_in_the_index_change_no_result(counting, long_file):
    alone = search("fee", CONTRACT, embedder=counting)
    search("fee", long_file, embedder=counting)
    assert search("fee", CONTRACT, embedder=counting) == alone and {hit.file for hit in alone} == {str(CONTRACT)}


def test_no_vector_of_a_private_or_deleted_file_is_kept(counting, long_file, tmp_path):
    def kept() -> int:
        return index.Database().read(lambda connection: connection.execute("SELECT count(*) FROM vectors").fetchone())[
            0
        ]

    search("fee", long_file, embedder=counting)
    assert kept() == 100 // vectors.RUN
    long_file.unlink()
    (secret := tmp_path / "secret.pdf").write_bytes(pdf([(50, 700, "hidden treasure")], encrypt="sesame"))
    assert search("gold", secret, password="sesame", embedder=counting)[0].text == "hidden treasure" and kept() == 0


def test_processes_at_once_and_a_killed_one_lose_only_work(counting, tiny_embedder, long_file, monkeypatch):
    script = (
        "import os, sys, gemlet.documents as d\n"
        "def report(stage, done, total): done > int(sys.argv[3]) and os.kill(os.getpid(), 9)\n"
        "print(d.search('fee', sys.argv[1], embedder=sys.argv[2], threads=1, on_progress=report))"
    )
    command = [sys.executable, "-W", "error", "-c", script, long_file, tiny_embedder("bert").folder]
    running = [subprocess.Popen([*command, most], stdout=subprocess.PIPE, text=True) for most in ("30", "100", "100")]
    printed = [process.communicate()[0] for process in running]
    warm = search("fee", long_file, embedder=counting)
    assert printed[1:] == [f"{warm}\n"] * 2 and not counting.texts
    monkeypatch.setenv("GEMLET_CACHE", "off")
    assert search("fee", long_file, embedder=counting) == warm


def test_a_stray_word_does_not_outweigh_meaning():
    scores = fusion.join(np.array([0.1, 0, 0, 0]), np.array([0.1, 0.8, 0.2, -np.inf]))
    assert scores.argmax() == 1 and scores.min() == 0


def test_a_row_is_embedded_with_its_headings():
    header = "Item\tPrice\n"
    passage = Passage(f"{header}Parking\t40\n\nPay monthly. 按月支\n付。", None, "", len(header))
    assert statements(passage) == ["Item: Parking; Price: 40", "Pay monthly.", "按月支付。"]
