"""Text and notices on a terminal."""

import os

from gemlet.cli.terminal import explained_if_slow, unwrapped


def test_a_wait_is_explained_on_a_terminal_only_if_it_is_long(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "w") as stream:  # noqa: PTH123
        monkeypatch.setattr("sys.stderr", stream)
        with explained_if_slow("quick", 600):
            pass
        with explained_if_slow("slow", 0):
            assert screen.readline() == b"slow\r\n"


def test_a_wrapped_line_is_joined_with_a_space_only_where_the_script_has_them():
    assert unwrapped("年满十\n八周岁，\n起算 two\nwords\n\n한국어\n문장") == "年满十八周岁，起算 two words 한국어 문장"
