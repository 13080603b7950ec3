"""From the name that a user gives a model to its files on disk. A stored model needs no network, nor its libraries."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gemlet.errors import CheckpointError, HubError, UnreachableError
from gemlet.formats.checkpoint import model_path
from gemlet.formats.file_names import MODULES
from gemlet.formats.files import names_in, quoted
from gemlet.hub import selection, store
from gemlet.hub.outline import Outline, local_outline, remote_outline

if TYPE_CHECKING:
    from gemlet.hub.remote import Repository

DEFAULT_MODEL = "gemma-4-e2b"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_EMBEDDER = "embeddinggemma-2"
FALLBACK_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# All but the embedders are instruction-tuned. Where Google's own repository is gated, ggml-org's copy is named.
ALIASES = {
    "gemma-4-e2b": "google/gemma-4-E2B-it-qat-q4_0-gguf",
    "gemma-4-e4b": "google/gemma-4-E4B-it-qat-q4_0-gguf",
    "gemma-4-12b": "google/gemma-4-12B-it-qat-q4_0-gguf",
    "gemma-4-26b-a4b": "google/gemma-4-26B-A4B-it-qat-q4_0-gguf",
    "gemma-4-31b": "google/gemma-4-31B-it-qat-q4_0-gguf",
    "gemma-3n-e2b": "ggml-org/gemma-3n-E2B-it-GGUF",
    "gemma-3n-e4b": "ggml-org/gemma-3n-E4B-it-GGUF",
    "gemma-3-270m": "ggml-org/gemma-3-270m-it-GGUF",
    "gemma-3-1b": "ggml-org/gemma-3-1b-it-GGUF",
    "gemma-3-4b": "ggml-org/gemma-3-4b-it-qat-GGUF",
    "gemma-3-12b": "ggml-org/gemma-3-12b-it-qat-GGUF",
    "gemma-3-27b": "ggml-org/gemma-3-27b-it-GGUF",
    "functiongemma-270m": "google/functiongemma-270m-it",
    "gemma-2-2b": "google/gemma-2-2b-it",
    "gemma-2-9b": "google/gemma-2-9b-it",
    "gemma-2-27b": "google/gemma-2-27b-it",
    "gemma-1-2b": "google/gemma-2b-it",
    "gemma-1-7b": "google/gemma-7b-it",
    "smollm2-135m": FALLBACK_MODEL,
    DEFAULT_EMBEDDER: "google/embeddinggemma-2",
    "embeddinggemma-300m": "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF",
    "multilingual-minilm": FALLBACK_EMBEDDER,
}

# By the repository of its target. Google trained these for the quantisation-aware weights that the aliases name.
_ASSISTANTS = {
    repository.lower(): repository.removesuffix("-gguf") + "-unquantized-assistant"
    for alias, repository in ALIASES.items()
    if alias.startswith("gemma-4-")
}

_SITE = re.compile(r"(https://)?(huggingface\.co|hf\.co)/")
_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".gguf", ".safetensors", ".json", ".bin")
_SUGGESTED = 6  # a name that fits more aliases than this says too little


@dataclass(frozen=True)
class _HubName:
    repository: str
    quant: str  # or the name of a GGUF file; empty for the repository's default

    def __str__(self) -> str:
        return f"{self.repository}:{self.quant}".removesuffix(":")

    def stored(self, role: selection.Role = "model") -> Path | None:
        model = store.find(self.repository, self.quant)
        if model and role == "embedder" and not model.choice.gguf and MODULES not in model.choice.files:
            return None  # it was fetched as a plain transformer, without what says how to pool
        return model.path if model else None


def resolve(
    name: str | os.PathLike[str], *, progress: bool = True, refresh: bool = False, role: selection.Role = "model"
) -> Path:
    """What to give `open_checkpoint` for a file, a folder, an alias or `OWNER/NAME[:QUANT]`, downloaded if need be.

    `refresh` asks the hub even for a stored model, and replaces the files that have changed there. A large download
    is refused first if its header shows that it cannot serve in its `role`.
    """
    wanted = _parse(name)
    if isinstance(wanted, Path):
        return wanted
    if (stored := wanted.stored(role)) and not (refresh and not _is_offline()):
        return stored
    with _advising(name):
        repository = _connect(wanted.repository, str(wanted))
        from gemlet.hub.download import download_model

        choice = selection.choose(repository.names, wanted.quant, repository.name)
        return download_model(repository, choice, progress=progress, role=role)


def projector_for(checkpoint_path: Path, *, progress: bool = True, refresh: bool = False) -> Path | None:
    """The `mmproj` file of a GGUF model: the one beside it, or that of its repository, downloaded if need be."""
    path = model_path(Path(checkpoint_path))
    if path.is_dir():
        return None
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
    """A name for the assistant of a Gemma 4 alias, or of the repository that the alias stands for."""
    wanted = _parse(name)
    assistant = None if isinstance(wanted, Path) else _ASSISTANTS.get(wanted.repository.lower())
    return assistant and f"hf.co/{assistant}"  # whatever folders there are here


def fetch_config(name: str | os.PathLike[str]) -> Outline:
    """A model's shape and size without its weights. `name` may also be a lone config.json. Nothing is stored."""
    wanted = _parse(name)
    if isinstance(wanted, Path):
        return local_outline(wanted)
    if stored := wanted.stored():
        return local_outline(stored)
    repository = _connect(wanted.repository, str(wanted))
    return remote_outline(repository, selection.choose(repository.names, wanted.quant, repository.name))


