"""A model's weights in training: those that the optimiser moves, and the frozen ones, which may stay quantised."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemlet.adapters import adaptable
from gemlet.backends.base import Floats, Ints
from gemlet.backends.torch.packed import Packed
from gemlet.backends.torch.weights import ON_DISK, Weights, dtype_of
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.model.adapter import LowRank
from gemlet.model.spec import ModelSpec, Shapes
from gemlet.tuning.settings import Recipe

Matrix = Tensor | Packed

# The name under which the rows of new terms are trained.
_TERM_ROWS = "embedding.rows"


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix.T`, in the type of `x`."""
    if isinstance(matrix, Packed):
        result: Tensor = _PackedProduct.apply(x, matrix)  # type: ignore[no-untyped-call]
        return result
    return x @ matrix.to(x.dtype).T


class _PackedProduct(torch.autograd.Function):
    """Unpacks again in the backward pass, so that no more than one matrix is ever unpacked."""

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
        """The rows of `tokens` in float32. Their gradients flow back to whatever is trained."""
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

    def add_head_gradient(self, gradient: Tensor, inputs: Tensor) -> None:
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


def ranks_of(spec: ModelSpec, recipe: Recipe) -> dict[str, int]:
    """By matrix, for those that the adapter changes."""
    if recipe.full:
        return {}
    kinds = {name: name.rpartition(".")[2] for name in adaptable(spec)}
    ranks = recipe.ranks
    if unknown := [kind for kind in ranks if kind not in kinds.values() and kind not in Recipe().ranks]:
        known = ", ".join(dict.fromkeys(kinds.values()))
        raise GemletError(f"--rank names {unknown[0]}, but this model has attention, mlp, {known}.")
    if not (found := {name: ranks[kind] for name, kind in kinds.items() if ranks.get(kind)}):
        raise GemletError("--rank is 0 for every kind of matrix that this model has, which leaves nothing to train.")
    return found


def trained_shapes(spec: ModelSpec, recipe: Recipe) -> Shapes:
    """Without the rows of new terms."""
    shapes = spec.shapes()
    if recipe.full:
        # The per-layer table is larger than the rest of its model, and a layer's scale is a constant in Gemma 4.
        return {name: shape for name, shape in shapes.items() if name not in ON_DISK and not name.endswith(".scale")}
    trained: Shapes = {}
    for name, rank in ranks_of(spec, recipe).items():
        outputs, inputs = shapes[name]
        trained |= {name + ".a": (rank, inputs), name + ".b": (outputs, rank)}
    return trained


class TrainingWeights(Weights):
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        *,
        packed: bool = False,
        spellings: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        """`spellings` gives, for the id of each new term, the tokens that spelled it before."""
        super().__init__(checkpoint.tensors, torch.float32 if recipe.full else dtype, device)
        self.compute, self._is_packed = dtype, packed
        self._packed: dict[tuple[str, int | None], Packed] = {}
        self._scales = {name: (recipe.alpha or 2 * r) / r for name, r in ranks_of(checkpoint.spec, recipe).items()}
        self._term_ids = np.array(sorted(spellings or ()), np.int32)
        self.trained: dict[str, Tensor] = {}  # float32; checkpoints store them by these names

        random = torch.Generator().manual_seed(recipe.seed)
        for name, shape in trained_shapes(checkpoint.spec, recipe).items():
            if recipe.full:
                self._train_whole(name, shape)
            else:
                bound = shape[1] ** -0.5 if name.endswith(".a") else 0.0  # as PEFT starts
                self.trained[name] = torch.empty(shape).uniform_(-bound, bound, generator=random).to(device)
        if spellings:
            self._start_terms([spellings[token] for token in self._term_ids.tolist()], recipe.full)

        # One buffer, so that clipping, clearing and summing over processes are one call each.
        self.gradients = torch.zeros(sum(tensor.numel() for tensor in self.trained.values()), device=device)
        parts = torch.split(self.gradients, [tensor.numel() for tensor in self.trained.values()])
        for tensor, part in zip(self.trained.values(), parts, strict=True):
            tensor.requires_grad_().grad = part.view_as(tensor)

        self.embedding = Table(self._operand("embedding"), dtype, self._term_ids, self.trained.get(_TERM_ROWS))
        self.head = self.embedding if checkpoint.spec.tied_head else Table(self._operand("head"), dtype)

    def vector(self, name: str, device: torch.device) -> Tensor:
        return self.trained[name] if name in self.trained else super().vector(name, device)

    def apply(self, x: Tensor, name: str, expert: int | None = None) -> Tensor:
        """`x` through a matrix and its adapter."""
        x = x.to(dtype_of(name, self._tensors[name].shape, self.compute))
        y = product(x, self._operand(name, expert))
        if name not in self._scales:
            return y.float()
        a, b = (self.trained[name + part].to(x.dtype) for part in (".a", ".b"))
        return torch.addmm(y, x @ a.T, b.T, alpha=self._scales[name]).float()

    def low_ranks(self) -> dict[str, LowRank]:
        values = {name: _array(tensor) for name, tensor in self.trained.items()}
        return {name: LowRank(values[name + ".a"], values[name + ".b"], scale) for name, scale in self._scales.items()}

    def term_rows(self) -> dict[int, Floats]:
        """Empty after full tuning, where they are part of the embedding."""
        rows = self.trained.get(_TERM_ROWS)
        return {} if rows is None else dict(zip(self._term_ids.tolist(), _array(rows), strict=True))

    def whole(self) -> dict[str, Floats]:
        """What full tuning changed, by the names of `ModelSpec.shapes`."""
        found = {}
        for name, stored in self._tensors.items():
            if name in self.trained:
                found[name] = _array(self.trained[name])
            elif f"{name}.0" in self.trained:
                found[name] = np.stack([_array(self.expert(name, index)) for index in range(stored.shape[0])])
        return found

    def _train_whole(self, name: str, shape: tuple[int, ...]) -> None:
        if len(shape) == 3:
            self.trained |= {f"{name}.{index}": self.expert(name, index) for index in range(shape[0])}
        else:
            self.trained[name] = self.matrix(name) if len(shape) == 2 else self.vector(name, self.home)

    def _start_terms(self, spellings: Sequence[Sequence[int]], full: bool) -> None:
        """A term starts as the mean of its old tokens, stretched to their length: a mean is shorter than its parts."""
        table, rows = Table(self._operand("embedding"), self.compute), []
        for tokens in spellings:
            old = table.take(np.array(tokens, np.int32))
            rows.append(torch.nn.functional.normalize(old.mean(0), dim=0) * old.norm(dim=1).mean())
        if full:
            self.trained["embedding"][self._term_ids.tolist()] = torch.stack(rows)
        else:
            self.trained[_TERM_ROWS] = torch.stack(rows)

    def _operand(self, name: str, expert: int | None = None) -> Matrix:
        if not self._is_packed:
            return self.matrix(name) if expert is None else self.expert(name, expert)
        if (name, expert) not in self._packed:
            stored = self._tensors[name]
            self._packed[name, expert] = Packed(stored if expert is None else stored.expert(expert), self.home)
        return self._packed[name, expert]


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy()
