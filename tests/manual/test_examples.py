"""The manual's examples run.

Each page gets an empty folder with a copy of examples/, and its `sh`, `console` and `python` blocks run there in order.
Python blocks share their names. In a `console` block, the lines under a command must be among those that it prints, in
order and with stdout before stderr; `...` stands for any text, and a first line with `Error:` expects a refusal.

There is no network. Aliases stand for small models (`STAND_INS`), replies are cut short, port 8000 stands for a free
one, and `gemlet serve` goes on in the background until the next one or the end of the page.

A block that cannot run in a test has `<!-- not run: THE REASON -->` on the line above it. Its gemlet commands are still
given to the real parser, its Python is compiled, and the scripts that it names must exist.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import pytest

from gemlet.cli import command_group
from gemlet.engine import Engine
from tests.manual import launcher
from tests.manual.pages import PAGES, ROOT, Block, blocks, name
from tests.manual.stand_ins import StandIns

RUN = ("sh", "console", "python")

# Other pages get the tiny Gemma 4, which is much quicker. These show or use replies that must make sense.
_TRAINED = ("README.md", "docs/guide/asking.md", "docs/guide/serving.md", "docs/guide/structured-output.md")
STAND_INS = dict.fromkeys(_TRAINED, StandIns.smollm) | {"docs/guide/memory.md": StandIns.nothing}


def runnable(page: Path) -> list[Block]:
    return [block for block in blocks(page) if block.language in RUN and not block.excuse]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory) -> StandIns:
    return StandIns(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def port(tmp_path, monkeypatch) -> Iterator[str]:
    """Enters a page's folder and environment, and gives the port of its servers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shutil.copytree(ROOT / "examples", tmp_path / "work" / "examples")
    (command := tmp_path / "gemlet").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, launcher.__file__])} "$@"\n'
    )
    command.chmod(0o700)
    note = tmp_path / "server.pid"
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"PATH": path, "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1,localhost"}
    for variable, value in (settings | {"MANUAL_PORT": port, "MANUAL_SERVER": str(note)}).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.delenv("GEMLET_API_KEY", raising=False)
    monkeypatch.setattr(Engine, "submit", launcher.submit_briefly)
    monkeypatch.chdir(tmp_path / "work")
    yield port
    launcher.stop_server(note)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name)
def test_a_pages_examples_run(page, stand_ins, port):
    STAND_INS.get(name(page), StandIns.gemma4)(stand_ins)
    names = {"__name__": "__main__"}
    for block in runnable(page):
        if block.language == "python":
            exec(compile(_on_port(block.text, port), block.place, "exec"), names)
        for script, shown in block.transcript():
            _run(_on_port(script, port), shown, block.place)


def _on_port(text: str, port: str) -> str:
    return re.sub(r"(127\.0\.0\.1:|localhost:|--port )8000\b", rf"\g<1>{port}", text)


def _run(script: str, shown: list[str], place: str) -> None:
    # curl's own status says nothing of the answer's.
    command = ["bash", "-euo", "pipefail", "-c", f'curl() {{ command curl -sS --fail "$@"; }}\n{script}']
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=900)
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == any(line.startswith("Error:") for line in shown[:1]), f"{place}\n{script}\n{output}"
    printed = iter(output.splitlines())
    for line in shown:
        pattern = ".*".join(map(re.escape, line.rstrip().split("...")))
        assert any(re.fullmatch(pattern, one.rstrip()) for one in printed), f"{place}: no {line!r} in\n{output}"


def _json_lines(text: str) -> list:
    return [json.loads(line) for line in text.splitlines()]


def _commands(script: str) -> Iterator[list[str]]:
    """The words of each simple command, without its variables and redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(re.sub(r" \d(?=>)", " ", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        tokens, words = iter([*lexer, ";"]), []
        for word in tokens:
            if word in ("|", "||", "&&", ";", "&"):
                yield words
                words = []
            elif word in ("<", ">", ">>", ">&", "<<"):
                next(tokens)
            elif words or not re.match(r"\w+=", word):
                words.append(word)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_blocks_that_do_not_run_still_parse(page):
    for block in blocks(page):
        assert block.language, f"{block.place}: name the block's language, or `text`"
        if parse := {"json": json.loads, "jsonl": _json_lines, "toml": tomllib.loads}.get(block.language):
            parse(block.text)
        if not block.excuse:
            continue
        if block.language == "python":
            compile(block.text, block.place, "exec")
        for words in (words for script, _ in block.transcript() for words in _commands(script) if words):
            for word in words:
                if re.fullmatch(r"(benchmarks|deploy|examples|fuzz|tests|\.ci)/[\w./-]+", word):
                    assert (ROOT / word).exists(), f"{block.place}: {word}"
            if Path(words[0]).name == "gemlet" and not words[1].startswith("-"):
                command, arguments = command_group(words[1]), words[1:]
                while hasattr(command, "commands"):
                    command = command.commands[arguments.pop(0)]
                command.make_context(block.place, arguments)
