import json
import sys
from pathlib import Path

import pytest

from gemlet.api import Model
from gemlet.backends.native import NativeBackend
from gemlet.cli import main
from tests.cli import scripted
from tests.hub.conftest import server  # noqa: F401 (a fixture)
from tests.media.models import Seeing


@pytest.fixture(scope="package")
def talker(tmp_path_factory) -> Path:
    return scripted.write(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="package")
def base(tmp_path_factory) -> Path:
    return scripted.write(tmp_path_factory.mktemp("base"), template=False)


class _Chatting(Seeing):
    def folder(self, layout: str) -> Path:
        """With a template that takes a plain string too, and names the assistant alike in every turn."""
        template = super().folder(layout) / "chat_template.jinja"
        parts = "in ([{'text': message.content}] if message.content is string else message.content) %}"
        template.write_text(template.read_text().replace("in message.content %}", parts).replace("model", "assistant"))
        return template.parent


@pytest.fixture(scope="package")
def seeing(tmp_path_factory) -> Seeing:
    return _Chatting(tmp_path_factory.mktemp("seeing"))


class Cli:
    """Runs command lines in this process."""

    def __init__(self, capsys, monkeypatch, scratch: Path) -> None:
        self._capsys, self._monkeypatch, self._input = capsys, monkeypatch, scratch / "standard-input"

    def __call__(self, *arguments: object, given: str | bytes | int = b"", status: int = 0):
        """`given` is standard input, or its descriptor."""
        if not isinstance(given, int):
            self._input.write_bytes(given.encode() if isinstance(given, str) else given)
        self._capsys.readouterr()
        with open(given if isinstance(given, int) else self._input) as stdin:  # noqa: PTH123
            self._monkeypatch.setattr(sys, "stdin", stdin)
            found = main([str(argument) for argument in arguments])
        captured = self._capsys.readouterr()
        assert found == status, captured.err
        return captured

    def json(self, *arguments: object, **options):
        return json.loads(self(*arguments, "--json", **options).out)

    def error(self, *arguments: object, status: int = 1, **options) -> str:
        """The one line that a refused command prints."""
        out, err = self(*arguments, status=status, **options)
        assert out == "" and err.startswith("Error: ") and err.count("\n") == 1, err
        return err


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path) -> Cli:
    return Cli(capsys, monkeypatch, tmp_path)


@pytest.fixture
def steps(monkeypatch) -> list[list[int]]:
    """The positions that each step computes."""
    seen, forward = [], NativeBackend.forward

    def spy(self, batch):
        seen.append(sorted(batch.positions.tolist()))
        return forward(self, batch)

    monkeypatch.setattr(NativeBackend, "forward", spy)
    return seen


@pytest.fixture
def asked(monkeypatch) -> list[list[dict]]:
    """The messages of each request, without those that a chat only checks its settings with."""
    seen, chat_stream = [], Model.chat_stream

    def spy(self, messages, **options):
        if "on_progress" in options:
            seen.append(messages)
        return chat_stream(self, messages, **options)

    monkeypatch.setattr(Model, "chat_stream", spy)
    return seen


@pytest.fixture
def on_screens(monkeypatch) -> None:
    """Makes a `Screen` pass for a terminal with colours."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("os.get_terminal_size", lambda size: size)
