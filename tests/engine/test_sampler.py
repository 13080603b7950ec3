"""The sampler against transformers' logits processors."""

import numpy as np
import pytest

from gemlet import NumericalError
from gemlet.backends.base import Candidates
from gemlet.backends.candidates import best_of, rank
from gemlet.engine import Sampling, Thought
from gemlet.engine.sampler import Sampler
from tests.engine.rig import Rig, tokens

NO_PROMPT = np.empty(0, np.int64)


def draw(sampler, values, allowed=None, listed=None):
    """From all `values`, or from a list that has only some of them."""
    choice = sampler.choice((), allowed)
    found = Candidates(None, values) if listed is None else Candidates(listed, values[listed])
    return sampler.choose(rank(found, choice), choice)


def probabilities(sampling, values, prompt=NO_PROMPT, said=()):
    sampler = Sampler(sampling, np.array(prompt, np.int64))
    for token in said:
        sampler.note(token)
    choice = sampler.choice()
    ids, weights = sampler.distribution(rank(Candidates(None, values), choice), choice)
    return np.bincount(ids, weights / weights.sum(), len(values))


@pytest.mark.parametrize("seed", range(40))
def test_probabilities_equal_transformers(seed):
    import torch
    import transformers

    random = np.random.default_rng(seed)
    values = (random.normal(size=random.choice([1000, 32768])) * 3).astype(np.float32)
    prompt, said = np.argsort(-values)[1:40:3], np.argsort(-values)[:9:4].tolist()
    sampling = Sampling(
        temperature=float(random.choice([0.3, 1, 1.7])),
        top_k=int(random.choice([0, 1, 5, 64, 100_000])),
        top_p=float(random.choice([1, 0.95, 0.3])),
        min_p=float(random.choice([0, 0.05])),
        repetition_penalty=float(random.choice([1, 1.3])),
    )
    scores, history = torch.tensor(values[None], dtype=torch.float64), torch.tensor([[*prompt, *said]])
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(values)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = processor(history, scores)
    np.testing.assert_allclose(probabilities(sampling, values, prompt, said), scores.softmax(-1)[0], atol=1e-5)


def test_presence_and_frequency_penalties_count_the_reply_only():
    sampling = Sampling(temperature=1, presence_penalty=0.5, frequency_penalty=0.25)
    expected = np.exp([0, -0.75, -1.25, 0])
    found = probabilities(sampling, np.zeros(4, np.float32), prompt=[0], said=[1, 2, 2, 2])
    np.testing.assert_allclose(found, expected / expected.sum())


def test_draws_follow_the_probabilities():
    shares, draws = np.array([0.05, 0.5, 0.15, 0.3]), 4000
    sampler, logits = Sampler(Sampling(temperature=1, seed=0), NO_PROMPT), np.log(shares).astype(np.float32)
    counts = np.bincount([draw(sampler, logits) for _ in range(draws)])
    assert ((counts - draws * shares) ** 2 / (draws * shares)).sum() < 16.27  # chi-squared, 3 degrees, p = 0.001


@pytest.mark.parametrize("size", [7, 320, 262_144])
@pytest.mark.parametrize("count", [1, 64])
def test_the_best_are_those_of_a_full_sort_and_ties_go_to_the_lower_id(size, count):
    values = np.random.default_rng(size).normal(size=size).round(1).astype(np.float32)
    assert best_of(Candidates(None, values), count)[0].tolist() == np.argsort(-values, kind="stable")[:count].tolist()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1), Sampling(temperature=1, top_k=2)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_token_is_drawn_from_logits_that_are_not_finite(sampling, bad):
    values = np.zeros(4096, np.float32)
    values[1234] = bad
    with pytest.raises(NumericalError):
        draw(Sampler(sampling, NO_PROMPT), values)


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_k": 0, "top_p": 0.9}, {"top_k": 3, "logprobs": 1}])
def test_suppressed_tokens_have_the_probabilities_that_transformers_gives(settings):
    import torch
    import transformers

    values = np.random.default_rng(0).normal(size=500).astype(np.float32)
    suppressed = np.argsort(-values)[[0, 2, 300]].tolist()
    sampling = Sampling(1.0, suppressed=tuple(suppressed), **settings)
    scores = torch.tensor(values[None], dtype=torch.float64)
    for processor in (
        transformers.SuppressTokensLogitsProcessor(suppressed),
        transformers.TopKLogitsWarper(sampling.top_k or len(values)),
        transformers.TopPLogitsWarper(sampling.top_p),
    ):
        scores = processor(None, scores)
    np.testing.assert_allclose(probabilities(sampling, values), scores.softmax(-1)[0], atol=1e-6)


def test_a_list_that_lacks_penalised_tokens_chooses_as_the_whole_head_does():
    generator = np.random.default_rng(0)
    sampling = Sampling(
        1.0, seed=1, top_k=50, top_p=0.9, repetition_penalty=2, frequency_penalty=1, logit_bias={3: 2, 49: 9}
    )
    whole, listed, oracle = (Sampler(sampling, np.arange(0, 50, 3)) for _ in range(3))
    for _ in range(100):
        values, allowed = generator.normal(size=50).astype(np.float32), generator.random(50) < 0.3
        ids = generator.permutation(np.flatnonzero(allowed))
        token = draw(oracle, np.where(allowed, values, np.float32(-1e6)))
        assert draw(whole, values, allowed) == draw(listed, values, allowed, ids) == token
        for sampler in (whole, listed, oracle):
            sampler.note(token)


def test_a_seed_fixes_the_reply(tiny):
    rig = Rig(tiny.folder("gemma3"))
    one, again, other, *unseeded = (
        rig.run([1], 20, Sampling(temperature=2, seed=seed)).ids for seed in (1, 1, 2, None, None)
    )
    assert one == again != other
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize("budget", [0, 3])
def test_a_thought_is_closed_at_its_budget(tiny, budget):
    rig, prompt, closing = Rig(tiny.folder("gemma3")), tokens(9), 319
    free = rig.run(prompt, 1 + budget)
    reply = rig.run(prompt, 2 + budget, thought=Thought(free.ids[0], closing, budget))
    assert reply.ids == [*free.ids, closing]
