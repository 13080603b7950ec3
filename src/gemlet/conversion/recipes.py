"""The type in which each tensor is written. The mixes are llama.cpp's."""

from collections.abc import Sequence

from gemlet.conversion.quantisers import ENCODERS
from gemlet.conversion.source import Source
from gemlet.errors import GemletError
from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES, NARROW_TYPES
from gemlet.formats.weights import PlannedTensor

FLOATS = ("bf16", "f32")
QUANTISED = ("q8_0", "q4_0", "q4_k_m")

# Small, and an error in them changes which expert or stream is used. llama.cpp's kernels need some in float32.
_FLOAT32_ROLES = ("router", "altup_predict", "altup_correct")
_FLOAT_ROLES = ("per_layer_in", "altup_in", "altup_out", "altup_router", "laurel_in", "laurel_out")


def checked_type(name: str | None, *, gguf: bool) -> str | None:
    name = name and name.lower()
    if name is not None and name not in FLOATS + QUANTISED:
        raise GemletError(f"The type must be one of {', '.join(FLOATS + QUANTISED)}, not {name!r:.40}.")
    if name in QUANTISED and not gguf:
        raise GemletError(f"Safetensors hold only bf16 or f32; for {name}, end the output's name in .gguf.")
    return name


def safetensors_type(tensor: PlannedTensor, source: Source, asked: str | None) -> str:
    """Floats keep their type unless another is asked for."""
    own = _own_type(tensor, source)
    if asked:
        return asked.upper()
    return own if own in FLOAT_TYPES else "BF16"


def gguf_type(tensor: PlannedTensor, every: Sequence[PlannedTensor], source: Source, asked: str) -> str:
    if len(tensor.shape) == 1 or tensor.role in _FLOAT32_ROLES:
        return "F32"
    if asked in FLOATS:
        return asked.upper()
    own, wanted, width = _own_type(tensor, source), _mixed(tensor, every, source, asked), tensor.shape[-1]
    if width % BLOCKS[wanted][0]:
        wanted = NARROW_TYPES.get(wanted, wanted)
    if width % BLOCKS[wanted][0] or tensor.role in _FLOAT_ROLES:
        wanted = own if own in FLOAT_TYPES else "BF16"
    # Keep a smaller type: more bits cannot restore what the source has lost, and requantising would lose more.
    if own and _bits(own) <= _bits(wanted) and _copyable(tensor, source, own):
        return own
    return wanted


def _own_type(tensor: PlannedTensor, source: Source) -> str | None:
    types = {source.tensors[run.weight].type for run in tensor.runs if run.weight}
    return types.pop() if len(types) == 1 else None


def _copyable(tensor: PlannedTensor, source: Source, own: str) -> bool:
    """Whether its stored bytes can be kept: all of them, or all but the rows of new terms."""
    weights = {run.weight for run in tensor.runs if run.weight}
    patched = any(source.replaced_rows(weight, range(tensor.shape[0])) for weight in weights)
    return not any(map(source.changed, weights)) and (own in ENCODERS or not patched)


def _mixed(tensor: PlannedTensor, every: Sequence[PlannedTensor], source: Source, asked: str) -> str:
    if not any(run.weight for run in tensor.runs):
        return "Q4_0"  # nothing but zeros
    if asked == "q8_0":
        return "Q8_0"
    if tensor.role == "head" or (source.spec.tied_head and tensor.role in ("embedding", "per_layer_embedding")):
        return "Q6_K"
    if asked == "q4_0":
        return "Q4_0"
    if tensor.role in ("v", "down", "experts_down"):
        layers = [other.layer for other in every if other.role == tensor.role]
        index, count = layers.index(tensor.layer), len(layers)
        # The first and last eighths, and every third between them.
        if index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2:
            return "Q6_K"
    return "Q4_K"


def _bits(kind: str) -> float:
    return 8 * BLOCKS[kind][1] / BLOCKS[kind][0]
