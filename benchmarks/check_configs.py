"""Compare what gemlet reads from real `config.json` files with the published shapes of those models.

    python benchmarks/check_configs.py CONFIG.json...

A file's name must begin with its model's, as in `gemma-3-27b-it.json`. Generation and processor settings are passed
over. The table is from Google's reports, model cards and reference code, and shares nothing with gemlet's readers.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.formats import spec_from_config
from gemlet.model.spec import ModelSpec


class Shape(NamedTuple):
    """A pair is (local layers, global layers)."""

    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: tuple[int, int]
    head_dim: tuple[int, int]
    window: int | None
    period: int  # the last of every so many layers is global
    query_scalar: int
    context: int
    vocabulary: int
    caps: tuple[int, int] = (0, 0)  # attention, logits
    slowdown: int = 1  # of global layers' RoPE
    shared: int = 0  # last layers that read the keys and values of `sources`
    sources: tuple[int, int] = (0, 0)
    per_layer_width: int = 0
    k_as_v: bool = False
    experts: tuple[int, int, int] | None = None  # count, chosen, size


K = 1024
GEMMA_4 = {"head_dim": (256, 512), "query_scalar": 1, "vocabulary": 262_144, "caps": (0, 30)}
LARGE_4 = GEMMA_4 | {"window": 1024, "period": 6, "context": 256 * K, "k_as_v": True}
SHAPES = {
    "gemma-7b": Shape(28, 3072, 24_576, 16, (16, 16), (256, 256), None, 1, 256, 8 * K, 256_000),
    "gemma-2-2b": Shape(26, 2304, 9216, 8, (4, 4), (256, 256), 4096, 2, 256, 8 * K, 256_000, caps=(50, 30)),
    "gemma-2-9b": Shape(42, 3584, 14_336, 16, (8, 8), (256, 256), 4096, 2, 256, 8 * K, 256_000, caps=(50, 30)),
    "gemma-3-1b": Shape(26, 1152, 6912, 4, (1, 1), (256, 256), 512, 6, 256, 32 * K, 262_144),
    "gemma-3-4b": Shape(34, 2560, 10_240, 8, (4, 4), (256, 256), 1024, 6, 256, 128 * K, 262_208, slowdown=8),
    "gemma-3-12b": Shape(48, 3840, 15_360, 16, (8, 8), (256, 256), 1024, 6, 256, 128 * K, 262_208, slowdown=8),
    "gemma-3-27b": Shape(62, 5376, 21_504, 32, (16, 16), (128, 128), 1024, 6, 168, 128 * K, 262_208, slowdown=8),
    "gemma-4-e4b": Shape(
        42, 2560, 10_240, 8, (2, 2), window=512, period=6, context=128 * K, shared=18, sources=(22, 23),
        per_layer_width=256, **GEMMA_4,
    ),
    "gemma-4-12b": Shape(48, 3840, 15_360, 16, (8, 1), **LARGE_4),
    "gemma-4-26b-a4b": Shape(30, 2816, 2112, 16, (8, 2), experts=(128, 8, 704), **LARGE_4),
    "gemma-4-31b": Shape(60, 5376, 21_504, 32, (16, 4), **LARGE_4),
    "gemma-4-e2b-it-assistant": Shape(
        4, 256, 2048, 4, (1, 1), window=512, period=4, context=128 * K, **GEMMA_4 | {"caps": (0, 0)}
    ),
}  # fmt: skip


def rope(model: str, shape: Shape, is_global: bool) -> list[float]:
    pairs, later = shape.head_dim[is_global] // 2, model.startswith(("gemma-3-", "gemma-4-"))
    base, slowdown = (1e6, shape.slowdown) if is_global and later else (1e4, 1)
    turning = pairs // 4 if is_global and model.startswith("gemma-4-") else pairs
    return [base ** (-pair / pairs) / slowdown if pair < turning else 0.0 for pair in range(pairs)]


def differences(model: str, spec: ModelSpec) -> list[str]:
    shape = SHAPES[model]
    found: dict[str, tuple[Any, Any]] = {
        "layers": (len(spec.layers), shape.layers),
        "width": (spec.width, shape.width),
        "context": (spec.context, shape.context),
        "vocabulary": (spec.vocab_size, shape.vocabulary),
        "query scalar": (round(spec.query_scale**-2, 6), shape.query_scalar),
        "caps": ((spec.attention_cap, spec.logit_cap), shape.caps),
        "per-layer width": (spec.per_layer_width, shape.per_layer_width),
        "experts": (spec.experts and (spec.experts.count, spec.experts.chosen, spec.experts.ffn), shape.experts),
        "activation, eps, tied head": ((spec.activation, spec.eps, spec.tied_head), ("gelu", 1e-6, True)),
    }
    for index, layer in enumerate(spec.layers):
        is_global = (index + 1) % shape.period == 0
        expected = {
            "heads": shape.heads,
            "kv_heads": shape.kv_heads[is_global],
            "head_dim": shape.head_dim[is_global],
            "ffn": shape.ffn,
            "window": None if is_global else shape.window,
            "kv_source": index if index < shape.layers - shape.shared else shape.sources[is_global],
            "k_as_v": is_global and shape.k_as_v,
        }
        found |= {f"layer {index} {name}": (getattr(layer, name), value) for name, value in expected.items()}
        pairs = zip(layer.rope, rope(model, shape, is_global), strict=False)
        found[f"layer {index} RoPE is right"] = (all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs), True)
    return [f"{name}: {ours} against {theirs}" for name, (ours, theirs) in found.items() if ours != theirs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path, nargs="+")
    failed = False
    for path in parser.parse_args().configs:
        config = json.loads(path.read_bytes())
        if "model_type" not in config:
            continue
        if model := next((name for name in SHAPES if path.name.lower().startswith(name)), None):
            if model.endswith("assistant"):
                # Its decoder alone: which keys it reads depends on the model that it is loaded with.
                config = config["text_config"] | {"num_kv_shared_layers": 0}
            wrong = differences(model, spec_from_config(config, str(path)))
        else:
            wrong = ["no published shape is known under this name"]
        failed |= bool(wrong)
        print(f"{path.name}: {'; '.join(wrong[:5]) or 'equal'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
