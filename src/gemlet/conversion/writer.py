"""Writing a model in either format."""

import os
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gemlet.backends.base import Floats
from gemlet.conversion.description import Description, describe_folder, describe_gguf
from gemlet.conversion.projector import Projector, plan_projector, projector_path
from gemlet.conversion.recipes import QUANTISED, checked_type, gguf_type, safetensors_type
from gemlet.conversion.source import Source
from gemlet.conversion.streamer import Streamer
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.formats.file_names import SINGLE_SAFETENSORS
from gemlet.formats.gguf.container import write_gguf
from gemlet.formats.gguf.metadata import with_implied_query_scale
from gemlet.formats.hf.safetensors import write_safetensors
from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES, Entry, byte_count
from gemlet.formats.weights import PlannedTensor, plan_tensors
from gemlet.model.adapter import Adapter
from gemlet.planning.sizes import MIB, format_size
from gemlet.storage import atomic_folder
from gemlet.system import usable_cores

OnProgress = Callable[[str, int, int], None]  # a stage, and how much of it is done, of how much

DEFAULT_GGUF_TYPE = "q8_0"
_HEADER_ROOM = 32 * MIB


@dataclass(frozen=True)
class Written:
    size: int  # of the file that holds the weights
    projector: Path | None  # a second file, for images
    tensor_types: dict[str, int]  # how many of the decoder's tensors have each type
    on_grid: int  # how many kept the grid of quantisation-aware training


def is_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def write_model(
    checkpoint: Checkpoint,
    out: Path,
    type: str | None = None,
    *,
    adapter: Adapter | None = None,
    weights: Mapping[str, Floats] | None = None,
    threads: int | None = None,
    on_progress: OnProgress = lambda stage, done, total: None,
) -> Written:
    """A GGUF file if `out` ends in .gguf, or else a folder of safetensors. It replaces all that was at `out`.

    `weights` replace the checkpoint's, by the names of `ModelSpec.shapes`.
    """
    gguf, factors = is_gguf(out), None
    asked = checked_type(type, gguf=gguf)
    refuse_replacing(out, [checkpoint.path, *{tensor.file.path for tensor in checkpoint.tensors.values()}])
    if gguf:
        spec, factors = with_implied_query_scale(checkpoint.spec)
        checkpoint = replace(checkpoint, spec=spec)
    source = Source(checkpoint, adapter, weights, factors)
    tensors = plan_tensors(checkpoint.spec, checkpoint.tensors, checkpoint.raw_tensors, gguf=gguf)
    streamer, on_grid = Streamer(source, threads or usable_cores()), []
    if gguf:
        asked = asked or DEFAULT_GGUF_TYPE
        kinds = {tensor.name: gguf_type(tensor, tensors, source, asked) for tensor in tensors}
        if asked in QUANTISED:
            on_grid = _on_grid(tensors, kinds, source, streamer, on_progress)
            kinds |= dict.fromkeys(on_grid, "Q4_0")
        file_type = _file_type(tensors, kinds, asked)
        description = describe_gguf(checkpoint, adapter, tensors, out.stem, file_type)
    else:
        kinds = {tensor.name: safetensors_type(tensor, source, asked) for tensor in tensors}
        description = describe_folder(checkpoint, adapter, kinds[tensors[0].name])
    entries = [(t.name, kinds[t.name], t.shape, partial(streamer.chunks, t, kinds[t.name])) for t in tensors]
    projector = plan_projector(checkpoint, out, gguf=gguf)
    size = _write(out, [*description.tensors, *entries], description, projector, on_progress)
    if gguf and not projector and (old := projector_path(out)).exists():
        # It may be the only copy of an image encoder, so it is not deleted.
        warnings.warn(f"{old} is from before and was kept; delete it unless it belongs to {out}.", stacklevel=2)
    return Written(size, projector and projector_path(out), dict(Counter(kinds.values()).most_common()), len(on_grid))


def refuse_replacing(out: Path, inputs: Sequence[Path]) -> None:
    for path in filter(os.path.exists, inputs):
        if out.exists() and any(map(out.samefile, (path, *path.resolve().parents))):
            raise GemletError(f"Writing {out} would destroy {path}, which it is made from; choose another name.")


def _on_grid(
    tensors: Sequence[PlannedTensor],
    kinds: Mapping[str, str],
    source: Source,
    streamer: Streamer,
    on_progress: OnProgress,
) -> list[str]:
    """The tensors to be quantised that were trained for Q4_0. One that already has that type is simply copied."""

    def from_floats(tensor: PlannedTensor) -> bool:
        return all(source.tensors[run.weight].type in FLOAT_TYPES for run in tensor.runs if run.weight)

    found = []
    for index, tensor in enumerate(tensors):
        on_progress("grid", index, len(tensors))
        if (kind := kinds[tensor.name]) not in FLOAT_TYPES and from_floats(tensor) and streamer.on_grid(tensor, kind):
            found.append(tensor.name)
    on_progress("grid", len(tensors), len(tensors))
    return found


def _file_type(tensors: Sequence[PlannedTensor], kinds: Mapping[str, str], asked: str) -> str | None:
    """What other programs will call the file. None if most layers keep a smaller type that the source had."""
    used = Counter(kinds[tensor.name] for tensor in tensors if tensor.role in ("q", "o", "gate", "up", "down"))
    commonest = used.most_common(1)[0][0]
    if commonest in FLOAT_TYPES or (asked == "q4_k_m" and commonest in ("Q4_K", "Q5_0")):
        return asked
    return commonest.lower() if commonest in ("Q8_0", "Q4_0") else None


def _write(
    out: Path, entries: Sequence[Entry], description: Description, projector: Projector | None, on_progress: OnProgress
) -> int:
    total, done = sum(byte_count(kind, shape) for _, kind, shape, _ in entries if kind in BLOCKS), 0
    place = next(folder for folder in out.resolve().parents if folder.exists())
    if (free := shutil.disk_usage(place).free) < (
        needed := total + (projector.size if projector else 0) + _HEADER_ROOM
    ):
        raise GemletError(f"{out} needs {format_size(needed)}, but its disk has only {format_size(free)} free.")

    def counted(entry: Entry) -> Iterator[bytes]:
        nonlocal done
        for chunk in entry[3]():
            yield chunk
            on_progress("write", done := done + len(chunk), total)

    entries = [(*entry[:3], partial(counted, entry)) for entry in entries]
    if is_gguf(out):
        write_gguf(out, entries, description.metadata)
        if projector:
            projector.write()
        return out.stat().st_size
    with atomic_folder(out) as folder:
        for name, data in description.files.items():
            (folder / name).write_bytes(data)
        write_safetensors(folder / SINGLE_SAFETENSORS, entries, description.metadata)
    return (out / SINGLE_SAFETENSORS).stat().st_size
