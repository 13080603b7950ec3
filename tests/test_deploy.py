"""The command lines of the Dockerfile and the systemd unit. Neither Docker nor systemd is run."""

import json
import re
import shlex
from pathlib import Path

from gemlet.cli import command_group, main

ROOT = Path(__file__).parent.parent


def options_of(arguments: list[str]) -> dict:
    return command_group("serve").commands[arguments[0]].make_context("serve", arguments[1:]).params


def test_the_image_is_not_root_and_refuses_to_serve_without_a_key(monkeypatch, capsys):
    lines = dict(re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    arguments = json.loads(lines["CMD"])
    assert json.loads(lines["ENTRYPOINT"]) == ["gemlet"] and options_of(arguments)["port"] == int(lines["EXPOSE"])
    assert lines["USER"] == "1000:1000" and lines["ENV"] == f"GEMLET_HOME={lines['VOLUME']}"
    monkeypatch.delenv("GEMLET_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main([*arguments, "--port", "0"]) == 1 and "--api-key" in capsys.readouterr().err


def test_all_that_the_image_is_built_from_exists():
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert kept and all((ROOT / name).exists() for name in kept)


def test_the_unit_is_not_root_and_listens_on_loopback():
    settings = dict(re.findall(r"^(\w+)=(.*)", (ROOT / "deploy/gemlet.service").read_text(), re.MULTILINE))
    program, *arguments = shlex.split(settings["ExecStart"].replace("$GEMLET_OPTIONS", ""))
    assert Path(program).name == "gemlet" and options_of(arguments)["host"] == "127.0.0.1"
    assert settings["User"] == "gemlet" and settings["Environment"].endswith(f"/var/lib/{settings['StateDirectory']}")
