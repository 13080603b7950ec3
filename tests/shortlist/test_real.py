"""The real Gemma 3 270M, through the public interface."""

import numpy as np
import pytest

import gemlet
from gemlet.backends.native.shortlist import Search, Shortlist
from gemlet.cli import main


@pytest.fixture(scope="module")
def models(gemma_270m, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMLET_HOME", str(tmp_path_factory.mktemp("real")))
        assert main(["pull", str(gemma_270m)]) == 0
        return [gemlet.load(gemma_270m, device="cpu", cache=False, exact_head=exact) for exact in (False, True)]


@pytest.fixture
def searches(monkeypatch) -> list[int]:
    """The rows of each call to a shortlist."""
    rows, candidates = [], Shortlist.candidates

    def counted(self, hidden, wants):
        rows.append(len(wants))
        return candidates(self, hidden, wants)

    monkeypatch.setattr(Shortlist, "candidates", counted)
    return rows


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("The lighthouse keeper climbed the stairs and", {"temperature": 0}),
        ("one two three, one two three, one two", {"temperature": 0, "repetition_penalty": 1.6}),
        ("秋天到了，山上的树叶", {"temperature": 1.0, "top_k": 64, "seed": 3, "frequency_penalty": 0.7}),
        # A negative penalty lifts tokens that no list of the best would hold.
        ("def mean(values):\n", {"temperature": 0.8, "top_k": 20, "seed": 4, "presence_penalty": -2.0}),
    ],
)
def test_replies_equal_those_of_the_whole_head(models, searches, prompt, options):
    short, exact = models
    expected = exact.generate(prompt, max_tokens=24, ignore_eos=True, **options)
    assert not searches
    assert short.generate(prompt, max_tokens=24, ignore_eos=True, **options).token_ids == expected.token_ids
    assert sum(searches) >= 24


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": Shortlist.max_top_k + 1}, {"top_k": 8, "logprobs": 2}])
def test_what_needs_every_logit_uses_the_whole_head(models, searches, options):
    short, exact = (model.generate("Once", max_tokens=3, temperature=1.0, seed=0, **options) for model in models)
    assert not searches
    assert (short.token_ids, short.logprobs) == (exact.token_ids, exact.logprobs)


@pytest.mark.parametrize(("share", "forbidden"), [(0.9, 3), (0.05, 20), (1, 100), (1, 3000)])
def test_the_best_tokens_under_a_mask_are_those_of_the_whole_head(models, share, forbidden):
    """Each mask also forbids the model's first choices, as a grammar does when it matters."""
    model, random = models[0], np.random.default_rng(0)
    engine = model.engine
    hidden = engine.hidden_states([2, *model.tokenize('{"city": "杭州", "population": 12522000, "rivers": [')])
    logits = engine.backend.logits(hidden)
    allowed = (random.random(logits.shape) < share) & (logits < np.sort(logits)[:, [-forbidden]])
    found = engine.backend.shortlist.candidates(hidden, [Search(16, np.empty(0, np.int32), mask) for mask in allowed])
    for row, mask, (ids, values) in zip(logits, allowed, found, strict=True):
        assert mask[ids].all()
        assert np.sort(values)[-16:].tolist() == np.sort(row[mask])[-16:].tolist()


@pytest.mark.parametrize("top_k", [1, 16, 64])
def test_no_token_is_lost_where_masked_lists_give_way_to_the_whole_head(models, monkeypatch, top_k):
    """The flattest lists that are still trusted have the least margin, and kernel sets differ in which those are."""
    model, whole = models[0], []
    engine = model.engine
    hidden = engine.hidden_states([2, *model.tokenize('{"city": "杭州", "population": 12522000, "rivers": [')])
    logits = engine.backend.logits(hidden)
    ranked, depths = np.sort(logits), range(10, 130, 10)
    known = {state.tobytes(): row for state, row in zip(hidden, logits, strict=True)}

    def counted(states):
        whole.extend(states)
        return [known[state.tobytes()] for state in states]

    monkeypatch.setattr(engine.backend.shortlist, "_whole_head", counted)
    for forbidden in depths:
        wants = [Search(top_k, np.empty(0, np.int32), mask) for mask in logits < ranked[:, [-forbidden]]]
        for row, (_, values) in zip(ranked, engine.backend.shortlist.candidates(hidden, wants), strict=True):
            assert np.sort(values)[-top_k:].tolist() == row[row < row[-forbidden]][-top_k:].tolist()
    assert 0 < len(whole) < len(depths) * len(hidden) - len(hidden)
