"""A `Vocabulary` as GGUF keys from which llama.cpp splits text as gemlet does."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.gguf.container import StringArray
from gemlet.tokenizer.gemma_json import MARK_SPACES
from gemlet.tokenizer.hf_writer import PRE_TOKENIZERS, PREFIX_AND_MARK_SPACES, token_texts
from gemlet.tokenizer.token_names import TokenNames
from gemlet.tokenizer.vocabulary import (
    CONTROL,
    NORMAL,
    RESERVED,
    SPACE,
    UNUSED,
    USER_DEFINED,
    Merges,
    Scores,
    Vocabulary,
)

Keys = dict[str, Any]
# Sentencepiece scores that mean the same as a list of "left right" merges, if there are any.
ScoresOf = Callable[[TokenNames, StringArray], NDArray[np.float32] | None]

# llama.cpp leaves control tokens out of a reply, but its parsers of thoughts and calls must see these.
_SHOWN = re.compile(r'<(\|(channel|tool_call|tool_response)|(channel|tool_call|tool_response)\||\|"\||escape'
                    r"|(start|end)_function_\w+)>")  # fmt: skip
_NEVER = -1e9  # the score of a token that no joining yields
_REWRITTEN = ("scores", "merges", "pre", "add_space_prefix", "eot_token_id", "eom_token_id", "eos_token_ids")


def tokenizer_keys(checkpoint: Checkpoint, vocabulary: Vocabulary | None, scores_of: ScoresOf) -> Keys:
    """There is one token for each row of the embedding, as llama.cpp demands."""
    if vocabulary is None:
        return _prefixed({"model": "none", **_stops(checkpoint.eos_ids)})
    count = checkpoint.spec.vocab_size
    names, kinds = token_texts(vocabulary, count), np.full(count, UNUSED, np.int32)
    kinds[: len(vocabulary.kinds)] = vocabulary.kinds[:count]
    keys = _splitting(checkpoint, vocabulary, names, scores_of)
    for name, token in vocabulary.controls.items():
        if token < count and _SHOWN.fullmatch(name):
            kinds[token] = USER_DEFINED
        # llama.cpp searches a prompt for each control token in turn, and Gemma 4 makes no use of these thousands.
        elif token < count and checkpoint.spec.family.vocabulary.reserved_as_text and RESERVED.fullmatch(name):
            kinds[token] = CONTROL if name in (vocabulary.template or "") else NORMAL
    if not vocabulary.byte_level:
        for token in np.flatnonzero(kinds == USER_DEFINED).tolist():
            names[token] = names[token].replace(SPACE, " ")  # looked for in the text as it is

    controls = vocabulary.controls
    marks = {"bos": vocabulary.bos_id, "unknown": controls.get("<unk>"), "padding": controls.get("<pad>")}
    keys |= {"tokens": names, "token_type": kinds, "add_bos_token": vocabulary.add_bos}
    keys |= {f"{key}_token_id": token for key, token in marks.items() if token is not None}
    # llama.cpp knows gemlet's other stop tokens by their names.
    stops = [vocabulary.eos_id, controls.get("<start_function_response>"), *checkpoint.eos_ids]
    keys |= _stops(list(dict.fromkeys(token for token in stops if token is not None)))
    template = {"tokenizer.chat_template": vocabulary.template} if vocabulary.template else {}
    own = checkpoint.metadata if checkpoint.is_gguf else {}
    carried = [key for key in own if key.startswith("tokenizer.") and key.rpartition(".")[2] not in _REWRITTEN]
    return {key: own[key] for key in carried} | _prefixed(keys) | template


def _prefixed(keys: Keys) -> Keys:
    return {"tokenizer.ggml." + key: value for key, value in keys.items()}


def _stops(ids: Sequence[int]) -> Keys:
    keys: Keys = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ids, strict=False))
    return keys | ({"eos_token_ids": np.array(ids, np.int32)} if len(ids) > len(keys) else {})


def _splitting(checkpoint: Checkpoint, vocabulary: Vocabulary, names: list[str], scores_of: ScoresOf) -> Keys:
    rules = vocabulary.rules
    if isinstance(rules, Scores):
        return _by_scores(rules, len(names))
    pairs, pre_tokenizer, space_prefix = (
        (rules.pairs, rules.pre_tokenizer, False)
        if isinstance(rules, Merges)
        else _read_pipeline(json.loads(rules.to_str()), vocabulary)
    )
    if pre_tokenizer:
        return {"model": "gpt2", "pre": "llama-bpe" if pre_tokenizer == "llama3" else pre_tokenizer, "merges": pairs}
    # Releases of llama.cpp from before Gemma 4 read the earlier generations' vocabularies only as scores.
    if not checkpoint.spec.family.vocabulary.gguf_merges and (scores := scores_of(vocabulary.names, pairs)) is not None:
        unreached = np.flatnonzero(np.isnan(scores) & (vocabulary.kinds == NORMAL))
        if not _any_joinable([name.decode() for name in vocabulary.names.pick(unreached)], set(names)):
            return _by_scores(Scores(scores, space_prefix), len(names))
    if space_prefix:
        raise _unwritable(vocabulary)
    return {"model": "gemma4", "merges": pairs, "add_space_prefix": False}


def _by_scores(rules: Scores, count: int) -> Keys:
    scores = np.full(count, _NEVER, np.float32)
    scores[: len(rules.values)] = np.nan_to_num(rules.values[:count], nan=_NEVER)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": rules.space_prefix}


def _any_joinable(texts: list[str], known: set[str]) -> bool:
    """With scores, any two neighbours that spell a token are joined, whether or not a merge said so."""
    return any(text[:cut] in known and text[cut:] in known for text in texts for cut in range(1, len(text)))


def _read_pipeline(pipeline: Keys, vocabulary: Vocabulary) -> tuple[StringArray, str | None, bool]:
    """The merges of a tokenizer.json, its byte-level pre-tokenizer, and whether text gets a leading space."""
    model, normalizer, split = pipeline["model"], pipeline["normalizer"], pipeline["pre_tokenizer"] or {}
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unwritable(vocabulary)
    pairs = StringArray.of(" ".join(pair) for pair in model["merges"])
    if vocabulary.byte_level:
        # Offsets play no part in the ids.
        stages = [stage | {"trim_offsets": True} for stage in split.get("pretokenizers", [split])]
        for name, known in PRE_TOKENIZERS.items():
            alike = stages == [stage | {"trim_offsets": True} for stage in known]
            if alike and not normalizer and model["ignore_merges"] == (name == "llama3"):
                return pairs, name, False
    elif split.get("type") == "Metaspace" and not normalizer:
        return pairs, None, split["prepend_scheme"] != "never"
    # Gemma splits at spaces once none is left.
    elif normalizer in (MARK_SPACES, PREFIX_AND_MARK_SPACES) and (not split or split.get("pattern") == {"String": " "}):
        return pairs, None, normalizer != MARK_SPACES
    raise _unwritable(vocabulary)


def _unwritable(vocabulary: Vocabulary) -> CheckpointError:
    return CheckpointError(f"{vocabulary.path} splits text in a way that GGUF cannot describe; write safetensors.")
