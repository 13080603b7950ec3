"""The shortlist's passes against the sketch's definition. Long lists would hide a pass that ranks badly."""

import numpy as np
import pytest

from gemlet.backends.native import _core
from gemlet.backends.native.shortlist import LEAD, SketchLayout
from gemlet.shortlist.sketch import Basis, round_rows
from tests.backends.native.oracles import assert_same_bits

ROWS = 3003  # the last strip and tile are partial
BENEFIT = 2.0
NONE = np.empty(0, np.int32)


class Head:
    """A random matrix, and a sketch of other rows: no pass but the last may look at the matrix."""

    def __init__(self, rig, kind: str, width: int) -> None:
        rig.matrix("head", kind, ROWS, width)
        self.mean, self.projection = rig.normal(width), np.float16(rig.normal(width, width) / width**0.5)
        basis = Basis(self.mean / 4, self.projection, np.eye(width, dtype=np.float32), np.zeros(width, np.float32))
        self.rows = round_rows(rig.normal(ROWS, width) * np.float32(rig.rng.uniform(0.7, 1.3, (ROWS, 1))), basis)

        layout = SketchLayout(ROWS, width)
        parts = [layout.pack_basis(self.mean, self.projection), *layout.pack_rows(0, self.rows)]
        rig.store("sketch", "F32", (layout.bytes // 4,), np.concatenate([part for _, part in parts]))
        self._executor, sketch = rig.executor(2), rig.tensors["sketch"]
        self._shortlist = _core.Shortlist(rig.runner(2).weights.matrix("head"), 0.0, 0.0, BENEFIT)
        self._shortlist.read(self._executor, sketch.file.descriptor, sketch.offset)

    def search(self, state, scanned, refined, also=NONE, allowed=None) -> tuple[np.ndarray, np.ndarray]:
        return self._shortlist.search(self._executor, state[None], [(scanned, refined, also, allowed)])[0]


def best(scores, count):
    return set(np.argsort(-scores)[:count].tolist())


@pytest.mark.parametrize("width", [64, 352])
def test_each_pass_ranks_rows_as_the_sketch_defines(rig, width):
    head = Head(rig, "Q8_0", width)
    rows = head.rows
    for state in head.mean + rig.normal(2, width):
        query = head.projection.astype(np.float64) @ (state - head.mean)
        rest = query[LEAD:]
        shared = rows.bias + rows.lead_scale * (rows.lead @ query[:LEAD])
        scanned = shared + rows.step * (np.where(rows.codes >= 4, 2, -2) @ rest + BENEFIT * np.linalg.norm(rest))
        refined = shared + rows.step * ((rows.codes - 3.5) @ rest)
        for scores, first_list in ((scanned, 200), (refined, ROWS)):
            ids = set(head.search(state, first_list, 200)[0].tolist())
            # Rounding the query moves a score by 6% of their spread; the 100th and 400th lie five times that away.
            assert len(ids) == 200
            assert best(scores, 100) <= ids <= best(scores, 400)
            assert len(best(scores, 200) & ids) >= 180


@pytest.mark.parametrize("kind", ["BF16", "Q4_0", "Q8_0", "Q6_K"])
def test_listed_rows_are_allowed_and_have_the_bits_of_the_whole_product(rig, kind):
    head, state = Head(rig, kind, 256), rig.normal(256)
    allowed, also = rig.rng.random(ROWS) < 0.3, np.int32([*range(40, 80), ROWS - 1])
    ids, logits = head.search(state, 300, 50, also, allowed)
    assert allowed[ids].all()
    assert set(ids.tolist()) >= set(also[allowed[also]].tolist())
    assert len(ids) == 50 + allowed[also].sum()
    assert_same_bits(logits, rig.run(lambda ops, x: ops.linear(x, "head"), state[None])[0, ids])
