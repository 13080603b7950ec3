"""From a device's name to a back end. torch is imported only when it may be used, since that takes seconds."""

import importlib.util
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from gemlet.backends.base import Backend, KvType, StoredSketch
from gemlet.errors import GemletError, needs_extra
from gemlet.formats.tensors import StoredTensor
from gemlet.model.spec import ModelSpec
from gemlet.system import IS_MAC, has_gpu_driver

_DEVICES = re.compile(r"auto|cpu|torch-cpu|mps|(torch-)?cuda(:(0|[1-9][0-9]{0,2}))?")

_LEAST_TRITON = (3, 6)


class UnusableError(GemletError):
    """A device that is present cannot run a model, though the CPU may."""


class TooLargeError(UnusableError):
    """A model's weights do not fit the memory of the devices that it was given."""


def choose_device(device: str, *, any_gpu: bool = False) -> str:
    """Check that `device` is present, and replace "auto" with "cuda", "mps" or "cpu".

    "auto" takes a GPU only for the cuda back end, since the torch back end is not known to decode faster than the
    native one. Training asks for `any_gpu`.
    """
    if not isinstance(device, str) or not _DEVICES.fullmatch(device):
        raise GemletError(
            f"The device {device!r} is not one of auto, cpu, cuda, cuda:N, mps, torch-cuda and torch-cpu."
        )
    if device == "cpu" or (device == "auto" and not (_gpu_is_possible() if any_gpu else _kernels_are_possible())):
        return "cpu"
    try:
        import torch
    except (ImportError, OSError) as error:
        if device == "auto":
            return "cpu"
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise GemletError(needs_extra(f"The device {device}", "torch")) from None
        raise GemletError(f"The device {device} needs PyTorch, which fails to load: {error}.") from None

    if device == "auto" and not any_gpu:
        return "cuda" if torch.cuda.is_available() and runs_kernels("cuda", instead="the CPU") else "cpu"
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise GemletError("The device mps is not available: PyTorch sees no Apple GPU.")
    if "cuda" in device:
        if not torch.cuda.is_available():
            cause = "PyTorch sees no GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"  # type: ignore[no-untyped-call]
            raise GemletError(f"The device {device} is not available: {cause}.")
        if int(device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
            raise GemletError(f"The device {device} is not available: the last GPU is cuda:{count - 1}.")
    return device


def runs_kernels(device: str, instead: str = "PyTorch's slower kernels") -> bool:
    """Whether a chosen device gets the cuda back end: NVIDIA's from Ampere on, with a Triton that is new enough."""
    if not device.startswith("cuda"):
        return False
    import torch

    if not torch.version.cuda:  # AMD's GPUs have this device's name too
        return False
    indices = range(torch.cuda.device_count()) if device == "cuda" else [torch.device(device).index]
    if any(torch.cuda.get_device_capability(index)[0] < 8 for index in indices):
        return False
    try:
        import triton
    except ImportError:
        pass
    else:
        if tuple(map(int, triton.__version__.split(".")[:2])) >= _LEAST_TRITON:
            return True
    warnings.warn(f"Using {instead}. {needs_extra('The cuda back end', 'cuda')}", stacklevel=2)
    return False


def check_types(kv_type: object, dtype: object) -> None:
    if kv_type not in ("f16", "q8"):
        raise GemletError(f"The KV type {kv_type!r} is neither f16 nor q8.")
    if dtype not in (None, "bfloat16", "float32"):
        raise GemletError(f"The dtype {dtype!r} is neither bfloat16 nor float32 (Gemma overflows float16).")


def open_backend(
    spec: ModelSpec,
    tensors: Mapping[str, StoredTensor],
    *,
    device: str = "auto",
    threads: int | None = None,
    kv_type: KvType = "f16",
    dtype: str | None = None,
    sketch: StoredSketch | None = None,
    on_fallback: Callable[[], None] | None = None,
    any_gpu: bool = False,
) -> Backend:
    """With "auto", a model that the GPUs cannot run, such as one too large for them, runs on the CPU.

    `on_fallback` is called before that, and may refuse by raising. `any_gpu` is as for `choose_device`.
    """
    check_types(kv_type, dtype)
    chosen = choose_device(device, any_gpu=any_gpu)
    if chosen != "cpu":
        try:
            if runs_kernels(chosen):
                from gemlet.backends.cuda.loader import open_on_cards

                return open_on_cards(spec, tensors, chosen, kv_type, dtype, or_torch=any_gpu or device != "auto")
            from gemlet.backends.torch import TorchBackend

            named = chosen.replace("torch-cuda", "cuda")
            return TorchBackend(spec, tensors, named, threads=threads, kv_type=kv_type, dtype=dtype)
        except UnusableError as error:
            if device != "auto":
                raise
            if on_fallback:
                on_fallback()
            warnings.warn(f"Using the CPU. {error}", stacklevel=2)
    elif dtype:
        raise GemletError("A dtype applies only to GPUs and torch-cpu; the device cpu uses the file's own types.")

    from gemlet.backends.native import NativeBackend

    return NativeBackend(spec, tensors, threads, kv_type, sketch)


def _gpu_is_possible() -> bool:
    """False if the machine has no GPU driver, or torch is missing or built for CPUs alone."""
    return has_gpu_driver() and (IS_MAC or _torch_may_have("cuda") or _torch_may_have("hip"))


def _kernels_are_possible() -> bool:
    """False if it is certain that the cuda back end cannot run."""
    return not IS_MAC and has_gpu_driver() and _torch_may_have("cuda") and bool(importlib.util.find_spec("triton"))


def _torch_may_have(toolkit: str) -> bool:
    found = importlib.util.find_spec("torch")
    if not found or not found.origin:
        return False
    try:
        version = Path(found.origin).with_name("version.py").read_text()
    except OSError:
        return True
    return not re.search(rf"^{toolkit}\b.*= None$", version, re.MULTILINE)
