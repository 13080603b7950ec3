"""Checking refusals, and writing GGUF files with the `gguf` package."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import pytest

from gemlet.errors import CheckpointError


def assert_one_sentence(error: Exception | str) -> None:
    message = str(error)
    assert message.isprintable() and len(message) < 700, message
    assert message.endswith((".", "?")) and not re.search(r"\. [A-Z]", message), message


@contextmanager
def refused(words: str, kind: type[Exception] = CheckpointError) -> Iterator[None]:
    with pytest.raises(kind, match=words) as caught:
        yield
    assert_one_sentence(caught.value)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(source: Path, target: Path, keys: Mapping = {}, tensors: Mapping = {}, **options) -> Path:
    """Copy a float32 GGUF file with changes. None drops a key or a tensor; a tensor may be (bytes, type)."""
    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    values |= keys
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for name, value in values.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, data in ({tensor.name: np.array(tensor.data) for tensor in reader.tensors} | tensors).items():
        if isinstance(data, tuple):
            writer.add_tensor(name, data[0], raw_dtype=data[1])
        elif data is not None:
            writer.add_tensor(name, data)
    finish(writer)
    return target


def contents(tensor) -> bytes:
    return tensor.file.read(tensor.offset, tensor.nbytes)
