"""The progress bar."""

import io
import os
from itertools import count

from gemlet.cli.progress import Progress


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
