"""Are quotes real, and what does the constraint cost? XQuAD questions, each asked of its own paragraph.

python benchmarks/quotes.py XQUAD_FOLDER MODEL [--questions 200] [--threads 1]
python benchmarks/quotes.py XQUAD_FOLDER --random-with FOLDER    # a tiny random model with FOLDER's tokenizer

Half of the questions are English and half Chinese, from paragraphs drawn with a fixed seed. Each is answered by
`Reader.ask`, whose answer is free and whose quote is constrained; then the quote is asked for again without the
constraint, and the answer is held to the source, as a verbatim field.
F1 is SQuAD's, with a Chinese character as a word. Punctuation parts words here, whereas `gemlet eval` drops it.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gemlet
from gemlet.documents import Document, Passage, Reader, extract
from gemlet.documents.qa.prompts import Prompter, format_excerpts
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus

ANSWER_TOKENS = 24
FREE_QUOTE_TOKENS = 32  # a free quote that is cut counts as real if its beginning is, which flatters it
LONGEST = {"en": 700, "zh": 220}  # characters in a paragraph


def words(text: str) -> list[str]:
    found = re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+", text.lower())
    return [word for word in found if word not in ("a", "an", "the")]


def f1(answer: str, gold: str) -> float:
    said, wanted = words(answer), words(gold)
    shared = (Counter(said) & Counter(wanted)).total()
    return 2 * shared / (len(said) + len(wanted)) if shared else 0.0


def cases(folder: Path, language: str, count: int) -> list[tuple[str, str, str]]:
    articles = json.loads((folder / f"xquad.{language}.json").read_text(encoding="utf-8"))["data"]
    paragraphs = [
        one for article in articles for one in article["paragraphs"] if len(one["context"]) <= LONGEST[language]
    ]
    random.Random(0).shuffle(paragraphs)
    return [(one["context"], qa["question"], qa["answers"][0]["text"]) for one in paragraphs for qa in one["qas"]][
        :count
    ]


def measure(model: gemlet.Model, text: str, question: str, gold: str) -> dict[str, float]:
    # Two pages, so that a quote could straddle them or name the wrong one.
    cut = next((at + 1 for mark in ("。", ". ") if (at := text.rfind(mark, 0, len(text) * 2 // 3)) > 0), len(text) // 2)
    pages = {1: text[:cut].strip(), 2: text[cut:].strip()}
    document = Document("article.txt", [Passage(page, number, "") for number, page in pages.items()], [])
    answer = Reader(model, document).ask(question, max_tokens=ANSWER_TOKENS)
    schema = {"properties": {"answer": {"description": question, "x-verbatim": True}}}
    field = extract(model, schema, document, max_tokens=ANSWER_TOKENS).fields["answer"]
    citations = [*answer.citations, *filter(None, [field.citation])]
    result = {
        "questions": 1,
        "answered": answer.found,
        "f1_free": f1(answer.answer * answer.found, gold),
        "f1_constrained": f1(field.value or "", gold),
        "quotes": len(citations),
        "quotes_at_place": sum(citation.quote in pages[citation.page] for citation in citations),
        "quote_holds_gold": any(gold in citation.quote for citation in answer.citations),
    }
    if answer.found:
        prompter = Prompter(model, format_excerpts(Sources(model, Corpus(document), 8192, False).excerpts))
        free = prompter.reply(question, answer.answer, max_tokens=FREE_QUOTE_TOKENS, stop="\n").text.strip(' "“”\ufffd')
        result["free_quotes_real"] = bool(free) and free in " ".join(pages.values())
    return result


def random_model(tokenizer: Path, folder: Path) -> Path:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.tiny import build

    size = json.loads((tokenizer / "config.json").read_text())["vocab_size"]
    build("llama", vocab_size=size, hidden_size=32, max_position_embeddings=8192).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("model", nargs="?")
    which.add_argument("--random-with", type=Path)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--languages", nargs="+", default=list(LONGEST), choices=list(LONGEST))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.model or random_model(arguments.random_with, Path(scratch))
        model = gemlet.load(path, threads=arguments.threads, device="cpu", cache="memory", exact_head=True)
        for language in arguments.languages:
            totals: Counter[str] = Counter()
            for case in cases(arguments.data, language, arguments.questions // len(arguments.languages)):
                totals.update(measure(model, *case))
                print(language, dict(totals), file=sys.stderr, flush=True)
            means = {name: round(100 * totals[name] / totals["questions"], 1) for name in ("f1_free", "f1_constrained")}
            print(json.dumps({"language": language, **totals, **means}), flush=True)
            if totals["quotes"] != totals["quotes_at_place"]:
                raise SystemExit("A quote was not at the place cited.")


if __name__ == "__main__":
    main()
