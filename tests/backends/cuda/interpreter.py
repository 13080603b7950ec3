"""A card that runs kernels in Triton's interpreter, on the host's memory.

The interpreter has no bfloat16 arithmetic and truncates where a GPU rounds, so it is taught both here. It also
forgets that a comparison of scalars gives a truth value, and gives zeros where a GPU gives anything. Importing this
module changes Triton for good: a process that interprets kernels cannot compile them anyway.
"""

import warnings
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from torch.multiprocessing.reductions import StorageWeakRef
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from gemlet.backends.cuda.cards import Card, Chip

# Few multiprocessors make for few, large programs, which the interpreter runs soonest.
SMALL_CHIP = Chip(90, 2, 232_448)


class InterpretedCard(Card):
    """New memory is full of NaN, so that reading what nothing wrote shows, and a kernel may touch no other."""

    def __init__(self, chip=SMALL_CHIP, name="Interpreter"):
        self.device, self.name, self.chip = torch.device("cpu"), name, chip
        self._allocations = []

    def allocate(self, size):
        room = torch.full((size + 512,), 0xFF, dtype=torch.uint8)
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
            interpreter_builder.owned = owned[:, 0].copy(), owned.sum(1)
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                kernel.function()[grid](*arguments)

        return launch

    def current(self):
        return nullcontext()

    def capture(self, launch_all):
        return lambda: launch_all()

    def synchronize(self):
        pass

    def free_bytes(self):
        return 8 << 30

    def release_unused(self):
        pass


class _Builder(interpreter.InterpreterBuilder):
    def create_masked_load(self, pointers, mask, *rest):
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        self._check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def cast_impl(self, source, to):
        if to.scalar is not tl.bfloat16:
            return super().cast_impl(_widened(source), to)
        bits = _widened(source).data.astype(np.float32).view(np.uint32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return TensorHandle(np.where(bits << 1 > 0xFF000000, 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)

    def binary_op(self, *operands):
        result = super().binary_op(*operands)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    def create_dot(self, a, b, *rest):
        return super().create_dot(_widened(a), _widened(b), *rest)

    def _check(self, pointers, mask):
        (starts, ends), size = self.owned, pointers.get_element_ty().primitive_bitwidth // 8
        addresses = pointers.data[mask.data]
        assert (addresses + size <= ends[starts.searchsorted(addresses, "right") - 1]).all(), "not the card's memory"
        assert not (addresses & (size - 1)).any(), "misaligned"


class _Semantic(TritonSemantic):
    def load(self, pointers, mask, other, *rest):
        if mask is not None and other is None:
            other = self.to_tensor(float("nan") if pointers.dtype.element_ty.is_floating() else -1)
        return super().load(pointers, mask, other, *rest)


def _widened(handle):
    if handle.dtype.scalar is not tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


class _Recording:
    """What one of the language's operations asked of the builder, to be repeated for other operands of those types.

    Most of the interpreter's time goes into working that out. It is the compiler's code that does so, and it therefore
    looks at types and constants only.
    """

    def __init__(self, operation, arguments, options):
        # Copies, so that two operands can be told apart even if they are the same tensor this time.
        arguments = [_with_handle(x, x.handle.clone()) if type(x) is tl.tensor else x for x in arguments]
        self._values, self._calls = [x.handle for x in arguments if type(x) is tl.tensor], []
        interpreter_semantic.builder = self
        try:
            self.result = operation(*arguments, **options)
        finally:
            interpreter_semantic.builder = interpreter_builder
        self._place = self._place_of(self.result.handle)
        del self._values[:]

    def __getattr__(self, name):
        method = getattr(interpreter_builder, name)

        def call(*arguments):
            result, places = method(*arguments), list(map(self._place_of, arguments))
            if operands := [(index, place) for index, place in enumerate(places) if place is not None]:
                constants = [x if place is None else None for x, place in zip(arguments, places, strict=True)]
                self._calls.append((method, constants, operands))
                self._values.append(result)
            return result

        return call if callable(method) else method

    def repeat(self, values):
        for method, constants, operands in self._calls:
            arguments = constants.copy()
            for index, place in operands:
                arguments[index] = values[place]
            values.append(method(*arguments))
        return self.result if self._place is None else _with_handle(self.result, values[self._place])

    def _place_of(self, x):
        return next((place for place, value in enumerate(self._values) if value is x is not None), None)


def _with_handle(tensor, handle):
    new = object.__new__(tl.tensor)
    new.__dict__ = {**tensor.__dict__, "handle": handle}
    return new


def _describe(x):
    if type(x) is tl.tensor:
        kind = x.type.__dict__
        return kind.get("description") or kind.setdefault("description", f"a tensor of {x.type}")
    return tuple(map(_describe, x)) if isinstance(x, tuple | list | tl.tuple) else repr(x)


def _recorded(operation):
    recordings = {}

    def run(*arguments, **options):
        if interpreter_semantic.builder is not interpreter_builder or tl.tensor in map(type, options.values()):
            return operation(*arguments, **options)
        key = (*map(_describe, arguments), repr(options))
        if recording := recordings.get(key):
            return recording.repeat([x.handle for x in arguments if type(x) is tl.tensor])
        recordings[key] = _Recording(operation, arguments, options)
        return recordings[key].result

    return run


def _teach():
    interpreter_builder.__class__, interpreter_semantic.__class__ = _Builder, _Semantic
    # The interpreter works out whether each integer overflows, and then ignores the answer.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    numpy_type, numpy_types = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: (
        numpy_types.get(name := kind.scalar.name) or numpy_types.setdefault(name, numpy_type(kind))
    )
    # It would also patch the language anew for every call of a function.
    interpreter._patch_lang(type("Kernel", (), {"__globals__": {"tl": tl, "core": tl.core}}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()

    arithmetic = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]
    others = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "getitem"]
    for name in ["to", *(f"__{name}__" for name in [*arithmetic, *(f"r{name}" for name in arithmetic), *others])]:
        setattr(tl.tensor, name, _recorded(getattr(tl.tensor, name)))
    for name in ("load", "store", "where", "arange", "full", "minimum", "maximum", "abs", "exp", "exp2", "rsqrt"):
        setattr(tl, name, _recorded(getattr(tl, name)))
    for name in ("reshape", "expand_dims", "broadcast_to", "permute", "trans", "join", "gather"):
        setattr(tl, name, _recorded(getattr(tl, name)))


_teach()
