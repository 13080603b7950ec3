"""A progress bar for long work, such as reading a prompt or embedding documents. Quick work shows nothing."""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import TextIO

_LABELS = {
    "calibration": "Calibrating this model's judgement of evidence, once",
    "check": "Comparing with the source",
    "embedding": "Embedding",
    "eval": "Evaluating",
    "evidence": "Weighing the evidence",
    "grid": "Looking for a quantisation grid",
    "image": "Reading the image",
    "prompt": "Reading",
    "scan": "Scanning",
    "shortlist": "Building the shortlisted head",
    "teacher": "Running the teacher",
    "train": "Training",
    "verify": "Checking citations",
    "write": "Writing",
}
_UNITS = {"embedding": "passages", "prompt": "tokens", "scan": "clauses"}
_BAR = 20  # characters
_RECENT = 20.0  # seconds over which speed is taken, since reading slows as the context grows


class Progress:
    """An `on_progress` callback. On a terminal it redraws one line; elsewhere it adds a line now and then."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._live = stream.isatty()
        self._delay = 0.7 if self._live else 3.0
        self._due = clock() + self._delay
        self._task: tuple[str, int | None] = ("", None)
        self._samples: deque[tuple[float, int]] = deque()
        self._drawn = 0  # characters on the terminal's current line

    def __call__(self, stage: str, done: int, total: int | None, detail: str = "") -> None:
        now, samples = self._clock(), self._samples
        # Speed counts from a task's first report, which may include thousands of stored tokens.
        if (stage, total) != self._task or done < samples[-1][1]:
            if samples and not self._drawn:  # a series of quick tasks would make the bar flicker
                self._due = max(self._due, now + self._delay)
            self._task = stage, total
            samples.clear()
        samples.append((now, done))
        while len(samples) > 2 and now - samples[1][0] > _RECENT:
            samples.popleft()
        if total is not None and done >= total:
            self.clear()
        elif now >= self._due:
            self._due = now + (0.1 if self._live else 10.0)
            self._draw(self._line(stage, done, total, detail))

    def clear(self) -> None:
        if self._drawn:
            self._write(f"\r{' ' * self._drawn}\r")
            self._drawn = 0

    def _line(self, stage: str, done: int, total: int | None, detail: str) -> str:
        label = _LABELS[stage]
        if total is None:
            return f"{label}: {done:,} tokens so far"
        filled = _BAR * done // total
        parts = [f"{label} [{'#' * filled:-<{_BAR}}] {100 * done // total}%"]
        if detail or stage in _UNITS:
            parts.append(detail or f"{done:,} of {total:,} {_UNITS[stage]}")
        (then, before), (now, _) = self._samples[0], self._samples[-1]
        if done > before:
            minutes, seconds = divmod(round((total - done) * (now - then) / (done - before)), 60)
            parts.append(f"{minutes}:{seconds:02} left")
        return ", ".join(parts)

    def _draw(self, line: str) -> None:
        if not self._live:
            self._write(line + "\n")
            return
        # A line that wrapped could not be drawn over.
        line = line.ljust(self._drawn)[: (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1]
        self._drawn = len(line)
        self._write("\r" + line)

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
