"""Deleting what gemlet downloaded, and nothing else: only files that a manifest names, never a folder's contents."""

import os
from contextlib import suppress
from pathlib import Path

from gemlet.errors import GemletError
from gemlet.formats.files import quoted
from gemlet.hub import catalog, store
from gemlet.hub.names import assistant_repository
from gemlet.hub.ollama import OllamaModel
from gemlet.hub.store import Manifest, StoredModel


def removable(text: str) -> StoredModel:
    """The download that `text` names, or an error that says whose the model is. `text` is never taken for a path."""
    model = catalog.locate(text)
    if model is None:
        raise GemletError(f"No download is called {quoted(text)}; `gemlet list --all` shows the names.")
    if isinstance(model, OllamaModel):
        raise GemletError(f"{model.name} is Ollama's, so gemlet leaves it; `ollama rm {model.name}` deletes it.")
    if not model.was_downloaded():
        raise GemletError(
            f"{model.name} is in huggingface_hub's cache and gemlet has no record of downloading it, so it leaves it; "
            f"`hf cache rm model/{model.repository}` deletes it."
        )
    return model


def remove(text: str) -> int:
    """Returns the bytes freed. A projector and an assistant go with the last model that uses them."""
    model = removable(text)
    freed = _remove(model)
    assistant = assistant_repository(model.repository)
    if assistant and not any(other.repository.lower() == model.repository.lower() for other in store.all_models()):
        with suppress(GemletError):
            freed += _remove(removable(assistant))
    return freed


def _remove(model: StoredModel) -> int:
    from filelock import FileLock, Timeout

    try:
        with FileLock(model.folder / store.LOCK, timeout=0):
            manifest = Manifest.read(model.repository)
            manifest.choices = [choice for choice in manifest.choices if choice.gguf != model.choice.gguf]
            kept = {name for choice in manifest.choices for name in (*choice.files, choice.projector)}
            files = [manifest.folder / name for name in manifest.files if name not in kept]
            freed = sum(_delete(file, manifest.folder) for file in files)
            freed += sum(_delete_blob(path) for path, blob in manifest.own_blobs().items() if blob.name not in kept)
            # Last, so that what a failure leaves is still known to be gemlet's.
            manifest.files = {name: version for name, version in manifest.files.items() if name in kept}
            manifest.blobs = list(manifest.own_blobs().values())
            manifest.write()
    except Timeout:
        raise GemletError(f"{model.repository} is being downloaded; try again when that has ended.") from None
    except OSError as error:
        raise GemletError(f"{error.filename} cannot be deleted ({error.strerror}).") from None
    return freed


def _delete(file: Path, top: Path) -> int:
    """Also deletes the folders below `top` that this leaves empty."""
    size = file.stat().st_size if file.is_file() and not file.is_symlink() else 0
    file.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in file.relative_to(top).parents[:-1]:
            (top / folder).rmdir()
    return size


def _delete_blob(blob: Path) -> int:
    """With its links in the shared cache, which `hf cache` would otherwise report as damaged."""
    repository = blob.parent.parent
    for link in list(repository.glob("snapshots/**/*")):
        if link.is_symlink() and os.path.realpath(link) == os.path.realpath(blob):
            _delete(link, repository.parent)
    for ref in list(repository.glob("refs/*")):
        if ref.is_file() and not (repository / "snapshots" / ref.read_text(errors="replace").strip()).exists():
            _delete(ref, repository.parent)
    size = _delete(blob, repository.parent)
    if repository.exists():
        (repository / "snapshots").mkdir(exist_ok=True)
    return size
