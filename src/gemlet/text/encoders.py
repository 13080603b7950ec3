"""Hands a vocabulary to the library that splits text by its rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gemlet.checkpoint.vocabulary import BYTE, CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Merges, Scores, Vocabulary
from gemlet.text.merge_scores import merge_scores

if TYPE_CHECKING:
    import tokenizers

Encoder = Callable[[str], list[int]]

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_encoder(vocabulary: Vocabulary) -> Encoder:
    rules = vocabulary.rules
    if isinstance(rules, Merges):
        scores = None if vocabulary.byte_level else merge_scores(vocabulary.names, rules.pairs)
        rules = _pipeline(vocabulary, rules) if scores is None else Scores(scores)
    return _sentencepiece(vocabulary, rules) if isinstance(rules, Scores) else _tokenizers(vocabulary, rules)


def _sentencepiece(vocabulary: Vocabulary, scores: Scores) -> Encoder:
    import sentencepiece

    # Sentencepiece never produces a control piece, so that is also the kind for tokens out of every merge's reach.
    kinds = np.where((vocabulary.kinds == NORMAL) & np.isnan(scores.values), np.uint8(CONTROL), vocabulary.kinds)
    byte_fallback = np.count_nonzero(kinds == BYTE) == 256
    if not byte_fallback:
        kinds[kinds == BYTE] = CONTROL
    # It wants unique names and exactly one unknown piece; control pieces get theirs from their ids.
    names = [*vocabulary.names, b"<gemlet unknown>"]
    for token in np.flatnonzero(kinds == CONTROL).tolist():
        names[token] = b"<gemlet %d>" % token
    pieces = _piece_records(names, np.append(np.nan_to_num(scores.values), 0), np.append(kinds, np.uint8(UNKNOWN)))
    trainer = bytes([0x12, 5, 0x18, 2, 0x98, 0x02, int(byte_fallback)])  # model_type BPE, byte_fallback
    normalizer = bytes([0x1A, 4, 0x18, scores.space_prefix, 0x20, 0])  # add_dummy_prefix, remove_extra_whitespaces
    processor = sentencepiece.SentencePieceProcessor(model_proto=pieces + trainer + normalizer)
    encode: Encoder = processor.encode
    if byte_fallback:
        return encode
    ours, theirs = len(names) - 1, vocabulary.controls.get("<unk>")
    if theirs is None:
        return lambda text: [token for token in encode(text) if token != ours]
    return lambda text: [theirs if token == ours else token for token in encode(text)]


def _piece_records(names: list[bytes], scores: NDArray[np.floating], kinds: NDArray[np.uint8]) -> bytes:
    """The `pieces` field of a sentencepiece ModelProto.

    Lengths are written as two-byte varints whatever their value, so each name has 6 bytes before it and 7 after.
    """
    lengths = np.fromiter(map(len, names), np.int64, len(names))
    if lengths.max() + 10 >= 1 << 14:
        raise ValueError(f"a token has {lengths.max()} bytes")
    frames = np.empty((len(names), 13), np.uint8)
    for at, size in ((0, lengths + 10), (3, lengths)):  # the record, then the name inside it
        frames[:, at], frames[:, at + 1], frames[:, at + 2] = 0x0A, size & 0x7F | 0x80, size >> 7
    frames[:, 6], frames[:, 7:11] = 0x15, scores.astype("<f4").view(np.uint8).reshape(-1, 4)
    frames[:, 11], frames[:, 12] = 0x18, kinds
    runs = np.full(2 * len(names) + 1, 13)
    runs[0], runs[1::2], runs[-1] = 6, lengths, 7
    in_name = np.repeat(np.arange(len(runs)) & 1 == 1, runs)
    records = np.empty(len(in_name), np.uint8)
    records[in_name] = np.frombuffer(b"".join(names), np.uint8)
    records[~in_name] = frames.ravel()
    return records.tobytes()


def _pipeline(vocabulary: Vocabulary, merges: Merges) -> tokenizers.Tokenizer:
    from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

    ids = {name.decode(): token for token, name in enumerate(vocabulary.names)}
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
            first = [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=merges.pre_tokenizer != "llama3")
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*first, to_bytes])
    whole = np.flatnonzero(vocabulary.kinds == USER_DEFINED)
    pipeline.add_tokens([AddedToken(vocabulary.names[token].decode(), normalized=False) for token in whole])
    return pipeline


def _tokenizers(vocabulary: Vocabulary, pipeline: tokenizers.Tokenizer) -> Encoder:
    from tokenizers import AddedToken

    added = pipeline.get_added_tokens_decoder().values()
    mislabelled = [entry.content for entry in added if not entry.special and entry.content in vocabulary.controls]
    pipeline.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in mislabelled])
    pipeline.encode_special_tokens = True  # means: as ordinary text
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids
