"""The GGUF container: reading its header, and writing a file. The format is in llama.cpp's `ggml/include/gguf.h`."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError
from gemlet.formats.file_names import split_parts
from gemlet.formats.files import open_file, quoted
from gemlet.formats.tensors import BLOCKS, Entry, OpenFile, StoredTensor, byte_count, in_memory
from gemlet.storage import atomic_writer

MAGIC = b"GGUF"
_VERSION, _ALIGNMENT = 3, 32  # of the files that gemlet writes

# Value type -> its code in both `struct` and numpy.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
BOOL, STRING, ARRAY = 7, 8, 9

# Those that the kernels lack are here to be refused by name.
TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0",
}  # fmt: skip
_NUMBER_CODES = {np.dtype("<" + letter): code for code, letter in NUMBERS.items()}
_TYPE_CODES = {name: code for code, name in TENSOR_TYPES.items()}

# Bounds on what a damaged count can cost. Gemma 4, the largest, has a header of 16 MB and 515,000 merges.
_MAX_HEADER_BYTES = 1 << 27
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22
_CHUNK_BYTES = 1 << 16


class StringArray(Sequence[str]):
    """Strings that stay in the file until they are asked for. Bytes that are not UTF-8 decode to U+FFFD."""

    def __init__(self, file: OpenFile, bounds: NDArray[np.int64]) -> None:
        # String i is 8 bytes of length and then its text, in [bounds[i], bounds[i + 1]) of the file.
        self._file, self._bounds = file, bounds

    @classmethod
    def of(cls, strings: Iterable[str]) -> "StringArray":
        packed = [len(data).to_bytes(8, "little") + data for data in map(str.encode, strings)]
        return cls(in_memory(b"".join(packed)), np.cumsum([0, *map(len, packed)]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[i] for i in chosen]
        start, end = self._bounds[chosen : chosen + 2].tolist()
        return self._file.read(start + 8, end - start - 8).decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        return (item.decode(errors="replace") for item in self.raw())

    def __repr__(self) -> str:
        return f"<{len(self)} strings>"

    def packed(self) -> tuple[bytes, NDArray[np.int64]]:
        """The strings as the file holds them, and their bounds in those bytes."""
        bounds = self._bounds - self._bounds[0]
        return self._file.read(int(self._bounds[0]), int(bounds[-1])), bounds

    def raw(self) -> list[bytes]:
        data, bounds = self.packed()
        return [data[start:end] for start, end in zip((bounds[:-1] + 8).tolist(), bounds[1:].tolist(), strict=True)]


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # numbers, strings, numpy arrays and `StringArray`s
    tensors: dict[str, StoredTensor]


def read_gguf(path: Path, opener: Callable[[Path], OpenFile] = open_file) -> GgufFile:
    """Read a file's header, or those of all the parts if `path` is any part of a split file."""
    path = Path(path)
    given = _read_part(opener(path))
    count = given.metadata.get("split.count", 0)
    if not isinstance(count, int) or count <= 1:
        return given
    names = split_parts(path.name)
    if len(names) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts, but its name does not end in -NNNNN-of-{count:05}.gguf."
        )
    parts = []
    for number, name in enumerate(names):
        other = path.with_name(name)
        if opener is open_file and not other.exists():
            raise CheckpointError(f"Part {number + 1} of {count} of the model is missing: there is no {other}.")
        parts.append(given if other == path else _read_part(opener(other)))
        if quoted(parts[-1].metadata.get("split.no")) != str(number):
            raise CheckpointError(f"{other} is not part {number + 1} of {count}, although it is named so.")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != sum(len(part.tensors) for part in parts):
        raise CheckpointError(f"The parts of {path} repeat tensors, so they do not belong together.")
    return GgufFile(parts[0].metadata, tensors)


