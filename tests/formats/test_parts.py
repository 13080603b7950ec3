"""Split GGUF files and sharded safetensors, written by the `gguf` package and by transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gemlet
from gemlet.formats import open_checkpoint
from tests.formats.helpers import refused, rewrite

LAYOUT = "gemma4-e"
IDS = list(range(2, 60))


def logits(path: Path) -> np.ndarray:
    return gemlet.load(path, threads=1, device="cpu", cache=False).logits(IDS)


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory) -> Path:
    root = tmp_path_factory.mktemp("parts")
    (root / "split").mkdir()
    # As llama.cpp can write it, with nothing but metadata in the first part.
    rewrite(tiny.gguf(LAYOUT), root / "split/m.gguf", split_max_tensors=50, small_first_shard=True)
    tiny.reference(LAYOUT).save_pretrained(root / "sharded", max_shard_size="1MB")
    return root


@pytest.fixture
def parts(originals, tmp_path) -> list[Path]:
    return sorted(shutil.copytree(originals / "split", tmp_path / "split").iterdir())


@pytest.fixture
def shards(originals, tmp_path) -> list[Path]:
    return sorted(shutil.copytree(originals / "sharded", tmp_path / "sharded").glob("*.safetensors"))


def test_a_split_file_equals_the_whole_by_any_of_its_names(tiny, parts):
    whole = logits(tiny.gguf(LAYOUT))
    assert len(parts) > 2
    for path in (*parts, parts[0].parent):
        assert open_checkpoint(path).path == parts[0]
        assert np.array_equal(logits(path), whole)


def test_shards_equal_the_whole_with_or_without_their_index(tiny, shards):
    whole, index = logits(tiny.folder(LAYOUT)), shards[0].with_name("model.safetensors.index.json")
    assert len(shards) > 2
    for path in (index.parent, index, shards[1]):
        assert np.array_equal(logits(path), whole)
    index.unlink()
    assert np.array_equal(logits(index.parent), whole)


def test_a_missing_part_is_named(parts, shards):
    parts[1].unlink()
    with refused(f"Part 2 of {len(parts)} .*{parts[1].name}"):
        open_checkpoint(parts[0])
    shards[1].unlink()
    with refused(f"lacks 1 of its {len(shards)} shards, such as {shards[1].name}"):
        open_checkpoint(shards[0].parent)


def test_a_truncated_part_is_named(parts, shards):
    for first, *_, last in (parts, shards):
        last.write_bytes(last.read_bytes()[:-100])
        with refused(f"{last.name} is truncated"):
            open_checkpoint(first)


def test_a_part_under_the_name_of_another(parts, shards):
    shutil.copy(parts[1], parts[2])
    with refused(f"{parts[2].name} is not part 3"):
        open_checkpoint(parts[0])
    with refused(f"is one of {len(parts)} parts, but its name"):
        open_checkpoint(parts[0].rename(parts[0].with_name("renamed.gguf")))
    shutil.copy(shards[1], shards[2])
    with refused(f"{shards[2].name} repeats"):
        open_checkpoint(shards[0].parent)


def test_an_index_cannot_reach_outside_its_folder(shards):
    index = shards[0].with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"a": f"../sharded/{shards[0].name}"}}))
    with refused("is not the name of a file beside it"):
        open_checkpoint(index.parent)
