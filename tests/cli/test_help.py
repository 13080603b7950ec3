"""Finding one's way: --help, and the Tab key."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gemlet import hub
from gemlet.cli import COMMANDS, command_group


def sections(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))


def test_commands_are_listed_by_purpose(cli):
    groups = sections(cli().out)
    assert "  ask " in groups["Work with your documents"] and "  pull " in groups["Manage models"]
    assert set(COMMANDS) <= set(re.findall(r"^  (\w+)", "".join(groups.values()), re.MULTILINE))


@pytest.mark.parametrize("name", ["run", "chat", "ask", "serve", "train", "search"])
def test_each_option_is_in_one_group(cli, name):
    out = cli(name, "--help").out
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", "".join(sections(out).values()), re.MULTILINE)
    flags = [one.opts[0] for one in command_group(name).commands[name].params if one.param_type_name == "option"]
    assert sorted(listed) == sorted([*flags, "--help"]) and "x>=" not in out
    assert ("--threads" in sections(out)["Options"]) == (name == "search")


def test_an_option_that_means_something_else_stays_out_of_a_group(cli):
    assert "--seed" in sections(cli("help", "run").out)["How words are chosen"]
    assert "--seed" in sections(cli("help", "train").out)["Options"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ch", ["chat"]),
        ("run --no-t", ["--no-think"]),
        ("run --device torch", ["torch-cuda", "torch-cpu"]),
        ("run --kv-type=", ["--kv-type=f16", "--kv-type=q8"]),
        ("run -m ", list(hub.ALIASES)),
        ("pull --threads 2 ", list(hub.ALIASES)),
        ("pull gemma-3-1b ", []),
        ("eval n", ["needle"]),
        ("eval qa --jso", ["--json"]),
        ("ask question ", []),
        ("run --image ", []),
        ("nothing -", []),
        ("eval nothing -", []),
    ],
)
def test_tab_offers_commands_options_and_values_or_else_leaves_it_to_files(cli, line, expected):
    out = cli("completion", "zsh", "--", *line.split(" ")).out
    assert [found.partition("\t")[0] for found in out.splitlines()] == expected


def test_tab_offers_models_on_disk_whose_names_are_plain(cli, monkeypatch):
    models = [type("Local", (), {"name": name}) for name in ("mine:1b", "mine $(x)")]
    monkeypatch.setattr(hub, "local_models", lambda: models)
    assert cli("completion", "bash", "--", "chat", "--model", "mi").out == "mine:1b\ton disk\n"


def test_bash_replaces_only_what_follows_its_own_separators(cli):
    """Bash calls the function with the part of the word after a colon or an equals sign."""
    script = cli("completion", "bash").out
    for line, part in [("gemlet ch", "ch"), ("gemlet run --kv-type=q", "q"), ("gemlet run --dtype ", "")]:
        script += f'COMP_LINE="{line}" COMP_POINT={len(line)} _gemlet gemlet "{part}"; echo "${{COMPREPLY[@]}}"\n'
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["chat", "q8", "bfloat16 float32"], done.stderr
