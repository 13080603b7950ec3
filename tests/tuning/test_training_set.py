import numpy as np
import pytest
import torch
import transformers

from gemlet.datasets import Row, encode_rows
from gemlet.model.family import FAMILIES
from gemlet.tuning.settings import Recipe
from gemlet.tuning.training_set import hold_out, plan_steps, shard_for_process
from tests.datasets.samples import say
from tests.tokenizer.vocabularies import from_gguf
from tests.tuning.rig import example

LENGTHS = dict(enumerate(np.random.default_rng(0).integers(1, 120, 50).tolist()))
FILES = [range(20), range(20, 50)]


def flat(steps):
    return [index for step in steps for index in step]


def test_each_epoch_has_every_example_once_in_a_new_order():
    order = flat(plan_steps(FILES, LENGTHS, Recipe(epochs=2, batch_size=7, accumulate=3)))
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50)) and order[:50] != order[50:]
    assert max(order[:20]) >= 20
    assert order != flat(plan_steps(FILES, LENGTHS, Recipe(epochs=2, seed=1)))


def test_packed_batches_are_full_and_split_no_example():
    steps = plan_steps(FILES, LENGTHS, Recipe(epochs=1, pack=100))
    sizes = [sum(LENGTHS[index] for index in step) for step in steps]
    assert sorted(flat(steps)) == list(range(50))
    assert all(size <= 100 or len(step) == 1 for size, step in zip(sizes, steps, strict=True))
    assert all(size + LENGTHS[following[0]] > 100 for size, following in zip(sizes, steps[1:], strict=False))


@pytest.mark.parametrize("processes", [1, 3, 64])
def test_processes_share_a_step_evenly(processes):
    shares = [shard_for_process(range(50), LENGTHS, process, processes) for process in range(processes)]
    loads = [sum(LENGTHS[index] for index in share) for share in shares]
    assert sorted(flat(shares)) == list(range(50)) and max(loads) - min(loads) <= max(LENGTHS.values())


def test_few_examples_are_all_trained_on_and_many_give_200():
    assert [len(hold_out([example(0, 1, 1)] * count, Recipe())) for count in (19, 400, 100_000)] == [0, 20, 200]


def test_a_conversation_is_held_out_whole_and_a_text_in_pieces(gemma4_vocab):
    def held(rows):
        examples = encode_rows(rows, from_gguf(gemma4_vocab), FAMILIES["gemma4"], max_length=100)
        return len(examples), sorted(hold_out(examples, Recipe(holdout=0.5)))

    # Each thought leaves the history, so each reply is an example of its own.
    count, found = held([Row("here", [say("user", "Why?"), say("assistant", "So.", reasoning="Hm.")] * 3)] * 8)
    assert count == 24 and found == [first + turn for first in found[::3] for turn in range(3)]
    assert [first % 3 for first in found[::3]] == [0] * 4
    count, found = held([Row("here", text="word " * 1000)])
    assert len(found) == count // 2 > 0


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_rates_are_transformers_with_a_warm_up_that_is_one_step_ahead(schedule):
    optimiser = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = transformers.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimiser, 10, 50)
    recipe = Recipe(learning_rate=1.0, schedule=schedule, warmup=0.2)
    wanted = [theirs.lr_lambdas[0](step + (step < 10)) for step in range(50)]
    assert [recipe.rate_at(step, 50) for step in range(50)] == pytest.approx(wanted)
