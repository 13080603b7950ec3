"""Under a budget for pages, replies give way to older ones and are computed again, with the same bits."""

from dataclasses import replace

import numpy as np
import pytest

from gemlet.engine import Prompt, Sampling, admission
from gemlet.engine.drafts import SmallerModel
from tests.engine.rig import PLENTY, SCORED, Rig, tokens
from tests.engine.test_drafts import Oracle
from tests.tiny import VOCAB

SAMPLED = replace(SCORED, temperature=1, seed=3, repetition_penalty=1.3, frequency_penalty=0.2)


@pytest.fixture
def no_reserve(monkeypatch):
    """Then a short reply is enough to outgrow its room."""
    monkeypatch.setattr(admission, "RESERVED_TOKENS", 16)


def pages(rig, count):
    """The bytes of so many pages of each kind."""
    return count * sum(rig.backend.page_bytes)


def watch_peak(rig):
    """The list gets the bytes of pages outside the store at each step."""
    held, forward, engine = [], rig.backend.forward, rig.engine

    def watched(batch):
        held.append(sum(engine.pages.live_bytes) - (engine.store.page_bytes if engine.store else 0))
        return forward(batch)

    rig.backend.forward = watched
    return held


def interrupt_often(rig, prompt, max_tokens, sampling, gaps=(1, 2, 5, 9)):
    """The reply gives way to an older request again and again: inside its prompt, its reply, and its recomputation."""
    older, run = rig.start(tokens(3, 9), None, Sampling()), rig.start(prompt, max_tokens, sampling)
    while not run.job.finish_reason:
        rig.engine.page_budget = None
        rig.take_steps(gaps[run.job.stats.preemptions % len(gaps)])
        rig.engine.page_budget = 0
        rig.take_steps(1)
        assert run.job.sequence.computed == 0 and not older.job.finish_reason
    rig.finish(run)
    return run


@pytest.mark.parametrize("store", [{}, {"memory": PLENTY}, {"memory": 0, "disk": PLENTY}], ids=str)
@pytest.mark.parametrize(("layout", "kv_type"), [("gemma3", "f16"), ("gemma4-e", "q8"), ("gemma1", "f16")])
def test_preempted_equals_alone(tiny, layout, kv_type, store):
    path, prompt = tiny.half(layout), tokens(520)
    sampling = SAMPLED if store else SCORED
    rig = Rig(path, kv_type=kv_type, step_rows=150, **store)
    run = interrupt_often(rig, prompt, 24, sampling)
    assert run.tokens == Rig(path, kv_type=kv_type).run(prompt, 24, sampling).tokens
    stats = run.job.stats
    assert stats.preemptions >= 4 and (stats.prompt_tokens, stats.cached_tokens) == (520, 0)
    if store:  # little is computed twice
        assert rig.rows < 2 * 520


@pytest.mark.parametrize("drafter", ["oracle", "model"])
def test_drafts_change_nothing(tiny, drafter):
    path, prompt = tiny.folder("gemma3"), tokens(40)
    plain = Rig(path).run(prompt, 80, SAMPLED)
    model = Oracle(prompt + plain.ids, 5) if drafter == "oracle" else SmallerModel(Rig(path).backend, VOCAB)
    run = interrupt_often(Rig(path, drafting=True, draft_model=model), prompt, 80, SAMPLED)
    assert run.tokens == plain.tokens
    assert run.job.stats.preemptions >= 4 and (run.job.stats.accepted_tokens or drafter == "model")


def test_the_drafts_of_an_interrupted_step_are_not_taken_for_the_reply(tiny):
    path, prompt = tiny.folder("gemma3"), tokens(40)
    plain = Rig(path).run(prompt, 40, SAMPLED)
    rig = Rig(path, drafting=True, draft_model=Oracle(prompt + plain.ids, 3))
    older, run, forward = rig.start([1], 30), rig.start(prompt, 40, SAMPLED), rig.backend.forward

    def interrupted(batch):
        if run.tokens and run.job.sequence.length > len(prompt) + len(run.tokens):
            raise KeyboardInterrupt
        return forward(batch)

    rig.backend.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        rig.finish(run)
    rig.backend.forward, rig.engine.page_budget = forward, 0
    rig.finish(older, run)
    assert (run.tokens, run.job.stats.preemptions) == (plain.tokens, 1)


@pytest.mark.parametrize("store", [{}, {"memory": 200_000}], ids=str)
def test_the_budget_holds_and_nothing_starves_or_thrashes(tiny, no_reserve, store):
    path, random = tiny.half("gemma4-dense"), np.random.default_rng(0)
    cases = [(tokens(random.integers(1, 150), seed), int(random.integers(60, 260)), SAMPLED) for seed in range(8)]
    free, rig = Rig(path), Rig(path, step_rows=64, **store)
    expected = [free.start(*case) for case in cases]
    free.finish(*expected)

    rig.engine.page_budget = budget = pages(rig, 12)
    held, runs = watch_peak(rig), []
    for case in cases:
        runs.append(rig.start(*case))
        rig.take_steps(10)
    rig.finish(*runs)
    assert [run.tokens for run in runs] == [run.tokens for run in expected]
    assert budget * 0.7 < max(held) <= budget
    preemptions = [run.job.stats.preemptions for run in runs]
    # A job comes back only when an older one has ended.
    assert sum(preemptions) >= 2 and all(count <= older for older, count in enumerate(preemptions))
    assert rig.rows < 1.5 * free.rows


def test_replies_that_are_reserved_in_full_are_never_preempted(tiny):
    rig = Rig(tiny.folder("gemma1"))
    rig.engine.page_budget = pages(rig, 9)
    runs = [rig.start(tokens(10, seed), 150) for seed in range(5)]
    rig.finish(*runs)
    assert [run.job.stats.preemptions for run in runs] == [0] * 5
    assert max(survivors[-1] for _, survivors in rig.steps) == 3  # of three pages each


def test_small_requests_do_not_keep_a_large_one_waiting(tiny):
    rig = Rig(tiny.folder("gemma1"))
    rig.engine.page_budget = pages(rig, 8)
    rig.start(tokens(5), 10)
    large = rig.start(tokens(500), 2)
    for seed in range(8):
        rig.start(tokens(5, seed), 10)
        rig.take_steps(2)
    assert len(large.tokens) == 2


def test_snapshots_that_wait_for_the_disk_are_written_early_to_keep_the_budget(tiny):
    rig = Rig(tiny.folder("gemma3"), memory=0, disk=PLENTY, step_rows=64)
    run, held = rig.start(Prompt(tokens(1200), [300, 600, 900]), 2), watch_peak(rig)
    rig.engine.page_budget = run.job.page_bytes(2, 64)
    rig.finish(run)
    assert max(held) <= rig.engine.page_budget


def test_a_prompt_that_is_still_arriving_gives_up_its_pages_until_it_is_whole(tiny):
    path = tiny.folder("gemma3")
    rig, prompts = Rig(path, page_budget=0), [tokens(200, seed) for seed in range(2)]
    runs = [rig.start(Prompt(prompt[:100], complete=False)) for prompt in prompts]
    rig.take_steps(50)
    assert rig.rows == 2 * 99  # the two do not take the pages from each other for ever
    rig.run(tokens(5))
    assert rig.engine.pages.live_bytes == [0, 0]
    for run, prompt in zip(runs, prompts, strict=True):
        rig.engine.update(run.job, Prompt(prompt))
    rig.finish(*runs)
    assert [run.tokens for run in runs] == [Rig(path).run(prompt).tokens for prompt in prompts]


def test_a_preempted_reply_can_be_cancelled(tiny):
    rig = Rig(tiny.folder("gemma3"), memory=PLENTY)
    older, run = rig.start([1], 20), rig.start([2], 20)
    rig.take_steps(5)
    rig.engine.page_budget = 0
    rig.take_steps(1)
    rig.engine.cancel(run.job)
    rig.finish(run)
    assert (run.job.finish_reason, len(run.tokens), older.job.finish_reason) == ("cancelled", 5, None)
