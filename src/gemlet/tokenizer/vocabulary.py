"""A checkpoint's tokenizer in one form, whether it came from GGUF keys, tokenizer.json or tokenizer.model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import Checkpoint
from gemlet.formats.files import one_line
from gemlet.formats.gguf.container import StringArray
from gemlet.tokenizer.stages import SPACE, PreTokenizer
from gemlet.tokenizer.token_names import TokenNames

if TYPE_CHECKING:
    import tokenizers


# Kinds of token, numbered as in both sentencepiece and GGUF. A user-defined token is text that is matched whole.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Files label these as text, each converter differently. They structure a conversation, so text must not spell them.
MARKER = re.compile(
    rb"<(pad|eos|bos|unk|mask|escape|unused\d+|(start|end)_(of|function)_\w+|\w+_soft_token|\|\w+\|?|\w+\||\|\"\|)>"
)
# Other families add these to their vocabularies as text. In Gemma's, such a token can only be a user's own term.
_ADDED_MARKER = re.compile(r"\[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|THINK|PAD\d+)\]|<｜.+｜>")
# So does Qwen, whose files must go on doing so: other engines drop control tokens before they look for these.
VISIBLE_MARKER = re.compile(r"</?(think|tool_call|tool_response)>")
_BYTE = re.compile(rb"<0x[0-9A-F]{2}>")
RESERVED = re.compile(r"<unused\d+>")
_NOT_IN_TERMS = re.compile(f"[\x00-\x1f\x7f-\x9f\ud800-\udfff{SPACE}]")
_TERM_BYTES = 255
# Found by name because the ids differ between generations and files often list only some of them.
_STOP_NAMES = (
    *("<eos>", "<end_of_turn>", "<start_function_response>", "<turn|>", "<|tool_response>"),
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
)


@dataclass(frozen=True)
class Scores:
    """Sentencepiece's BPE: neighbours join whenever the result is a token, the best score first."""

    values: NDArray[np.float32]  # NaN for a token that no joining yields
    space_prefix: bool = False


@dataclass(frozen=True)
class Merges:
    """BPE by a ranked list of "left right" pairs."""

    pairs: StringArray
    pre_tokenizer: PreTokenizer | None  # of a byte-level vocabulary; None for Gemma's, which is not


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

    def token_texts(self, count: int | None = None) -> list[str]:
        """The names of the first `count` tokens. Both formats want one for every id, so gaps are given made-up ones."""
        names = [name.decode() for name in self.names]
        if count is not None:
            names = names[:count] + [""] * (count - len(names))
        return [name or f"[PAD{token}]" for token, name in enumerate(names)]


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


def default_template(value: object) -> str | None:
    if isinstance(value, list):  # several templates, each with a name
        value = {entry["name"]: entry["template"] for entry in value}.get("default")
    if not isinstance(value, str | None):
        raise ValueError("its chat template is not text")
    return value if value and value.strip() else None


def settle_kinds(vocabulary: Vocabulary, gemma: bool) -> Vocabulary:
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
        # A byte-level vocabulary can spell anything, so its <unk> is a word like any other unless it is labelled.
        if MARKER.fullmatch(name) and not (vocabulary.byte_level and name == b"<unk>"):
            kinds[token] = CONTROL
        elif not vocabulary.byte_level and _BYTE.fullmatch(name):
            kinds[token] = BYTE
        if gemma and name == b"<bos>":
            vocabulary.bos_id = token
    if not gemma:
        for token in np.flatnonzero(kinds == USER_DEFINED).tolist():
            if any(marker.fullmatch(names[token].decode()) for marker in (_ADDED_MARKER, VISIBLE_MARKER)):
                kinds[token] = CONTROL
    if vocabulary.bos_id is not None:
        kinds[vocabulary.bos_id] = CONTROL
    # Gemma repeats itself without a BOS, and some Gemma 4 files say to add none.
    vocabulary.add_bos = vocabulary.bos_id is not None and (gemma or vocabulary.add_bos)
    controls = np.flatnonzero((kinds == CONTROL) & (names.lengths > 0))
    vocabulary.controls = dict(zip(map(bytes.decode, names.pick(controls)), controls.tolist(), strict=True))
    return vocabulary


def reserved_tokens(vocabulary: Vocabulary, checkpoint: Checkpoint) -> set[int]:
    """Gemma's <unusedN> tokens that have a row, and that neither the model's settings nor its template use."""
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
    if MARKER.search(term.encode()) or _BYTE.fullmatch(term.encode()) or term in vocabulary.controls:
        return "spells a control token"
    return None
