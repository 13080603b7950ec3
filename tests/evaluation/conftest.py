from pathlib import Path

import pytest

from gemlet.engine import Engine
from tests.cli.conftest import base, cli, seeing, talker  # noqa: F401 (fixtures)
from tests.media.models import GEMMA3, tokenizer
from tests.tokenizer.conftest import gemma3, gemma4  # noqa: F401 (fixtures)


@pytest.fixture(scope="package")
def lettered(tiny) -> Path:
    """A random Gemma 3 base model that reads letter by letter."""
    folder = tiny.save(tiny.reference("gemma3"), "lettered")
    words = tokenizer(GEMMA3)
    words.chat_template = None
    words.save_pretrained(folder)
    return folder


@pytest.fixture
def prompts(monkeypatch) -> list[list[int]]:
    """Those that the engine is given in this process."""
    seen, update = [], Engine.update

    def spy(self, job, prompt):
        seen.append(list(prompt.items))
        return update(self, job, prompt)

    monkeypatch.setattr(Engine, "update", spy)
    return seen
