"""Weights that a request does not need are never read. A test cuts them off the file, so that reading them fails."""

import os
import shutil
from dataclasses import replace

import pytest

import gemlet
from gemlet.backends.devices import open_backend
from gemlet.errors import CheckpointError
from gemlet.formats import open_checkpoint
from gemlet.formats.tensors import OpenFile
from tests.backends.steps import DEVICES, TOLERANCE, Reader, backend_for, error_of, exact, logits, token_ids
from tests.tiny import VOCAB


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["gemma3n", "gemma4-e"])
def test_per_layer_embeddings_are_read_by_row(tiny, tmp_path, layout, device):
    checkpoint, rows = open_checkpoint(tiny.gguf(layout)), 40
    table = checkpoint.tensors["per_layer_embedding"]
    (tmp_path / "rows").write_bytes(table.file.read(table.offset, rows * table.row_bytes))
    tensors = checkpoint.tensors | {"per_layer_embedding": replace(table, file=OpenFile(tmp_path / "rows"), offset=0)}
    backend = open_backend(checkpoint.spec, tensors, threads=1, **exact(device))

    ids = [token % rows for token in token_ids(60)]
    assert error_of(logits(backend, ids), tiny.logits(layout, ids)) < TOLERANCE
    with pytest.raises(CheckpointError, match=r"truncated|shorter"):
        logits(backend, [VOCAB - 1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_only_the_chosen_experts_are_read(tiny, form, device):
    backend = backend_for(getattr(tiny, form)("gemma4-moe"), **exact(device))
    spec, weights = backend.spec, backend.weights

    def loaded_bytes() -> int:
        if device == "cpu":
            return sum(matrix.loaded_bytes for name, matrix in weights.matrices.items() if ".experts_" in name)
        return sum(matrix.nbytes for matrix in weights.experts.values())

    one_in_each_layer = len(spec.layers) * 3 * spec.experts.ffn * spec.width * 4
    assert loaded_bytes() == 0
    Reader(backend).read([7])
    assert loaded_bytes() == spec.experts.chosen * one_in_each_layer
    Reader(backend).read(token_ids(150))
    assert spec.experts.chosen * one_in_each_layer < loaded_bytes() <= spec.experts.count * one_in_each_layer


@pytest.mark.parametrize("device", DEVICES)
def test_text_reads_no_vision_weights(tiny, tmp_path, monkeypatch, device):
    folder = shutil.copytree(tiny.folder("gemma3-multimodal"), tmp_path / "model")
    checkpoint = open_checkpoint(folder)
    end = max(tensor.offset + tensor.nbytes for tensor in checkpoint.tensors.values())
    vision = [tensor for name, tensor in checkpoint.raw_tensors.items() if "language_model" not in name]
    assert min(tensor.offset for tensor in vision) >= end
    os.truncate(folder / "model.safetensors", end)
    monkeypatch.setattr("gemlet.api.loader.open_checkpoint", lambda path: checkpoint)

    ids = token_ids(60)
    found = gemlet.load(folder, threads=1, cache=False, **exact(device)).logits(ids)
    assert error_of(found, tiny.logits("gemma3-multimodal", ids)) < TOLERANCE
