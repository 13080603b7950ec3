"""`gemlet cache`."""

import re
from collections import namedtuple

import pytest

from tests.cli.scripted import GREETING
from tests.homes import stored_files

DOCUMENT = "".join(f"Clause {number} applies. " for number in range(50))


def test_a_document_is_stored_listed_reused_and_cleared(cli, talker, gemlet_home):
    def ask(question: str, *options: str) -> dict:
        return cli.json("run", "-m", talker, question, *options, given=DOCUMENT)["usage"]

    assert "No prompts" in cli("cache").out
    cli("run", "-m", talker, "Too short to store")
    ask("Who?", "--no-cache")
    assert cli.json("cache")["entries"] == []

    first = ask("Who?")
    listing = cli.json("cache", "list")
    assert listing["bytes"] == sum(file.stat().st_size for file in stored_files(gemlet_home)) > 0
    assert (talker.name, first["prompt_tokens"]) in [(entry["model"], entry["tokens"]) for entry in listing["entries"]]
    assert f"{first['prompt_tokens']:,}" in cli("cache").out
    assert ask("When?", "--no-cache")["cached_tokens"] == 0
    assert ask("When?")["cached_tokens"] >= len(DOCUMENT)

    size = cli.json("cache")["bytes"]
    assert cli.json("cache", "clear")["freed_bytes"] == size
    assert not any(file.stat().st_size for file in stored_files(gemlet_home))
    assert ask("When?")["cached_tokens"] == 0


@pytest.mark.filterwarnings("default")
def test_a_full_disk_costs_one_line_and_not_the_answer(cli, talker, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(0))
    out, err = cli("run", "-m", talker, given=DOCUMENT)
    assert out == f"{GREETING}\n" and re.fullmatch(r"Warning: A prompt could not be stored .* nearly full\.\n", err)
