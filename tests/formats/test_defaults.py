"""The sampling defaults and stop tokens that a model's files give."""

import json
import shutil

import pytest

from gemlet.formats import open_checkpoint
from tests.formats.helpers import refused, rewrite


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


def test_numbers_that_mean_none_are_left_out(opened):
    checkpoint = opened(top_k=-1, top_p=None, temperature=0, eos_token_id=[-1, 50.0, 10**6])
    assert (checkpoint.sampling, checkpoint.eos_ids) == ({"temperature": 0}, (1, 50))


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "0.7"), ("eos_token_id", ["106"]), ("eos_token_id", 1.5), ("eos_token_id", float("inf"))],
)
def test_a_value_of_the_wrong_kind_is_not_dropped_in_silence(opened, key, value):
    with refused(f"generation_config.json gives {key} as"):
        opened(**{key: value})
