"""Reading several short continuations of one text, which is itself read only once."""

from collections import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gemlet.backends.base import Floats
from gemlet.engine.model_runner import ModelRunner, Slice
from gemlet.engine.sequence import Sequence

_MOST_TOGETHER = 16  # each holds its own copy of the stem's last page
_MOST_WANTED = 32  # rows whose logits exist at once, unless one branch has more


class Branch(NamedTuple):
    ids: abc.Sequence[int]
    wanted: int = 1  # its last so many rows give logits


def read_branches(
    runner: ModelRunner,
    new_sequence: Callable[[], Sequence],
    stem: abc.Sequence[int],
    branches: abc.Sequence[Branch],
    step_rows: int,
) -> Iterator[tuple[Floats, list[int]]]:
    """A step at a time: its hidden states, and how many of them belong to each of the branches that it read."""
    trunk = new_sequence()
    trunk.replace(np.array(stem, np.int64))
    for hidden in runner.read(trunk, len(stem), step_rows):
        yield hidden, []
    snapshot = trunk.snapshot()
    for group in _groups(branches, step_rows):
        slices = []
        for ids, wanted in group:
            sequence = new_sequence()
            sequence.replace(np.array([*stem, *ids], np.int64))
            sequence.resume(snapshot, len(stem))
            slices.append(Slice(sequence, sequence.length, wanted, sequence.length - wanted))
        yield runner.forward(slices), [branch.wanted for branch in group]


def _groups(branches: abc.Sequence[Branch], step_rows: int) -> Iterator[list[Branch]]:
    group: list[Branch] = []
    for branch in branches:
        rows, wanted = (
            sum(sizes) for sizes in zip(*((len(one.ids), one.wanted) for one in [*group, branch]), strict=True)
        )
        if group and (len(group) == _MOST_TOGETHER or rows > step_rows or wanted > _MOST_WANTED):
            yield group
            group = []
        group.append(branch)
    if group:
        yield group
