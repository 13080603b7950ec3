"""Unmerged adapters against transformers with PEFT."""

import numpy as np
import pytest

import gemlet
from gemlet.api.loader import LoadOptions, load_each
from tests.api.adapters.making import random_adapter, tuned_by_peft
from tests.backends.steps import DEVICES, TOLERANCE, error_of
from tests.engine.rig import tokens
from tests.tiny import LAYOUTS, build, logits_of

IDS = tokens(40)
TRAINED = [IDS[3], 300, IDS[0], IDS[-1]]  # tokens with rows of their own; unsorted, as PEFT keeps them


def load(path, adapter, device="cpu"):
    return gemlet.load(path, 1, device, adapter, cache=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_equal_pefts(tiny, tmp_path, layout):
    expected = logits_of(tuned_by_peft(tiny.reference(layout), tmp_path, TRAINED), IDS)
    assert error_of(tiny.logits(layout, IDS), expected) > 100 * TOLERANCE
    for path in (tiny.folder(layout), tiny.gguf(layout)):
        for device in DEVICES:
            assert error_of(load(path, tmp_path, device).logits(IDS), expected) < TOLERANCE, (path, device)


@pytest.mark.parametrize("tied", [True, False])
def test_rows_reach_replies_and_their_scores_through_a_tied_head_only(tiny, tmp_path, tied):
    model = build("gemma2", tie_word_embeddings=tied)
    tuned = tuned_by_peft(model, tmp_path, list(range(0, 300, 2)))
    ours = load(tiny.save(model, f"adapted-tied-{tied}"), tmp_path)
    reply = ours.generate(IDS, max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
    ids = IDS + reply.token_ids
    logits = logits_of(tuned, ids)[:-1].astype(np.float64)
    scores = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(len(logits)), ids[1:]]
    assert reply.token_ids == logits[-12:].argmax(1).tolist()
    np.testing.assert_allclose([one.logprob for one in reply.logprobs], scores[-12:], atol=1e-3)
    np.testing.assert_allclose([one.logprob for one in ours.prompt_logprobs(ids, 0)], scores, atol=1e-3)


def test_an_adapter_adds_no_error_to_that_of_a_quantised_model(tiny, tmp_path):
    """The torch back end computes in float32 with the same quantised weights, and so shows what rounding costs."""
    path = tiny.convert(tiny.folder("gemma3"), "adapted-q8", "MOSTLY_Q8_0")
    adapters = [None, random_adapter(path, tmp_path, 0)]
    native, exact = (
        load_each(path, adapters, LoadOptions(threads=1, device=device, cache=False)) for device in DEVICES
    )
    plain, adapted = (np.std(a.logits(IDS) - b.logits(IDS)) for a, b in zip(native, exact, strict=True))
    assert adapted < 1.5 * plain
    assert np.std(native[0].logits(IDS) - exact[1].logits(IDS)) > 10 * plain
