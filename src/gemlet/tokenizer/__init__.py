"""Private: between text and token ids, with the vocabularies that GGUF files and transformers folders hold."""

from gemlet.tokenizer.incremental import IncrementalPrompt
from gemlet.tokenizer.tokenizer import Tokenizer, load_tokenizer

__all__ = ["IncrementalPrompt", "Tokenizer", "load_tokenizer"]
