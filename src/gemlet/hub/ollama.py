"""The models in Ollama's folder, which gemlet only reads.

A model there is a manifest, `manifests/HOST/NAMESPACE/MODEL/TAG`, that lists layers, and each layer is the file
`blobs/sha256-DIGEST`. The layout is in Ollama's `manifest/` package, and the kinds of layer in its `server/images.go`.
"""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemlet.errors import CheckpointError
from gemlet.formats.files import parse_json, read_small

_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux keeps them
_BLOB = re.compile(r"sha256-[0-9a-fA-F]{64}")
_NAME = re.compile(r"\w[\w.:-]*(/\w[\w.-]*){3}", re.ASCII)
_IMPLIED = re.compile(r"\A(registry\.ollama\.ai/)?(library/)?")  # the default host and namespace


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as `ollama list` shows it
    path: Path  # the GGUF file, which several names may share
    projector: Path | None  # if it is a file of its own
    digest: str  # of the manifest, which is what Ollama calls the model's ID
    has_messages: bool  # its Modelfile starts every conversation with some
    system: Path | None  # the text of its SYSTEM line
    parameters: Path | None  # its PARAMETER lines, as JSON
    problem: str  # why its layers are more than gemlet can run, or empty

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in (self.path, self.projector) if file)

    def is_called(self, text: str) -> bool:
        name = _IMPLIED.sub("", text.lower())
        return self.name.lower() in (name, name + ":latest")


def all_models() -> list[OllamaModel]:
    """Those that are whole and are GGUF files. A name in the user's folder hides the same one in the service's."""
    models: dict[str, OllamaModel] = {}
    for folder in _folders():
        with suppress(OSError):  # it may be another user's
            for manifest in sorted(folder.glob("manifests/*/*/*/*")):
                if model := _read(folder, manifest):
                    models.setdefault(model.name.lower(), model)
    return list(models.values())


def stored_at(path: Path) -> OllamaModel | None:
    """Of the names that share a file, the first whose Modelfile adds nothing to it."""
    if not _BLOB.fullmatch(path.name):
        return None
    sharing = [model for model in all_models() if model.path == path.absolute()]
    return min(sharing, key=lambda model: bool(model.problem or model.has_messages), default=None)


def _folders() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):  # as Ollama reads it
        return [Path(given).absolute()]
    return [Path(os.path.expanduser("~/.ollama/models")).absolute(), _SERVICE_FOLDER]  # noqa: PTH111 (Path's may raise)


def _read(folder: Path, manifest: Path) -> OllamaModel | None:
    if not _NAME.fullmatch(full_name := "/".join(manifest.parts[-4:])):
        return None
    name = _IMPLIED.sub("", ":".join(full_name.rsplit("/", 1)))
    layers: dict[str, list[Path]] = {}
    try:
        data = read_small(manifest)
        for layer in parse_json(data, str(manifest))["layers"]:
            if not _BLOB.fullmatch(blob := layer["digest"].replace(":", "-")):
                return None
            kind = layer["mediaType"].removeprefix("application/vnd.ollama.image.")
            layers.setdefault(kind, []).append(folder / "blobs" / blob)
        weights = layers["model"]  # cloud models and those for MLX have none
        if not weights[0].is_file():
            return None
        projector, system, parameters = (
            next(filter(Path.is_file, layers.get(kind, [])), None) for kind in ("projector", "system", "params")
        )
    except (CheckpointError, OSError, AttributeError, KeyError, TypeError):
        return None
    problem = ""
    if "adapter" in layers or len(weights) > 1:
        problem = f"{name} has an adapter or a second model file in Ollama's folder, which gemlet does not read."
    has_messages = "system" in layers or "messages" in layers
    digest = hashlib.sha256(data).hexdigest()
    return OllamaModel(name, weights[0], projector, digest, has_messages, system, parameters, problem)
