import re
import shutil
from pathlib import Path

import pytest

import gemlet
from gemlet.documents import Document, Passage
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
def told(noise, monkeypatch):
    """`told(reply)` makes the random model answer with `reply(prompt)`, and lists the prompts. Quotes stay its own."""

    def tell(reply):
        prompts, chat_stream = [], type(noise).chat_stream

        def dictated(messages, **options):
            if len(messages) == 1:
                prompts.append(messages[0]["content"])
                options = {key: value for key, value in options.items() if key not in ("schema", "_grammar")}
                options["choices"] = [reply(prompts[-1])]
            return chat_stream(noise, messages, **options)

        monkeypatch.setattr(noise, "chat_stream", dictated)
        return prompts

    return tell


def paged(*pages: str, file: str = "sample.pdf") -> Document:
    return Document(file, [Passage(text, page, f"page {page}") for page, text in enumerate(pages, 1)], [])


def codes_in(prompt: str) -> str:
    return ", ".join(re.findall(r"code \d+", prompt.partition("Question:")[0])) or "Not in these documents."
