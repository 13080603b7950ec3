from tests.tokenizer.conftest import gemma3, gemma4, gemma4_json, reference4, samples, smol

__all__ = ["gemma3", "gemma4", "gemma4_json", "reference4", "samples", "smol"]
