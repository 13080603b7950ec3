"""A checkpoint's tokenizer in one form, whether it came from GGUF keys, tokenizer.json or tokenizer.model."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.files import one_line, quoted, read_json, read_small
from gemlet.formats.gguf.container import StringArray
from gemlet.tokenizer.gemma_json import read_gemma_json
from gemlet.tokenizer.token_names import TokenNames

if TYPE_CHECKING:
    import tokenizers

    from gemlet.formats import Checkpoint
    from gemlet.model.adapter import Adapter

# Kinds of token, numbered as in both sentencepiece and GGUF. A user-defined token is text that is matched whole.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "▁"  # U+2581, a space in the names of every vocabulary that is not byte-level

# Files label these as text, each converter differently. They structure a conversation, so text must not spell them.
_MARKER = re.compile(
    rb"<(pad|eos|bos|unk|mask|escape|unused\d+|(start|end)_(of|function)_\w+|\w+_soft_token|\|\w+\|?|\w+\||\|\"\|)>"
)
_BYTE = re.compile(rb"<0x[0-9A-F]{2}>")
RESERVED = re.compile(r"<unused\d+>")
_NOT_IN_TERMS = re.compile(f"[\x00-\x1f\x7f-\x9f\ud800-\udfff{SPACE}]")
_TERM_BYTES = 255
# Found by name because the ids differ between generations and files often list only some of them.
_STOP_NAMES = (
    *("<eos>", "<end_of_turn>", "<start_function_response>", "<turn|>", "<|tool_response>"),
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
)
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    "gpt-2": "gpt-2",
    "smollm": "smollm",
    "llama3": "llama3",
    "llama-v3": "llama3",
    "llama-bpe": "llama3",
}


@dataclass(frozen=True)
class Scores:
    """Sentencepiece's BPE: neighbours join whenever the result is a token, the best score first."""

    values: NDArray[np.float32]  # NaN for a token that no joining yields
    space_prefix: bool = False


@dataclass(frozen=True)
class Merges:
    """BPE by a ranked list of "left right" pairs."""

    pairs: StringArray
    pre_tokenizer: str | None  # of a byte-level vocabulary; None for Gemma's, which is not


@dataclass
class Vocabulary:
    path: Path
    names: TokenNames
    kinds: NDArray[np.uint8]
    rules: Scores | Merges | tokenizers.Tokenizer
    byte_level: bool = False  # normal tokens are named in GPT-2's alphabet of one character for each byte
    bos_id: int | None = None
    eos_id: int | None = None
    add_bos: bool = False
    template: str | None = None
    controls: dict[str, int] = field(default_factory=dict)

    def stop_ids(self, eos_ids: Iterable[int]) -> list[int]:
        """The tokens that end a reply, among them those that the model's settings list."""
        stops = (self.eos_id, *eos_ids, *map(self.controls.get, _STOP_NAMES))
        return [token for token in dict.fromkeys(stops) if token is not None]


