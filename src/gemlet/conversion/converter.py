"""The whole of `gemlet convert`: guards, writing, and the check afterwards."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from gemlet import hub
from gemlet.adapters import read_adapter
from gemlet.api.loader import adapter_path
from gemlet.conversion.agreement import Agreement, compare, hidden_states, passages, read_text
from gemlet.conversion.projector import projector_path
from gemlet.conversion.recipes import checked_type
from gemlet.conversion.source import Source
from gemlet.conversion.writer import OnProgress, Written, is_gguf, refuse_replacing, write_model
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.file_names import safetensors_files
from gemlet.formats.files import names_in
from gemlet.model.adapter import Adapter
from gemlet.tokenizer import load_tokenizer

_STEPS = 3000  # of the check's progress: a third for each model, and one for their heads


@dataclass(frozen=True)
class Conversion:
    source_size: int  # of the files that hold its weights
    written: Written
    agreement: Agreement | None


def convert(
    model: str,
    out: Path,
    type: str | None,
    *,
    adapter_folder: str | None,
    text: Path | None,
    check: bool,
    replace: bool,
    threads: int | None,
    on_progress: OnProgress,
) -> Conversion:
    """The cheap checks come first: some before the model is downloaded, and the rest before it is written."""
    checked_type(type, gguf=is_gguf(out))
    adapter = None if adapter_folder is None else adapter_path(adapter_folder)
    refuse_replacing(out, [path for path in (Path(model), adapter, text) if path])
    _check_place(out, replace)
    sample = read_text(text) if text else None
    checkpoint = open_checkpoint(hub.resolve(model, progress=True))
    changes = read_adapter(adapter, checkpoint) if adapter else None
    texts = passages(checkpoint, load_tokenizer(checkpoint, changes), sample) if check else None
    written = write_model(checkpoint, out, type, adapter=changes, threads=threads, on_progress=on_progress)
    agreement = _check(checkpoint, adapter, changes, out, texts, threads, on_progress) if texts else None
    files = {tensor.file for tensor in checkpoint.raw_tensors.values()}
    return Conversion(sum(file.size for file in files), written, agreement)


def _check_place(out: Path, replace: bool) -> None:
    if out.suffix.lower() == ".safetensors":
        raise GemletError(f"Safetensors need their settings beside them, so name a folder instead of {out}.")
    if out.exists() and not (out.is_file() if is_gguf(out) else out.is_dir()):
        wanted = "regular file" if is_gguf(out) else "folder (a GGUF file's name ends in .gguf)"
        raise GemletError(f"{out} exists and is not a {wanted}.")
    if out.is_dir():
        # The finished folder is moved into place. A mount point refuses that, and a shell would stay in the old one.
        if out.samefile(".") or out.resolve().is_mount():
            raise GemletError(f"{out} is the current folder or a mount point; name a new folder inside it.")
        if not (names := names_in(out)):
            return
        if "config.json" not in names or not safetensors_files(names) or any(map(Path.is_dir, out.iterdir())):
            raise GemletError(f"{out} holds files other than a model, which would be lost; choose another folder.")
    for path in (out, projector_path(out)) if is_gguf(out) else (out,):
        if path.exists() and not replace:
            raise GemletError(f"{path} exists; add --force to replace it.")


def _check(
    checkpoint: Checkpoint,
    adapter: Path | None,
    changes: Adapter | None,
    out: Path,
    texts: list[list[int]],
    threads: int | None,
    on_progress: OnProgress,
) -> Agreement | None:
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        done += share / 3
        on_progress("check", round(done * _STEPS), _STEPS)

    advance(0)
    try:
        before = hidden_states(checkpoint.path, adapter, texts, threads, advance)
    except GemletError as error:  # as when a large model is quantised for the very reason that it does not fit
        warnings.warn(f"{out} was written but not checked, since its source cannot run here. {error}", stacklevel=2)
        return None
    try:
        after = hidden_states(out, None, texts, threads, advance)
    except GemletError as error:
        raise GemletError(f"{out} was written, but could not be run. {error}") from error
    return compare((Source(checkpoint, changes), before), (Source(open_checkpoint(out)), after), advance)
