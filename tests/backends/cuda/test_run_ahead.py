"""Steps that are started before the engine asks for them change no reply."""

from dataclasses import replace

import numpy as np
import pytest

from gemlet.backends.base import PAGE_TOKENS, Choice
from gemlet.backends.cuda.run_ahead import Ahead
from gemlet.backends.cuda.steps import Step
from tests.backends.cuda.models import GREEDY, native, together
from tests.backends.native.oracles import assert_same_bits
from tests.backends.steps import TOLERANCE, Reader, batch_of, error_of, token_ids

pytestmark = pytest.mark.gpu_kernels

LAYOUT = "gemma2"

# A random model's best token is mostly the last one, which would hide a step that got the wrong token.
SAMPLED = {"temperature": 5.0, "top_k": 8, "top_p": 1.0, "seed": 1, "ignore_eos": True}


@pytest.fixture
def early(monkeypatch) -> dict[str, list[int]]:
    """The first row's position in each step that was started early, and in each of those whose results were used."""
    seen, restart, results_for = {"started": [], "used": []}, Step.restart, Ahead.results_for

    def restarted(self, tokens, positions, ranges):
        seen["started"].append(int(positions[0]))
        restart(self, tokens, positions, ranges)

    def asked(self, program, batch, choices):
        if results := results_for(self, program, batch, choices):
            seen["used"].append(int(batch.positions[0]))
        return results

    monkeypatch.setattr(Step, "restart", restarted)
    monkeypatch.setattr(Ahead, "results_for", asked)
    return seen


def test_a_greedy_reply(tiny, load, early):
    path, prompt = tiny.folder(LAYOUT), token_ids(2)
    found, expected = (each(path).generate(prompt, max_tokens=6, **GREEDY).token_ids for each in (load, native))
    assert found == expected
    assert early == {"started": [4, 5, 6], "used": [4, 5, 6]}  # from when the step is a graph


def test_sampled_streams_of_which_one_ends_and_one_needs_a_new_page(tiny, load, early):
    def replies(model):
        cases = (token_ids(PAGE_TOKENS - 4), 10), (token_ids(2), 8)
        streams = [model.generate_stream(prompt, max_tokens=count, **SAMPLED) for prompt, count in cases]
        return [reply.token_ids for reply in together(*streams)]

    path = tiny.folder(LAYOUT)
    assert replies(load(path)) == replies(native(path))
    assert early["started"] == early["used"] == [62, 63, 65, 66]


def test_a_cancelled_reply_leaves_a_sound_prefix(tiny, load, early):
    path, prompt = tiny.folder(LAYOUT), token_ids(6)
    model = load(path, cache="memory")
    with model.generate_stream(prompt, max_tokens=20, **SAMPLED):
        model.engine.run_until(lambda: len(early["started"]) == 2)
    assert len(early["used"]) == 1

    # It parts from the cancelled reply at the position that was written for nothing.
    known = (prompt + native(path).generate(prompt, max_tokens=6, **SAMPLED).token_ids)[: early["started"][-1]]
    found, expected = (each.generate([*known, 1], max_tokens=3, **SAMPLED) for each in (model, native(path)))
    assert found.usage.cached_tokens == len(known)
    assert found.token_ids == expected.token_ids


@pytest.mark.parametrize("between", ["nothing", "another token", "another choice", "another sequence", "logits"])
def test_only_the_very_step_that_was_started_gets_its_results(tiny, load, early, between):
    backend, ids = load(tiny.folder(LAYOUT)).engine.backend, token_ids(3)
    reader, choices = Reader(backend), [Choice(4)]
    for token in ids[:2]:
        hidden, _ = backend.choose(batch_of([(reader, [token])]), choices)
    backend.run_ahead([ids[2] + (between == "another token")])

    batch = batch_of([(reader, ids[2:])])
    if between == "another choice":
        choices = [Choice(4, np.arange(backend.spec.vocab_size) < 9)]
    elif between == "another sequence":
        # Everything is the same but its pages, which are empty.
        other = batch_of([(Reader(backend), ids[2:])])
        backend.choose(replace(batch, tables=other.tables), choices)
    elif between == "logits":
        backend.logits(hidden)
    hidden, (best,) = backend.choose(batch, choices)

    assert early == {"started": [2], "used": [2] if between == "nothing" else []}
    assert error_of(backend.logits(hidden), tiny.logits(LAYOUT, ids)[-1:]) < TOLERANCE
    again, (same,) = backend.choose(batch, choices)
    assert_same_bits(again, hidden)
    np.testing.assert_array_equal(best.ids, same.ids)
