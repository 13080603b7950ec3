"""A branch gives the same bits as its stem and itself read as one text."""

import numpy as np
import pytest

from gemlet import ContextError
from gemlet.engine.branches import Branch
from tests.engine.rig import Rig, tokens


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e"])
@pytest.mark.parametrize("length", [1, 64, 150])
def test_branches_equal_whole_texts_and_read_the_stem_once(tiny, layout, length):
    rig, stem = Rig(tiny.folder(layout), step_rows=40), tokens(length)
    sizes = [(1, 1), (9, 9), (70, 2), *[(2, 1)] * 20]
    branches = [Branch(tokens(size, seed), wanted) for seed, (size, wanted) in enumerate(sizes, 1)]
    found = list(rig.engine.branch_logits(stem, branches))
    assert rig.rows == length + sum(size for size, _ in sizes)
    for branch, logits in zip(branches, found, strict=True):
        np.testing.assert_array_equal(logits, rig.engine.logits(stem + branch.ids)[-branch.wanted :])
    assert rig.engine.pages.live_bytes == [0, 0]


def test_a_branch_past_the_context_is_refused(tiny):
    with pytest.raises(ContextError):
        next(Rig(tiny.folder("gemma3"), context=32).engine.branch_logits(tokens(30), [Branch(tokens(3))]))
