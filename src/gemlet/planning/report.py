"""What `gemlet plan` reports, as plain data. Sizes are bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from gemlet.backends.base import GLOBAL, LOCAL, KvType, halves_adapters, kind_of, stored_kv, token_bytes
from gemlet.backends.cuda import memory as card_memory
from gemlet.errors import ContextError, GemletError, HubError
from gemlet.formats.tensors import FLOAT_TYPES
from gemlet.hub import fetch_config
from gemlet.hub.names import hub_name
from gemlet.model.adapter import Adapter, wording_of
from gemlet.model.spec import ModelSpec
from gemlet.planning import weights
from gemlet.planning.cards import CardFootprint, plan_on_cards
from gemlet.planning.footprint import Footprint
from gemlet.planning.released import RELEASED, released, released_tower
from gemlet.planning.sizes import available_memory


class PlannedModel(NamedTuple):
    spec: ModelSpec
    sizes: weights.Sizes
    weight_type: str  # of most of the weights
    is_gguf: bool
    note: str = ""  # why the sizes are only estimates, if the user did not ask for that
    types: Mapping[str, str] | None = None  # of each tensor, unless the sizes are estimates

    def sizes_on_card(self) -> weights.Sizes:
        if self.types:
            return card_memory.weight_bytes(self.spec, self.types)
        return weights.estimated_sizes(self.spec, self.weight_type, card_memory.tensor_bytes)


def find_model(name: str, weight_type: str | None = None) -> PlannedModel:
    """From the disk, else the hub's headers, else the table of released shapes. No weight is read."""
    try:
        outline = fetch_config(name)
    except HubError as error:
        wanted = hub_name(name)
        if not wanted or not wanted.by_alias or wanted.alias not in RELEASED:
            raise
        spec, usual = released(wanted.alias)
        kind = (weight_type or wanted.quant or usual).upper()
        note = f"{error} Estimating from the published shape of {wanted.alias} in {kind} instead."
        return PlannedModel(spec, weights.estimated_sizes(spec, kind), kind, kind not in FLOAT_TYPES, note)
    if weight_type is not None:
        kind = weight_type.upper()
        is_gguf = outline.is_gguf or kind not in FLOAT_TYPES
        return PlannedModel(outline.spec, weights.estimated_sizes(outline.spec, kind), kind, is_gguf)
    shares: dict[str, int] = {}
    for tensor, kind in outline.types.items():
        if tensor.startswith("layers."):
            shares[kind] = shares.get(kind, 0) + outline.tensor_bytes[tensor]
    usual = max(shares, key=shares.__getitem__)
    return PlannedModel(outline.spec, outline.tensor_bytes, usual, outline.is_gguf, types=outline.types)


def make_report(
    planned: PlannedModel,
    memory: int | None,
    context: int,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    streams: int = 1,
    kv_type: KvType = "f16",
    images: int = 0,
    shortlist_bytes: int = 0,
    assistant_bytes: int = 0,
    adapters: Sequence[Adapter] = (),
) -> dict[str, Any]:
    """Without `memory`, for what is free on the device. A card gets no shortlist or assistant."""
    spec = planned.spec
    footprint: Footprint
    if device == "cuda":
        types = planned.types.values() if planned.types else [planned.weight_type]
        stored = card_memory.kv_on_card(kv_type, card_memory.product_type(None, types))
        sizes, shortlist_bytes, assistant_bytes, on_disk = planned.sizes_on_card(), 0, 0, 0
        text_bytes, adapter_bytes = sum(sizes.values()), weights.adapter_bytes(adapters, half=False)
        footprint = plan_on_cards(spec, sizes, adapter_bytes, memory, stored, streams)
    else:
        stored, text_bytes = stored_kv(kv_type, [planned.weight_type]), weights.resident_bytes(planned.sizes)
        on_disk = sum(planned.sizes.values()) - text_bytes
        adapter_bytes = weights.adapter_bytes(adapters, half=halves_adapters([planned.weight_type]))
        tokenizers = len({wording_of(None), *map(wording_of, adapters)})  # as in a server, which offers the model too
        held = text_bytes + shortlist_bytes + assistant_bytes + adapter_bytes
        memory = available_memory() if memory is None else memory
        footprint = Footprint(spec, held, memory, stored, streams, planned.is_gguf, tokenizers=tokenizers)
    resident = footprint.weights
    image_tokens = 0
    if images:
        footprint, each = _with_tower(footprint)
        if (image_tokens := images * each) > context:
            raise ContextError(f"{images:,} images take {image_tokens:,} tokens, but the context is {context:,}.")
    parts, kv = footprint.parts(context), footprint.kv(context)
    total, active = weights.parameters(spec)
    unshared = sum(
        token_bytes(layer.kv_heads, layer.head_dim, stored) * min(context, layer.window or context)
        for layer in spec.layers
    )
    report: dict[str, Any] = {
        "context": context,
        "streams": streams,
        "kv_type": stored,
        "weight_type": planned.weight_type,
        "total_bytes": sum(parts),
        "weight_bytes": text_bytes,
        "shortlist_bytes": shortlist_bytes,
        "assistant_bytes": assistant_bytes,
        "adapter_bytes": adapter_bytes,
        "image_encoder_bytes": footprint.weights - resident,
        "kv_page_bytes": parts.global_pages + parts.local_pages,
        "prefix_store_bytes": parts.prefix_store,
        "workspace_bytes": parts.workspace,
        "runtime_bytes": parts.runtime,
        "on_disk_bytes": on_disk,
        "prefix_store_budget_bytes": footprint.store_budget,
        "kv_bytes": sum(kv),
        "kv_bytes_all_global": footprint.kv_without_windows(context),
        "kv_bytes_unshared": streams * unshared,
        "kv": _kinds(spec, kv, {GLOBAL: parts.global_pages, LOCAL: parts.local_pages}),
        "image_tokens": image_tokens,
        "image_kv_bytes": sum(footprint.kv(image_tokens)),
        "memory_bytes": footprint.memory,
        "fits": footprint.fits(context),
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
    if isinstance(footprint, CardFootprint):
        report |= {"device": device, "cards": _cards(footprint, context)}
        for point in report["by_context"]:
            point["fits"] = footprint.fits(point["context"])  # one of several cards may be full before their sum is
    return report


def _cards(footprint: CardFootprint, context: int) -> list[dict[str, Any]]:
    return [
        {"device": card.name, "layers": card.layers, "total_bytes": sum(parts), "memory_bytes": card.memory}
        for card, parts in zip(footprint.cards, footprint.parts_by_card(context), strict=True)
    ]


def _with_tower(footprint: Footprint) -> tuple[Footprint, int]:
    """Adds the encoder. Also returns the tokens of one image."""
    if not (found := released_tower(footprint.spec)):
        raise GemletError("This model reads only text; images need Gemma 4, or Gemma 3 of 4B or more.")
    tower, tokens = found
    size, workspace = weights.tower_bytes(tower, tokens)
    return replace(
        footprint,
        weights=footprint.weights + size,
        # An image whose tokens see each other must be computed in one step.
        step_rows=footprint.step_rows + (0 if footprint.spec.image_attention == "causal" else tokens),
        image_workspace=workspace,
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
