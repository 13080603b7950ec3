"""`gemlet bench`."""

import re
from collections import namedtuple
from itertools import chain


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
