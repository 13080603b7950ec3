"""Pretend GPUs. They compute on the CPU, and refuse as CUDA does to mix tensors from different devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")


class PretendGpus(TorchFunctionMode):
    """While this is entered, each tensor remembers the device that it was asked to be on."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == Tensor.device.__get__:
            return device_of(args[0])
        places = {device_of(tensor) for tensor in _tensors([args, list(kwargs.values())])}
        if function is Tensor.copy_:
            return function(*args, **kwargs)
        assert len(places) <= 1, f"{function} mixes {places}"
        assert function is not Tensor.numpy or places == {HOST}, "numpy() of a tensor on a GPU"

        here = places.pop() if places else HOST
        asked = [value for value in (*args, kwargs.pop("device", None)) if isinstance(value, torch.device)]
        there = HOST if function is Tensor.cpu else asked[0] if asked else here
        result = function(*(HOST if isinstance(value, torch.device) else value for value in args), **kwargs)
        if there != here:
            result = result.clone()
        for tensor in _tensors([result]):
            tensor.pretend_device = there
        return result


def device_of(tensor: Tensor) -> torch.device:
    return getattr(tensor, "pretend_device", HOST)


def _tensors(values) -> list[Tensor]:
    nested = [tensor for value in values if isinstance(value, list | tuple) for tensor in _tensors(value)]
    return nested + [value for value in values if isinstance(value, Tensor)]
