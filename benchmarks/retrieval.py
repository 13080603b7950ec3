"""How often a search for a question finds the paragraph that it was written about, in its language and in the other.

python benchmarks/retrieval.py XQUAD_FOLDER --embedder multilingual-minilm

Each paragraph becomes a text file, and the files are searched as `gemlet search` does it. A long paragraph makes
several passages, and each takes up a rank. In the mixed text, the two languages take turns by paragraph.

--tune tries several weights of words on the questions of articles 0 to 15, counted from 0. The way in which words and
vectors are joined was chosen on those, so the other articles are also reported alone.
"""

import json
import tempfile
from itertools import product
from pathlib import Path

import harness
import numpy as np
from qa_harness import HELD_OUT, LANGUAGES

from gemlet.api.embedder import choose_embedder
from gemlet.documents.retrieval import fusion
from gemlet.documents.retrieval.corpus import Corpus

WEIGHTS = (2, 4, 6, 8, 12, 16)


def paragraphs(data: Path, language: str) -> list[tuple[int, dict]]:
    """With the number of each one's article."""
    articles = json.loads((data / f"xquad.{language}.json").read_bytes())["data"]
    return [(number, paragraph) for number, article in enumerate(articles) for paragraph in article["paragraphs"]]


def corpus_of(texts: list[str], folder: Path, embedder) -> Corpus:
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number:05}.txt").write_text(text, encoding="utf-8")
    return Corpus(folder, embedder=embedder or "none")


def recalls(corpus: Corpus, questions: list[tuple[str, int]]) -> np.ndarray:
    """[questions, 2]: whether its paragraph came first, and whether it was in the first five."""
    found = (([match.document for match in corpus.search(text, 5)], paragraph) for text, paragraph in questions)
    return np.array([(paragraph in best[:1], paragraph in best) for best, paragraph in found])


def remembering(embedder, questions: list[str]) -> None:
    """Each question is asked of several texts, and the mixed text repeats the others' sentences."""
    embed, known = embedder.embed, {}

    def embed_once(texts: list[str], kind: str) -> np.ndarray:
        new = [text for text in texts if (text, kind) not in known]
        known.update(zip(((text, kind) for text in new), embed(new, kind), strict=True))
        return np.stack([known[text, kind] for text in texts])

    embedder.embed = embed_once
    embed_once(questions, "query")


def main() -> None:
    parser = harness.parser(__doc__, "retrieval")
    parser.add_argument("data", type=Path, help="the folder of xquad.en.json and xquad.zh.json")
    parser.add_argument("--embedder", help="none for words alone; default: gemlet's")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    data, table = {language: paragraphs(arguments.data, language) for language in LANGUAGES}, []
    if embedder := choose_embedder(arguments.embedder, arguments.threads):
        remembering(embedder, [item["question"] for name in LANGUAGES for _, one in data[name] for item in one["qas"]])
    with harness.empty_home(), tempfile.TemporaryDirectory() as scratch:
        texts = {name: [one["context"] for _, one in data[name]] for name in LANGUAGES}
        texts["mixed"] = [both[at % 2] for at, both in enumerate(zip(*texts.values(), strict=True))]
        corpora = {name: corpus_of(texts[name], Path(scratch, name), embedder) for name in texts}
        for weight in WEIGHTS if arguments.tune else [fusion.WORDS_WEIGHT]:
            fusion.WORDS_WEIGHT = weight
            for asked, written in product(LANGUAGES, corpora):
                every = [
                    (item["question"], at, article >= HELD_OUT.start)
                    for at, (article, paragraph) in enumerate(data[asked])
                    for item in paragraph["qas"]
                    if not arguments.tune or article < HELD_OUT.start
                ]
                found = recalls(corpora[written], [question[:2] for question in every])
                groups = [found] if arguments.tune else [found, found[[question[2] for question in every]]]
                figures = [f"{share:.4f}" for group in groups for share in group.mean(axis=0)]
                table.append([str(weight), f"{asked}-{written}", str(len(every)), *figures])
    held_out = [] if arguments.tune else ["Held out: @1", "@5"]
    harness.print_table(["Weight", "Question-text", "Questions", "Recall@1", "Recall@5", *held_out], table)


if __name__ == "__main__":
    main()
