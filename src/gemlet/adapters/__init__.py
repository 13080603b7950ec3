"""Adapters on disk, in PEFT's format. docs/reference/stored-formats.md says what is read, refused and written."""

import hashlib
import json

import numpy as np

from gemlet.adapters.names import adaptable
from gemlet.adapters.reader import base_of, read_adapter
from gemlet.adapters.writer import write_adapter
from gemlet.model.adapter import Adapter

__all__ = ["adaptable", "adapter_fingerprint", "base_of", "read_adapter", "write_adapter"]


def adapter_fingerprint(adapter: Adapter) -> str:
    """32 hex digits that change with any value, term or template, wherever the adapter came from."""
    arrays = {f"row {token}": row for token, row in adapter.rows.items()}
    for name, pair in adapter.matrices.items():
        arrays |= {f"{name} a": pair.a, f"{name} b": pair.b, f"{name} scale": np.array(pair.scale, np.float32)}
    outline = [sorted(adapter.terms.items()), adapter.template, {name: array.shape for name, array in arrays.items()}]
    digest = hashlib.sha256(json.dumps(outline, sort_keys=True, default=int).encode())
    for name in sorted(arrays):
        digest.update(np.asarray(arrays[name] + 0.0, "<f4").tobytes())  # adding turns -0 into 0, as reading does
    return digest.hexdigest()[:32]
