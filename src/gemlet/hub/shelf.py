"""Downloaded repositories: `models/owner/name/` in gemlet's home, each with a manifest of what is whole there."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from gemlet.errors import CheckpointError
from gemlet.formats.files import read_json
from gemlet.hub import selection
from gemlet.hub.selection import Choice
from gemlet.storage import home, write_atomically

MANIFEST = ".gemlet.json"
_VERSION = 1

_PLAIN_NAME = re.compile(r"\w[\w.+()\[\] ,=@-]{0,199}")


def is_plain_name(name: object) -> bool:
    """Whether a name from a listing stays inside its folder, hides nothing and is safe to print."""
    return isinstance(name, str) and all(_PLAIN_NAME.fullmatch(part) for part in name.split("/"))


@dataclass(frozen=True)
class Version:
    """Tells a file's contents from those that it had, or will have, on the hub."""

    tag: str
    size: int


@dataclass(frozen=True)
class StoredModel:
    name: str  # resolves to this model without the network
    repository: str
    path: Path
    size: int  # bytes, with the projector if that is on disk
    projector: Path | None
    default: bool  # the repository's bare name, and so its alias, means this one


class Shelf:
    """One repository's folder. The hub ignores case in names, so the folder's is lower."""

    def __init__(self, repository: str) -> None:
        self.repository = repository
        self.folder = home() / "models" / repository.lower()
        self.files: dict[str, Version] = {}
        self.choices: list[Choice] = []
        self.read()

    @staticmethod
    def locate(path: Path) -> "tuple[Shelf, Choice] | None":
        """The download that a GGUF file came from."""
        path = path.absolute()
        pairs = ((shelf, choice) for shelf in shelves() for choice in shelf.choices)
        return next((pair for pair in pairs if path in (pair[0].folder / name for name in pair[1].files)), None)

    def path(self, choice: Choice) -> Path:
        return self.folder / choice.gguf

    def has(self, names: Iterable[str]) -> bool:
        try:
            return all((self.folder / name).stat().st_size == self.files[name].size for name in names)
        except (OSError, KeyError):
            return False

    def find(self, quant: str) -> Choice | None:
        whole = [choice for choice in self.choices if self.has(choice.files)]
        named = selection.matching([choice.gguf for choice in whole], quant)
        found = [choice for choice in whole if (choice.gguf in named if quant else choice.default)]
        return found[0] if len(found) == 1 else None

    def models(self) -> list[StoredModel]:
        whole = [choice for choice in self.choices if self.has(choice.files)]
        labels, models = selection.labels([choice.gguf for choice in whole]), []
        for choice in whole:
            projector = [choice.projector] if self.has([choice.projector]) else []
            models.append(
                StoredModel(
                    name=f"{self.repository}:{labels[choice.gguf]}" if choice.gguf else self.repository,
                    repository=self.repository,
                    path=self.path(choice),
                    size=sum(self.files[name].size for name in (*choice.files, *projector)),
                    projector=self.folder / choice.projector if projector else None,
                    default=choice.default,
                )
            )
        return models

    def read(self) -> None:
        """A manifest that is damaged, or of another version, counts as empty: the next download writes it anew."""
        self.files, self.choices = {}, []
        try:
            manifest = read_json(self.folder / MANIFEST)
            repository = manifest["repository"]
            files = {name: Version(**fields) for name, fields in manifest["files"].items()}
            choices = [Choice(**fields | {"files": tuple(fields["files"])}) for fields in manifest["models"]]
            names = [*files, *(name for c in choices for name in (*c.files, c.gguf, c.projector) if name != "")]
            ours = manifest["version"] == _VERSION and repository.lower() == self.repository.lower()
        except (CheckpointError, AttributeError, KeyError, TypeError):
            return
        if ours and all(map(is_plain_name, names)):
            self.repository, self.files, self.choices = repository, files, choices

    def write(self, files: Mapping[str, Version], choices: Iterable[Choice]) -> None:
        self.files, self.choices = dict(files), sorted(choices, key=lambda choice: choice.gguf)
        manifest = {
            "version": _VERSION,
            "repository": self.repository,
            "files": {name: asdict(version) for name, version in self.files.items()},
            "models": [asdict(choice) for choice in self.choices],
        }
        write_atomically(self.folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def shelves() -> list[Shelf]:
    folders = sorted(manifest.parent for manifest in (home() / "models").glob(f"*/*/{MANIFEST}"))
    return [Shelf(f"{folder.parent.name}/{folder.name}") for folder in folders]
