"""Private: merging adapters into a model, and writing it as GGUF or safetensors."""
