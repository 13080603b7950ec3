"""A `Vocabulary` as the files that transformers reads."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gemlet.formats.files import read_json
from gemlet.tokenizer.gemma_json import MARK_SPACES
from gemlet.tokenizer.vocabulary import CONTROL, LLAMA3_WORDS, NORMAL, SPACE, USER_DEFINED, Merges, Scores, Vocabulary

Json = dict[str, Any]

_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# GGUF's name for each way to split text before byte-level BPE -> its stages in tokenizer.json.
PRE_TOKENIZERS: dict[str, list[Json]] = {
    "gpt-2": [_TO_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _TO_BYTES],
    "llama3": [
        {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": False},
        _TO_BYTES | {"use_regex": False},
    ],
}
PREFIX_AND_MARK_SPACES = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, MARK_SPACES]}


def tokenizer_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """tokenizer.json, tokenizer_config.json and, if there is a template, chat_template.jinja."""
    names, rules = token_texts(vocabulary), vocabulary.rules
    if isinstance(rules, Scores | Merges):
        pipeline = json.dumps(_pipeline(vocabulary, rules, names), ensure_ascii=False, separators=(",", ":"))
    else:
        pipeline = rules.to_str()
    files = {
        "tokenizer.json": pipeline,
        "tokenizer_config.json": json.dumps(_settings(vocabulary, names), indent=2) + "\n",
    }
    if vocabulary.template:
        files["chat_template.jinja"] = vocabulary.template
    return {name: text.encode() for name, text in files.items()}


def token_texts(vocabulary: Vocabulary, count: int | None = None) -> list[str]:
    """The names of the first `count` tokens. Both formats want one for every id, so gaps are given made-up ones."""
    names = [name.decode() for name in vocabulary.names]
    if count is not None:
        names = names[:count] + [""] * (count - len(names))
    return [name or f"[PAD{token}]" for token, name in enumerate(names)]


def _pipeline(vocabulary: Vocabulary, rules: Scores | Merges, names: list[str]) -> Json:
    kinds = vocabulary.kinds
    merges = list(_merges(vocabulary, rules, names))
    if not vocabulary.byte_level:
        # Added tokens are looked for before spaces are replaced. Runs of spaces are reached by merges instead.
        names = names.copy()
        for token in np.flatnonzero(kinds == USER_DEFINED).tolist():
            if names[token].strip(SPACE):
                names[token] = names[token].replace(SPACE, " ")
    ids = {name: token for token, name in enumerate(names)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    pre_tokenizer = rules.pre_tokenizer if isinstance(rules, Merges) else None
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": token, "content": names[token], **flags, "special": bool(kinds[token] == CONTROL)}
            for token in np.flatnonzero(np.isin(kinds, (CONTROL, USER_DEFINED))).tolist()
        ],
        **_stages(pre_tokenizer, isinstance(rules, Scores) and rules.space_prefix),
        "post_processor": _leading_bos(vocabulary, names),
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": "<unk>" if "<unk>" in ids and not vocabulary.byte_level else None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": not vocabulary.byte_level,
            "byte_fallback": not vocabulary.byte_level,
            "ignore_merges": pre_tokenizer == "llama3",
            "vocab": ids,
            "merges": [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids],
        },
    }


def _merges(vocabulary: Vocabulary, rules: Scores | Merges, names: list[str]) -> Iterator[tuple[str, str]]:
    if isinstance(rules, Merges):
        yield from (pair.partition(" ")[::2] for pair in rules.pairs)
        return
    known, kinds = set(names), vocabulary.kinds

    def cuts(token: int) -> Iterator[tuple[str, str]]:
        name = names[token]
        halves = ((name[:cut], name[cut:]) for cut in range(len(name) - 1, 0, -1))
        return (pair for pair in halves if pair[0] in known and pair[1] in known)

    # Sentencepiece takes the longest run of spaces first. So do merges that come first, longest left part first.
    runs = [token for token in np.flatnonzero(kinds == USER_DEFINED).tolist() if not names[token].strip(SPACE)]
    yield from sorted((pair for token in runs for pair in cuts(token)), key=lambda pair: (-len(pair[0]), -len(pair[1])))
    joined = np.flatnonzero((kinds == NORMAL) & ~np.isnan(rules.values))
    for token in joined[np.argsort(-rules.values[joined], kind="stable")].tolist():
        yield from cuts(token)


def _stages(pre_tokenizer: str | None, space_prefix: bool) -> Json:
    if pre_tokenizer:
        split = {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[pre_tokenizer]}
        return {"normalizer": None, "pre_tokenizer": split, "decoder": _TO_BYTES}
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if space_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": PREFIX_AND_MARK_SPACES if space_prefix else MARK_SPACES,
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _leading_bos(vocabulary: Vocabulary, names: list[str]) -> Json | None:
    if vocabulary.bos_id is None or not vocabulary.add_bos:
        return None
    name = names[vocabulary.bos_id]
    first, second = (
        [{"SpecialToken": {"id": name, "type_id": index}}, {"Sequence": {"id": letter, "type_id": index}}]
        for index, letter in enumerate("AB")
    )
    bos = {name: {"id": name, "ids": [vocabulary.bos_id], "tokens": [name]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": bos}


def _settings(vocabulary: Vocabulary, names: list[str]) -> Json:
    """A folder's own settings are kept, since processors find the image markers there."""
    own = vocabulary.path.with_name("tokenizer_config.json")
    settings = read_json(own) if vocabulary.path.suffix in (".json", ".model") and own.exists() else {}
    # These would bring back the old template, and the tokens whose places new terms took.
    for key in ("added_tokens_decoder", "chat_template"):
        settings.pop(key, None)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := settings.get(key), list):
            settings[key] = [name for name in listed if isinstance(name, str) and name in vocabulary.controls]
    controls = vocabulary.controls
    ids = {
        "bos_token": vocabulary.bos_id,
        "eos_token": vocabulary.eos_id,
        "pad_token": controls.get("<pad>"),
        "unk_token": controls.get("<unk>"),
    }
    marks = {key: names[token] for key, token in ids.items() if token is not None}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False} | marks | settings
