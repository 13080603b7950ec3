"""The CPU back end: definitions are recorded once, and C++ replays them on its own threads."""

from gemlet.backends.native.backend import NativeBackend
from gemlet.backends.native.weights import dequantise

__all__ = ["NativeBackend", "dequantise"]
