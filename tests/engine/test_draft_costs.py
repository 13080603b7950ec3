"""The drafting policy against simulated costs: it gains where it can, and loses under 3% where it cannot."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from gemlet.backends.base import Candidates
from gemlet.engine import Sampling
from gemlet.engine.draft_costs import MOST_DRAFTED, Costs
from gemlet.engine.drafts import Drafter, DraftHistory
from gemlet.engine.sampler import Sampler
from tests.draft_costs import SimulatedClock

PROMPT = 40


class Model:
    """Right where `right(position)` says so. If it is `candid`, it is unsure of just the guesses that are wrong."""

    def __init__(self, text, right, candid=False):
        self.text, self.right, self.candid, self.known = text, right, candid, 0

    def catch_up(self, sequence, most):
        unread = sequence.length - self.known
        if unread > MOST_DRAFTED + 1 and most < min(unread, 32):
            return None
        self.known = sequence.length
        return min(unread, most) if unread > MOST_DRAFTED + 1 else 0

    def guesses(self, sequence, hidden, pick):
        for at in range(sequence.length, len(self.text)):
            right = self.right(at)
            logits = np.zeros(8, np.float32)
            logits[0] = 0.1 if self.candid and not right else 10
            yield pick(Candidates(np.arange(8) + self.text[at] + (not right), logits))


def time_taken(history, text, model=None, prompt=PROMPT):
    """To decode `text` after its prompt, as a share of the time without drafts."""
    budget, drafter = history.budget, Drafter(history, model, Sampler(Sampling(), text[:prompt]))
    start, length = budget.clock.total, prompt
    while length < len(text):
        budget.begin_step(1, length)
        most = min(MOST_DRAFTED, len(text) - length - 1)
        drafts = drafter.propose(SimpleNamespace(tokens=text[:length], length=length), None, most) if most else []
        drafter.send(len(drafts))
        budget.end_step(1 + len(drafts))
        accepted = next((at for at, token in enumerate(drafts) if token != text[length + at]), len(drafts))
        drafter.learn(text[length : length + accepted + 1].tolist())
        length += accepted + 1
    return (budget.clock.total - start) / (len(text) - prompt)


def fresh(length):
    """Text in which nothing can be copied."""
    return 2 * np.arange(length)


def sometimes(share):
    return lambda at: random.Random(at).random() < share


MACHINES = {
    "cheap rows": {},
    "dear rows": {"row": 0.4},
    "no spare arithmetic": {"row": 1.0},
    "dear guesses": {"guess": 0.5},
    "dear reading": {"read": 0.03},
    "dear search": {"search": 0.1},
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("share", [0, 0.1, 0.3, 0.6])
@pytest.mark.parametrize("prompt", [PROMPT, 128_000])
def test_a_model_never_costs_three_percent(machine, share, prompt):
    history, text = DraftHistory(SimulatedClock(**MACHINES[machine])), fresh(prompt + 400)
    for _ in range(2):
        assert time_taken(history, text, Model(text, sometimes(share)), prompt) < 1.03


@pytest.mark.parametrize("machine", MACHINES)
def test_copies_that_mislead_never_cost_three_percent(machine):
    """A phrase keeps coming back, and something else follows it each time."""
    text = np.concatenate([[*range(length), 1000 + at] for at, length in enumerate([1, 2, 3, 2] * 50)])
    text[text < 1000] += np.repeat(np.arange(200) % 3 * 10, [1, 2, 3, 2] * 50)
    assert time_taken(DraftHistory(SimulatedClock(**MACHINES[machine])), text) < 1.03


def test_short_replies_share_one_budget():
    history, text = DraftHistory(SimulatedClock()), fresh(PROMPT + 10)
    assert np.mean([time_taken(history, text, Model(text, sometimes(0))) for _ in range(40)]) < 1.03


def test_what_one_reply_gained_is_not_lost_in_the_next():
    history, text = DraftHistory(SimulatedClock(row=0.1, guess=0.1)), fresh(PROMPT + 200)
    assert time_taken(history, text, Model(text, sometimes(1))) < 0.4
    assert time_taken(history, text, Model(text, sometimes(0))) < 1.03


def test_drafts_come_back_when_the_text_gets_easier():
    text = fresh(PROMPT + 1000)
    assert time_taken(DraftHistory(SimulatedClock()), text, Model(text, lambda at: at > 500)) < 0.7


def test_a_model_that_knows_when_it_is_wrong_saves_more():
    text = fresh(PROMPT + 1000)
    blind, candid = (
        time_taken(DraftHistory(SimulatedClock(guess=0.1)), text, Model(text, sometimes(0.7), candid))
        for candid in (False, True)
    )
    assert candid < 0.9 * blind < 0.9 * 0.65


def test_one_slow_moment_does_not_end_drafting():
    class Interrupted(SimulatedClock):
        def since(self, start, work, count):
            first = work not in seen
            seen.add(work)
            return super().since(start, work, count) + (100 if first else 0)

    seen, text = set(), fresh(PROMPT + 1000)
    assert time_taken(DraftHistory(Interrupted()), text, Model(text, sometimes(1))) < 0.35


@pytest.mark.parametrize(
    "added", [[0.02 * rows for rows in range(8)], [0, 0.5, 0.5, 0.55, 1.2, 1.2, 1.25, 1.3], list(range(8))]
)
def test_the_cost_of_rows_is_learnt_through_noise_and_drift(added):
    costs, generator = Costs(1), random.Random(0)
    for step in range(600):
        drafts, plain = generator.randrange(8), 0.04 * (1 + step / 300)
        delay = 5 if generator.random() < 0.02 else generator.uniform(1, 1.1)
        costs.add_step(drafts, plain * (1 + added[drafts]) * delay)
    np.testing.assert_allclose(np.add(costs.rows, 1), np.add(added, 1), rtol=0.1)
    assert costs.token_seconds == pytest.approx(plain, rel=0.2)


def test_a_prediction_allows_for_penalties_and_temperature():
    found = Candidates(np.array([5, 2, 7], np.int32), np.log(np.array([16, 9, 1], np.float32)))

    def predict(drafts=(), **settings):
        return Sampler(Sampling(**settings), fresh(0)).predict(found, drafts)

    assert predict() == pytest.approx((5, 16 / 26))
    assert predict(temperature=2) == pytest.approx((5, 4 / 8))
    assert predict([5], presence_penalty=np.log(4)) == pytest.approx((2, 9 / 14))
