"""A step's candidates on each back end, against a full sort of transformers' logits."""

import numpy as np
import pytest

from gemlet.backends.base import Choice, HeadRows, Penalties
from tests.backends.steps import DEVICES, Reader, backend_for, batch_of, exact, token_ids
from tests.tiny import VOCAB


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_answers_every_kind_of_choice(tiny, device):
    backend, ids, random = backend_for(tiny.folder("gemma3"), **exact(device)), token_ids(5), np.random.default_rng(0)
    logits, allowed = tiny.logits("gemma3", ids).copy(), random.random(VOCAB) < 0.5
    moved = np.sort(np.argsort(logits[2])[[0, -1]]).astype(np.int32)  # the worst token and the best
    biases = np.where(logits[2, moved] > 0, -50, 50).astype(np.float32)
    penalties = Penalties(moved, np.ones(2, np.float32), np.zeros(2, np.float32), biases)
    hidden = Reader(backend).read(ids)
    replaced = HeadRows(np.int32([7]), hidden[3:4], 0.0)
    choices = [Choice(8), Choice(8, allowed), Choice(8, None, penalties), Choice(8, head_rows=replaced), Choice(0)]
    *ranked, whole = backend.step(batch_of([(Reader(backend), ids)]), choices)

    logits[1, ~allowed] = -np.inf
    logits[2, moved] += biases
    logits[3, 7] = hidden[3] @ hidden[3]
    for found, row in zip(ranked, logits, strict=False):
        assert found.ids.tolist() == np.argsort(-row, kind="stable")[:8].tolist()
        np.testing.assert_allclose(found.logits, row[found.ids], rtol=1e-3, atol=1e-3)
    assert whole.ids is None and 7 in ranked[3].ids
    np.testing.assert_allclose(whole.logits, logits[4], atol=1e-3)
    np.testing.assert_array_equal(whole.hidden(), hidden[4])
