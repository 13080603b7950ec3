"""The matrices of a model in training, whether they are trained, frozen, or frozen and still quantised."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import Ints
from gemlet.backends.torch.packed import Packed

Matrix = Tensor | Packed


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix.T`, in the type of `x`."""
    if isinstance(matrix, Packed):
        result: Tensor = _PackedProduct.apply(x, matrix)  # type: ignore[no-untyped-call]
        return result
    return x @ matrix.to(x.dtype).T


class _PackedProduct(torch.autograd.Function):
    """Unpacks again on the way back, so that no more than one matrix is ever unpacked."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Packed) -> Tensor:
        context.matrix = matrix
        return x @ matrix.rows(0, matrix.shape[0], x.dtype).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.matrix.rows(0, context.matrix.shape[0], gradient.dtype), None


class Table:
    """An embedding or a head: frozen, trained, or frozen but for the `patch`, which replaces the rows `patched`.

    Gradients are added straight to the trained tensor's own. Autograd would first make another of the table's size.
    """

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, patched: Ints | None = None, patch: Tensor | None = None
    ) -> None:
        self.shape, self.dtype, self._matrix, self._patch = tuple(matrix.shape), dtype, matrix, patch
        self._patched = np.zeros(0, np.int32) if patched is None else patched  # ascending
        whole = matrix if isinstance(matrix, Tensor) and matrix.requires_grad else None
        self._trained = whole if patch is None else patch

    def rows(self, part: slice) -> Tensor:
        if isinstance(self._matrix, Packed):
            rows = self._matrix.rows(part.start, part.stop - part.start, self.dtype)
        else:
            rows = self._matrix.detach()[part].to(self.dtype)
        low, high = np.searchsorted(self._patched, [part.start, part.stop])
        if self._patch is None or low == high:
            return rows
        places = _indices(self._patched[low:high] - part.start, rows)
        return rows.index_copy(0, places, self._patch.detach()[low:high].to(self.dtype))

    def take(self, tokens: Ints) -> Tensor:
        """Float32, with a way back to whatever is trained."""
        matrix = self._matrix
        rows = matrix.take(tokens) if isinstance(matrix, Packed) else matrix.detach()[_indices(tokens, matrix)].float()
        if self._patch is not None:
            places = np.flatnonzero(np.isin(tokens, self._patched))
            sources = np.searchsorted(self._patched, tokens[places])
            return rows.index_copy(0, _indices(places, rows), self._patch.index_select(0, _indices(sources, rows)))
        if self._trained is not None and torch.is_grad_enabled():
            total, ids = self._gradient, _indices(tokens, rows)

            def learn(gradient: Tensor) -> None:
                total.index_add_(0, ids, gradient)

            rows.requires_grad_().register_hook(learn)  # type: ignore[no-untyped-call]
        return rows

    def learn_as_head(self, gradient: Tensor, inputs: Tensor) -> None:
        """`gradient` is [vocabulary, rows], for the logits of `inputs`."""
        if self._trained is not None:
            self._gradient.addmm_(
                gradient if self._patch is None else gradient[_indices(self._patched, inputs)], inputs
            )

    @property
    def _gradient(self) -> Tensor:
        assert self._trained is not None and self._trained.grad is not None
        return self._trained.grad


def _indices(values: np.ndarray, near: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=near.device)
