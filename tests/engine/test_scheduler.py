"""Chunks, batches and threads change no bit, and rows go only as deep as they must."""

from dataclasses import replace

import numpy as np
import pytest

from gemlet import ContextError, GemletError, NumericalError
from gemlet.backends.base import GLOBAL, LOCAL
from gemlet.engine import Prompt, Request, Sampling, scheduler
from tests.engine.rig import PLENTY, SCORED, Rig, tokens
from tests.tiny import LAYOUTS, WINDOW, build


@pytest.fixture(scope="module")
def quantised(tiny):
    """Its activations are rounded to 8 bits, which turns a last-bit difference into a visible one."""
    return tiny.convert(tiny.folder("gemma4-e"), "engine-q8", "MOSTLY_Q8_0")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_greedy_reply_is_what_transformers_would_choose(tiny, layout):
    prompt = tokens(150)
    reply = Rig(tiny.folder(layout), step_rows=40).run(prompt, 20)
    logits = tiny.logits(layout, prompt + reply.ids)[len(prompt) - 1 : -1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    bound = 1e-3 * np.ptp(logits)
    assert np.abs(expected[range(20), reply.ids] - [token.scores.chosen for token in reply.tokens]).max() < bound
    assert (expected.max(axis=1) - expected[range(20), reply.ids]).max() < bound


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("layout", ["quantised", "gemma3", "gemma3n", "gemma4-moe"])
def test_chunked_and_threaded_equal_whole(tiny, quantised, layout, kv_type):
    path, prompt = quantised if layout == "quantised" else tiny.half(layout), tokens(200)
    whole = Rig(path, kv_type=kv_type, step_rows=200)
    assert whole.stored_kv == kv_type
    expected, logits = whole.run(prompt).tokens, whole.engine.logits(prompt)
    for rows, threads in [(1, 1), (7, 2), (63, 3), (64, 1), (65, 5)]:
        rig = Rig(path, kv_type=kv_type, step_rows=rows, threads=threads)
        assert rig.run(prompt).tokens == expected
        np.testing.assert_array_equal(rig.engine.logits(prompt), logits)


@pytest.mark.parametrize("seed", range(3))
def test_batched_equals_alone(quantised, seed):
    random = np.random.default_rng(seed)
    cases = [
        (
            tokens(random.integers(1, 300), index),
            int(random.integers(1, 30)),
            replace(SCORED, temperature=1, seed=index),
        )
        for index in range(12)
    ]
    together, alone, runs = Rig(quantised, threads=2, step_rows=50), Rig(quantised), []
    for case in cases:
        runs.append(together.start(*case))
        together.take_steps(random.integers(4))
    together.finish(*runs)
    assert [run.tokens for run in runs] == [alone.run(*case).tokens for case in cases]
    assert len(together.steps) < len(alone.steps) / 2


def test_replies_go_on_while_a_long_prompt_is_read(tiny):
    rig = Rig(tiny.folder("gemma3"), step_rows=32)
    talking = rig.start(tokens(5), 100)
    rig.take_steps(1)
    reading = rig.start(tokens(1000), 1)
    rig.take_steps(20)
    assert (len(talking.tokens), reading.tokens) == (21, [])


def test_requests_beyond_the_limit_wait_their_turn(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_RUNNING", 3)
    rig = Rig(tiny.folder("gemma3"))
    runs = [rig.start([index]) for index in range(10)]
    rig.finish(*runs)
    assert max(rows for rows, _ in rig.steps) == 3
    assert [len(run.tokens) for run in runs] == [4] * 10


def test_requests_wait_until_their_pages_fit(tiny):
    def run(budget):
        rig, held = Rig(tiny.folder("gemma3"), page_budget=budget), []

        def note(*progress):
            held.append(sum(rig.engine.pages.live_bytes))

        runs = [rig.start(tokens(400, seed), 60, on_progress=note) for seed in range(8)]
        rig.finish(*runs)
        return [run.tokens for run in runs], max(held), len(rig.steps)

    expected, peak, _ = run(None)
    some, alone = run(peak * 3 // 4), run(0)
    assert some[0] == alone[0] == expected
    assert alone[1] < some[1] <= peak * 3 // 4 and some[2] < alone[2]


def test_a_prompt_that_is_still_arriving_blocks_nobody(tiny):
    rig = Rig(tiny.folder("gemma3"), page_budget=0)
    rig.start(Prompt(tokens(100), complete=False))
    assert len(rig.run(tokens(100, 1)).tokens) == 4


def test_shared_kv_layers_and_the_head_see_one_row(tiny):
    rig, prompt, heads = Rig(tiny.folder("gemma4-e")), tokens(512), []
    logits = rig.backend.logits
    rig.backend.logits = lambda hidden: heads.append(len(hidden)) or logits(hidden)
    reply = rig.run(prompt, 1)
    by_layer = np.sum([survivors for _, survivors in rig.steps], axis=0).tolist()
    assert by_layer[3:] == [1] * 4  # layer 3 is the last to write keys, and its output feeds only the shared ones
    assert sum(heads) == 1
    every_row = rig.engine.logits(prompt)[-1]
    assert [token for token, _ in reply.tokens[0].scores.best] == np.argsort(-every_row)[:3].tolist()


def test_rows_out_of_reach_stop_at_the_last_global_layer(tiny):
    rig = Rig(tiny.folder("gemma3"))  # of 8 layers, only the sixth is global
    rig.run(tokens(1000), 1)
    by_layer = np.sum([survivors for _, survivors in rig.steps], axis=0).tolist()
    slack = 64
    assert by_layer == [1000] * 5 + [2 * (WINDOW - 1) + slack + 1, WINDOW - 1 + slack + 1, 1]


def test_local_memory_is_flat_over_128k_tokens_resume_points_included(tiny):
    pattern = ["sliding_attention"] * 5 + ["full_attention"]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "max_position_embeddings": 1 << 17}
    model = build("gemma3", **sizes, num_hidden_layers=10, layer_types=(pattern * 2)[:10], sliding_window=1024)
    rig, sizes = Rig(tiny.save(model, "narrow-128k"), memory=PLENTY, threads=2), {}

    def note(stage, done, total):
        sizes[done] = rig.engine.pages.live_bytes

    rig.run(tokens(1 << 17), 1, on_progress=note)
    early = max(size[LOCAL] for done, size in sizes.items() if done <= 24_000)
    assert max(size[LOCAL] for size in sizes.values()) <= 1.25 * early
    assert sizes[1 << 17][GLOBAL] == (1 << 17) * 2 * 32 * 4


def test_a_prompt_past_the_context_is_refused_with_both_numbers(tiny):
    rig = Rig(tiny.folder("gemma3"), context=256)
    with pytest.raises(ContextError, match=r"300 tokens.* 256"):
        rig.start(tokens(300))
    reply = rig.run(tokens(250), 100)
    assert (len(reply.tokens), reply.job.finish_reason) == (6, "length")


def test_an_empty_prompt_is_refused(tiny):
    with pytest.raises(GemletError, match="empty"):
        Rig(tiny.folder("gemma3")).start([])


@pytest.mark.parametrize("file_type", ["ALL_F32", "MOSTLY_Q8_0"])
def test_nan_fails_its_request_and_leaves_nothing_behind(tiny, file_type):
    model = build("gemma3")
    model.model.layers[2].post_attention_layernorm.weight[5] = float("nan")
    path = tiny.convert(tiny.save(model, f"nan-{file_type}"), f"nan-{file_type}", file_type)
    rig = Rig(path, memory=PLENTY)
    run = rig.start(Prompt(tokens(600), [200]))
    with pytest.raises(NumericalError, match="NaN"):
        rig.finish(run)
    assert (run.tokens, rig.engine.store.bytes) == ([], 0)


def test_one_failing_callback_spares_the_rest_of_the_batch(tiny):
    rig = Rig(tiny.folder("gemma3"))
    failing = rig.engine.submit(Request(Sampling(), 5, on_token=lambda token: 1 / 0), Prompt([1, 2]))
    assert rig.run([3, 4]).tokens == Rig(tiny.folder("gemma3")).run([3, 4]).tokens
    assert isinstance(failing.error, ZeroDivisionError)


@pytest.mark.parametrize("step", range(6))
def test_an_interrupted_step_is_repeated(tiny, step):
    path, prompt = tiny.folder("gemma3"), tokens(30) * 4
    rig = Rig(path, step_rows=50, drafting=True)
    run = rig.start(prompt, 30)
    rig.take_steps(step)
    forward = rig.backend.forward

    def interrupted(batch):
        rig.backend.forward = forward
        forward(batch)
        raise KeyboardInterrupt

    rig.backend.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        rig.finish(run)
    rig.finish(run)
    assert run.tokens == Rig(path).run(prompt, 30).tokens
