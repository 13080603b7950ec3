"""The sampling defaults, stop tokens and suppressed tokens that a model's files give."""

import json
import shutil

import gguf
import pytest

from gemlet.conversion import write_model
from gemlet.formats import open_checkpoint
from tests.formats.helpers import refused, rewrite
from tests.tiny import VOCAB


@pytest.fixture
def opened(tiny, tmp_path):
    """A model whose config.json stops on token 1, with the given generation_config.json."""
    folder = shutil.copytree(tiny.folder("gemma3"), tmp_path / "model")

    def opened(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return open_checkpoint(folder)

    return opened


def test_both_formats_give_the_same(opened, tiny, tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 40, "tokenizer.ggml.eot_token_id": 106}
    file = open_checkpoint(rewrite(tiny.gguf("gemma3"), tmp_path / "m.gguf", keys))
    for checkpoint in (file, opened(temperature=0.7, top_k=40, eos_token_id=[106, 1])):
        assert (checkpoint.sampling, checkpoint.eos_ids) == ({"temperature": 0.7, "top_k": 40}, (1, 106))


def test_suppressed_tokens_are_read_from_both_formats(opened, tiny, tmp_path):
    listed = [300, 7, 7, -1, VOCAB]
    file = rewrite(tiny.gguf("gemma3"), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": listed})
    assert open_checkpoint(file).suppressed_ids == opened(suppress_tokens=listed).suppressed_ids == (300, 7)
    assert opened(suppress_tokens=None).suppressed_ids == open_checkpoint(tiny.gguf("gemma3")).suppressed_ids == ()


def test_suppressed_tokens_are_written_in_both_formats(opened, tmp_path):
    import transformers

    source, file = opened(suppress_tokens=[300, 7]), tmp_path / "m.gguf"
    write_model(source, file)
    field = gguf.GGUFReader(file).fields["tokenizer.ggml.suppress_tokens"]
    assert (field.types[1], field.contents()) == (gguf.GGUFValueType.INT32, [300, 7])  # the type that llama.cpp demands
    for name, checkpoint in {"copied": source, "converted": open_checkpoint(file)}.items():
        write_model(checkpoint, tmp_path / name)
        assert transformers.GenerationConfig.from_pretrained(tmp_path / name).suppress_tokens == [300, 7]


def test_numbers_that_mean_none_are_left_out(opened):
    checkpoint = opened(top_k=-1, top_p=None, temperature=0, eos_token_id=[-1, 50.0, 10**6])
    assert (checkpoint.sampling, checkpoint.eos_ids) == ({"temperature": 0}, (1, 50))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", "0.7"),
        ("suppress_tokens", ["5"]),
        ("suppress_tokens", list(range(VOCAB))),
        ("eos_token_id", ["106"]),
        ("eos_token_id", 1.5),
        ("eos_token_id", float("inf")),
    ],
)
def test_a_value_of_the_wrong_kind_is_not_dropped_in_silence(opened, key, value):
    with refused(f"generation_config.json gives {key} as"):
        opened(**{key: value})
