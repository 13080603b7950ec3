"""What `gemlet plan` reports, as plain data. Sizes are bytes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemlet.backends.base import GLOBAL, LOCAL, KvType, halves_adapters, kind_of, stored_kv
from gemlet.checkpoint.hub import fetch_config
from gemlet.checkpoint.stored import FLOAT_TYPES
from gemlet.errors import ContextError, GemletError, HubError
from gemlet.model.adapter import Adapter, wording_of
from gemlet.model.spec import ModelSpec
from gemlet.planning import weights
from gemlet.planning.footprint import STEP_ROWS, Footprint, store_budget, token_bytes
from gemlet.planning.released import RELEASED, released, released_tower


class Subject(NamedTuple):
    spec: ModelSpec
    sizes: weights.Sizes
    weight_type: str  # of most of the weights
    is_gguf: bool
    note: str = ""  # why the sizes are only estimates, if the user did not ask for that


def find_subject(name: str, weight_type: str | None = None) -> Subject:
    """From the disk, else the hub's headers, else the table of released shapes. No weight is read."""
    try:
        outline = fetch_config(name)
    except HubError as error:
        alias, _, quant = name.partition(":")
        if alias.lower() not in RELEASED:
            raise
        spec, usual = released(alias.lower())
        kind = (weight_type or quant or usual).upper()
        note = f"{error} Estimating from the published shape of {alias.lower()} in {kind} instead."
        return Subject(spec, weights.estimated_sizes(spec, kind), kind, kind not in FLOAT_TYPES, note)
    if weight_type is not None:
        kind = weight_type.upper()
        is_gguf = outline.is_gguf or kind not in FLOAT_TYPES
        return Subject(outline.spec, weights.estimated_sizes(outline.spec, kind), kind, is_gguf)
    shares: dict[str, int] = {}
    for tensor, kind in outline.types.items():
        if tensor.startswith("layers."):
            shares[kind] = shares.get(kind, 0) + outline.tensor_bytes[tensor]
    return Subject(outline.spec, outline.tensor_bytes, max(shares, key=shares.__getitem__), outline.is_gguf)


def make_report(
    subject: Subject,
    memory: int,
    context: int,
    *,
    streams: int = 1,
    kv_type: KvType = "f16",
    images: int = 0,
    shortlist_bytes: int = 0,
    adapters: Sequence[Adapter] = (),
) -> dict[str, Any]:
    spec, stored = subject.spec, stored_kv(kv_type, [subject.weight_type])
    text_bytes = weights.resident_bytes(subject.sizes)
    adapter_bytes = weights.adapter_bytes(adapters, half=halves_adapters([subject.weight_type]))
    resident = text_bytes + shortlist_bytes + adapter_bytes
    tokenizers = len({wording_of(None), *map(wording_of, adapters)})  # as in a server, which offers the model too
    footprint = Footprint(spec, resident, memory, stored, streams, subject.is_gguf, tokenizers=tokenizers)
    image_tokens = 0
    if images:
        footprint, each = _with_tower(footprint)
        if (image_tokens := images * each) > context:
            raise ContextError(f"{images:,} images take {image_tokens:,} tokens, but the context is {context:,}.")
    parts, kv = footprint.parts(context), footprint.kv(context)
    total, active = weights.parameters(spec)
    unshared = sum(token_bytes(layer, stored) * min(context, layer.window or context) for layer in spec.layers)
    return {
        "context": context,
        "streams": streams,
        "kv_type": stored,
        "weight_type": subject.weight_type,
        "total_bytes": sum(parts),
        "weight_bytes": text_bytes,
        "shortlist_bytes": shortlist_bytes,
        "adapter_bytes": adapter_bytes,
        "image_encoder_bytes": footprint.weights - resident,
        "kv_page_bytes": parts.global_pages + parts.local_pages,
        "prefix_store_bytes": parts.prefix_store,
        "workspace_bytes": parts.workspace,
        "runtime_bytes": parts.runtime,
        "on_disk_bytes": sum(subject.sizes.values()) - text_bytes,
        "prefix_store_budget_bytes": store_budget(footprint.spare),
        "kv_bytes": sum(kv),
        "kv_bytes_all_global": footprint.kv_without_windows(context),
        "kv_bytes_unshared": streams * unshared,
        "kv": _kinds(spec, kv, {GLOBAL: parts.global_pages, LOCAL: parts.local_pages}),
        "image_tokens": image_tokens,
        "image_kv_bytes": sum(footprint.kv(image_tokens)),
        "memory_bytes": memory,
        "fits": sum(parts) <= memory,
        "longest_context": footprint.longest_context(spec.context),
        "model_context": spec.context,
        "parameters": total,
        "active_parameters": active,
        "layers": [{"window": layer.window, "kv_source": layer.kv_source} for layer in spec.layers],
        "by_context": [
            {"context": n, "total_bytes": footprint.total(n), "kv_bytes": sum(footprint.kv(n))}
            | {"kv_bytes_all_global": footprint.kv_without_windows(n)}
            for n in _chart_contexts(spec.context, context)
        ],
    }


def _with_tower(footprint: Footprint) -> tuple[Footprint, int]:
    """Adds the encoder, in 16 bits as it is published. Also returns the tokens of one image."""
    if not (found := released_tower(footprint.spec)):
        raise GemletError("This model reads only text; images need Gemma 4, or Gemma 3 of 4B or more.")
    tower, tokens = found
    patches = tokens * tower.pool**2
    return replace(
        footprint,
        weights=footprint.weights + 2 * sum(map(math.prod, tower.shapes().values())),
        # An image whose tokens see each other must be computed in one step.
        step_rows=STEP_ROWS + (0 if footprint.spec.image_attention == "causal" else tokens),
        image_workspace=4 * patches * (8 * tower.width + 2 * tower.ffn),
    ), tokens


def _kinds(spec: ModelSpec, kv: list[int], pages: dict[int, int]) -> dict[str, dict[str, Any]]:
    kinds = {}
    for name, kind in (("local", LOCAL), ("global", GLOBAL)):
        if layers := {index: layer for index, layer in enumerate(spec.layers) if kind_of(layer) == kind}:
            kinds[name] = {
                "layers": len(layers),
                "owners": sum(layer.kv_source == index for index, layer in layers.items()),
                "window": spec.window if kind == LOCAL else None,
                "heads": sorted({(layer.kv_heads, layer.head_dim) for layer in layers.values()}),
                "kv_bytes": kv[kind],
                "page_bytes": pages[kind],
            }
    return kinds


def _chart_contexts(limit: int, asked: int) -> list[int]:
    return sorted({limit, asked, *(1 << power for power in range(10, limit.bit_length()))})
