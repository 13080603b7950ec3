"""What drafts cost on this machine, measured while replies run, and the budget that bounds what they may lose.

The unit of cost is the time that one token takes without drafts, so a machine that slows down changes no estimate.
"""

import math
import time
from collections import deque
from typing import Literal

import numpy as np

MOST_DRAFTED = 7  # with the newest token that makes 8 rows, the most that the kernels multiply straight from storage

# Drafts may lose this share of the time of plain decoding, besides the credit that a reply opens with. That credit is
# left over from earlier replies, for all but an engine's first.
_SHARE = 0.015
_OPENING_CREDIT = 2.0

# One search for a copy, one guess of a draft model, and one token that it reads to catch up.
Work = Literal["search", "guess", "read"]
_ASSUMED: dict[Work, float] = {"search": 0.002, "guess": 0.1, "read": 0.01}
_ASSUMED_ROW = 0.08
_OUTLIER = 4  # a time counts for at most this many estimates: the rest is a cold start, or another process

# Of the logarithm of a step's time, for 0 to MOST_DRAFTED drafts. Rows may all be dearer than assumed, the first may be
# (on a GPU it ends running ahead), and so may any one (a kernel takes rows in groups).
_COUNTS = np.arange(MOST_DRAFTED + 1)
_COVARIANCE = (
    0.3**2 * np.outer(np.log1p(_COUNTS), np.log1p(_COUNTS))
    + 0.1**2 * np.outer(_COUNTS > 0, _COUNTS > 0)
    + 0.04**2 * np.minimum.outer(_COUNTS, _COUNTS)
)
_NOISE = 0.1**2  # the variance of the difference between two steps that are alike
_DRIFT = 0.002  # the share of the covariance that each step adds, so that no estimate is final


class Clock:
    """A test replaces `since` with a model of costs, which is why it is told what was done."""

    def now(self) -> float:
        return time.perf_counter()

    def since(self, start: float, work: Work | Literal["step"], count: int) -> float:
        return self.now() - start


class Estimate:
    """The median of the last few measurements."""

    def __init__(self, assumed: float) -> None:
        self.value = assumed
        self._samples: deque[float] = deque(maxlen=5)

    def add(self, cost: float) -> float:
        """Returns what to charge for it."""
        self._samples.append(min(max(cost, 1e-6), _OUTLIER * self.value))
        self.value = sorted(self._samples)[(len(self._samples) - 1) // 2]
        return min(cost, _OUTLIER * self.value)


class Costs:
    """For one number of replies, and contexts of about one length.

    A step's time drifts with the context and the machine's load, so each is compared only with the step before it. A
    Kalman filter takes these ratios, and lets what is seen of one number of rows correct its neighbours too.
    """

    def __init__(self, replies: int) -> None:
        self.work = {work: Estimate(cost) for work, cost in _ASSUMED.items()}
        self.token_seconds = 0.0  # without drafts; 0 until a step has been timed
        self._replies = replies
        self._logs, self._covariance = np.log1p(_ASSUMED_ROW * _COUNTS), _COVARIANCE.copy()
        self.rows = self._row_costs()  # what so many drafts add to a step
        self._previous: tuple[int, float] | None = None
        self._compared = self._since_compared = self._since_plain = 0

    @property
    def most_drafts(self) -> int:
        """Few until their cost is known, and now and then none, since all costs are relative to a plain step."""
        if self._since_plain >= min(1 + 3 * self._compared, 128):
            return 0
        return min(2 + self._compared, MOST_DRAFTED)

    def add_step(self, drafts: int, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        if self._previous and self._previous[0] != drafts:
            self._compare(drafts, self._previous[0], math.log(seconds / self._previous[1]))
        self._previous = drafts, seconds
        self._since_compared += 1
        self._since_plain = self._since_plain + 1 if drafts else 0
        token = seconds / (self._replies + self.rows[drafts])
        # It falls at once and rises slowly, since a delay only ever adds time.
        self.token_seconds = min(token, 1.1 * self.token_seconds or token)

    def _compare(self, drafts: int, other: int, log_ratio: float) -> None:
        self._covariance += min(_DRIFT * self._since_compared, 0.5) * _COVARIANCE
        self._compared, self._since_compared = self._compared + 1, 0
        shared = self._covariance[drafts] - self._covariance[other]
        variance = float(shared[drafts] - shared[other]) + _NOISE
        limit = 3 * math.sqrt(variance)
        surprise = min(max(log_ratio - float(self._logs[drafts] - self._logs[other]), -limit), limit)
        self._logs += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)
        self.rows = self._row_costs()

    def _row_costs(self) -> list[float]:
        """No row is taken to be free."""
        least = 0.005 * _COUNTS
        costs: list[float] = (np.maximum.accumulate(self._replies * np.expm1(self._logs) - least) + least).tolist()
        return costs


class DraftBudget:
    """An engine's account of its drafts. Each token adds a little, as does all the time that accepted drafts save.

    Everything that is done for drafts is taken from it, and nothing is begun while it is empty.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.credit = _OPENING_CREDIT
        self.costs = Costs(1)  # of the step in hand
        self.drafts = 0  # in that step so far
        self._tables: dict[tuple[int, int], Costs] = {}
        self._unpaid: list[tuple[Work, int, float]] = []
        self._replies, self._started = 0, 0.0

    def open_reply(self) -> None:
        """What earlier replies gained is not for this one to lose."""
        self.credit = min(self.credit, _OPENING_CREDIT)

    def begin_step(self, replies: int, positions: int) -> None:
        """`positions` are those of all its replies together."""
        key = replies, (positions // 1024).bit_length() // 2  # under 2K, 8K, 32K and so on
        if key not in self._tables:
            self._tables[key] = Costs(replies)
        self.costs, self.drafts = self._tables[key], 0
        self._replies, self._started = replies, self.clock.now()

    def spend(self, start: float, work: Work, count: int = 1) -> None:
        """For work that began at `start` and has just ended. It does not count as part of the step."""
        seconds = self.clock.since(start, work, count)
        self._unpaid.append((work, count, seconds))
        self._started += seconds

    def end_step(self, rows: int) -> None:
        """Pay for the step. One that was not begun here had no drafts."""
        costs, replies = self.costs, self._replies
        if not replies:
            self.drafts = 0
            return
        if rows == replies + self.drafts:  # and none of a prompt, or forced
            costs.add_step(self.drafts, self.clock.since(self._started, "step", rows))
        self.credit += _SHARE * replies - costs.rows[self.drafts]
        for work, count, seconds in self._unpaid:
            estimate = costs.work[work]
            each = estimate.add(seconds / count / costs.token_seconds) if costs.token_seconds else estimate.value
            self.credit -= count * each
        self._unpaid.clear()
        self.drafts = self._replies = 0

    def earn(self, accepted: int) -> None:
        self.credit += (1 + _SHARE) * accepted
