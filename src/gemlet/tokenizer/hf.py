"""A `Vocabulary` from the tokenizer files of a transformers folder, and as those files."""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats.files import quoted, read_json, read_small
from gemlet.tokenizer.gemma_json import read_gemma_json
from gemlet.tokenizer.stages import SPACE, Json, text_stages
from gemlet.tokenizer.token_names import TokenNames
from gemlet.tokenizer.vocabulary import (
    CONTROL,
    NORMAL,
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


def folder_vocabulary(folder: Path, *, gemma: bool) -> Vocabulary | None:
    # Fine-tunes that add tokens change only tokenizer.json, so it is the one to trust.
    path = next((file for file in (folder / "tokenizer.json", folder / "tokenizer.model") if file.exists()), None)
    if path is None:
        return None
    config = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
    template = folder_template(folder, config)
    with reading_tokenizer(path):
        if path.suffix == ".json":
            vocabulary = (_read_as_gemma(path) if gemma else None) or _read_tokenizer_json(path)
        else:
            vocabulary = _read_tokenizer_model(path, _added_tokens(folder, config))
        for key in ("bos", "eos"):
            name = config.get(f"{key}_token")
            name = name.get("content") if isinstance(name, dict) else name
            if not isinstance(name, str | None):
                raise CheckpointError(f"The tokenizer's settings in {folder} give {key}_token as {quoted(name)}.")
            if name and (token := vocabulary.names.find(name.encode())) is not None:
                setattr(vocabulary, f"{key}_id", token)
        if path.suffix == ".model":
            vocabulary.add_bos = bool(config.get("add_bos_token", True))
        vocabulary.template = template
        return settle_kinds(vocabulary, gemma)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def folder_template(folder: Path, config: Mapping[str, Any] | None = None) -> str | None:
    """`config` is the folder's tokenizer_config.json, if that has been read."""
    path = folder / "chat_template.jinja"
    with reading_tokenizer(path if path.exists() else folder):
        if path.exists():
            return default_template(read_small(path).decode("utf-8-sig"))
        config = _optional_json(folder / "tokenizer_config.json") if config is None else config
        processor = _optional_json(folder / "chat_template.json")
        return default_template(processor.get("chat_template") or config.get("chat_template"))


def _read_as_gemma(path: Path) -> Vocabulary | None:
    if not (read := read_gemma_json(read_small(path))):
        return None
    kinds = np.full(len(read.names), NORMAL, np.uint8)
    kinds[read.special], kinds[read.whole] = CONTROL, USER_DEFINED
    return Vocabulary(path, read.names, kinds, Merges(read.pairs, None))


def _read_tokenizer_json(path: Path) -> Vocabulary:
    import tokenizers

    pipeline = tokenizers.Tokenizer.from_str(read_small(path).decode("utf-8-sig"))
    # Trainers save the padding and truncation that they last used.
    pipeline.no_padding()
    pipeline.no_truncation()
    added = pipeline.get_added_tokens_decoder()
    count = max(pipeline.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
    if count > 1 << 24:
        raise ValueError(f"it has the token id {count - 1}")
    names = TokenNames.of((name or "").encode() for name in map(pipeline.id_to_token, range(count)))
    kinds = np.full(count, NORMAL, np.uint8)
    for token, entry in added.items():
        kinds[token] = CONTROL if entry.special else USER_DEFINED
    byte_level = any("ByteLevel" in str(stage) for stage in (pipeline.pre_tokenizer, pipeline.decoder))
    wrapped = pipeline.encode("a").ids
    leads = wrapped[:1] != pipeline.encode("a", add_special_tokens=False).ids[:1]
    return Vocabulary(path, names, kinds, pipeline, byte_level, bos_id=wrapped[0] if leads else None, add_bos=leads)


def _added_tokens(folder: Path, config: Mapping[str, Any]) -> dict[int, tuple[str, int]]:
    """Name and kind, by id, of the tokens that a folder lists beside its tokenizer.model."""
    added = {token: (name, USER_DEFINED) for name, token in _optional_json(folder / "added_tokens.json").items()}
    for token, entry in config.get("added_tokens_decoder", {}).items():
        added[int(token)] = (entry["content"], CONTROL if entry.get("special") else USER_DEFINED)
    return added


def _read_tokenizer_model(path: Path, added: Mapping[int, tuple[str, int]]) -> Vocabulary:
    """Field numbers are those of sentencepiece_model.proto."""
    pieces: list[tuple[bytes, float, int]] = []
    specs: dict[int, dict[int, Any]] = {2: {}, 3: {}}
    for number, value in _fields(read_small(path)):
        if number == 1:
            piece = dict(_fields(value))
            pieces.append((piece[1], struct.unpack("<f", piece.get(2, bytes(4)))[0], piece.get(3, NORMAL)))
        elif number in specs:
            specs[number] = dict(_fields(value))
    trainer, normalizer = specs[2], specs[3]
    if not (pieces and trainer and normalizer):
        raise ValueError("it is incomplete")
    if trainer.get(3, 1) != 2 or normalizer.get(2):
        raise CheckpointError(f"{path} is a unigram model or normalises its input; gemlet reads plain BPE models.")
    if max(added, default=0) > 1 << 24:
        raise ValueError(f"it has the token id {max(added)}")
    pieces += [(b"", 0.0, UNUSED)] * (max(added, default=0) + 1 - len(pieces))
    for token, (name, kind) in added.items():
        if kind == CONTROL or pieces[token][0] != name.encode():
            pieces[token] = (name.encode(), 0.0, kind)
    names, scores, kinds = zip(*pieces, strict=True)
    rules = Scores(np.array(scores, np.float32), space_prefix=bool(normalizer.get(3, True)))
    bos, eos = (token if token < len(pieces) else None for token in (trainer.get(41, 1), trainer.get(42, 2)))
    return Vocabulary(path, TokenNames.of(names), np.array(kinds, np.uint8), rules, bos_id=bos, eos_id=eos)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields as (number, int or bytes)."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 in (1, 5):
            size = 8 if key & 7 == 1 else 4
        else:
            size, at = _varint(message, at)
        if key & 7 == 0:
            yield key >> 3, size
            continue
        if key & 7 not in (1, 2, 5) or at + size > len(message):
            raise ValueError("it is cut short or not a sentencepiece model")
        yield key >> 3, message[at : at + size]
        at += size


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut short or not a sentencepiece model")


def tokenizer_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """tokenizer.json, tokenizer_config.json and, if there is a template, chat_template.jinja."""
    names, rules = vocabulary.token_texts(), vocabulary.rules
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

    def is_special(token: int) -> bool:
        return bool(kinds[token] == CONTROL) and not VISIBLE_MARKER.fullmatch(names[token])

    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": token, "content": names[token], **flags, "special": is_special(token)}
            for token in np.flatnonzero(np.isin(kinds, (CONTROL, USER_DEFINED))).tolist()
        ],
        **text_stages(pre_tokenizer, isinstance(rules, Scores) and rules.space_prefix),
        "post_processor": _leading_bos(vocabulary, names),
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": "<unk>" if "<unk>" in ids and not vocabulary.byte_level else None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": not vocabulary.byte_level,
            "byte_fallback": not vocabulary.byte_level,
            "ignore_merges": bool(pre_tokenizer and pre_tokenizer.ignore_merges),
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
