"""A transformers folder: its safetensors files and its config.json."""
