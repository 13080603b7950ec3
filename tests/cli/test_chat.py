"""`gemlet chat`: its conversation through a pipe, and its keys on a terminal."""

import json
import os
import shutil
import stat
import sys
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pexpect
import pytest

from gemlet.api import Model
from gemlet.cli import saved_chat
from gemlet.cli.chat import Conversation
from gemlet.cli.options import Loading
from gemlet.cli.saved_chat import Chat, Exchange
from gemlet.errors import GemletError
from tests.cli.scripted import CONCLUSION, GREETING, THOUGHT
from tests.media.models import GEMMA3, picture

FIXTURE = Path(__file__).with_name("chat-v1.json")


def texts(messages) -> list[str]:
    return [message["content"] for message in messages]


def test_each_turn_sees_those_before_it_until_they_are_cleared(cli, talker, asked):
    lines = "one\n\n/etc/hosts\n/clear\n//help\n/exit\nnever\n"
    assert cli("chat", "-m", talker, "--system", "Be brief", given=lines).out == f"{GREETING}\n" * 3
    assert [message["role"] for message in asked[1]] == ["system", "user", "assistant", "user"]
    assert list(map(texts, asked)) == [
        ["Be brief", "one"],
        ["Be brief", "one", GREETING, "/etc/hosts"],
        ["Be brief", "/help"],
    ]


def test_earlier_turns_are_not_computed_again(cli, seeing, steps):
    """Each message is several of this model's windows long."""
    lines = "".join(letter * 150 + "\n" for letter in "abc")
    cli("chat", "-m", seeing.folder(GEMMA3), "--no-cache", "--max-tokens", 1, "--seed", 0, given=lines)
    positions = list(chain(*steps))
    assert len(positions) == len(set(positions)) > 450


def test_think_switches_reasoning_which_stays_out_of_the_history(cli, talker, asked):
    out, err = cli("chat", "-m", talker, given="/think\none\n/think off\ntwo\n")
    assert (out, err) == (f"{CONCLUSION}\n{GREETING}\n", f"Thinking is on.\n{THOUGHT}\nThinking is off.\n")
    assert texts(asked[1]) == ["one", CONCLUSION, "two"]


def test_a_failed_turn_leaves_the_conversation_as_it_was(cli, talker, asked):
    lines = f"one\n{'x' * 200}\n/nothing\n/image\n/image {__file__}\n/think maybe\ntwo\n"
    out, err = cli("chat", "-m", talker, "--context", 100, given=lines, status=1)
    assert out == f"{GREETING}\n" * 2 and texts(asked[-1]) == ["one", GREETING, "two"]
    assert [line[:6] for line in err.splitlines()] == ["Error:"] * 5 and "too long even by itself" in err


def test_a_model_that_cannot_think_says_so_and_carries_on(cli, seeing):
    err = cli("chat", "-m", seeing.folder(GEMMA3), "--max-tokens", 1, given="/think on\nHi\n", status=1).err
    assert err.count("Error") == 1 and "no thinking mode" in err


def test_an_image_goes_with_the_next_message_and_outlives_its_file(seeing, asked, tmp_path):
    picture(60, 50).save(file := tmp_path / "my photo.png")
    image = {"type": "image", "image": file.read_bytes()}
    conversation = Conversation(Loading(threads=1), str(seeing.folder(GEMMA3)), "", {"max_tokens": 2, "seed": 0}, [])
    conversation.take(f"/image '{file}'")
    conversation.take("one")
    file.unlink()
    conversation.take("two")
    assert texts(asked[1])[::2] == [[image, {"type": "text", "text": "one"}], "two"]


def test_triple_quotes_make_one_message_of_several_lines(cli, talker, asked):
    code = 'def f():\n    """Doc.\n    """\n\n/exit'
    lines = f'/system """Be\nbrief"""\n"""\n{code}\n"""\n"""/help"""\n"""a""" b\n"""never\nclosed'
    cli("chat", "-m", talker, given=lines)
    assert texts(asked[-1])[0] == "Be\nbrief"
    assert texts(asked[-1])[1::2] == [code, "/help", '"""a""" b', "never\nclosed"]


def test_system_changes_the_instructions_and_keeps_the_conversation(cli, talker, asked):
    err = cli("chat", "-m", talker, given="/system\none\n/system Be kind\n/system\ntwo\n/system off\nthree\n").err
    assert [texts(messages)[:2] for messages in asked] == [["one"], ["Be kind", "one"], ["one", GREETING]]
    assert "no system message" in err and "\nBe kind\n" in err


def test_model_carries_the_conversation_over_with_one_model_in_memory(cli, talker, seeing, tmp_path, monkeypatch):
    def spy(self, messages, **options):
        if "on_progress" in options:
            turns.append((self.name, len(messages), options.get("thinking")))
        return chat_stream(self, messages, **options)

    def load_alone(*arguments, **options):
        assert all(model.closed for model in models)
        models.append(load(*arguments, **options))
        return models[-1]

    turns, models, chat_stream, load = [], [], Model.chat_stream, Loading.load
    monkeypatch.setattr(Model, "chat_stream", spy)
    monkeypatch.setattr(Loading, "load", load_alone)
    (shutil.copytree(talker, broken := tmp_path / "broken") / "model.safetensors").write_bytes(b"x")
    picture(60, 50).save(image := tmp_path / "a.png")
    other = seeing.folder(GEMMA3)
    lines = f"one\n/model {tmp_path}/absent\n/model {broken}\ntwo\n/model {other}\n/image {image}\nthree\n"
    lines += f"/model {talker}\nfour\n"  # which cannot see the image
    err = cli("chat", "-m", talker, "--think", "--max-tokens", 3, given=lines, status=1).err
    assert turns == [(talker.name, 1, True), (talker.name, 3, True), (other.name, 5, None), (other.name, 7, None)]
    assert err.count("Error") == 3 and "cannot think" in err


