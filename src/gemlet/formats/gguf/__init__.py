"""llama.cpp's GGUF: its container, and the metadata that describes a model."""
