from tests.tokenizer.conftest import gemma3, gemma4, reference4, samples, smol

__all__ = ["gemma3", "gemma4", "reference4", "samples", "smol"]
