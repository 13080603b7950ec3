"""Hands a vocabulary to the library that splits text by its rules: sentencepiece for scores, tokenizers for merges."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gemlet.tokenizer.merge_scores import merge_scores
from gemlet.tokenizer.stages import SPACE, text_stages
from gemlet.tokenizer.token_names import TokenNames, words
from gemlet.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Merges, Scores, Vocabulary

if TYPE_CHECKING:
    import tokenizers


Encoder = Callable[[str], list[int]]

_LARGE = 20_000  # tokens; fewer load too quickly to matter
_SHORT = 2_000  # characters
_SHORT_TEXTS = 48  # after so many, the whole model would have been the cheaper way

_HASH_BITS = 20
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)  # masks


def build_encoder(vocabulary: Vocabulary) -> Encoder:
    rules = vocabulary.rules
    if isinstance(rules, Merges):
        scores = None if vocabulary.byte_level else merge_scores(vocabulary.names, rules.pairs)
        rules = _pipeline(vocabulary, rules) if scores is None else Scores(scores)
    return ScoredEncoder(vocabulary, rules) if isinstance(rules, Scores) else _pipeline_encoder(vocabulary, rules)


def _pipeline(vocabulary: Vocabulary, merges: Merges) -> tokenizers.Tokenizer:
    from tokenizers import AddedToken, Tokenizer, models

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
    # The stages are read from JSON. The model is built directly, which spares writing out all its merges.
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    pipeline = Tokenizer.from_str(json.dumps(text_stages(merges.pre_tokenizer) | {"model": empty}))
    ignore_merges = bool(merges.pre_tokenizer and merges.pre_tokenizer.ignore_merges)
    pipeline.model = models.BPE(ids, pairs, byte_fallback=not vocabulary.byte_level, ignore_merges=ignore_merges)
    pipeline.add_tokens([AddedToken(names[token], normalized=False) for token in whole])
    return pipeline


def _pipeline_encoder(vocabulary: Vocabulary, pipeline: tokenizers.Tokenizer) -> Encoder:
    from tokenizers import AddedToken

    added = pipeline.get_added_tokens_decoder().values()
    mislabelled = [entry.content for entry in added if not entry.special and entry.content in vocabulary.controls]
    pipeline.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in mislabelled])
    pipeline.encode_special_tokens = True  # means: as ordinary text
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids


class ScoredEncoder:
    """Splits text by sentencepiece scores, without loading a large vocabulary for the sake of a short prompt.

    BPE only ever looks up parts of its text. So a model of just the tokens that may occur in a text splits it exactly
    as the whole model does, and is much quicker to build.
    """

    def __init__(self, vocabulary: Vocabulary, scores: Scores) -> None:
        self._vocabulary, self._scores = vocabulary, scores
        kinds = vocabulary.kinds
        if (longest := vocabulary.names.lengths.max()) + 10 >= 1 << 14:
            raise ValueError(f"a token has {longest} bytes")
        self._byte_fallback = bool(np.count_nonzero(kinds == BYTE) == 256)
        # Left out of every model: control tokens, and those beyond any merge's reach.
        self._usable = np.where(kinds == NORMAL, ~np.isnan(scores.values), kinds != CONTROL)
        if not self._byte_fallback:
            self._usable &= kinds != BYTE
        self._short_texts_left = _SHORT_TEXTS if len(kinds) >= _LARGE else 0

    def __call__(self, text: str) -> list[int]:
        if not text:
            return []
        if self._short_texts_left <= 0 or len(text) > _SHORT:
            self._short_texts_left = 0
            return self._whole(text)
        self._short_texts_left -= 1
        return self._model(self._usable & self._may_occur(text))(text)

    @cached_property
    def _whole(self) -> Encoder:
        return self._model(self._usable)

    @cached_property
    def _hashes(self) -> NDArray[np.int64]:
        """Of the first eight bytes of each name, or all of a shorter one."""
        names = self._vocabulary.names
        return _hash(words(names.data)[names.starts] & _FIRST_BYTES[np.minimum(names.lengths, 8)])

    def _may_occur(self, text: str) -> NDArray[np.bool_]:
        """True for every token that is part of `text`, and for some that are not."""
        spelled = (SPACE + text.replace(" ", SPACE)).encode() + bytes(7)
        seen = np.zeros(1 << _HASH_BITS, np.bool_)
        seen[_hash(words(spelled)[:, None] & _FIRST_BYTES[1:])] = True
        wanted: NDArray[np.bool_] = seen[self._hashes] | (self._vocabulary.kinds != NORMAL)
        return wanted

    def _model(self, included: NDArray[np.bool_]) -> Encoder:
        import sentencepiece

        vocabulary, tokens = self._vocabulary, np.flatnonzero(included)
        scores = np.nan_to_num(self._scores.values[tokens])
        pieces = _piece_records(vocabulary.names, tokens, scores, vocabulary.kinds[tokens])
        # Sentencepiece wants exactly one unknown piece.
        pieces += _piece_records(TokenNames.of([b"<gemlet unknown>"]), np.arange(1), np.zeros(1), np.array([UNKNOWN]))
        trainer = bytes([0x12, 5, 0x18, 2, 0x98, 0x02, self._byte_fallback])  # model_type BPE, byte_fallback
        # add_dummy_prefix, remove_extra_whitespaces
        normalizer = bytes([0x1A, 4, 0x18, self._scores.space_prefix, 0x20, 0])
        processor = sentencepiece.SentencePieceProcessor(model_proto=pieces + trainer + normalizer)
        token_of_piece = np.append(tokens, vocabulary.controls.get("<unk>", -1))

        def encode(text: str) -> list[int]:
            ids = token_of_piece[processor.encode(text)]
            found: list[int] = ids[ids >= 0].tolist()
            return found

        return encode


def _hash(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (keys * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _HASH_BITS)).view(np.int64)


def _piece_records(
    names: TokenNames, tokens: NDArray[np.intp], scores: NDArray[np.floating], kinds: NDArray[np.integer]
) -> bytes:
    """The `pieces` field of a sentencepiece ModelProto.

    Lengths are written as two-byte varints whatever their value, so each name has 6 bytes before it and 7 after.
    """
    lengths = names.lengths[tokens]
    frames = np.empty((len(tokens), 13), np.uint8)
    for at, size in ((0, lengths + 10), (3, lengths)):  # the record, then the name inside it
        frames[:, at], frames[:, at + 1], frames[:, at + 2] = 0x0A, size & 0x7F | 0x80, size >> 7
    frames[:, 6], frames[:, 7:11] = 0x15, scores.astype("<f4").view(np.uint8).reshape(-1, 4)
    frames[:, 11], frames[:, 12] = 0x18, kinds
    runs = np.full(2 * len(tokens) + 1, 13)
    runs[0], runs[1::2], runs[-1] = 6, lengths, 7 if len(tokens) else 0
    in_name = np.repeat(np.arange(len(runs)) & 1 == 1, runs)
    sources = np.repeat(names.starts[tokens] - (np.cumsum(lengths) - lengths), lengths)
    sources += np.arange(len(sources))
    records = np.empty(len(in_name), np.uint8)
    records[in_name] = np.frombuffer(names.data, np.uint8)[sources]
    records[~in_name] = frames.ravel()
    return records.tobytes()
