"""Cached equals cold, and the store's memory is bounded and accounted for."""

import gc
import random

import pytest

from gemlet.engine import Prompt, Scope, snapshot_policy
from tests.engine.rig import PLENTY, Rig, tokens

LAYOUTS = ["gemma3", "gemma4-e", "mistral"]  # the last has only local layers


def test_a_second_question_computes_only_itself(tiny):
    path, document = tiny.folder("gemma3"), tokens(200)
    rig = Rig(path, memory=PLENTY)
    rig.run(document + tokens(10, 1), 40)
    before, second = rig.rows, rig.run(document + tokens(10, 2), 1)
    assert (second.job.stats.cached_tokens, rig.rows - before) == (200, 10)
    assert second.tokens == Rig(path).run(document + tokens(10, 2), 1).tokens


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cached_equals_cold_wherever_two_prompts_part(tiny, layout, kv_type):
    path, first = tiny.half(layout), tokens(400)
    cold = Rig(path, kv_type=kv_type)
    assert cold.stored_kv == kv_type
    for split in [1, 15, 16, 17, 50, 63, 64, 65, 79, 80, 81, 127, 128, 129, *range(142, 147), 191, 192, 193, 399, 400]:
        rig, second = Rig(path, memory=PLENTY, kv_type=kv_type), first[:split] + tokens(20, split)
        expected = rig.run(first).tokens
        reply = rig.run(second)
        assert reply.tokens == cold.run(second).tokens
        assert reply.job.stats.cached_tokens >= split or split < len(first) - snapshot_policy.REWIND
        assert rig.run(first).tokens == expected  # the second has not written into its pages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prefix_of_an_earlier_prompt_equals_cold(tiny, layout):
    """Its last rows need keys that the longer prompt may have skipped."""
    path, whole = tiny.folder(layout), tokens(700)
    cold, rig = Rig(path), Rig(path, memory=PLENTY)
    rig.run(whole)
    for length in [*range(700, 380, -13), 200, 64]:
        assert rig.run(whole[:length]).tokens == cold.run(whole[:length]).tokens


def test_a_boundary_is_a_resume_point_however_long_the_question(tiny):
    path, document = tiny.folder("gemma3"), tokens(500)
    rig, second = Rig(path, memory=PLENTY), document + tokens(5, 2)
    rig.run(Prompt(document + tokens(900, 1), [500]))
    reply = rig.run(second)
    assert (reply.job.stats.cached_tokens, reply.tokens) == (500, Rig(path).run(second).tokens)


def test_where_two_prompts_parted_becomes_a_resume_point(tiny):
    rig, document = Rig(tiny.folder("gemma3"), memory=PLENTY), tokens(500)
    cached = [rig.run(document + tokens(900, seed)).job.stats.cached_tokens for seed in (1, 2, 3)]
    assert cached == [0, 0, 500]


def test_an_edit_in_the_middle_resumes_from_an_interval(tiny, monkeypatch):
    monkeypatch.setattr(snapshot_policy, "INTERVAL", 256)
    path, document = tiny.folder("gemma3"), tokens(2000)
    rig, edited = Rig(path, memory=PLENTY, step_rows=64), document[:1100] + tokens(900, 1)
    rig.run(document)
    reply = rig.run(edited)
    assert reply.job.stats.cached_tokens >= 1024
    assert reply.tokens == Rig(path).run(edited).tokens


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_interrupted_read_resumes(tiny, layout):
    path, prompt = tiny.folder(layout), tokens(1000)
    rig = Rig(path, memory=PLENTY, step_rows=100)
    first = rig.start(prompt)
    rig.take_steps(6)
    rig.engine.cancel(first.job)
    again = rig.run(prompt)
    assert (first.job.finish_reason, again.job.stats.cached_tokens) == ("cancelled", 600)
    assert again.tokens == Rig(path).run(prompt).tokens


def test_a_reply_is_not_computed_again_in_the_next_turn(tiny):
    rig, prompt = Rig(tiny.folder("gemma3"), memory=PLENTY), tokens(50)
    reply = rig.run(prompt, 400)
    assert rig.run(prompt + reply.ids + [7, 8]).job.stats.cached_tokens == 449


def test_scopes_share_nothing(tiny):
    rig, prompt = Rig(tiny.folder("gemma3"), memory=PLENTY, disk=PLENTY), tokens(600)
    assert [rig.run(prompt, scope=Scope(scope)).job.stats.cached_tokens for scope in "aba"] == [0, 0, 599]


def test_the_budget_holds_and_the_least_recently_used_go(tiny):
    budget = 8 << 20
    rig, favourite = Rig(tiny.folder("gemma3"), memory=budget), tokens(200, 1000)
    rig.run(favourite, 1)
    for seed in range(100):
        rig.run(tokens(200, seed), 1)
        assert sum(rig.engine.pages.live_bytes) <= rig.engine.store.bytes <= budget
        if seed % 10 == 0:
            assert rig.run(favourite, 1).job.stats.cached_tokens == 199
    assert [rig.run(tokens(200, seed), 1).job.stats.cached_tokens for seed in (99, 0)] == [199, 0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_history_gives_cold_replies_and_leaks_no_page(tiny, monkeypatch, layout, seed):
    """A random walk of new prompts, branches, guesses about prompts, steps and cancellations."""
    monkeypatch.setattr(snapshot_policy, "INTERVAL", 192)
    choose, path, budget = random.Random(seed), tiny.folder(layout), 3 << 20
    rig = Rig(path, memory=budget, disk=8 << 20 if seed % 2 else None, step_rows=90, drafting=True)
    prompts, runs, guessed = [tokens(600, seed)], [], []

    def branch():
        stem = choose.choice(prompts)
        cut = choose.choice([len(stem), choose.randint(0, len(stem)), max(0, len(stem) - choose.randint(0, 80))])
        prompts.append(stem[: min(cut, 900)] + tokens(choose.choice([1, 5, 70, 300]), choose.getrandbits(32)))
        return prompts[-1]

    def complete(run):
        prompt = branch()
        rig.engine.update(run.job, Prompt(prompt, [choose.randrange(len(prompt))]))
        runs.append((prompt, run))

    gc.disable()  # pages must die with their last holder, and not with a collection
    try:
        for _ in range(90):
            match choose.choice(["ask", "guess", "complete", "step", "step", "step", "cancel"]):
                case "ask":
                    complete(rig.start(None, 6))
                case "guess":
                    guessed.append(rig.start(Prompt(branch(), complete=False), 6))
                case "complete" if guessed:
                    complete(guessed.pop(0))
                case "step":
                    rig.take_steps(choose.randint(1, 8))
                case "cancel" if runs:
                    rig.engine.cancel(choose.choice(runs[-3:])[1].job)
            assert rig.engine.store.bytes <= budget
        for run in guessed:
            complete(run)
        rig.finish(*(run for _, run in runs))
        store = rig.engine.store
        assert sum(rig.engine.pages.live_bytes) == store.bytes - sum(
            snapshot.tokens.nbytes for snapshot in store._snapshots
        )
        store.forget(list(store._snapshots))
        assert (store.bytes, rig.engine.pages.live_bytes) == (0, [0, 0])
    finally:
        gc.enable()
    cold = Rig(path)
    for prompt, run in runs:
        assert len(run.tokens) == 6 or run.job.finish_reason == "cancelled"
        assert run.tokens == cold.run(prompt, len(run.tokens)).tokens
    assert any(run.job.stats.cached_tokens for _, run in runs)
