"""`gemlet cache`, `gemlet bench` and the progress bar."""

import io
import os
import re
from collections import namedtuple
from itertools import chain, count

import pytest

from gemlet.cli.progress import Progress
from gemlet.cli.terminal import explained_if_slow, unwrapped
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


def test_bench_divides_the_work_that_it_did_by_the_time(cli, talker, steps, monkeypatch):
    """With a clock that ticks once a step."""
    monkeypatch.setattr("gemlet.cli.bench.time", namedtuple("Clock", "perf_counter")(lambda: len(steps)))
    options = ("--prompt", 300, "--tokens", 5, "--depth", 40, "--streams", 3, "--repeats", 2)
    rows = cli.json("bench", talker, *options)["results"]
    assert [(row["work"], row["tokens"], row["depth"], row["streams"], row["runs"]) for row in rows] == [
        ("prompt", 300, 0, 1, [150, 150]),
        ("prompt", 40, 0, 3, [120, 120]),
        ("decode", 5, 40, 3, [3, 3]),
    ]
    assert list(chain(*steps)).count(299) == 2
    assert re.search(r"decode +5 +40 +3 +3\.0", cli("bench", "-m", talker, *options).out)


def test_bench_refuses_what_it_cannot_measure(cli, talker):
    assert "200,001 tokens" in cli.error("bench", talker, "--prompt", 200_000)
    assert "nothing to measure" in cli.error("bench", talker, "--prompt", 0, "--tokens", 0, status=2)
    assert "once" in cli.error("bench", talker, "-m", talker)


def test_progress_is_silent_at_first_and_does_not_count_stored_tokens_as_speed():
    log = io.StringIO()
    progress = Progress(log, count().__next__)
    for done in range(5000, 6400, 100):
        progress("prompt", done, 20_000)
    assert log.getvalue().splitlines() == [
        "Reading [#####---------------] 26%, 5,200 of 20,000 tokens, 2:28 left",
        "Reading [######--------------] 31%, 6,200 of 20,000 tokens, 2:18 left",
    ]


def test_progress_is_silent_through_a_series_of_quick_tasks():
    log = io.StringIO()
    progress = Progress(log, count().__next__)
    for total in range(300, 310):
        progress("prompt", 192, total)
        progress("prompt", total, total)
    assert log.getvalue() == ""


def test_a_wait_is_explained_on_a_terminal_only_if_it_is_long(monkeypatch):
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "w") as stream:  # noqa: PTH123
        monkeypatch.setattr("sys.stderr", stream)
        with explained_if_slow("quick", 600):
            pass
        with explained_if_slow("slow", 0):
            assert screen.readline() == b"slow\r\n"


def test_a_wrapped_line_is_joined_with_a_space_only_where_the_script_has_them():
    assert unwrapped("年满十\n八周岁，\n起算 two\nwords\n\n한국어\n문장") == "年满十八周岁，起算 two words 한국어 문장"


def test_progress_on_a_terminal_redraws_one_line_and_erases_it():
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "w") as stream:  # noqa: PTH123
        progress = Progress(stream, count().__next__)
        progress("prompt", 1500, None)
        progress("image", 1, 4)
        progress("image", 4, 4)
        stream.write("end\n")
        shown = screen.read(4096)
        while b"end" not in shown:
            shown += screen.read(4096)
    image = "Reading the image [#####---------------] 25%"
    assert shown.decode() == f"\rReading: 1,500 tokens so far\r{image}\r{' ' * len(image)}\rend\r\n"
