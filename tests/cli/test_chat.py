"""`gemlet chat`: its conversation through a pipe, and its keys on a terminal."""

import os
import stat
import sys
from contextlib import contextmanager
from itertools import chain

import pexpect

from gemlet.cli.chat import Conversation
from gemlet.cli.options import Loading
from tests.cli.scripted import CONCLUSION, GREETING, THOUGHT
from tests.media.models import GEMMA3, picture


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
    assert "secret" not in history.read_text()
