"""Which examples each step trains on. It follows from the recipe alone, so a resumed run needs only a step number."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from gemlet.datasets.rows import Example
from gemlet.tuning.settings import Recipe

MOST_HELD_OUT = 200


def hold_out(examples: Sequence[Example], recipe: Recipe) -> set[int]:
    """The examples of a file that are kept for validation. A conversation is never on both sides."""
    owners = list(accumulate(int(not example.continues) for example in examples))
    count = min(int(owners[-1] * recipe.holdout), MOST_HELD_OUT)
    held = set(_shuffled(range(1, owners[-1] + 1), recipe.seed)[:count])
    return {index for index, owner in enumerate(owners) if owner in held}


def plan_steps(files: Sequence[Sequence[int]], lengths: Mapping[int, int], recipe: Recipe) -> list[list[int]]:
    """`files` hold the keys of `lengths`. In stages, each file has all its epochs before the next begins."""
    steps = []
    for stage, examples in enumerate(files if recipe.stages else [[index for file in files for index in file]]):
        for epoch in range(recipe.epochs):
            order = _shuffled(examples, recipe.seed, stage, epoch)
            batches = list(runs_of(order, lengths, recipe.pack) if recipe.pack else _every(order, recipe.batch_size))
            for first in range(0, len(batches), recipe.accumulate):
                steps.append([index for batch in batches[first : first + recipe.accumulate] for index in batch])
    return steps


def runs_of(examples: Sequence[int], lengths: Mapping[int, int], tokens: int) -> Iterator[list[int]]:
    """Consecutive whole examples of up to `tokens` tokens in all. A longer example is alone."""
    run: list[int] = []
    held = 0
    for index in examples:
        if run and held + lengths[index] > tokens:
            yield run
            run, held = [], 0
        run.append(index)
        held += lengths[index]
    if run:
        yield run


def share_of(examples: Sequence[int], lengths: Mapping[int, int], process: int, processes: int) -> list[int]:
    """One process's part of a step. The longest go first to whoever has least, so that none waits long."""
    loads, own = [0] * processes, set()
    for index in sorted(examples, key=lambda index: -lengths[index]):
        least = loads.index(min(loads))
        loads[least] += lengths[index]
        if least == process:
            own.add(index)
    return [index for index in examples if index in own]


def _every(examples: list[int], count: int) -> Iterator[list[int]]:
    return (examples[first : first + count] for first in range(0, len(examples), count))


def _shuffled(examples: Sequence[int], *seed: int) -> list[int]:
    # Unlike numpy's newer generators, RandomState is promised to give the same numbers in every version.
    return [examples[index] for index in np.random.RandomState(seed).permutation(len(examples))]
