"""Hub configs leave out whatever has its default value, so gemlet's defaults must be those of transformers."""

import json

import pytest

from gemlet.formats import spec_from_config

LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": name} for name in ("llama", "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text")),
        *({"model_type": name} for name in ("gemma4_unified_text", "mistral", "ministral", "qwen2", "qwen3")),
        {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
        {"model_type": "qwen2", "sliding_window": 32_768, "use_sliding_window": False, "max_window_layers": 21},
        {"model_type": "qwen2", "rope_scaling": YARN, "rope_theta": 1e6},
        {"model_type": "qwen3", "use_sliding_window": True},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": None, "hidden_size": 1024},
        {"model_type": "gemma", "hidden_act": "gelu", "rope_theta": 5e4, "rope_scaling": None},
        {"model_type": "gemma3_text", "sliding_window_pattern": 4, "rope_local_base_freq": 2e4, "rope_theta": 5e5},
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 62, "head_dim": 128, "rope_scaling": LINEAR}},
        {"model_type": "gemma4", "text_config": {"num_kv_shared_layers": 12, "use_double_wide_mlp": True}},
        {"model_type": "gemma4", "text_config": LARGE | {"num_hidden_layers": 8}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_sparse_config_means_what_transformers_makes_of_it(config):
    import transformers

    written = json.loads(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string(False))
    assert len(written.get("text_config", written)) > 20
    assert spec_from_config(config) == spec_from_config(written)
