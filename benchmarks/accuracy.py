"""Mean KL divergence and top-token agreement from transformers, in float32 on the same weights dequantised.

python benchmarks/accuracy.py MODEL.gguf TEXT... [--tokens 2048]

For Gemma 3 GGUF files. The reference reads the file with the gguf package, so it shares no code with gemlet. Both
sides keep only hidden states, and make logits a few rows at a time. The figures do not depend on the machine's load.
"""

from pathlib import Path

import gguf
import harness
import numpy as np
import torch
import transformers

import gemlet

KV_TYPES = ("f16", "q8")
CHUNK = 64  # rows of logits, 1 MiB each


def reference(path: Path) -> tuple[transformers.Gemma3TextModel, int]:
    """The decoder, whose embedding is also its head, and the id of BOS."""
    reader = gguf.GGUFReader(path)

    def setting(name: str, default=None):
        field = reader.get_field(name if name.startswith(("general", "tokenizer")) else f"gemma3.{name}")
        return field.contents() if field else default

    stored = {tensor.name: tensor for tensor in reader.tensors}
    if setting("general.architecture") != "gemma3" or "output.weight" in stored:
        raise SystemExit(f"{path} is not a Gemma 3 model with a tied head.")
    layers, width, heads = setting("block_count"), setting("embedding_length"), setting("attention.head_count")
    head_dim, factor = setting("attention.key_length"), setting("rope.scaling.factor", 1.0)
    config = transformers.Gemma3TextConfig(
        vocab_size=int(stored["token_embd.weight"].shape[1]),
        hidden_size=width,
        intermediate_size=setting("feed_forward_length"),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=setting("attention.head_count_kv"),
        head_dim=head_dim,
        query_pre_attn_scalar=width // heads if layers == 62 else head_dim,  # no key holds it; the 27B differs
        sliding_window=setting("attention.sliding_window"),
        rms_norm_eps=setting("attention.layer_norm_rms_epsilon"),
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "factor": factor, "rope_theta": setting("rope.freq_base")},
        },
    )
    model = transformers.Gemma3TextModel(config).float().eval().requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, layers)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(f"model.{name}", try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        weight.copy_(values - 1 if name.endswith("norm.weight") else values)  # GGUF stores 1 + w
    return model, setting("tokenizer.ggml.bos_token_id")


@torch.inference_mode()
def compare(decoder: transformers.Gemma3TextModel, models: dict[str, gemlet.Model], ids: list[int]) -> list[dict]:
    true_hidden = decoder(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state[0]
    # What `Model.logits` does, in two halves, since all its rows at once would be gigabytes.
    hidden = {kv_type: model.engine.hidden_states(ids) for kv_type, model in models.items()}
    divergences, agreements = ({kv_type: [] for kv_type in models} for _ in range(2))
    for start in range(0, len(ids), CHUNK):
        true = (true_hidden[start : start + CHUNK] @ decoder.embed_tokens.weight.T).log_softmax(-1)
        weights, best = true.exp(), true.argmax(-1)
        for kv_type, model in models.items():
            ours = torch.from_numpy(model.engine.backend.logits(hidden[kv_type][start : start + CHUNK]))
            agreements[kv_type] += (ours.argmax(-1) == best).tolist()
            divergences[kv_type] += (true - ours.log_softmax(-1)).mul_(weights).sum(-1).tolist()
    return [
        {"kv_type": kv_type, "mean_kl": float(np.mean(values)), "p99_kl": float(np.percentile(values, 99))}
        | {"same_top_token": float(np.mean(agreements[kv_type])), "backend": models[kv_type].description}
        for kv_type, values in divergences.items()
    ]


def main() -> None:
    parser = harness.parser(__doc__, "accuracy")
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokens", type=harness.positive, default=2048, help="from the start of each text, with BOS")
    parser.add_argument("--kv-types", nargs="+", choices=KV_TYPES, default=KV_TYPES)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    settings = {"threads": arguments.threads, "device": "cpu", "cache": False, "exact_head": True}
    models = {kv_type: gemlet.load(arguments.model, kv_type=kv_type, **settings) for kv_type in arguments.kv_types}
    decoder, bos = reference(arguments.model)
    for text in arguments.texts:
        harness.progress(text.name)
        ids = [bos, *harness.leading_tokens(models[arguments.kv_types[0]], text, arguments.tokens - 1)]
        about = {"model": arguments.model.stem, "text": text.name, "tokens": len(ids)}
        rows = harness.save(arguments, [about | row for row in compare(decoder, models, ids)], [*about, "kv_type"])
    harness.print_table(
        ["Model", "Text", "Tokens", "KV", "Mean KL", "99th percentile", "Same top token"],
        [
            [
                *(row[name] for name in ("model", "text", "tokens", "kv_type")),
                f"{row['mean_kl']:.4f}",
                f"{row['p99_kl']:.3f}",
                f"{row['same_top_token']:.1%}",
            ]
            for row in rows
        ],
    )


if __name__ == "__main__":
    main()
