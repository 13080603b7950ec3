"""What transformers and GGUF call the weights of `ModelSpec.shapes`."""

# Our name -> (transformers' name, GGUF's name), each without ".weight".
MODEL_NAMES = {
    "embedding": ("embed_tokens", "token_embd"),
    "final_norm": ("norm", "output_norm"),
    "head": ("lm_head", "output"),
    "per_layer_embedding": ("embed_tokens_per_layer", "per_layer_token_embd"),
    "per_layer_norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
    "per_layer_in": ("per_layer_model_projection", "per_layer_model_proj"),
    "altup_in": ("altup_projections", "altup_proj"),
    "altup_out": ("altup_unembed_projections", "altup_unembd_proj"),
}
LAYER_NAMES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "qkv": ("self_attn.qkv_proj", "attn_qkv"),
    "o": ("self_attn.o_proj", "attn_output"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "scale": ("layer_scalar", "layer_output_scale"),
    "post_dense_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "router_gain": ("router.scale", "ffn_gate_inp.scale"),
    "router": ("router.proj", "ffn_gate_inp"),
    "expert_gain": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "experts_gate": ("experts.gate_proj", "ffn_gate_exps"),
    "experts_up": ("experts.up_proj", "ffn_up_exps"),
    "experts_gate_up": ("experts.gate_up_proj", "ffn_gate_up_exps"),
    "experts_down": ("experts.down_proj", "ffn_down_exps"),
    "post_experts_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "per_layer_gate": ("per_layer_input_gate", "inp_gate"),
    "per_layer_out": ("per_layer_projection", "proj"),
    "post_per_layer_norm": ("post_per_layer_input_norm", "post_norm"),
    "altup_router_norm": ("altup.router_norm", "altup_router_norm"),
    "altup_router": ("altup.modality_router", "altup_router"),
    "altup_predict": ("altup.prediction_coefs", "altup_predict_coef"),
    "altup_correct": ("altup.correction_coefs", "altup_correct_coef"),
    "altup_gain": ("altup.correct_output_scale", "altup_correct_scale"),
    "laurel_in": ("laurel.linear_left", "laurel_l"),
    "laurel_out": ("laurel.linear_right", "laurel_r"),
    "laurel_norm": ("laurel.post_laurel_norm", "laurel_post_norm"),
}

# The text decoder's place in plain models, in the hub's multimodal ones and in those that transformers saved.
PREFIXES = (
    "model.",
    "language_model.model.",
    "model.language_model.",
    "model.language_model.model.",
    "language_model.",
    "",
)
HEADS = ("lm_head.weight", "language_model.lm_head.weight", "model.language_model.lm_head.weight")
