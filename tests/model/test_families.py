"""The settings of Qwen and Mistral that the usual layouts leave out, against transformers."""

import json
from contextlib import nullcontext

import pytest

from gemlet.conversion import write_model
from gemlet.formats import open_checkpoint
from gemlet.model.family import LLAMA, MISTRAL
from tests.backends.steps import TOLERANCE, error_of
from tests.conversion.helpers import load_reference
from tests.model.test_layouts import IDS, assert_matches
from tests.tiny import CONTEXT, WINDOW, build, logits_of

UPPER_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": CONTEXT}


def assert_survives_every_format(tiny, model, name, tmp_path) -> None:
    """As transformers and llama.cpp write it, as gemlet's GGUF file, and as the folder that gemlet makes of that."""
    folder, ours, back = tiny.save(model, name), tmp_path / "ours.gguf", tmp_path / "back"
    checkpoint = open_checkpoint(folder)
    with pytest.warns(UserWarning, match="llama.cpp ignores it") if checkpoint.spec.window else nullcontext():
        write_model(checkpoint, ours, "f32")
    write_model(open_checkpoint(ours), back)
    assert_matches(model, folder, tiny.convert(folder, name), ours)
    assert error_of(logits_of(load_reference(back), IDS), logits_of(model, IDS)) < TOLERANCE


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        pytest.param("qwen2", UPPER_WINDOWS, id="qwen2-windows"),
        pytest.param("qwen3", UPPER_WINDOWS | {"tie_word_embeddings": False}, id="qwen3-windows-untied"),
        pytest.param("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}, id="qwen2-yarn-tied"),
        pytest.param("qwen3", {"rope_parameters": YARN}, id="qwen3-yarn"),
        pytest.param("qwen3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, id="qwen3-linear"),
        pytest.param("mistral", {"sliding_window": None}, id="mistral-no-window"),
    ],
)
def test_a_setting_is_honoured_in_every_format(tiny, tmp_path, request, layout, changes):
    model = build(layout, **changes)
    assert error_of(logits_of(model, IDS), tiny.logits(layout, IDS)) > 10 * TOLERANCE
    assert_survives_every_format(tiny, model, request.node.callspec.id, tmp_path)


def test_yarn_lengthens_the_context_although_the_config_keeps_the_old_one(tiny):
    folder = tiny.save(build("qwen3", rope_parameters=YARN), "qwen3-long")
    for path in (folder, tiny.convert(folder, folder.name)):
        assert open_checkpoint(path).spec.context == 4 * CONTEXT


def test_a_mistral_that_lists_its_layers_is_what_transformers_calls_ministral(tiny, tmp_path):
    import transformers

    folder = tiny.save(tiny.reference("mistral"), "ministral")
    config = json.loads((folder / "config.json").read_text()) | {"layer_types": ["full_attention", "sliding_attention"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="llama.cpp ignores it"):
        write_model(open_checkpoint(folder), tmp_path / "ours.gguf", "f32")
    write_model(open_checkpoint(tmp_path / "ours.gguf"), tmp_path / "back")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", attn_implementation="eager")
    assert model.config.model_type == "ministral"
    assert_matches(model, folder, tmp_path / "ours.gguf")


def test_llama_cpp_s_own_mistral_is_a_llama_without_a_window(tiny):
    path = tiny.convert(tiny.folder("mistral"), "mistral-as-llama", windows=False)
    assert [open_checkpoint(file).spec.family for file in (path, tiny.gguf("mistral"))] == [LLAMA, MISTRAL]
    assert_matches(build("mistral", sliding_window=None), path)
