"""Every model on disk, whoever put it there, and which of them a name means.

A server hands its clients' names to this module, so no name is ever taken for a path here, and nothing is downloaded.
"""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Literal

from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import Checkpoint, model_path, open_checkpoint
from gemlet.formats.embedder import EmbedderCheckpoint, is_embedder, open_embedder_checkpoint
from gemlet.formats.file_names import MODULES, safetensors_files, split_parts
from gemlet.formats.files import names_in
from gemlet.formats.gguf.metadata import stated_file_type
from gemlet.hub import ollama, selection, store
from gemlet.hub.names import SITE, HubName, hub_name, is_ollama_gemma
from gemlet.hub.ollama import OllamaModel
from gemlet.hub.store import StoredModel
from gemlet.model.spec import ModelSpec

Owner = Literal["gemlet", "huggingface", "ollama", "user"]


@dataclass(frozen=True)
class _Contents:
    """What a model's header says."""

    role: Literal["chat", "embedder"] | None = None  # None if gemlet cannot run it
    problem: str = ""  # then, why
    family: str = ""  # GGUF's name for the architecture
    quantization: str = ""  # the type that a GGUF file states, or else that of most weights
    parameters: int = 0
    context: int = 0  # for an embedder, the longest text
    width: int = 0  # for an embedder, that of its vectors


@dataclass(frozen=True, kw_only=True)
class LocalModel(_Contents):
    name: str  # `find_model` gives this model for it
    path: Path
    size: int
    digest: str  # changes when the files do; it is no checksum of theirs
    modified: datetime
    owner: Owner
    # From the Modelfile of one of Ollama's: its system prompt, and its options as JSON.
    system: str = ""
    defaults: str = ""


@dataclass(frozen=True)
class KnownModel:
    name: str  # that of `local`, or else what to pull
    local: LocalModel | None


def local_models(*, runnable_only: bool = True) -> list[LocalModel]:
    sources: list[StoredModel | OllamaModel] = [*store.all_models(), *ollama.all_models()]
    models = []
    for source in sources:
        with suppress(OSError):  # it has just been deleted
            models.append(describe(source))
    return sorted((model for model in models if model.role or not runnable_only), key=lambda model: model.name.lower())


def stored_models() -> list[StoredModel]:
    """The downloads from the hub, without those of other programs that gemlet cannot run."""
    return [model for model in store.all_models() if model.in_manifest or describe(model).role]


def find_model(text: str) -> KnownModel | None:
    """None for a name that means nothing to gemlet, as a repository does unless it is on disk or is written hf.co/."""
    with suppress(OSError):
        if found := locate(text):
            local = describe(found)
            return KnownModel(local.name, local)
    wanted = hub_name(text)
    if wanted and (wanted.alias or SITE.match(text)):
        start = wanted.alias or f"hf.co/{wanted.repository}"
        return KnownModel(f"{start}:{wanted.quant}".removesuffix(":"), None)
    return KnownModel(text.lower(), None) if is_ollama_gemma(text) else None


def locate(text: str, role: selection.Role = "model") -> StoredModel | OllamaModel | None:
    """A name that Ollama has with that very tag is Ollama's. Otherwise a download from the hub comes first."""
    in_ollama, wanted = ollama.all_models(), hub_name(text)
    named = next((model for model in in_ollama if model.is_called(text)), None)
    if not wanted or (named and (":" in text or is_ollama_gemma(text))):
        return named
    stored = store.find(wanted.repository, wanted.quant)
    if stored and role == "embedder" and not stored.choice.gguf and MODULES not in stored.choice.files:
        return None  # it was fetched as a plain transformer, without what says how to pool
    return stored or named or next((model for model in in_ollama if _stands_for(model, wanted)), None)


def _stands_for(model: OllamaModel, wanted: HubName) -> bool:
    """Whether it is Ollama's copy of what an alias names, which spares a second download."""
    its = hub_name(model.name)
    if not its or not wanted.by_alias or its.repository != wanted.repository or model.has_messages:
        return False
    return wanted.quant.upper() in ("", its.quant.upper()) and bool(describe(model).role)


def name_of(path: Path) -> str:
    """The repository that a model was downloaded from, its name in Ollama, or else that of its file or folder."""
    if in_ollama := ollama.stored_at(path):
        return in_ollama.name
    stored = store.stored_at(path)
    return stored.repository if stored else path.absolute().name


def model_at(path: Path) -> LocalModel:
    """The model in any file or folder, which may be the user's own."""
    path = model_path(path)
    if found := ollama.stored_at(path) or store.stored_at(path):
        return describe(found)
    if path.is_dir():
        files = [path / name for name in safetensors_files(names_in(path))]
    else:
        files = [path.with_name(name) for name in split_parts(path.name)]
    return _of_files(path.absolute().name, path, files or [path], "user")


def describe(model: StoredModel | OllamaModel) -> LocalModel:
    if isinstance(model, StoredModel):
        name = (model.default and HubName(model.repository).alias) or model.name
        owner: Owner = "gemlet" if model.was_downloaded() else "huggingface"
        return replace(_of_files(name, model.path, model.files, owner), size=model.size)
    local = _of_files(model.name, model.path, [model.path], "ollama")
    if model.problem:
        local = replace(local, role=None, problem=model.problem)
    system, defaults = (file.read_text("utf-8", "replace") if file else "" for file in (model.system, model.parameters))
    return replace(local, size=model.size, digest=model.digest, system=system, defaults=defaults)


def _of_files(name: str, path: Path, files: list[Path], owner: Owner) -> LocalModel:
    statuses = [file.stat() for file in files]
    digest = hashlib.sha256(ascii([path, *((status.st_size, status.st_mtime_ns) for status in statuses)]).encode())
    return LocalModel(
        **vars(_read_contents(path, digest.hexdigest())),
        name=name,
        path=path,
        size=sum(status.st_size for status in statuses),
        digest=digest.hexdigest(),
        modified=datetime.fromtimestamp(max(status.st_mtime for status in statuses), UTC),
        owner=owner,
    )


@lru_cache(maxsize=1024)
def _read_contents(path: Path, digest: str) -> _Contents:
    """A server asks at every request, so the answer is kept for as long as the files have this `digest`."""
    checkpoint: Checkpoint | EmbedderCheckpoint
    try:
        checkpoint = open_embedder_checkpoint(path) if is_embedder(path) else open_checkpoint(path)
    except CheckpointError as error:
        return _Contents(problem=str(error))
    counts: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        counts[tensor.type] += prod(tensor.shape)
    quantization = stated_file_type(checkpoint.metadata) or counts.most_common(1)[0][0]
    weights = _Contents(quantization=quantization, parameters=counts.total())
    if isinstance(spec := checkpoint.spec, ModelSpec):
        family = spec.family.gguf.architecture
        return replace(weights, role="chat", family=family, context=spec.context, width=spec.width)
    family = spec.body.family.gguf.architecture if isinstance(spec.body, ModelSpec) else "bert"
    return replace(weights, role="embedder", family=family, context=spec.max_tokens, width=spec.dimensions)
