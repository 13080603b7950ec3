"""The fingerprint by which stored prompts and shortlists are found."""

import os
import shutil
import zlib
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace

import pytest

from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.fingerprint import fingerprint
from gemlet.formats.tensors import OpenFile, StoredTensor
from gemlet.model.family import FAMILIES
from gemlet.model.spec import AltUpSpec, ExpertSpec, LayerSpec, ModelSpec


def test_a_fingerprint_is_the_same_by_any_path_and_follows_the_spec(tiny, tmp_path):
    (tmp_path / "link.gguf").symlink_to(tiny.gguf("gemma3"))
    checkpoint = open_checkpoint(tiny.gguf("gemma3"))
    assert fingerprint(checkpoint) == fingerprint(open_checkpoint(tmp_path / "link.gguf"))
    assert fingerprint(checkpoint) != fingerprint(replace(checkpoint, spec=replace(checkpoint.spec, eps=1e-5)))


@pytest.fixture
def fixed(tmp_path, monkeypatch) -> Checkpoint:
    """Every field is spelled out, so that a changed default, which would let two models share a key, shows too."""
    (tmp_path / "weights").write_bytes(bytes(range(256)) * 100)
    status = SimpleNamespace(st_size=25_600, st_ino=7, st_mtime_ns=10**18, st_ctime_ns=10**18 + 1)
    monkeypatch.setattr("gemlet.formats.fingerprint._settled_status", lambda file: status)
    layer = LayerSpec(4, 1, 4, 64, 16, (1.0, 0.01), 0, k_as_v=False, gate_cutoff=0.0)
    spec = ModelSpec(
        FAMILIES["gemma4"], 100, 32, 2048, (layer, replace(layer, window=None)), 1e-6, 32**0.5, 0.5,
        activation="gelu", attention_cap=0.0, logit_cap=0.0, post_norms=False, qk_norm=False, v_norm=False,
        layer_scale=False, tied_head=True, per_layer_width=0, per_layer_vocab=0, experts=ExpertSpec(6, 2, 64),
        altup=AltUpSpec(4, 8), image_attention="causal", qkv_bias=False, yarn=None,
    )  # fmt: skip
    table = StoredTensor(OpenFile(tmp_path / "weights"), 0, "F32", (100, 32), 0.0, 0, 0)
    tensors = {"final_norm": replace(table, offset=12_800, shape=(32,), shift=1.0), "embedding": table}
    return Checkpoint(tmp_path, spec, tensors, {}, {}, True, {}, ())


def test_the_fingerprint_is_pinned(fixed):
    """Users' stored prompts and shortlists are found by it: a release that changes this value loses them all."""
    assert fingerprint(fixed) == "5d8cc8c507e5ebc9d082119d6b50c6d4"
    assert fingerprint(replace(fixed, tensors=dict(reversed(fixed.tensors.items())))) == fingerprint(fixed)


@pytest.mark.parametrize(
    ("layout", "form", "of_spec", "of_weights"),
    [
        ("gemma1", "folder", "420ffc867d9589c30ad2adc92c912b8a", 0x1A33F006),
        ("gemma1", "gguf", "420ffc867d9589c30ad2adc92c912b8a", 0x5CE73B1E),
        ("gemma2", "folder", "a82e729a18e6f1ba93dea0fa15309ccb", 0xE4E12AB9),
        ("gemma2", "gguf", "a82e729a18e6f1ba93dea0fa15309ccb", 0x1E8F0F30),
        ("gemma3", "folder", "4a5c86b90b36c144160f8c7e6cd29018", 0x60C4250B),
        ("gemma3", "gguf", "4a5c86b90b36c144160f8c7e6cd29018", 0xA8865155),
        ("gemma3-multimodal", "folder", "680f261a6b71d1e0586b7bc224d78f4d", 0x60C4250B),
        ("gemma3-multimodal", "gguf", "680f261a6b71d1e0586b7bc224d78f4d", 0xA8865155),
        ("gemma3n", "folder", "bd832391311f7705a46bd75e83898591", 0xFDA4E4B5),
        ("gemma3n", "gguf", "764ec59527f45996165b05a159a241f3", 0xFDA4E4B5),
        ("gemma4-e", "folder", "d0ebe53fa153e5ea4cf272ccfdeec2b4", 0x98DF7BB5),
        ("gemma4-e", "gguf", "d0ebe53fa153e5ea4cf272ccfdeec2b4", 0x98DF7BB5),
        ("gemma4-dense", "folder", "7d8bb9e563ede60a8468a16d4fe693a8", 0xB528A275),
        ("gemma4-dense", "gguf", "7d8bb9e563ede60a8468a16d4fe693a8", 0xB528A275),
        ("gemma4-unified", "folder", "7d8bb9e563ede60a8468a16d4fe693a8", 0xB528A275),
        ("gemma4-unified", "gguf", "7d8bb9e563ede60a8468a16d4fe693a8", 0xB528A275),
        ("gemma4-moe", "folder", "f75d5aa1cc5de1e854fa51244d022058", 0xF134EB41),
        ("gemma4-moe", "gguf", "f75d5aa1cc5de1e854fa51244d022058", 0xF134EB41),
        ("llama", "folder", "c90dcac97bf008e87ef697944a9d6a10", 0x34B46E4C),
    ],
)
def test_released_layouts_are_read_as_they_always_were(tiny, layout, form, of_spec, of_weights):
    """A teacher's targets are found by the fingerprint too, and a training checkpoint by the weights' names."""
    checkpoint = open_checkpoint(getattr(tiny, form)(layout))
    weights = sorted((name, tensor.shift, tensor.interleaved_heads) for name, tensor in checkpoint.tensors.items())
    assert fingerprint(replace(checkpoint, tensors={})) == of_spec
    assert zlib.crc32(repr(weights).encode()) == of_weights


def test_a_field_from_a_later_release_counts_only_when_it_is_used(fixed):
    @dataclass(frozen=True)
    class LaterLayer(LayerSpec):
        sinks: int = 0

    @dataclass(frozen=True)
    class LaterSpec(ModelSpec):
        novelty: bool = False

    def later(sinks: int, novelty: bool) -> str:
        layers = tuple(LaterLayer(**asdict(layer), sinks=sinks) for layer in fixed.spec.layers)
        return fingerprint(replace(fixed, spec=LaterSpec(**vars(fixed.spec) | {"layers": layers}, novelty=novelty)))

    assert later(0, False) == fingerprint(fixed)
    assert len({later(0, False), later(4, False), later(0, True)}) == 3


def test_every_edit_of_one_byte_in_any_shard_changes_the_fingerprint(tiny, tmp_path):
    shards = tiny.save(tiny.reference("llama"), "llama-edited-shards", max_shard_size="300KB")
    folder = shutil.copytree(shards, tmp_path / "model")
    seen = [fingerprint(open_checkpoint(folder))]
    for shard in sorted(folder.glob("*.safetensors")) * 2:
        before = shard.stat()
        with shard.open("r+b") as file:
            file.seek(-2000, os.SEEK_END)  # between two sampled places
            file.write(bytes([len(seen)]))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        seen.append(fingerprint(open_checkpoint(folder)))
    assert len(set(seen)) == len(seen) > 4
