"""A `Vocabulary` from the keys of a GGUF file, and as keys from which llama.cpp splits text as gemlet does."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError
from gemlet.formats import Checkpoint
from gemlet.formats.files import quoted
from gemlet.formats.gguf.container import StringArray
from gemlet.tokenizer.merge_scores import merge_scores
from gemlet.tokenizer.stages import (
    MARK_SPACES,
    PRE_TOKENIZERS,
    PREFIX_AND_MARK_SPACES,
    SPACE,
    PreTokenizer,
    find_pre_tokenizer,
)
from gemlet.tokenizer.token_names import TokenNames
from gemlet.tokenizer.vocabulary import (
    CONTROL,
    NORMAL,
    RESERVED,
    UNUSED,
    USER_DEFINED,
    VISIBLE_MARKER,
    Merges,
    Scores,
    Vocabulary,
    default_template,
    reading_tokenizer,
    settle_kinds,
)

Keys = dict[str, Any]

# llama.cpp leaves control tokens out of a reply, but its parsers of thoughts and calls must see these.
_VISIBLE_IN_GEMMA = re.compile(
    r'<(\|(channel|tool_call|tool_response)|(channel|tool_call|tool_response)\||\|"\||escape|(start|end)_function_\w+)>'
)
_NEVER = -1e9  # the score of a token that no joining yields
_REWRITTEN = ("scores", "merges", "pre", "add_space_prefix", "eot_token_id", "eom_token_id", "eos_token_ids")


def gguf_vocabulary(path: Path, metadata: Mapping[str, Any], *, gemma: bool) -> Vocabulary | None:
    with reading_tokenizer(path):
        model = metadata.get("tokenizer.ggml.model", "none")
        if model in ("none", "no_vocab"):
            return None
        names = TokenNames.from_gguf(_strings(metadata, "tokenizer.ggml.tokens"))
        kinds = np.array(metadata.get("tokenizer.ggml.token_type", np.full(len(names), NORMAL)), np.uint8)
        if kinds.shape != (len(names),):
            raise ValueError(f"{len(names)} tokens have {kinds.size} types")
        rules = _gguf_rules(path, metadata, model, names, gemma)
        if gemma and isinstance(rules, Scores):
            _restore_kinds(names, kinds, rules.values)
        pre_tokenizer = rules.pre_tokenizer if isinstance(rules, Merges) else None
        if pre_tokenizer is None:
            # The converter writes the runs of spaces among user-defined tokens as plain spaces.
            whole = np.flatnonzero(kinds == USER_DEFINED).tolist()
            names = names.renamed(
                {token: names[token].replace(b" ", SPACE.encode()) for token in whole if b" " in names[token]}
            )
        add_bos = pre_tokenizer.add_bos if pre_tokenizer else model == "llama"
        vocabulary = Vocabulary(
            path,
            names,
            kinds,
            rules,
            byte_level=pre_tokenizer is not None,
            bos_id=metadata.get("tokenizer.ggml.bos_token_id"),
            eos_id=metadata.get("tokenizer.ggml.eos_token_id"),
            add_bos=bool(metadata.get("tokenizer.ggml.add_bos_token", add_bos)),
            template=default_template(metadata.get("tokenizer.chat_template")),
        )
        return settle_kinds(vocabulary, gemma)


def _restore_kinds(names: TokenNames, kinds: NDArray[np.uint8], scores: NDArray[np.float32]) -> None:
    """Ollama's converter labels sentencepiece's user-defined tokens, such as <table> and runs of spaces, as normal.

    They are still known by their score of 0. The tokens of merges count down from -0, so only the first has that too.
    """
    unscored = (kinds == NORMAL) & (scores == 0) & ~np.signbit(scores)
    unscored[:-1] &= scores[1:] != -1
    # Files that gemlet writes give 0 to single characters, which have at most four bytes, and to one merge.
    if np.count_nonzero(unscored & (names.lengths > 4)) > 1 and scores.min() < 0:
        kinds[unscored] = USER_DEFINED
    # It also fills the rows that have no token with [PAD0] and so on, labelled as text.
    for token in np.flatnonzero((kinds == USER_DEFINED) & (scores == -1)).tolist():
        if names[token].startswith(b"[PAD"):
            kinds[token] = UNUSED


def _strings(metadata: Mapping[str, Any], key: str) -> StringArray:
    value = metadata[key]
    if not isinstance(value, StringArray):
        raise ValueError(f"{key} is not a list of strings")
    return value


def _gguf_rules(path: Path, metadata: Mapping[str, Any], model: str, names: TokenNames, gemma: bool) -> Scores | Merges:
    if model == "llama":
        scores = np.array(metadata["tokenizer.ggml.scores"], np.float32)
        if scores.shape != (len(names),) or np.isnan(scores).any():
            raise ValueError(f"not each of its {len(names)} tokens has a score")
        return Scores(scores, not gemma and bool(metadata.get("tokenizer.ggml.add_space_prefix", True)))
    if model not in ("gemma4", "gpt2"):
        raise CheckpointError(f"{path} has a tokenizer of the kind {quoted(model)}, which gemlet does not read.")
    pairs = _strings(metadata, "tokenizer.ggml.merges")
    # The converter labels Gemma 3's own vocabulary "gpt2" when the folder it read had no tokenizer.model.
    if model == "gemma4" or (gemma and names.find(SPACE.encode()) is not None):
        return Merges(pairs, None)
    name = metadata.get("tokenizer.ggml.pre", "default")
    for pre_tokenizer in PRE_TOKENIZERS:
        if name in pre_tokenizer.gguf_names:
            return Merges(pairs, pre_tokenizer)
    raise CheckpointError(f"{path} needs the pre-tokenizer {quoted(name)}, which gemlet does not have.")


def tokenizer_keys(checkpoint: Checkpoint, vocabulary: Vocabulary | None) -> Keys:
    """There is one token for each row of the embedding, as llama.cpp demands."""
    if vocabulary is None:
        return _prefixed({"model": "none", **_stop_keys(checkpoint.eos_ids)})
    count = checkpoint.spec.vocab_size
    names, kinds = vocabulary.token_texts(count), np.full(count, UNUSED, np.int32)
    kinds[: len(vocabulary.kinds)] = vocabulary.kinds[:count]
    keys = _rule_keys(checkpoint, vocabulary, names)
    for name, token in vocabulary.controls.items():
        if token < count and (_VISIBLE_IN_GEMMA.fullmatch(name) or VISIBLE_MARKER.fullmatch(name)):
            kinds[token] = USER_DEFINED
        # llama.cpp searches a prompt for each control token in turn, and Gemma 4 makes no use of these thousands.
        elif token < count and checkpoint.spec.family.vocabulary.reserved_as_text and RESERVED.fullmatch(name):
            kinds[token] = CONTROL if name in (vocabulary.template or "") else NORMAL
    if not vocabulary.byte_level:
        for token in np.flatnonzero(kinds == USER_DEFINED).tolist():
            names[token] = names[token].replace(SPACE, " ")  # llama.cpp looks for these before it marks spaces

    controls = vocabulary.controls
    marks = {"bos": vocabulary.bos_id, "unknown": controls.get("<unk>"), "padding": controls.get("<pad>")}
    keys |= {"tokens": names, "token_type": kinds, "add_bos_token": vocabulary.add_bos}
    keys |= {f"{key}_token_id": token for key, token in marks.items() if token is not None}
    # llama.cpp knows gemlet's other stop tokens by their names.
    stops = [vocabulary.eos_id, controls.get("<start_function_response>"), *checkpoint.eos_ids]
    keys |= _stop_keys(list(dict.fromkeys(token for token in stops if token is not None)))
    template = {"tokenizer.chat_template": vocabulary.template} if vocabulary.template else {}
    own = checkpoint.metadata if checkpoint.is_gguf else {}
    carried = [key for key in own if key.startswith("tokenizer.") and key.rpartition(".")[2] not in _REWRITTEN]
    return {key: own[key] for key in carried} | _prefixed(keys) | template


def _prefixed(keys: Keys) -> Keys:
    return {"tokenizer.ggml." + key: value for key, value in keys.items()}


def _stop_keys(ids: Sequence[int]) -> Keys:
    keys: Keys = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ids, strict=False))
    return keys | ({"eos_token_ids": np.array(ids, np.int32)} if len(ids) > len(keys) else {})


def _rule_keys(checkpoint: Checkpoint, vocabulary: Vocabulary, names: list[str]) -> Keys:
    rules = vocabulary.rules
    if isinstance(rules, Scores):
        return _score_keys(rules, len(names))
    pairs, pre_tokenizer, space_prefix = (
        (rules.pairs, rules.pre_tokenizer, False)
        if isinstance(rules, Merges)
        else _read_pipeline(json.loads(rules.to_str()), vocabulary)
    )
    if pre_tokenizer:
        return {"model": "gpt2", "pre": pre_tokenizer.gguf_names[0], "merges": pairs}
    # Releases of llama.cpp from before Gemma 4 read the earlier generations' vocabularies only as scores.
    if (
        not checkpoint.spec.family.vocabulary.gguf_merges
        and (scores := merge_scores(vocabulary.names, pairs)) is not None
    ):
        unreached = np.flatnonzero(np.isnan(scores) & (vocabulary.kinds == NORMAL))
        if not _any_joinable([name.decode() for name in vocabulary.names.pick(unreached)], set(names)):
            return _score_keys(Scores(scores, space_prefix), len(names))
    if space_prefix:
        raise _unwritable(vocabulary)
    return {"model": "gemma4", "merges": pairs, "add_space_prefix": False}


def _score_keys(rules: Scores, count: int) -> Keys:
    scores = np.full(count, _NEVER, np.float32)
    scores[: len(rules.values)] = np.nan_to_num(rules.values[:count], nan=_NEVER)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": rules.space_prefix}


def _any_joinable(texts: list[str], known: set[str]) -> bool:
    """With scores, any two neighbours that spell a token are joined, whether or not a merge said so."""
    return any(text[:cut] in known and text[cut:] in known for text in texts for cut in range(1, len(text)))


def _read_pipeline(pipeline: Keys, vocabulary: Vocabulary) -> tuple[StringArray, PreTokenizer | None, bool]:
    """The merges of a tokenizer.json, its byte-level pre-tokenizer, and whether text gets a leading space."""
    model, normalizer, split = pipeline["model"], pipeline["normalizer"], pipeline["pre_tokenizer"] or {}
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unwritable(vocabulary)
    pairs = StringArray.of(" ".join(pair) for pair in model["merges"])
    if vocabulary.byte_level:
        if pre_tokenizer := find_pre_tokenizer(pipeline):
            return pairs, pre_tokenizer, False
    elif split.get("type") == "Metaspace" and not normalizer:
        return pairs, None, split["prepend_scheme"] != "never"
    # Gemma splits at spaces once none is left.
    elif normalizer in (MARK_SPACES, PREFIX_AND_MARK_SPACES) and (not split or split.get("pattern") == {"String": " "}):
        return pairs, None, normalizer != MARK_SPACES
    raise _unwritable(vocabulary)


def _unwritable(vocabulary: Vocabulary) -> CheckpointError:
    return CheckpointError(f"{vocabulary.path} splits text in a way that GGUF cannot describe; write safetensors.")
