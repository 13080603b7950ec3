import re
import shutil
from pathlib import Path

import pytest

import gemlet
from gemlet.documents import Document, Passage
from gemlet.documents.qa import claims
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.figures import facts_in, figures_in
from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.tiny import build

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="package")
def random_folder(tiny, smollm) -> Path:
    """Random weights, with a real vocabulary that spells Chinese in parts of characters."""
    model = build("llama", vocab_size=49152, hidden_size=32, num_hidden_layers=1, max_position_embeddings=8192)
    folder = tiny.save(model, "random-with-words")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    return folder


@pytest.fixture(scope="package")
def noise(random_folder):
    return gemlet.load(random_folder, device="cpu", threads=1, cache="memory", draft=False)


@pytest.fixture
def credulous(monkeypatch):
    """Takes every sentence that is judged for evidence, and any words for a paraphrase. Figures are still checked."""
    monkeypatch.setattr(Inquiry, "support", lambda self, statement: self._judged.setdefault(statement, 1.0))
    monkeypatch.setattr(claims.Checker, "_follows", lambda *arguments: True)
    monkeypatch.setattr(claims, "is_open", lambda question: False)


@pytest.fixture
def told(noise, monkeypatch):
    """`told(reply)` makes the random model answer with `reply(prompt)`, and lists the prompts. Spans stay its own."""
    chat_stream = type(noise).chat_stream

    def tell(reply):
        prompts = []

        def dictated(model, messages, **options):
            if "_grammar" not in options and "regex" not in options:
                prompts.append("\n".join(message["content"] for message in messages))
                options = {key: value for key, value in options.items() if key != "schema"}
                options["choices"] = [reply(prompts[-1])]
            return chat_stream(model, messages, **options)

        monkeypatch.setattr(type(noise), "chat_stream", dictated)
        return prompts

    return tell


def paged(*pages: str, file: str = "sample.pdf") -> Document:
    return Document(file, [Passage(text, page, f"page {page}") for page, text in enumerate(pages, 1)], [])


def unsupported(answer: str, sources: list[str]) -> list[str]:
    """The figures of `answer` that are in none of the sources."""
    known = set().union(*map(facts_in, sources))
    return [text for text, readings in figures_in(answer).items() if known.isdisjoint(readings)]


def codes_in(prompt: str) -> str:
    return ", ".join(re.findall(r"code \d+", prompt.partition("Question:")[0])) or "Not in these documents."


@pytest.fixture(scope="package")
def embedder(minilm):
    return gemlet.load_embedder(minilm, 1)