def _read_part(file: OpenFile) -> GgufFile:
    path, header = file.path, _Header(file)
    if header.file.size < len(MAGIC) or header.take(len(MAGIC)) != MAGIC:
        raise CheckpointError(f"{path} is not a GGUF file.")
    if (version := header.number("I")) not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise CheckpointError(f"{path} is a {kind} GGUF file; gemlet reads little-endian versions 2 and 3.")
    tensor_count, key_count = header.count(_MAX_ENTRIES, "tensors"), header.count(_MAX_ENTRIES, "keys")
    metadata = {header.string(): header.value() for _ in range(key_count)}
    tensors = dict(header.tensor() for _ in range(tensor_count))
    if len(metadata) != key_count or len(tensors) != tensor_count:
        header.damaged("a key or a tensor occurs twice")

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        header.damaged(f"its alignment of {quoted(alignment)} is not a power of two")
    if any(tensor.offset % alignment for tensor in tensors.values()):
        header.damaged("its tensors are not aligned")
    start = header.offset + -header.offset % alignment
    tensors = {name: replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if needed > header.file.size:
        raise CheckpointError(f"{path} is truncated: it has {header.file.size:,} bytes of {needed:,}.")
    return GgufFile(metadata, tensors)


class _Header:
    """A cursor that never reads, or allocates for, more than the file holds."""

    def __init__(self, file: OpenFile) -> None:
        self.file, self.offset = file, 0
        self._chunk, self._chunk_offset = b"", 0

    def damaged(self, reason: str) -> NoReturn:
        raise CheckpointError(f"{self.file.path} is damaged: {reason}.")

    def skip(self, count: int) -> None:
        self.offset += count
        if self.offset > _MAX_HEADER_BYTES:
            self.damaged("a length in its header is impossibly large")
        if self.offset > self.file.size:
            raise CheckpointError(f"{self.file.path} is truncated: its {self.file.size:,} bytes end inside the header.")

    def take(self, count: int) -> bytes:
        start = self.offset
        self.skip(count)
        if self.offset > self._chunk_offset + len(self._chunk):
            self._chunk, self._chunk_offset = self._read(start, max(count, _CHUNK_BYTES)), start
        return self._chunk[start - self._chunk_offset : self.offset - self._chunk_offset]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, most: int, of: str) -> int:
        count: int = self.number("Q")
        if count > most:
            self.damaged(f"it claims to hold {count:,} {of}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("I"), self.count(_MAX_ITEMS, "items in one array")
        if kind == STRING:
            return StringArray(self.file, self._string_bounds(count))
        dtype = np.dtype("<" + self._code(kind))
        data = self.take(count * dtype.itemsize)
        return np.frombuffer(data, np.uint8) != 0 if kind == BOOL else np.frombuffer(data, dtype)

    def tensor(self) -> tuple[str, StoredTensor]:
        """The offset counts from the start of the data."""
        name, axes = self.string(), self.number("I")
        if axes > 4:
            self.damaged(f"tensor {quoted(name)} has {axes} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(axes)])) or (1,)
        code = self.number("I")
        if (kind := TENSOR_TYPES.get(code, f"number {code}")) not in BLOCKS:
            raise CheckpointError(
                f"{self.file.path} stores {quoted(name)} in tensor type {kind}, which gemlet does not run; "
                "use a Q4_0, Q4_K_M or Q8_0 file."
            )
        if 0 in shape or shape[-1] % BLOCKS[kind][0]:
            self.damaged(f"the {kind} tensor {quoted(name)} cannot have shape {list(shape)}")
        return name, StoredTensor(self.file, self.number("Q"), kind, shape)

    def _code(self, kind: int) -> str:
        if kind not in NUMBERS:
            self.damaged("it has an array of arrays" if kind == ARRAY else f"it has a value of unknown type {kind}")
        return NUMBERS[kind]

    def _read(self, offset: int, most: int) -> bytes:
        return self.file.read(offset, min(most, self.file.size - offset))

    def _string_bounds(self, count: int) -> NDArray[np.int64]:
        """Step over `count` strings. One by one, Gemma 4's would take ten times as long."""
        bounds = np.empty(count + 1, np.int64)
        bounds[0], done = self.offset, 0
        while done < count:
            ends = _leading_string_ends(self._read(self.offset, _CHUNK_BYTES))[: count - done]
            if len(ends):
                bounds[done + 1 : done + 1 + len(ends)] = self.offset + ends
                self.skip(int(ends[-1]))
                done += len(ends)
            # After a short run, single steps keep a file full of odd strings from costing a chunk for each.
            for _ in range(min(count - done, 256 if len(ends) < 256 else 0)):
                self.skip(self.number("Q"))
                done += 1
                bounds[done] = self.offset
        return bounds


def _leading_string_ends(data: bytes) -> NDArray[np.int64]:
    """Where the strings at the start of `data` end, for as long as they are of 1 to 255 bytes and hold no zero.

    Such a string's length is a non-zero byte and seven zeros, so its text starts where a run of zeros stops. That
    guess is then proved: a string counts only if its length is read where the one before it ended.
    """
    values = np.frombuffer(data, np.uint8)
    zero = values == 0
    starts = np.flatnonzero(zero[7:-1] & ~zero[8:])
    if not len(starts) or starts[0]:
        return starts[:0]
    lengths = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))[starts]
    ends = starts + 8 + values[starts]
    proved = (lengths < 256) & (starts == np.concatenate(([0], ends[:-1])))
    return ends if proved.all() else ends[: proved.argmin()]


def write_gguf(path: Path, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> None:
    """Write atomically, a tensor at a time.

    Values are strings, lists of them, numpy arrays, or numbers, which get 32 bits if they fit.
    """
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(metadata))]
    header += [_packed_string(key) + _packed_value(value) for key, value in metadata.items()]
    offset = 0
    for name, kind, shape, _ in entries:
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), _TYPE_CODES[kind], offset)
        header.append(_packed_string(name) + place)
        offset += math.ceil(byte_count(kind, shape) / _ALIGNMENT) * _ALIGNMENT
    with atomic_writer(path, private=False) as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for name, kind, shape, chunks in entries:
            end = file.tell() + byte_count(kind, shape)
            file.writelines(chunks())
            if file.tell() != end:
                raise ValueError(f"the bytes of {name} do not fill its shape exactly")
            file.write(bytes(-end % _ALIGNMENT))


def _packed_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _packed_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _packed_string(value)
    if isinstance(value, list | StringArray):
        strings = StringArray.of(value) if isinstance(value, list) else value
        return struct.pack("<IIQ", ARRAY, STRING, len(strings)) + strings.packed()[0]
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _NUMBER_CODES[value.dtype], len(value)) + value.tobytes()
    if type(value) is int and abs(value) < 1 << 31:
        value = np.int32(value) if value < 0 else np.uint32(value)
    number = np.asarray(value, np.float32 if type(value) is float else None)
    return struct.pack("<I", _NUMBER_CODES[number.dtype]) + number.tobytes()
