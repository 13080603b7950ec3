"""Which device holds which layers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from gemlet.backends.base import LEAST_CONTEXT, KvType, OutOfMemoryError
from gemlet.backends.devices import TooLargeError
from gemlet.backends.torch.pages import token_bytes
from gemlet.backends.torch.weights import ON_DISK, dtype_of
from gemlet.model.spec import ModelSpec, layer_of
from gemlet.system import total_memory

# Kept free on each device for a step's activations, gathered keys, scores and logits.
WORKING_BYTES = 3 << 29


def place(spec: ModelSpec, device: str, dtype: torch.dtype, kv_type: KvType) -> list[torch.device]:
    return place_parts(
        part_bytes(spec, dtype, kv_type), WORKING_BYTES, device, f"as {str(dtype).removeprefix('torch.')}"
    )


def place_parts(costs: Sequence[int], working: int, device: str, form: str) -> list[torch.device]:
    """The device of what belongs to no layer, and then that of each layer. Only "cuda" may mean several.

    Each device keeps `working` bytes free. `form` says in the error how the weights are held.
    """
    first = torch.device({"cuda": "cuda:0", "mps": "mps:0", "torch-cpu": "cpu"}.get(device, device))
    free = {first: free_bytes(first)}
    # Asking about a GPU takes some of its memory, so the others are left alone if the first will do.
    if device == "cuda" and sum(costs) + working > free[first]:
        others = [torch.device("cuda", index) for index in range(1, torch.cuda.device_count())]
        free |= {other: free_bytes(other) for other in others}
    if devices := split(costs, {device: size - working for device, size in free.items()}):
        return devices
    found = " and ".join(f"{_gib(size)} on {device}" for device, size in free.items())
    raise TooLargeError(
        f"This model needs {_gib(sum(costs))} {form}, in whole layers, and "
        f"{_gib(working)} more on each device that it uses, but what is free is {found}; use a smaller model, or "
        "a quantised file on the device cpu."
    )


def part_bytes(spec: ModelSpec, dtype: torch.dtype, kv_type: KvType) -> list[int]:
    """The bytes of what belongs to no layer, and then of each layer with its share of the least context."""
    costs = [0] * (1 + len(spec.layers))
    for name, shape in spec.shapes().items():
        if name not in ON_DISK:
            layer = layer_of(name)
            costs[0 if layer is None else 1 + layer] += math.prod(shape) * dtype_of(name, shape, dtype).itemsize
    for index in spec.kv_owners:
        owner = spec.layers[index]
        tokens = min(LEAST_CONTEXT, spec.context, owner.window or spec.context)
        costs[1 + index] += tokens * token_bytes(owner, dtype, kv_type)
    return costs


def split(costs: Sequence[int], room: Mapping[torch.device, int]) -> list[torch.device] | None:
    """One device if any holds it all. If not, consecutive parts on each, filling them evenly to leave room for KV."""
    for device, size in room.items():
        if sum(costs) <= size:
            return [device] * len(costs)
    for percent in range(1, 101):
        devices: list[torch.device] = []
        for device, size in room.items():
            left = size * percent // 100
            while len(devices) < len(costs) and costs[len(devices)] <= left:
                left -= costs[len(devices)]
                devices.append(device)
        if len(devices) == len(costs):
            return devices
    return None


def release_unused(device: torch.device) -> None:
    """PyTorch keeps a GPU's freed memory for itself until it is told to return it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return total_memory()  # all of it, since the system can give back what it uses for cached files


def lacks_memory(error: RuntimeError) -> bool:
    """Only CUDA has an exception of its own for this. The words are those of Apple's allocator and of the CPU's."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words)


@contextmanager
def memory_checked() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        raise OutOfMemoryError(
            "PyTorch ran out of memory; use a shorter prompt, fewer requests at once, KV type q8 or a smaller model."
        ) from None


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.1f} GiB"
