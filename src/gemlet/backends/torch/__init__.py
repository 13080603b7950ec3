"""The PyTorch back end: definitions run eagerly, on CUDA, on Apple GPUs or on the CPU."""

from gemlet.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
