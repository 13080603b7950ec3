"""The models that are on disk, found without importing huggingface_hub, which would delay the first token.

Each repository that gemlet has downloaded has a folder, `models/owner/name/` in gemlet's home, whose path stays the
same through updates. It holds the files, or links to them in huggingface_hub's shared cache, and a manifest. What other
programs have put in the shared cache is used where it lies.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from gemlet.errors import CheckpointError
from gemlet.formats import file_names
from gemlet.formats.files import read_json
from gemlet.formats.hf.safetensors import shard_names
from gemlet.hub import selection
from gemlet.hub.selection import Choice
from gemlet.storage import home, write_atomically

LOCK = ".lock"  # in a repository's folder; whoever changes the folder holds it
_MANIFEST = ".gemlet.json"
_VERSION = 1


@dataclass(frozen=True)
class Version:
    """Tells a file's contents from those that it had, or will have, on the hub."""

    tag: str  # its ETag, which also names its blob in the shared cache
    size: int | None  # None only before a download, if a mirror does not say


@dataclass(frozen=True)
class Blob:
    """A file that gemlet itself put in the shared cache. Its time tells it from a copy that another program fetched."""

    name: str  # in the repository
    tag: str
    modified_ns: int


@dataclass(frozen=True)
class StoredModel:
    repository: str
    folder: Path
    choice: Choice
    projector: Path | None  # if it is on disk
    in_manifest: bool  # if not, only the hub knows whether its repository has a projector
    name: str = ""  # resolves to this model without the network

    @property
    def path(self) -> Path:
        return self.folder / self.choice.gguf

    @property
    def default(self) -> bool:
        return self.choice.default

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.choice.files]

    @property
    def size(self) -> int:
        """Bytes, with the projector if that is on disk."""
        return sum(file.stat().st_size for file in (*self.files, self.projector) if file)

    def was_downloaded(self) -> bool:
        """Whether gemlet fetched the weights, and did not just link to those of another program."""
        weights = max(self.files, key=lambda file: file.stat().st_size)
        if not self.in_manifest or not weights.is_symlink():
            return self.in_manifest
        return any(map(weights.samefile, Manifest.read(self.repository).own_blobs()))


@dataclass
class Manifest:
    """The files that are whole in a repository's folder, and the models that they make up."""

    repository: str
    files: dict[str, Version] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)  # of earlier revisions too

    @property
    def folder(self) -> Path:
        return home() / "models" / self.repository.lower()  # the hub ignores case

    @classmethod
    def read(cls, repository: str) -> "Manifest":
        """One that is damaged, or of another version, counts as empty: the next download writes it anew."""
        empty = cls(repository)
        with suppress(CheckpointError, AttributeError, KeyError, TypeError):
            record = read_json(empty.folder / _MANIFEST)
            files = {name: Version(**fields) for name, fields in record["files"].items()}
            choices = [Choice(**fields | {"files": tuple(fields["files"])}) for fields in record["models"]]
            names = [*files, *(name for c in choices for name in (*c.files, c.gguf, c.projector) if name != "")]
            blobs = [Blob(**fields) for fields in record.get("blobs", [])]
            names += [blob.tag for blob in blobs]
            ours = record["version"] == _VERSION and record["repository"].lower() == repository.lower()
            if ours and all(map(selection.is_plain_name, names)):
                return cls(record["repository"], files, choices, blobs)
        return empty

    def write(self) -> None:
        record = {
            "version": _VERSION,
            "repository": self.repository,
            "files": {name: asdict(version) for name, version in self.files.items()},
            "models": [asdict(choice) for choice in sorted(self.choices, key=lambda choice: choice.gguf)],
        }
        if self.blobs:
            record["blobs"] = [asdict(blob) for blob in self.blobs]
        write_atomically(self.folder / _MANIFEST, json.dumps(record, indent=1).encode())

    def has(self, names: Iterable[str]) -> bool:
        try:
            return all((self.folder / name).stat().st_size == self.files[name].size for name in names)
        except (OSError, KeyError):
            return False

    def own_blobs(self) -> dict[Path, Blob]:
        """Those of `blobs` that are still in the shared cache as gemlet left them."""
        found = {}
        for spelling in cached_spellings(self.repository):
            for blob in self.blobs:
                with suppress(OSError):
                    if (path := cache_folder(spelling) / "blobs" / blob.tag).stat().st_mtime_ns == blob.modified_ns:
                        found[path] = blob
        return found


def find(repository: str, quant: str) -> StoredModel | None:
    """The model that `repository:quant` means, or with no `quant` the one that the bare name means."""
    models = _models_of(repository)
    named = selection.matching([model.choice.gguf for model in models], quant)
    found = [model for model in models if (model.choice.gguf in named if quant else model.default)]
    return found[0] if len(found) == 1 else None


