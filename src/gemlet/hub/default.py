"""The model that is used when none is named."""

import json
import os
from pathlib import Path

from gemlet.errors import GemletError
from gemlet.formats.checkpoint import open_checkpoint
from gemlet.formats.files import read_json
from gemlet.hub.names import DEFAULT_MODEL
from gemlet.hub.resolver import on_disk
from gemlet.storage import home, write_atomically

_VERSION = 1


def default_model() -> str:
    """A damaged setting is an error, since going without it would download another model and answer with that."""
    if not os.path.exists(path := _path()):  # noqa: PTH110 (Path's raises if the folder may not be read)
        return DEFAULT_MODEL
    try:
        record = read_json(path)
    except GemletError:
        record = {}
    if record.get("version") != _VERSION or not isinstance(name := record.get("model"), str):
        raise GemletError(f"{path} is damaged or from a later gemlet; set it again with `gemlet default MODEL`.")
    return name


def set_default_model(name: str | None) -> None:
    """None goes back to the built-in one. The model need not be on disk yet, but one that is must run."""
    if name is None:
        _path().unlink(missing_ok=True)
        return
    if path := on_disk(name):
        open_checkpoint(path)
        if os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111 (Path's may raise)
            name = str(path.absolute())
    write_atomically(_path(), json.dumps({"version": _VERSION, "model": name}).encode())


def _path() -> Path:
    return home() / "default-model.json"
