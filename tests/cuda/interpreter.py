"""A card that runs kernels in Triton's interpreter, on the host's memory.

The interpreter has no bfloat16 arithmetic and truncates where a GPU rounds, so it is taught both here. It also
forgets that a comparison of scalars gives a truth value.
"""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from gemlet.backends.cuda.cards import Card, Chip

# Few multiprocessors make for few, large programs, which the interpreter runs soonest.
SMALL_CHIP = Chip(90, 2, 232_448)


class InterpretedCard(Card):
    """It counts its launches, and fills new memory with NaN so that reading what nothing wrote shows."""

    def __init__(self, chip=SMALL_CHIP, name="Interpreter"):
        self.device, self.name, self.chip = torch.device("cpu"), name, chip
        self.launched = []

    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8)

    staging = allocate

    def prepare(self, kernels):
        pass

    def launcher(self, kernel, grid):
        def launch(*arguments):
            self.launched.append(kernel.name)
            with np.errstate(all="ignore"), _taught():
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
def _taught():
    builder, patch_lang = interpreter.InterpreterBuilder, interpreter._patch_lang
    cast, dot, binary, scopes = builder.cast_impl, builder.create_dot, builder.binary_op, []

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
        patch.setattr(builder, "cast_impl", rounding_cast)
        patch.setattr(builder, "binary_op", typed_binary)
        patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest))
        patch.setattr(interpreter, "_patch_lang", patch_once)
        yield