def stored_at(path: Path) -> StoredModel | None:
    """The downloaded model that a GGUF file is a part of, or that a folder of safetensors holds."""
    path = path.absolute()
    for repository in _repositories():
        if path.is_relative_to(Manifest(repository).folder) or _cache_name(repository) in path.parts:
            for model in _models_of(repository):
                if path in (model.path, *model.files):
                    return model
    return None


def all_models() -> list[StoredModel]:
    """The models that are whole on disk, whether or not gemlet can run them."""
    repositories = {repository.lower(): repository for repository in _repositories()}
    return [model for _, repository in sorted(repositories.items()) for model in _models_of(repository)]


def shared_cache() -> Path:
    """huggingface_hub's `HF_HUB_CACHE`, by its rule."""
    get = os.environ.get
    hf_home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{hf_home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()  # noqa: PTH111 (Path's may raise)


def cached_spellings(repository: str) -> list[str]:
    """The shared cache has a folder for each way in which the name has been capitalised."""
    return [name for name in _cached_repositories() if name.lower() == repository.lower()]


def cache_folder(repository: str) -> Path:
    return shared_cache() / _cache_name(repository)


def _cache_name(repository: str) -> str:
    return "models--" + repository.replace("/", "--")


def _cached_repositories() -> list[str]:
    folders: list[Path] = []
    with suppress(OSError):
        folders = sorted(shared_cache().glob("models--*--*"))
    return [folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders]


def _repositories() -> list[str]:
    folders = (manifest.parent for manifest in (home() / "models").glob(f"*/*/{_MANIFEST}"))
    return [*(f"{folder.parent.name}/{folder.name}" for folder in folders), *_cached_repositories()]


def _models_of(repository: str) -> list[StoredModel]:
    manifest, models = Manifest.read(repository), []
    for choice in manifest.choices:
        if manifest.has(choice.files):
            projector = manifest.folder / choice.projector if manifest.has([choice.projector]) else None
            models.append(StoredModel(manifest.repository, manifest.folder, choice, projector, in_manifest=True))

    # A file that the manifest shows to be damaged must not be found again through the cache.
    seen = {c.gguf for c in manifest.choices if all((manifest.folder / name).exists() for name in c.files)}
    with suppress(OSError):  # the cache may be another user's
        for model in _cached_models(repository, manifest):
            if model.choice.gguf not in seen:
                seen.add(model.choice.gguf)
                default = model.default and not any(other.default for other in models)
                models.append(replace(model, choice=replace(model.choice, default=default)))

    labels = selection.labels([model.choice.gguf for model in models])
    return [replace(m, name=f"{m.repository}:{labels[m.choice.gguf]}".removesuffix(":")) for m in models]


def _cached_models(repository: str, manifest: Manifest) -> Iterator[StoredModel]:
    """Each snapshot is read as if it were the whole repository. A projector may have come later, and lie elsewhere."""
    for spelling in cached_spellings(repository):
        listings = {snapshot: _files_in(snapshot) for snapshot in _snapshots(cache_folder(spelling))}
        places = {name: snapshot / name for snapshot in reversed(listings) for name in listings[snapshot]}
        places |= {name: manifest.folder / name for name in manifest.files if manifest.has([name])}
        projectors = file_names.projectors(places)
        for snapshot, names in listings.items():
            for gguf in ("", *file_names.gguf_models(names)):
                with suppress(CheckpointError):  # a part is missing
                    if gguf or _has_whole_safetensors(snapshot, names):
                        choice = selection.choose(sorted({*names, *projectors}), gguf, spelling)
                        yield StoredModel(spelling, snapshot, choice, places.get(choice.projector), in_manifest=False)


def _snapshots(folder: Path) -> list[Path]:
    """The main branch's, then its earlier ones from the newest. Those of other branches are other models."""
    refs = {ref: ref.read_text(errors="replace").strip() for ref in (folder / "refs").rglob("*") if ref.is_file()}
    main = refs.get(folder / "refs/main")
    found = [path for path in folder.glob("snapshots/*") if path.name == main or path.name not in refs.values()]
    return sorted(found, key=lambda path: (path.name != main, -path.stat().st_mtime))


def _files_in(snapshot: Path) -> list[str]:
    names = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    return list(filter(selection.is_plain_name, names))


def _has_whole_safetensors(snapshot: Path, names: list[str]) -> bool:
    """transformers fetches the weights and the tokenizer separately, and the shards one by one."""
    tokenizer = "tokenizer.model" if "tokenizer.model" in names else "tokenizer.json"
    needed = {"config.json", "tokenizer_config.json", tokenizer}
    if file_names.SINGLE_SAFETENSORS not in names:
        needed.update(shard_names(snapshot / file_names.SAFETENSORS_INDEX))
    return needed.issubset(names)
