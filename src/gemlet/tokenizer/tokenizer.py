"""Text to token ids and back. Control ids are reachable only by name, never through text."""

from collections.abc import Iterable, Mapping

import numpy as np

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.files import quoted
from gemlet.tokenizer.encoders import build_encoder
from gemlet.tokenizer.stages import SPACE
from gemlet.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, Vocabulary, reading_tokenizer

# GPT-2's alphabet: a printable byte stands for itself, and the others follow one another from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_TURN_ENDS = ("<end_of_turn>", "<turn|>", "<|im_end|>", "<|eot_id|>", "[/INST]", "</s>")


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise GemletError(f"Text must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code, at = ord(text[error.start]), error.start
        raise GemletError(f"The text is not valid Unicode: character {at} is the lone surrogate U+{code:X}.") from None
    return text


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, eos_ids: Iterable[int] = (), rows: int | None = None) -> None:
        """`rows` is the size of the model's embedding table."""
        self._path, self._rows = vocabulary.path, rows or len(vocabulary.names)
        with reading_tokenizer(vocabulary.path):
            self._encoder = build_encoder(vocabulary)
        self._names = vocabulary.names
        self._kinds = vocabulary.kinds.tobytes()
        self._byte_level = vocabulary.byte_level
        self.controls: Mapping[str, int] = vocabulary.controls
        self.bos_id = vocabulary.bos_id
        self.eos_id = vocabulary.eos_id
        self.add_bos = vocabulary.add_bos
        self.template = vocabulary.template
        self.stop_ids = frozenset(vocabulary.stop_ids(eos_ids))
        self.turn_end_ids = frozenset(self.controls[name] for name in _TURN_ENDS if name in self.controls)

        # <unk> stands for characters that a vocabulary without byte tokens cannot spell.
        self._forbidden = frozenset(np.flatnonzero(vocabulary.kinds == CONTROL).tolist()) - {self.control_id("<unk>")}
        self.space_prefix = b"".join(map(self.piece, self._encode("a"))) == b" a"  # a space goes before every text
        self._doubles_space = self.space_prefix and b"".join(map(self.piece, self._encode(" a"))) == b"  a"
        # U+2581 in the text itself would come back as a space, unless it is spelled in bytes.
        byte_ids = {self.piece(token)[0]: token for token in np.flatnonzero(vocabulary.kinds == BYTE).tolist()}
        spellable = len(byte_ids) == 256 and not self.space_prefix
        self._space_mark_ids = [byte_ids[byte] for byte in SPACE.encode()] if spellable else None

    def __len__(self) -> int:
        return len(self._names)

    def encode(self, text: str) -> list[int]:
        """No BOS. The name of a control token is text like any other."""
        check_text(text)
        if self._space_mark_ids is None or SPACE not in text:
            ids = self._encode_plain(text)
        else:
            first, *others = text.split(SPACE)
            ids = self._encode_plain(first)
            for other in others:
                ids += self._space_mark_ids + self._encode_plain(other)
        self.embedded(max(ids, default=0))
        return ids

    def encode_between_controls(self, text: str) -> list[int]:
        """Mistral's templates write out the space that sentencepiece puts before a text, so it is not added again."""
        return self.encode(text.removeprefix(" ") if self._doubles_space else text)

    def embedded(self, token: int) -> int:
        """`token`, if the model has a row for it. Valid files list tokens without one, so only using one fails."""
        if token >= self._rows:
            raise CheckpointError(
                f"The tokenizer in {self._path} gives {quoted(self.name(token))} the id {token}, "
                f"but the model has only {self._rows} tokens."
            )
        return token

    def _encode(self, text: str) -> list[int]:
        with reading_tokenizer(self._path):
            return self._encoder(text)

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._encode(text)
        if self._forbidden.isdisjoint(ids):
            return ids
        # A vocabulary trained on text that held its own markers has merges that lead to them.
        spelled: list[int] = []
        for token in ids:
            if token in self._forbidden:
                letters = [part for letter in self.name(token) for part in self._encode(letter)]
                spelled += [part for part in letters if part not in self._forbidden]
            else:
                spelled.append(token)
        return spelled

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt, with one BOS if the model takes one. The text may spell that BOS out at its start."""
        if self.bos_id is None or not self.add_bos:
            return self.encode(text)
        return [self.embedded(self.bos_id), *self.encode(check_text(text).removeprefix(self.name(self.bos_id)))]

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`. Control ids are left out; bytes that form no character become U+FFFD."""
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.space_prefix else text

    def piece(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        if not 0 <= token < len(self._names) or self._kinds[token] == CONTROL:
            return b""
        name, kind = self._names[token], self._kinds[token]
        if kind == BYTE:
            return bytes([int(name[3:5], 16)])
        if not self._byte_level:
            return name.replace(SPACE.encode(), b" ")
        return name.decode().translate(_TO_LATIN1).encode("latin-1", "replace") if kind == NORMAL else name

    def pieces(self) -> list[bytes]:
        """Every token's `piece`. Most of Gemma's differ from their names only in the space."""
        if self._byte_level:
            return [self.piece(token) for token in range(len(self))]
        space = SPACE.encode()
        pieces = [name.replace(space, b" ") for name in self._names]
        for token in np.flatnonzero(np.isin(np.frombuffer(self._kinds, np.uint8), (CONTROL, BYTE))).tolist():
            pieces[token] = self.piece(token)
        return pieces

    def name(self, token: int) -> str:
        """A token for display: its text, a control token's name, or "<0xE4>" for each byte of a partial character."""
        if not 0 <= token < len(self._names):
            return f"<id {token}>"
        if self._kinds[token] == CONTROL:
            return self._names[token].decode()
        piece = self.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "".join(f"<0x{byte:02X}>" for byte in piece)

    def control_id(self, name: str) -> int | None:
        return self.controls.get(name)
