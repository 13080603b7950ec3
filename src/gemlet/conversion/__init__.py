"""Private: merging adapters into a model, and writing it as GGUF or safetensors."""

from gemlet.conversion.writer import write_model

__all__ = ["write_model"]