@contextmanager
def reading_tokenizer(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file makes a parser or a tokenizer library raise into one sentence."""
    try:
        yield
    except BaseException as error:
        rust_panic = type(error).__name__ == "PanicException"
        if isinstance(error, GemletError | ImportError | MemoryError) or not (
            isinstance(error, Exception) or rust_panic
        ):
            raise
        reason = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(f"The tokenizer in {path} is damaged ({reason}).") from error


def read_vocabulary(checkpoint: Checkpoint, adapter: Adapter | None = None) -> Vocabulary | None:
    """With the adapter's template, and its terms as user-defined tokens whose names have `SPACE` for a space."""
    gemma = checkpoint.spec.family.vocabulary.is_gemma
    if checkpoint.is_gguf:
        vocabulary = gguf_vocabulary(checkpoint.path, checkpoint.metadata, gemma=gemma)
    else:
        vocabulary = folder_vocabulary(checkpoint.path, gemma=gemma)
    if vocabulary is None or adapter is None:
        return vocabulary
    if adapter.terms:
        vocabulary = _with_terms(vocabulary, adapter.terms, reserved_tokens(vocabulary, checkpoint))
    return replace(vocabulary, template=adapter.template or vocabulary.template)


def own_template(checkpoint: Checkpoint) -> str | None:
    """The model's chat template, without the cost of reading its tokens."""
    if not checkpoint.is_gguf:
        return folder_template(checkpoint.path)
    with reading_tokenizer(checkpoint.path):
        return _default_template(checkpoint.metadata.get("tokenizer.chat_template"))


def reserved_tokens(vocabulary: Vocabulary, checkpoint: Checkpoint) -> set[int]:
    """Gemma's <unusedN>, but for those that have no row or that the model's settings or template put to use."""
    if vocabulary.byte_level:
        return set()
    ids = [value for key, value in checkpoint.metadata.items() if key.endswith(("_token_id", "_token_index"))]
    used = {vocabulary.eos_id, *checkpoint.eos_ids, *(token for token in ids if isinstance(token, int))}
    used.update(map(vocabulary.controls.get, RESERVED.findall(vocabulary.template or "")))
    reserved = {token for name, token in vocabulary.controls.items() if RESERVED.fullmatch(name)}
    return {token for token in reserved - used if token < checkpoint.spec.vocab_size}


def term_fault(term: str, vocabulary: Vocabulary) -> str | None:
    """Why `term` cannot be a token, as the end of a sentence."""
    if not term or term != term.strip():
        return "begins or ends with white space" if term else "is empty"
    if found := _NOT_IN_TERMS.search(term):
        return f"has the character U+{ord(found[0]):04X}"
    if len(term.encode()) > _TERM_BYTES:
        return f"is longer than {_TERM_BYTES} bytes"
    # Names of these forms would be taken for control tokens or bytes when an exported model is read.
    if _MARKER.search(term.encode()) or _BYTE.fullmatch(term.encode()) or term in vocabulary.controls:
        return "spells a control token"
    return None


def _with_terms(vocabulary: Vocabulary, terms: Mapping[int, str], reserved: set[int]) -> Vocabulary:
    taken, names = set(vocabulary.names), {}
    for token, term in terms.items():
        if fault := term_fault(term, vocabulary):
            raise CheckpointError(f"The adapter's term {quoted(term)} {fault}.")
        names[token] = term.replace(" ", SPACE).encode()
        if token not in reserved or names[token] in taken:
            reason = "is a token already" if token in reserved else f"has the id {token}, which is not free"
            raise CheckpointError(f"The adapter's term {quoted(term)} {reason} in {vocabulary.path}.")
        taken.add(names[token])
    kinds, rules = vocabulary.kinds.copy(), vocabulary.rules
    kinds[list(terms)] = USER_DEFINED
    if not isinstance(rules, Scores | Merges):
        with reading_tokenizer(vocabulary.path):
            rules = _pipeline_with_terms(rules, terms)
    controls = {name: token for name, token in vocabulary.controls.items() if token not in terms}
    return replace(vocabulary, names=vocabulary.names.renamed(names), kinds=kinds, rules=rules, controls=controls)


def _pipeline_with_terms(pipeline: tokenizers.Tokenizer, terms: Mapping[int, str]) -> tokenizers.Tokenizer:
    """The library can add a token but not rename one, so this goes through its JSON."""
    settings = json.loads(pipeline.to_str())
    model, flags = settings["model"], dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    model["vocab"] = {terms.get(token, name): token for name, token in model["vocab"].items()}
    added = {entry["id"]: entry for entry in settings["added_tokens"]}
    added |= {token: {"id": token, "content": term, **flags} for token, term in terms.items()}
    settings["added_tokens"] = [added[token] for token in sorted(added)]
    return type(pipeline).from_str(json.dumps(settings))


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
        pre_tokenizer = rules.pre_tokenizer if isinstance(rules, Merges) else None
        if pre_tokenizer is None:
            # The converter writes the runs of spaces among user-defined tokens as plain spaces.
            whole = np.flatnonzero(kinds == USER_DEFINED).tolist()
            names = names.renamed(
                {token: names[token].replace(b" ", SPACE.encode()) for token in whole if b" " in names[token]}
            )
        vocabulary = Vocabulary(
            path,
            names,
            kinds,
            rules,
            byte_level=pre_tokenizer is not None,
            bos_id=metadata.get("tokenizer.ggml.bos_token_id"),
            eos_id=metadata.get("tokenizer.ggml.eos_token_id"),
            add_bos=bool(metadata.get("tokenizer.ggml.add_bos_token", model == "llama" or pre_tokenizer == "llama3")),
            template=_default_template(metadata.get("tokenizer.chat_template")),
        )
        return _settle(vocabulary, gemma)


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
    pre_tokenizer = metadata.get("tokenizer.ggml.pre", "default")
    if pre_tokenizer not in _PRE_TOKENIZERS:
        raise CheckpointError(f"{path} needs the pre-tokenizer {quoted(pre_tokenizer)}, which gemlet does not have.")
    return Merges(pairs, _PRE_TOKENIZERS[pre_tokenizer])


def folder_vocabulary(folder: Path, *, gemma: bool) -> Vocabulary | None:
    # Fine-tunes that add tokens change only tokenizer.json, so it is the one to trust.
    path = next((file for file in (folder / "tokenizer.json", folder / "tokenizer.model") if file.exists()), None)
    if path is None:
        return None
    config = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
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
        return _settle(vocabulary, gemma)


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def folder_template(folder: Path, config: Mapping[str, Any] | None = None) -> str | None:
    """`config` is the folder's tokenizer_config.json, if that has been read."""
    path = folder / "chat_template.jinja"
    with reading_tokenizer(path if path.exists() else folder):
        if path.exists():
            return _default_template(read_small(path).decode("utf-8-sig"))
        config = _json(folder / "tokenizer_config.json") if config is None else config
        processor = _json(folder / "chat_template.json")
        return _default_template(processor.get("chat_template") or config.get("chat_template"))


def _default_template(value: object) -> str | None:
    if isinstance(value, list):  # several templates, each with a name
        value = {entry["name"]: entry["template"] for entry in value}.get("default")
    if not isinstance(value, str | None):
        raise ValueError("its chat template is not text")
    return value if value and value.strip() else None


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
    added = {token: (name, USER_DEFINED) for name, token in _json(folder / "added_tokens.json").items()}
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


def _settle(vocabulary: Vocabulary, gemma: bool) -> Vocabulary:
    """Gives each token the kind that it really has, leaving only NORMAL, USER_DEFINED, BYTE and CONTROL."""
    names, kinds = vocabulary.names, vocabulary.kinds
    if not names or kinds.min() < NORMAL or kinds.max() > BYTE:
        raise ValueError("it has no tokens" if not names else "a token has an unknown type")
    for token in (vocabulary.bos_id, vocabulary.eos_id):
        if token is not None and not (isinstance(token, int) and 0 <= token < len(names)):
            raise ValueError(f"the id {token} of its BOS or EOS is not among its {len(names)} tokens")
    names.data.decode()  # raises unless every name is UTF-8
    kinds[(kinds == UNKNOWN) | (kinds == UNUSED)] = CONTROL
    kinds[kinds == BYTE] = NORMAL
    bracketed = np.flatnonzero(names.first_bytes() == ord("<"))
    for token, name in zip(bracketed.tolist(), names.pick(bracketed), strict=True):
        if _MARKER.fullmatch(name):
            kinds[token] = CONTROL
        elif not vocabulary.byte_level and _BYTE.fullmatch(name):
            kinds[token] = BYTE
        if gemma and name == b"<bos>":
            vocabulary.bos_id = token
    if vocabulary.bos_id is not None:
        kinds[vocabulary.bos_id] = CONTROL
    # Gemma repeats itself without a BOS, and some Gemma 4 files say to add none.
    vocabulary.add_bos = vocabulary.bos_id is not None and (gemma or vocabulary.add_bos)
    controls = np.flatnonzero((kinds == CONTROL) & (names.lengths > 0))
    vocabulary.controls = dict(zip(map(bytes.decode, names.pick(controls)), controls.tolist(), strict=True))
    return vocabulary
