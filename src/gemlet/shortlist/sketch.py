"""Making a coarse copy of the head whose errors fall where hidden states vary least.

With h = mean + B x, a row w's logit is w . mean + (w B) . x. The first term is stored, and w B is rounded. B is chosen
so that x and w B have the same diagonal covariance, which minimises the error for a given number of bits a column.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Floats
from gemlet.backends.native import dequantise
from gemlet.backends.native.shortlist import LEAD, Part, SketchLayout, SketchRows
from gemlet.errors import NumericalError
from gemlet.formats.tensors import StoredTensor

Doubles = NDArray[np.float64]

_CHUNK_ROWS = 2048
_BASIS_SHARE = 0.25  # of the work
_SAMPLE_RUNS, _SAMPLE_ROWS = 64, 256


class Basis(NamedTuple):
    mean: Floats  # [width], of hidden states
    projection: NDArray[np.float16]  # [width, width]: x = projection @ (h - mean)
    inverse: Floats  # B
    mean_row: Floats  # [width]: it adds the same to every logit, so it is left out


def sketch_parts(head: StoredTensor, hidden: Floats, advance: Callable[[float], None]) -> Iterator[Part]:
    """The whole sketch, in pieces of a few megabytes."""
    rows, width = head.shape
    layout, basis = SketchLayout(rows, width), fit_basis(head, hidden)
    advance(_BASIS_SHARE)
    yield layout.pack_basis(basis.mean, basis.projection)
    for first in range(0, rows, _CHUNK_ROWS):
        weights = _read_rows(head, first, _CHUNK_ROWS)
        yield from layout.pack_rows(first, round_rows(weights, basis))
        advance((1 - _BASIS_SHARE) * len(weights) / rows)


def _read_rows(head: StoredTensor, first: int, most: int) -> Floats:
    rows, width = head.shape
    weights = dequantise(head.from_row(first, (min(most, rows - first), width)))
    if not np.isfinite(weights).all():
        raise NumericalError("The model's head holds NaN or infinity, so its weights are probably damaged.")
    return weights


def fit_basis(head: StoredTensor, hidden: Floats) -> Basis:
    mean_row, row_covariance = _row_moments(head)
    root = np.linalg.cholesky(_hidden_covariance(hidden))
    variances, directions = np.linalg.eigh(root.T @ row_covariance @ root)  # of logits, along each direction; rising
    if not variances[-1] > 1e-12:
        raise NumericalError("The model's logits do not depend on its input, so its weights are probably damaged.")
    variances = np.maximum(variances, 1e-8 * variances[-1])
    basis = (root @ directions / variances**0.25)[:, ::-1]

    # A rotation gives the columns of each group one size and a bell shape, so that one scale a row is enough.
    random = np.random.default_rng(0)
    for group in (slice(LEAD), slice(LEAD, None)):
        size = basis[:, group].shape[1]
        basis[:, group] = basis[:, group] @ np.linalg.qr(random.standard_normal((size, size)))[0]
    basis /= (variances[:-LEAD] ** 0.5).mean() ** 0.5  # puts the rows' steps near 1, well within float16

    # Inverting the rounded projection leaves no error from that rounding.
    projection = np.linalg.inv(basis).astype(np.float16)
    inverse = np.linalg.inv(projection.astype(np.float64)).astype(np.float32)
    return Basis(hidden.mean(axis=0), projection, inverse, mean_row.astype(np.float32))


def _row_moments(head: StoredTensor) -> tuple[Doubles, Doubles]:
    """The mean and covariance of rows from all over the vocabulary."""
    rows, width = head.shape
    count, total, products = 0, np.zeros(width), np.zeros((width, width))
    for first in range(0, rows, max(rows // _SAMPLE_RUNS, _SAMPLE_ROWS)):
        sample = _read_rows(head, first, _SAMPLE_ROWS)
        count += len(sample)
        total += sample.sum(axis=0)
        products += sample.T @ sample
    mean = total / count
    return mean, products / count - np.outer(mean, mean)


def _hidden_covariance(hidden: Floats) -> Doubles:
    """Widened, since other text reaches directions that the samples barely touch, and more so if they are few."""
    samples, width = hidden.shape
    covariance: Doubles = np.cov(hidden, rowvar=False)
    variances, directions = np.linalg.eigh(covariance)
    minor = directions[:, :-LEAD] ** 2 @ np.maximum(variances[:-LEAD], 0)  # by column, without the leading directions
    covariance += np.diag(max(0.15, 0.6 * width / samples) * minor + 1e-8 * variances[-1] / width + 1e-20)
    return covariance


def round_rows(weights: Floats, basis: Basis) -> SketchRows:
    weights = weights - basis.mean_row
    moved = weights @ basis.inverse
    lead, rest = moved[:, :LEAD], moved[:, LEAD:]
    lead_scale = _as_scale(np.abs(lead).max(axis=1) / 127)
    # The scan sees only 2 * step * sign. This step gives that the row's own length along the row, where the usual
    # least-squares one would understate exactly the rows that point along the query, which are the ones sought.
    step = _as_scale(np.einsum("ij,ij->i", rest, rest) / (2 * np.abs(rest).sum(axis=1) + 1e-30))
    rest /= step.astype(np.float32)[:, None]
    rest += 4
    return SketchRows(
        bias=weights @ basis.mean,
        lead_scale=lead_scale,
        lead=np.rint(lead / lead_scale[:, None]).clip(-127, 127).astype(np.int8),
        step=step,
        codes=rest.clip(0, 7).astype(np.uint8),
    )


def _as_scale(values: Floats) -> NDArray[np.float16]:
    limits = np.finfo(np.float16)
    return values.clip(limits.tiny, limits.max).astype(np.float16)
