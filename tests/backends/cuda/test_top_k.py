"""The best tokens of rows of logits, against a sort."""

import numpy as np
import pytest
import torch

from gemlet.backends.base import Choice, Penalties, open_batch
from gemlet.backends.cuda.memory import MOST_TOP_K
from tests.backends.cuda.rig import ON_GPU, on_gpu

pytestmark = pytest.mark.gpu_kernels

VOCABULARY = 262_145 if ON_GPU else 1500


def expected_of(logits: np.ndarray, choice: Choice) -> tuple[np.ndarray, np.ndarray]:
    """In float32, as the host's sampler works, since the same seed has to give the same tokens."""
    logits = logits.copy()
    if choice.penalties:
        ids, factors, penalties, biases = choice.penalties
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / factors, logits[ids] * factors) - penalties + biases
    logits[np.isnan(logits)] = np.inf
    order = np.argsort(-logits, kind="stable")
    order = (order if choice.allowed is None else order[choice.allowed[order]])[: choice.top_k]
    return order, logits[order]


def check(rig, logits: np.ndarray, *steps: list[Choice | None]) -> None:
    """Each step has a choice for each row. The head gives ones, which are multiplied with `logits`."""
    (rows, vocabulary), rig.dtype = logits.shape, torch.float32
    rig.store("head", "F32", (vocabulary, 1), np.ones(vocabulary, np.float32))
    ops = rig.recorder()
    hidden = ops.scale(ops.input(1), 1)
    program = rig.program(ops, hidden, ops.mul(ops.linear(hidden, "head"), ops.input(vocabulary)))
    for choices in steps:
        _, found = program.run(open_batch(rows), [rows], [np.ones((rows, 1), np.float32), logits], choices)
        assert [each is None for each in found] == [each is None for each in choices]
        for row, choice in enumerate(choices):
            if choice:
                ids, values = expected_of(logits[row], choice)
                np.testing.assert_array_equal(found[row].ids, ids)
                np.testing.assert_array_equal(found[row].logits, values)


def only(ids) -> np.ndarray:
    return np.isin(np.arange(VOCABULARY), ids)


@pytest.mark.parametrize("vocabulary", [100, 1024, VOCABULARY, *on_gpu(262_144)])
@pytest.mark.parametrize("top_k", [1, 5, MOST_TOP_K])
def test_the_best_come_in_order(rig, vocabulary, top_k):
    check(rig, rig.normal(1, vocabulary), [Choice(top_k)])


def test_the_lower_id_wins_a_tie(rig):
    logits = rig.normal(4, VOCABULARY)
    logits[0], logits[1], logits[2] = logits[0].round(), -3, -np.inf
    logits[3] = np.copysign(0, logits[3])
    check(rig, logits, [Choice(8)] * 4)


def test_the_best_may_all_be_neighbours(rig):
    ramp = np.arange(VOCABULARY, dtype=np.float32)
    check(rig, np.stack([ramp, -ramp - 1, -np.abs(ramp - 640)]), [Choice(16)] * 3)


def test_each_row_has_a_choice_of_its_own(rig):
    half = rig.rng.random(VOCABULARY) < 0.5
    steps = [Choice(3, half), None, Choice(8, ~half)], [None, Choice(7, half), Choice(1)], [Choice(8), None, None]
    check(rig, rig.normal(3, VOCABULARY), *steps)


def test_fewer_allowed_tokens_than_were_asked_for(rig):
    logits = rig.normal(3, VOCABULARY)
    logits[:, 31] = -np.inf
    check(rig, logits, [Choice(8, only(ids)) for ids in ([0, 31, 32, 700, VOCABULARY - 1], [129], [])])


@pytest.mark.parametrize("count", [0, 3, 600, *on_gpu(20_000, VOCABULARY)])
def test_penalties_and_biases_come_before_ranking(rig, count):
    """They go to the best tokens, so that they matter. All logits of the second row are negative."""
    logits, choices = rig.normal(2, VOCABULARY) - np.float32([[0], [9]]), []
    for row, allowed in zip(logits, (None, rig.rng.random(VOCABULARY) < 0.5), strict=True):
        ids = np.int32(rig.rng.permutation(np.argsort(-row)[:count]))
        factors, penalties, biases = np.float32(rig.rng.uniform(0.5, 2, (3, count)))
        choices.append(Choice(8, allowed, Penalties(ids, factors, penalties, biases)))
    check(rig, logits, choices)


def test_a_nan_is_listed_first_unless_it_is_forbidden(rig):
    logits = rig.normal(2, VOCABULARY)
    logits[:, [5, 900]], logits[:, 300] = [np.nan, -np.nan], np.inf
    check(rig, logits, [Choice(4), Choice(4, ~only([5]))])