def on_disk(name: str | os.PathLike[str], role: selection.Role = "model") -> Path | None:
    """What `resolve` gives, if that takes no download."""
    wanted = _parse(name)
    return wanted if isinstance(wanted, Path) else wanted.stored(role)


def _is_offline() -> bool:
    """By huggingface_hub's rule."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return value.lower() in ("1", "on", "yes", "true")


def _parse(name: str | os.PathLike[str]) -> Path | _HubName:
    """What exists on disk wins. What looks like a mistyped path is never sent to the hub."""
    text = os.fspath(name)
    if not text.strip():
        raise CheckpointError("The model's name is empty.")
    # os.path, unlike pathlib, answers False for a name that is too long or not allowed.
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.lexists(path):
        return Path(path)
    site = _SITE.match(text)
    repository, _, quant = text[site.end() if site else 0 :].partition(":")
    alias = ALIASES.get(repository.lower())
    if isinstance(name, str) and quant.isprintable() and (alias or _REPOSITORY.fullmatch(repository)):
        wanted = _HubName(alias or repository, quant)
        pathlike = repository.endswith(_FILE_ENDINGS) or os.path.isdir(repository.partition("/")[0])  # noqa: PTH112
        if alias or site or not pathlike or wanted.stored():
            return wanted
        if not repository.endswith(_FILE_ENDINGS):
            raise CheckpointError(f"There is no such file or folder: {text} (for the hub, write hf.co/{text}).")
    if "://" in text or site:
        raise CheckpointError(f"{quoted(text)} is not a model's name; write OWNER/NAME, with :QUANT or :FILE after it.")
    if isinstance(name, str) and "/" not in text and not text.endswith(_FILE_ENDINGS):
        close = _aliases_like(text) or _aliases_like(repository)
        advice = f"did you mean {' or '.join(close)}?" if close else "`gemlet models` lists the aliases."
        raise CheckpointError(f"There is no file, folder or alias called {quoted(text)}; {advice}")
    raise CheckpointError(f"There is no such file or folder: {text if text.isprintable() else quoted(text)}.")


def _aliases_like(text: str) -> list[str]:
    """Punctuation does not count, so Ollama's `gemma3:1b` is `gemma-3-1b`. A family's name gives all its sizes."""
    from difflib import get_close_matches

    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    wanted, aliases = bare(text), {bare(alias): alias for alias in ALIASES}
    begun = [name for name in aliases if name.startswith(wanted) or wanted.startswith(name)]
    names = begun or get_close_matches(wanted, aliases, n=1, cutoff=0.8)
    return [aliases[name] for name in names] if len(names) <= _SUGGESTED else []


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
