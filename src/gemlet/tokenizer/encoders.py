"""Hands a vocabulary to the library that splits text by its rules."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gemlet.tokenizer.merge_scores import merge_scores
from gemlet.tokenizer.scored import Encoder, ScoredEncoder
from gemlet.tokenizer.vocabulary import LLAMA3_WORDS, SPACE, USER_DEFINED, Merges, Scores, Vocabulary

if TYPE_CHECKING:
    import tokenizers


def build_encoder(vocabulary: Vocabulary) -> Encoder:
    rules = vocabulary.rules
    if isinstance(rules, Merges):
        scores = None if vocabulary.byte_level else merge_scores(vocabulary.names, rules.pairs)
        rules = _pipeline(vocabulary, rules) if scores is None else Scores(scores)
    return ScoredEncoder(vocabulary, rules) if isinstance(rules, Scores) else _tokenizers(vocabulary, rules)


def _pipeline(vocabulary: Vocabulary, merges: Merges) -> tokenizers.Tokenizer:
    from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

    names = [name.decode() for name in vocabulary.names]
    whole = np.flatnonzero(vocabulary.kinds == USER_DEFINED).tolist()
    for token in whole:
        # Added tokens are found before spaces are replaced. Runs of spaces are left to the merges.
        if names[token].strip(SPACE) == names[token] and not vocabulary.byte_level:
            names[token] = names[token].replace(SPACE, " ")
    ids = {name: token for token, name in enumerate(names)}
    pairs = [pair.decode().partition(" ")[::2] for pair in merges.pairs.raw()]
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            raise ValueError(f"its merge of {left!r} and {right!r} is not among its tokens")
    model = models.BPE(
        ids, pairs, byte_fallback=not vocabulary.byte_level, ignore_merges=merges.pre_tokenizer == "llama3"
    )
    pipeline = Tokenizer(model)
    if merges.pre_tokenizer is None:
        pipeline.normalizer = normalizers.Replace(" ", SPACE)
    else:
        first: list[pre_tokenizers.PreTokenizer] = []
        if merges.pre_tokenizer == "smollm":
            first = [pre_tokenizers.Digits(individual_digits=True)]
        elif merges.pre_tokenizer == "llama3":
            first = [pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=merges.pre_tokenizer != "llama3")
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*first, to_bytes])
    pipeline.add_tokens([AddedToken(names[token], normalized=False) for token in whole])
    return pipeline


def _tokenizers(vocabulary: Vocabulary, pipeline: tokenizers.Tokenizer) -> Encoder:
    from tokenizers import AddedToken

    added = pipeline.get_added_tokens_decoder().values()
    mislabelled = [entry.content for entry in added if not entry.special and entry.content in vocabulary.controls]
    pipeline.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in mislabelled])
    pipeline.encode_special_tokens = True  # means: as ordinary text
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids
