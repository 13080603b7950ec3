"""A card that runs kernels in Triton's interpreter, on the host's memory.

The interpreter has no bfloat16 arithmetic and truncates where a GPU rounds, so it is taught both here. It also
forgets that a comparison of scalars gives a truth value, and gives zeros where a GPU gives anything.
"""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.multiprocessing.reductions import StorageWeakRef
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from gemlet.backends.cuda.cards import Card, Chip

# Few multiprocessors make for few, large programs, which the interpreter runs soonest.
SMALL_CHIP = Chip(90, 2, 232_448)


class InterpretedCard(Card):
    """New memory is full of NaN, so that reading what nothing wrote shows, and a kernel may touch no other."""

    def __init__(self, chip=SMALL_CHIP, name="Interpreter"):
        self.device, self.name, self.chip = torch.device("cpu"), name, chip
        self._allocations = []

    def allocate(self, size):
        room = self.staging(size + 512)
        memory = room[-room.data_ptr() % 512 :][:size]  # aligned as on a GPU
        self._allocations.append((StorageWeakRef(memory.untyped_storage()), memory.data_ptr(), size))
        return memory

    def staging(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8)

    def prepare(self, kernels):
        pass

    def launcher(self, kernel, grid):
        def launch(*arguments):
            self._allocations = [each for each in self._allocations if not each[0].expired()]
            owned = np.array([(0, 0), *sorted(each[1:] for each in self._allocations)], np.uint64)
            with np.errstate(all="ignore"), _taught(), _confined(owned[:, 0].copy(), owned.sum(1)):
                kernel.function()[grid](*arguments)

        return launch

    def current(self):
        return nullcontext()

    def capture(self, launch_all):
        return lambda: launch_all()

    def synchronize(self):
        pass

    def release_unused(self):
        pass


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def _confined(starts, ends):
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers, mask):
        addresses, size = pointers.data[mask.data], pointers.get_element_ty().primitive_bitwidth // 8
        assert (addresses + size <= ends[starts.searchsorted(addresses, "right") - 1]).all(), "not the card's memory"
        assert not (addresses % size).any(), "misaligned"

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", checked_load)
        patch.setattr(builder, "create_masked_store", checked_store)
        yield


@contextmanager
def _taught():
    builder, patch_lang = interpreter.InterpreterBuilder, interpreter._patch_lang
    cast, dot, binary, scopes = builder.cast_impl, builder.create_dot, builder.binary_op, []
    load = TritonSemantic.load

    def unfilled_load(self, pointers, mask, other, *rest):
        if mask is not None and other is None:
            other = self.to_tensor(float("nan") if pointers.dtype.element_ty.is_floating() else -1)
        return load(self, pointers, mask, other, *rest)

    def rounding_cast(self, source, to):
        if to.scalar != tl.bfloat16:
            return cast(self, _widened(source), to)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)

    def typed_binary(self, *operands):
        result = binary(self, *operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def patch_once(function):
        """The interpreter would patch the language anew for every call of a function, which is most of its time."""
        modules = {value for value in function.__globals__.values() if value is tl or value is tl.core}
        if modules not in scopes:
            scopes.append(modules)
            return patch_lang(function)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonSemantic, "load", unfilled_load)
        patch.setattr(builder, "cast_impl", rounding_cast)
        patch.setattr(builder, "binary_op", typed_binary)
        patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest))
        patch.setattr(interpreter, "_patch_lang", patch_once)
        yield
