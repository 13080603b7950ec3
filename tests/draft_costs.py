"""Costs for drafts that do not depend on real time."""

from dataclasses import dataclass

from gemlet.engine.draft_costs import Clock


@dataclass
class SimulatedClock(Clock):
    """A step of one row takes a second, and all else as long as is given here."""

    row: float = 0.05
    search: float = 0.001
    guess: float = 0.05
    read: float = 0.0005
    total: float = 0.0

    def since(self, start, work, count):
        seconds = 1 + self.row * (count - 1) if work == "step" else getattr(self, work) * count
        self.total += seconds
        return seconds


class KnownGuesses:
    """A draft model that needs no candidates. A subclass gives `guesses`."""

    def catch_up(self, sequence, most):
        return 0


def surely_the_best(sampler, found, drafts):
    """In place of `Sampler.predict`: a random model is sure of nothing, so its runs of drafts would end at once."""
    return int(found.ids[0]), 1.0
