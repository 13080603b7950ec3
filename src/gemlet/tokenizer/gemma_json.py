"""Reads Gemma's tokenizer.json into the form that GGUF has, without an object for each of its 515,000 merges."""

import json
import re
from array import array
from typing import Any, NamedTuple

import numpy as np

from gemlet.formats.gguf.container import StringArray
from gemlet.formats.tensors import in_memory
from gemlet.tokenizer.stages import MARK_SPACES
from gemlet.tokenizer.token_names import TokenNames

_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_STRING = rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_MERGE = re.compile(rb"\s*(?:\[\s*%b\s*,\s*%b\s*\]|%b)\s*([,\]])" % (_STRING, _STRING, _STRING))
_UNUSED_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
_UNUSED_FLAGS = ("single_word", "lstrip", "rstrip")
_TAG = re.compile(r"<[^<>▁]+>")  # is found alike before and after normalising
_PHRASE = re.compile(r"[^ ▁][^▁]*[^ ▁]")  # competes with no run of spaces


class GemmaJson(NamedTuple):
    names: TokenNames
    pairs: StringArray
    special: list[int]
    whole: list[int]  # added tokens that are text


def read_gemma_json(data: bytes) -> GemmaJson | None:
    """None for any file that does not split text in exactly Gemma's way."""
    if not (opening := _MERGES.search(data)):
        return None
    packed, bounds, at = bytearray(), array("q", [0]), opening.end()
    while True:
        if not (found := _MERGE.match(data, at)):
            return None
        left, right, pair, after = found.groups()
        pair = left + b" " + right if pair is None else pair
        if b"\\" in pair:
            pair = json.loads(b'"%b"' % pair).encode()
        if pair.count(b" ") != 1:
            return None
        packed += len(pair).to_bytes(8, "little") + pair
        bounds.append(len(packed))
        at = found.end()
        if after == b"]":
            break
    settings = json.loads(data[: opening.end()] + data[at - 1 :])
    if not _is_plain(settings):
        return None
    ids, added = settings["model"]["vocab"], settings.get("added_tokens") or []
    for entry in added:
        if ids.setdefault(entry["content"], len(ids)) != entry["id"]:
            return None
    if sorted(ids.values()) != list(range(len(ids))):
        return None
    spelled = {entry["content"]: entry["content"].replace(" ", "▁") for entry in added if " " in entry["content"]}
    if not ids.keys().isdisjoint(spelled.values()):
        return None
    return GemmaJson(
        TokenNames.of(spelled.get(name, name).encode() for name in sorted(ids, key=ids.get)),
        StringArray(in_memory(bytes(packed)), np.array(bounds, np.int64)),
        [entry["id"] for entry in added if entry["special"]],
        # Added tokens are matched before spaces are replaced, so spaces reach one with U+2581 only through merges.
        [entry["id"] for entry in added if not entry["special"] and "▁" not in entry["content"]],
    )


def _is_plain(settings: dict[str, Any]) -> bool:
    model, split = settings["model"], settings.get("pre_tokenizer")
    return (
        settings.get("normalizer") == MARK_SPACES
        # No space is left to split at.
        and (not split or (split.get("type"), split.get("pattern")) == ("Split", {"String": " "}))
        and not (split and split.get("invert"))
        and (model.get("type"), model.get("byte_fallback")) == ("BPE", True)
        and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
        and "<bos>" in model["vocab"]
        and not any(map(model.get, _UNUSED_OPTIONS))
        and not any(
            (" " in entry["content"] and (entry["special"] or not _PHRASE.fullmatch(entry["content"])))
            or any(map(entry.get, _UNUSED_FLAGS))
            or (entry.get("normalized") and not _TAG.fullmatch(entry["content"]))
            for entry in settings.get("added_tokens") or []
        )
    )