def test_a_full_context_is_trimmed_only_when_asked_and_says_what_went(cli, talker, asked, tmp_path):
    messages = [letter * 30 for letter in "abcde"]
    lines = "\n".join([*messages, "/trim", f"/save {tmp_path}/all", "/clear", "/trim"])
    out, err = cli("chat", "-m", talker, "--context", 250, "--system", "S", given=lines, status=1)
    assert out == f"{GREETING}\n" * 5 and "/trim leaves out" in err and "no earlier messages" in err
    assert [texts(one)[1::2] for one in asked[-2:]] == [messages, messages[3:]] and texts(asked[-1])[0] == "S"
    assert f'your messages 1 to 3 of 4, from "{messages[0]}" to "{messages[2]}"' in err
    chat, _ = saved_chat.load(tmp_path / "all.json")
    assert [one.message for one in chat.exchanges] == messages and chat.left_out == 3


def test_a_loaded_conversation_goes_on_as_the_saved_one_does(cli, seeing, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(60, 50).save("a.png")
    chat = "chat", "-m", seeing.folder(GEMMA3), "--max-tokens", 2, "--seed", 0
    cli(*chat, given="/system 简洁\n/image a.png\none\n/save my chat\ntwo\n/save\nthree\n")
    Path("a.png").unlink()
    cli(*chat, given="/load my chat\nthree\n")
    assert asked[-1] == asked[-2] and len(asked[-1]) == 6
    assert stat.S_IMODE(Path("my chat.json").stat().st_mode) == 0o600


def test_save_overwrites_only_the_conversations_own_file(cli, talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("package.json").write_text("{}")
    lines = "/save\none\n/save package\n/save no/folder\n/save a\n/clear\n/save a\n/load package\n/load b\n"
    assert cli("chat", "-m", talker, given=lines, status=1).err.count("Error") == 6
    assert Path("package.json").read_text() == "{}" and len(saved_chat.load(Path("a.json"))[0].exchanges) == 1


def test_version_1_of_a_saved_conversation_opens(tmp_path):
    chat, model = saved_chat.load(FIXTURE)
    exchanges = [Exchange("What is this?", "A **dot**.", (b"\x89PNG",)), Exchange("谢谢\n再见", "再见。")]
    assert (chat, model) == (Chat("Be brief.", exchanges, 1), "google/gemma-3-4b-it")
    saved_chat.save(tmp_path / "again.json", chat, model)
    assert saved_chat.load(tmp_path / "again.json") == (chat, model)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"version": "1"},
        {"format": "other"},
        {"system": None},
        {"left_out": 3},
        {"exchanges": [{"user": ["a"], "assistant": "", "images": []}]},
        {"exchanges": [{"user": "", "assistant": "", "images": ["/a photo.png"]}]},
    ],
)
def test_a_damaged_or_later_file_is_refused(change, tmp_path):
    (file := tmp_path / "chat.json").write_text(json.dumps(json.loads(FIXTURE.read_bytes()) | change))
    with pytest.raises(GemletError, match="later gemlet" if change == {"version": 2} else "damaged"):
        saved_chat.load(file)


@contextmanager
def terminal(model, *options: str):
    """The chat must then end at Ctrl-D, with success."""
    arguments = ["-m", "gemlet", "chat", "-m", str(model), "--threads", "1", *options]
    settings = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "LC_ALL": "C.UTF-8"}
    with pexpect.spawn(sys.executable, arguments, env=settings, encoding="utf-8", timeout=60) as child:
        child.expect_exact(">>>")
        yield child
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0


def say(child, keys: str, answer: str) -> None:
    child.send(keys)
    child.expect_exact(answer)
    child.expect_exact(">>>")


def test_ctrl_c_stops_only_the_reply_and_lines_are_edited_and_remembered(talker, gemlet_home):
    with terminal(talker) as child:
        child.send("Go on@\r")
        child.expect_exact("again again")
        say(child, "\x03", "Stopped.")
        say(child, "dropped\x03", "Ctrl-D or /exit")
        say(child, "Hi@\x7f\r", GREETING)
        say(child, "Hi!\r", "\\x1b[2J")
    history = gemlet_home / "chat-history"
    kept = history.read_text()
    assert [line for line in kept.splitlines() if line.startswith("+")] == ["+Go on@", "+Hi", "+Hi!"]
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    with terminal(talker) as child:
        child.send("\x1b[A")
        child.expect_exact("Hi!")
        say(child, "\r", "\\x1b[2J")
    with terminal(talker, "--no-history") as child:
        say(child, "secret\r", GREETING)
        child.send('"""one!\r')
        child.expect_exact("...")
        say(child, 'two"""\r', GREETING)
    assert "secret" not in history.read_text()
