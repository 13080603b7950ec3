"""Turns a list of merges back into the sentencepiece scores that it was derived from.

Gemma 4's 515,000 merges take `tokenizers` 1.7 s and 280 MB to load; sentencepiece needs a tenth of that for the
scores. Both split text alike if (1) every way to cut a token into two tokens is a merge and (2) a token's merges are
adjacent in rank: then the best merge always yields the best token. How the merges of one token are ordered cannot
matter, since BPE on a given string passes through only one state of two parts.
"""

import hashlib
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gemlet.formats.gguf.container import StringArray
from gemlet.storage import home, write_atomically
from gemlet.tokenizer.token_names import TokenNames

_VERSION = 1
_WORTH_CACHING = 20_000  # merges; fewer are checked in under 50 ms


def merge_scores(names: TokenNames, pairs: StringArray) -> NDArray[np.float32] | None:
    """A score for each token (NaN if no merge yields it), or None when no scores mean the same as these merges."""
    if len(pairs) < _WORTH_CACHING:
        return _derive(list(names), pairs.raw())
    key = hashlib.sha256(names.data)
    for part in (names.starts.data, names.lengths.data, pairs.packed()[0]):
        key.update(part)
    path = home() / "tokenizers" / f"{key.hexdigest()[:32]}.scores{_VERSION}"
    scores = _load(path, len(names))
    if scores is None:
        scores = _derive(list(names), pairs.raw())
        if scores is not None:
            _store(path, scores)
    return scores


def _derive(names: list[bytes], pairs: list[bytes]) -> NDArray[np.float32] | None:
    ids = {name: token for token, name in enumerate(names)}
    results = np.fromiter((ids.get(pair.replace(b" ", b"", 1), -1) for pair in pairs), np.int64, len(pairs))
    if not pairs or results.min() < 0 or len(ids) < len(names):
        return None
    del ids, pairs
    texts = [name.decode() for name in names]
    known = set(texts)
    tokens, first, counts = np.unique(results, return_index=True, return_counts=True)
    last = len(results) - 1 - np.unique(results[::-1], return_index=True)[1]
    for token, count, span in zip(tokens.tolist(), counts.tolist(), (last - first + 1).tolist(), strict=True):
        text = texts[token]
        if count != sum(text[:cut] in known and text[cut:] in known for cut in range(1, len(text))):
            return None
        # Runs of one blank character share a score, so their merges interleave, longest left part first. Both
        # libraries then grow a run from its left end as far as it goes.
        if span != count and (len(set(text)) > 1 or text[0] not in "▁\t\n"):
            return None
    scores = np.where(np.fromiter(map(len, texts), np.int64) == 1, np.float32(0), np.float32("nan"))
    scores[tokens] = -first
    return scores


def _load(path: Path, count: int) -> NDArray[np.float32] | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if len(data) != 4 + 4 * count or data[:4] != _checksum(data[4:]):
        return None
    return np.frombuffer(data, np.float32, offset=4)


def _store(path: Path, scores: NDArray[np.float32]) -> None:
    data = scores.tobytes()
    with suppress(OSError):
        write_atomically(path, _checksum(data) + data)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
