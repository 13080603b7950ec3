"""Private: between text and token ids, with the vocabularies that GGUF files and transformers folders hold."""

from gemlet.tokenizer.incremental import IncrementalPrompt
from gemlet.tokenizer.loader import load_tokenizer
from gemlet.tokenizer.tokenizer import Tokenizer

__all__ = ["IncrementalPrompt", "Tokenizer", "load_tokenizer"]
