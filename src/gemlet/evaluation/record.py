"""Results as JSON, with what was measured and where. docs/reference/stored-formats.md lists the keys."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from gemlet import hub
from gemlet.evaluation.worker import Result
from gemlet.formats import file_names, open_checkpoint
from gemlet.system import describe_machine

VERSION = 1

_ADAPTER_FILES = ("*.safetensors", "*.json", "*.jinja")


def record(
    kind: str, data: Path | None, settings: Mapping[str, Any], results: Sequence[Result], *, images: bool = False
) -> dict[str, Any]:
    models = {path: _digests(_model_files(path, images)) for path in {result.subject.path for result in results}}
    return {
        "version": VERSION,
        "kind": kind,
        "gemlet": _gemlet_version(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": describe_machine(),
        "data": data and {"name": str(data), "sha256": _digest(data) if data.is_file() else None},
        "settings": dict(settings),
        "results": [_entry(result, models[result.subject.path]) for result in results],
    }


def _entry(result: Result, model: Mapping[str, Any]) -> dict[str, Any]:
    subject, outcome, folder = result.subject, result.outcome, result.subject.adapter
    return {
        "label": subject.label,
        "model": {"name": subject.name, **model},
        "adapter": folder and {"name": str(folder), **_digests(_adapter_files(folder))},
        "template": result.template,
        "lengths": {"context": result.context, "window": result.window, **outcome.lengths},
        "kv_type": result.kv_type,
        "head": "shortlist" if result.shortlist else "exact",
        "backend": result.backend,
        "scores": outcome.scores,
        "first_token_seconds": outcome.first_token_seconds,
        "seconds_per_item": outcome.seconds_per_item,
        "peak_memory_bytes": result.peak_memory_bytes,
    }


def _model_files(path: Path, images: bool) -> list[Path]:
    if path.is_dir():
        weights = {tensor.file.path for tensor in open_checkpoint(path).raw_tensors.values()}
        return [*weights, *(file for name in file_names.SETTINGS if (file := path / name).is_file())]
    projector = hub.projector_for(path) if images else None
    return [*map(path.with_name, file_names.split_parts(path.name)), *([projector] if projector else [])]


def _adapter_files(path: Path) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    return [file for pattern in _ADAPTER_FILES for file in folder.glob(pattern) if file.is_file()]


def _digests(paths: Sequence[Path]) -> dict[str, Any]:
    """The digest of several files is that of what `sha256sum` prints for them, in the order of their names."""
    files = dict(sorted((path.name, _digest(path)) for path in paths))
    listing = "".join(f"{digest}  {name}\n" for name, digest in files.items()).encode(errors="surrogateescape")
    return {"sha256": files[paths[0].name] if len(files) == 1 else hashlib.sha256(listing).hexdigest(), "files": files}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _gemlet_version() -> str | None:
    with suppress(PackageNotFoundError):
        return version("gemlet")
    return None
