"""How often a search for a question finds the paragraph that it was written about.

    python benchmarks/retrieval.py xquad.en.json xquad.zh.json

Each paragraph of a SQuAD-format file becomes a text file, and is read and ranked as `gemlet search` does it. A long
paragraph makes several passages, and each takes up a rank. Every 50th question also goes through the index on disk,
which must agree.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from gemlet.documents import read, search
from gemlet.documents.retrieval.bm25 import Ranking


def measure(data: Path, folder: Path) -> None:
    articles = json.loads(data.read_text(encoding="utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    files = [str(folder / f"{number:05}.txt") for number in range(len(paragraphs))]
    owners, texts, questions = [], [], []
    for file, paragraph in zip(files, paragraphs, strict=True):
        Path(file).write_text(paragraph["context"], encoding="utf-8")
        for passage in read(file).passages:
            owners.append(file)
            texts.append(passage.text)
        questions += [(item["question"], file) for item in paragraph["qas"]]
    ranking, first, five = Ranking(texts), 0, 0
    for number, (question, file) in enumerate(questions):
        found = [owners[at] for at, _ in ranking.best(question, 5)]
        if number % 50 == 0:
            assert found == [hit.file for hit in search(question, folder, limit=5)], question
        first, five = first + (file in found[:1]), five + (file in found)
    count = len(questions)
    print(f"{data.name}: {len(files)} paragraphs, {count} questions, ", end="")
    print(f"recall@1 {first / count:.4f}, recall@5 {five / count:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    for data in parser.parse_args().data:
        with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
            os.environ["GEMLET_HOME"] = home
            measure(data, Path(folder))


if __name__ == "__main__":
    main()
