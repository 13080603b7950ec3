"""Candidates against the whole head."""

import numpy as np
import pytest

from gemlet.backends.native import _core
from gemlet.backends.native.shortlist import Search

NONE = np.empty(0, np.int32)


def best(logits, count):
    return set(np.argsort(-logits, kind="stable")[:count].tolist())


def mixed_wants(vocab, count):
    random = np.random.default_rng(1)
    return [
        Search(
            (1, 64, 5, 128)[row % 4],
            random.integers(vocab, size=row * 20, dtype=np.int32),
            random.random(vocab) < 0.3 if row % 3 == 2 else None,
        )
        for row in range(count)
    ]


@pytest.mark.parametrize("kernels", _core.supported_kernels())
def test_lists_the_best_tokens_with_the_bits_of_the_whole_head(built, kernels, monkeypatch):
    monkeypatch.setenv("GEMLET_KERNELS", kernels)
    backend, shortlist, hidden = built.load()
    wants = mixed_wants(backend.spec.vocab_size, len(hidden))
    for logits, want, (ids, found) in zip(
        backend.logits(hidden), wants, shortlist.candidates(hidden, wants), strict=True
    ):
        assert found.tobytes() == logits[ids].tobytes()
        assert (np.diff(ids) > 0).all() and len(ids) < 1000
        allowed = np.ones(len(logits), bool) if want.allowed is None else want.allowed
        assert allowed[ids].all()
        assert set(want.also[allowed[want.also]].tolist()) <= set(ids.tolist())
        others = np.where(allowed, logits, -np.inf)
        others[want.also] = -np.inf
        assert best(others, want.top_k) <= set(ids.tolist())


def test_penalised_tokens_do_not_crowd_out_the_others(loaded):
    backend, shortlist, hidden = loaded
    order = np.argsort(-backend.logits(hidden[:1])[0]).astype(np.int32)
    [(ids, _)] = shortlist.candidates(hidden[:1], [Search(1, order[:3000], None)])
    assert set(order[:3001].tolist()) <= set(ids.tolist())


@pytest.mark.parametrize("tokens", [[], [0], [7, 63, 64, 20_000, -2, -1]])
def test_a_narrow_mask_gives_exactly_its_tokens(loaded, tokens):
    backend, shortlist, hidden = loaded
    allowed = np.zeros(backend.spec.vocab_size, bool)
    allowed[tokens] = True
    [(ids, found)] = shortlist.candidates(hidden[:1], [Search(64, np.array([0, 9, 9], np.int32), allowed)])
    assert ids.tolist() == np.flatnonzero(allowed).tolist()
    assert found.tobytes() == backend.logits(hidden[:1])[0, allowed].tobytes()


def test_a_row_depends_neither_on_the_batch_nor_on_the_threads(built, loaded):
    backend, shortlist, hidden = loaded
    wants = mixed_wants(backend.spec.vocab_size, len(hidden))
    together = shortlist.candidates(hidden, wants)
    for other in (built.load(threads=1).shortlist, built.load(threads=5).shortlist):
        for row, (ids, found) in enumerate(together):
            [(ids_alone, found_alone)] = other.candidates(hidden[row : row + 1], [wants[row]])
            assert (ids_alone.tobytes(), found_alone.tobytes()) == (ids.tobytes(), found.tobytes())


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 3e38])
def test_a_row_that_is_not_finite_gives_nan_and_harms_no_other(loaded, bad):
    _, shortlist, hidden = loaded
    wants, spoiled = [Search(8, NONE, None)] * 2, hidden[:2].copy()
    spoiled[0, 3] = bad
    (ids, found), (_, beside) = shortlist.candidates(spoiled, wants)
    assert len(ids) >= 8 and np.isnan(found).all()
    assert beside.tobytes() == shortlist.candidates(hidden[:2], wants)[1][1].tobytes()


def test_arguments_that_do_not_fit_are_refused(loaded):
    backend, shortlist, hidden = loaded
    vocab = backend.spec.vocab_size
    assert shortlist.candidates(hidden[:0], []) == []
    for wants, message in [
        ([Search(1, np.array([vocab], np.int32), None)], "token out of range"),
        ([Search(1, np.array([-1], np.int32), None)], "token out of range"),
        ([Search(1, NONE, np.ones(vocab - 1, bool))], "mask does not fit"),
        ([Search(1, NONE, None)] * 2, "hidden states do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            shortlist.candidates(hidden[:1], wants)
