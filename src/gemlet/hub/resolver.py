"""From the name that a user gives a model to its files on disk. A stored model needs no network, nor its libraries."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gemlet.errors import CheckpointError, GemletError, HubError, UnreachableError
from gemlet.formats.checkpoint import model_path
from gemlet.formats.files import names_in, quoted
from gemlet.hub import catalog, ollama, selection, store
from gemlet.hub.names import DEFAULT_MODEL, SITE, HubName, aliases_like, assistant_repository, hub_name, is_ollama_gemma
from gemlet.hub.ollama import OllamaModel
from gemlet.hub.outline import Outline, local_outline, remote_outline

if TYPE_CHECKING:
    from gemlet.hub.download import Reporting
    from gemlet.hub.remote import Repository

_FILE_ENDINGS = (".gguf", ".safetensors", ".json", ".bin")


def resolve(
    name: str | os.PathLike[str], *, progress: bool = True, refresh: bool = False, role: selection.Role = "model"
) -> Path:
    """What to give `open_checkpoint` for a file, a folder, an alias or `OWNER/NAME[:QUANT]`, downloaded if need be.

    `refresh` asks the hub even for a stored model, and replaces the files that have changed there. A large download
    is refused first if its header shows that it cannot serve in its `role`.
    """
    wanted = _parse(name, role)
    if isinstance(wanted, Path):
        return wanted
    if (stored := on_disk(name, role)) and not (refresh and not _is_offline()):
        return stored
    with _advising(name):
        return _download(wanted, progress, role)


def pull(text: str, progress: "Reporting" = False) -> catalog.LocalModel:
    """Download or update a model with its projector and assistant. `text` is never taken for a path."""
    found = catalog.locate(text)
    if isinstance(found, OllamaModel) and found.is_called(text):
        return catalog.describe(found)
    if not (wanted := hub_name(text)):
        raise _unknown(text)
    path = _download(wanted, progress, "any")
    if catalog.model_at(path).role == "chat":
        projector_for(path, progress=progress, refresh=True)
        if assistant := assistant_repository(wanted.repository):
            with suppress(GemletError):  # the model runs without it
                _download(HubName(assistant), progress, "draft")
    return catalog.model_at(path)


def _download(wanted: HubName, progress: "Reporting", role: selection.Role) -> Path:
    repository = _connect(wanted.repository, str(wanted))
    from gemlet.hub.download import download_model

    choice = selection.choose(repository.names, wanted.quant, repository.name)
    return download_model(repository, choice, progress=progress, role=role)


def projector_for(checkpoint_path: Path, *, progress: "Reporting" = True, refresh: bool = False) -> Path | None:
    """The `mmproj` file of a GGUF model: the one beside it, or that of its repository, downloaded if need be."""
    path = model_path(Path(checkpoint_path))
    if path.is_dir():
        return None
    if in_ollama := ollama.stored_at(path):
        return in_ollama.projector
    if not (model := store.stored_at(path)):
        beside = selection.projector_beside(path.name, names_in(path.parent), str(path.parent))
        return path.with_name(beside) if beside else None
    if model.projector and not (refresh and not _is_offline()):
        return model.projector
    name = model.choice.projector
    if not model.in_manifest:
        # Another program fetched the model. If the hub cannot say whether it has a projector, it counts as having none.
        try:
            name = selection.choose(_connect(model.repository, model.name).names, model.choice.gguf, "").projector
        except (CheckpointError, HubError):
            return model.projector
    if not name:
        return None
    repository = _connect(model.repository, f"The image projector of {model.repository}")
    from gemlet.hub.download import download_projector

    return download_projector(repository, name, progress=progress)


def assistant_of(name: str | os.PathLike[str]) -> str | None:
    """A name for the assistant of a Gemma 4 alias, of the repository that it stands for, or of its download."""
    wanted = _parse(name)
    model = store.stored_at(wanted) if isinstance(wanted, Path) else wanted
    assistant = assistant_repository(model.repository) if model else None
    return assistant and f"hf.co/{assistant}"  # whatever folders there are here


def fetch_config(name: str | os.PathLike[str]) -> Outline:
    """A model's shape and size without its weights. `name` may also be a lone config.json. Nothing is stored."""
    wanted = _parse(name)
    if isinstance(wanted, Path):
        return local_outline(wanted)
    if stored := on_disk(name):
        return local_outline(stored)
    repository = _connect(wanted.repository, str(wanted))
    return remote_outline(repository, selection.choose(repository.names, wanted.quant, repository.name))


def on_disk(name: str | os.PathLike[str], role: selection.Role = "model") -> Path | None:
    """What `resolve` gives, if that takes no download."""
    if isinstance(wanted := _parse(name, role), Path):
        return wanted
    found = catalog.locate(os.fspath(name), role)
    return found.path if found else None


def _is_offline() -> bool:
    """By huggingface_hub's rule."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return value.lower() in ("1", "on", "yes", "true")


def _parse(name: str | os.PathLike[str], role: selection.Role = "model") -> Path | HubName:
    """What exists on disk wins. What looks like a mistyped path is never sent to the hub."""
    text = os.fspath(name)
    if not text.strip():
        raise CheckpointError("The model's name is empty.")
    # os.path, unlike pathlib, answers False for a name that is too long or not allowed.
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.lexists(path):
        return Path(path)
    if isinstance(name, str):
        found = catalog.locate(text, role)
        if isinstance(found, OllamaModel) and found.is_called(text):
            return _usable(found)
        if wanted := hub_name(text):
            is_file = wanted.repository.endswith(_FILE_ENDINGS)
            pathlike = is_file or os.path.isdir(wanted.repository.partition("/")[0])  # noqa: PTH112
            if wanted.by_alias or SITE.match(text) or not pathlike or found:
                return wanted
            if not is_file:
                raise CheckpointError(f"There is no such file or folder: {text} (for the hub, write hf.co/{text}).")
        if "://" in text or SITE.match(text) or ("/" not in text and not text.endswith(_FILE_ENDINGS)):
            raise _unknown(text)
    raise CheckpointError(f"There is no such file or folder: {text if text.isprintable() else quoted(text)}.")


def _unknown(text: str) -> CheckpointError:
    if "/" in text:
        return CheckpointError(
            f"{quoted(text)} is not a model's name; write OWNER/NAME, with :QUANT or :FILE after it."
        )
    close = aliases_like(text) or aliases_like(text.partition(":")[0])
    advice = f"did you mean {' or '.join(close)}?" if close else "`gemlet models` lists the aliases."
    if is_ollama_gemma(text):
        return CheckpointError(f"{quoted(text)} is not in Ollama's folder, and only Ollama can download it; {advice}")
    return CheckpointError(f"There is no file, folder or alias called {quoted(text)}; {advice}")


def _usable(model: OllamaModel) -> Path:
    if model.problem:
        raise CheckpointError(model.problem)
    if model.has_messages:
        warnings.warn(f"gemlet runs {model.name} without the SYSTEM and MESSAGE lines of its Modelfile.", stacklevel=1)
    return model.path


@contextmanager
def _advising(name: object) -> Iterator[None]:
    """A new user who cannot have the default model is told of one to try. The bare refusal is the error's cause."""
    try:
        yield
    except HubError as error:
        if name != DEFAULT_MODEL:
            raise
        advice = 'for a small model that is not a Gemma, add `-m smollm2-135m`, or load "smollm2-135m" in Python'
        raise HubError(f"{str(error).removesuffix('.')}; {advice}.") from error


def _connect(repository: str, what: str) -> "Repository":
    if _is_offline():
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        raise UnreachableError(f"{what} is not on disk, and {variable} forbids downloading it.")
    for variable in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):  # huggingface_hub's import would fail
        if not re.fullmatch(r"[0-9]{1,10}", os.environ.get(variable, "0")):
            raise HubError(f"{variable} must be a whole number of seconds.")
    from gemlet.hub.remote import Repository

    return Repository(repository)
