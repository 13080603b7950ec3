"""Gemma's tokenizer.json is read without the library, and gives the library's ids."""

import json
import random

import tokenizers

from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.hf import folder_vocabulary
from gemlet.tokenizer.vocabulary import Merges


def test_added_tokens_split_as_in_the_library(reference4, tmp_path):
    pipeline = tokenizers.Tokenizer.from_str(reference4.backend_tokenizer.to_str())
    added = ["\n", "\n\n", "\t\t", "▁▁", "▁▁▁", "<table>", "gemletword", "the gemletword", 'a"\\b']
    pipeline.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in added])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    vocabulary = folder_vocabulary(tmp_path, gemma=True)
    assert isinstance(vocabulary.rules, Merges)
    tokenizer, rng = Tokenizer(vocabulary), random.Random(0)
    parts = [name.replace("▁", " ") for name in added] + [" ", "the", "中文", ">", "</", "\\", '"', "\U000e0fff"]
    for _ in range(500):
        text = "".join(rng.choices(parts, k=rng.randint(1, 20)))
        assert tokenizer.encode(text) == pipeline.encode(text, add_special_tokens=False).ids, json.dumps(text)
