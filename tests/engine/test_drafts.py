"""Drafts change the number of steps and nothing else."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gemlet.engine import Sampling, Scope
from gemlet.engine.cache.pages import Pages
from gemlet.engine.draft_costs import MOST_DRAFTED
from gemlet.engine.drafts import SmallerModel
from gemlet.engine.sequence import Sequence
from tests.draft_costs import KnownGuesses, SimulatedClock
from tests.engine.rig import SCORED, Rig, tokens
from tests.tiny import VOCAB


class Oracle(KnownGuesses):
    """Knows the reply, and is wrong at every so many positions."""

    def __init__(self, whole, period):
        self.whole = [(token + (at % period == 0)) % VOCAB for at, token in enumerate(whole)]

    def guesses(self, sequence, hidden, pick):
        return iter(self.whole[sequence.length :])


@pytest.mark.parametrize(
    "sampling",
    [
        SCORED,
        replace(SCORED, temperature=1, seed=3),
        Sampling(temperature=1, top_k=20, seed=4, repetition_penalty=1.5, frequency_penalty=0.5),
    ],
)
@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e"])
def test_right_and_wrong_drafts_leave_the_reply_unchanged(tiny, layout, sampling):
    path, prompt = tiny.folder(layout), tokens(50)
    plain = Rig(path).run(prompt, 150, sampling)
    for period, most_steps in [(1, 150), (5, 100), (1000, 50)]:
        rig = Rig(path, drafting=True, draft_model=Oracle(prompt + plain.ids, period))
        assert rig.run(prompt, 150, sampling).tokens == plain.tokens
        assert len(rig.steps) <= most_steps


def test_a_stop_token_among_the_drafts_ends_the_reply(tiny):
    path, prompt, sampling = tiny.folder("gemma3"), tokens(50), Sampling(temperature=3, seed=1)
    plain = Rig(path).run(prompt, 30, sampling).ids
    for stop in plain[5:15]:
        rig = Rig(path, drafting=True, draft_model=Oracle(prompt + plain, 1000))
        assert rig.run(prompt, 30, sampling, stop_ids=frozenset([stop])).ids == plain[: plain.index(stop)]


def test_drafts_that_fail_become_rare(tiny):
    path, prompt, sampling = tiny.folder("gemma3"), tokens(50), Sampling(temperature=3, seed=1)
    plain = Rig(path).run(prompt, 300, sampling)
    rig = Rig(path, drafting=True, draft_model=Oracle(prompt + plain.ids, 1), clock=SimulatedClock(row=0.25))
    rig.run(prompt, 300, sampling)
    assert rig.rows - (50 + 299) <= 20


def test_a_smaller_model_drafts_what_it_would_say_itself(tiny):
    path, sampling = tiny.folder("gemma3"), Sampling(temperature=0.05, top_k=4, seed=0, logprobs=1)
    for helper, most_steps in [("gemma3", 70), ("gemma4-e", 100)]:
        rig = Rig(path, drafting=True, draft_model=SmallerModel(Rig(tiny.folder(helper)).backend, VOCAB))
        for prompt in (tokens(200), tokens(200)[:150] + tokens(9, 1), tokens(30, 2)):
            rig.steps.clear()
            assert rig.run(prompt, 100, sampling).tokens == Rig(path).run(prompt, 100, sampling).tokens
            assert len(rig.steps) <= most_steps + 1


def test_a_smaller_model_does_not_reread_prompts_for_replies_that_run_together(tiny):
    path, prompts = tiny.folder("gemma3"), [tokens(300, seed) for seed in (1, 2)]
    helper, sampling = Rig(path), Sampling(temperature=1, top_k=20, seed=0)
    cheap = SimulatedClock(row=0.005, guess=0.005, read=0.0001)
    rig = Rig(path, drafting=True, draft_model=SmallerModel(helper.backend, VOCAB), clock=cheap)
    runs = [rig.start(prompt, 40, sampling) for prompt in prompts]
    rig.finish(*runs)
    assert [run.ids for run in runs] == [Rig(path).run(prompt, 40, sampling).ids for prompt in prompts]
    assert 300 < helper.rows < 1000


def test_a_smaller_model_shares_no_prompt_between_tenants(tiny):
    backend, read = Rig(tiny.folder("gemma3")).backend, []
    model = SmallerModel(backend, VOCAB)
    for tenant in "aab":
        sequence = Sequence(Pages(backend), scope=Scope(tenant))
        sequence.append(tokens(100))
        read.append(model.catch_up(sequence, 1000))
    assert read == [99, 0, 99]


def test_a_drafted_token_keeps_its_probability(tiny):
    """The draft is always the likeliest token, so accepting too readily would show as too many of it."""
    prompt, draws = tokens(5), 600
    logits = tiny.logits("gemma3", prompt)[-1]
    best, second = np.argsort(-logits)[:2].tolist()
    temperature = float(logits[best] - logits[second])  # the first token is `best` about 7 times in 10
    following = tiny.logits("gemma3", [*prompt, best])[-1]
    choices = np.argsort(-following)[:2]
    expected = 1 / (1 + np.exp((following[choices[1]] - following[choices[0]]) / temperature))

    rig = Rig(tiny.folder("gemma3"), drafting=True, draft_model=Oracle([*prompt, best, int(choices[0])], 1000))
    replies = [rig.run(prompt, 3, Sampling(temperature=temperature, top_k=2, seed=seed)).ids for seed in range(draws)]
    drafted = [reply[1] == choices[0] for reply in replies if reply[0] == best]
    assert 0.05 < expected < 0.99
    assert sum(rows == 2 for rows, _ in rig.steps) >= draws
    assert abs(np.mean(drafted) - expected) < 3.3 * np.sqrt(expected * (1 - expected) / len(drafted))


def test_a_long_prompt_costs_a_failing_model_under_three_percent(tiny):
    path, prompt, sampling = tiny.folder("gemma3"), tokens(700), Sampling(temperature=3, top_k=64, seed=1)
    helper, clock = Rig(tiny.folder("gemma4-e")), SimulatedClock(guess=0.1, read=0.01)
    rig = Rig(path, drafting=True, draft_model=SmallerModel(helper.backend, VOCAB), clock=clock)
    assert rig.run(prompt, 200, sampling).ids == Rig(path).run(prompt, 200, sampling).ids
    assert 0 < helper.rows < len(prompt)
    assert 199 < clock.total < 1.03 * 199


def test_a_smaller_model_reads_what_it_may_of_a_prompt_and_the_rest_later(tiny):
    path, prompt = tiny.folder("gemma3"), tokens(300)
    helper = Rig(path)
    model, sequence = SmallerModel(helper.backend, VOCAB), Sequence(Pages(helper.backend))
    sequence.replace(np.array(prompt))

    def check(seen):
        found = []
        next(model.guesses(sequence, None, lambda candidates: found.append(candidates) or 0))
        expected = np.sort(tiny.logits("gemma3", seen)[-1])[::-1]
        np.testing.assert_allclose(found[0].logits, expected[: len(found[0].logits)], atol=1e-3)

    assert model.catch_up(sequence, 10) is None
    assert model.catch_up(sequence, 100) == 99
    check(prompt[:4] + prompt[-96:])
    sequence.append([7, 8])
    assert model.catch_up(sequence, 400) == 0
    check([*prompt[:4], *prompt[-96:], 7, 8])
    assert model.catch_up(sequence, 1000) > 290
    check([*prompt, 7, 8])


def test_a_prompt_longer_than_the_smaller_models_context_gets_drafts(tiny):
    helper = Rig(tiny.folder("gemma3"))
    helper.backend.spec = replace(helper.backend.spec, context=100)
    model, sequence = SmallerModel(helper.backend, VOCAB), Sequence(Pages(helper.backend))
    positions, forward = [], helper.backend.forward
    helper.backend.forward = lambda batch: positions.extend(batch.positions) or forward(batch)
    sequence.replace(np.array(tokens(300)))
    for token in tokens(60, 1):
        assert model.catch_up(sequence, 1000) is not None
        assert len(list(islice(model.guesses(sequence, None, lambda found: 3), MOST_DRAFTED))) == MOST_DRAFTED
        sequence.append([token])
    assert 90 < max(positions) < 100
