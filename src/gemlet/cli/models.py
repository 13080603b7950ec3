"""`gemlet models`: the aliases."""

import json

from rich.filesize import decimal

from gemlet import hub
from gemlet.cli.list import print_table
from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice


def command(as_json: JsonOption = False) -> None:
    """List the aliases, which are short names for models that can be downloaded. This needs no network."""
    default = hub.default_model()
    local = {alias: known.local for alias in hub.ALIASES if (known := hub.find_model(alias)) and known.local}
    if as_json:
        report = {
            "default": default,
            "aliases": [
                {"name": alias, "repository": repository, "path": str(local[alias].path) if alias in local else None}
                for alias, repository in hub.ALIASES.items()
            ],
            "stored": [
                {"name": m.name, "path": str(m.path), "bytes": m.size, "projector": m.projector and str(m.projector)}
                for m in hub.stored_models()
            ],
        }
        print(json.dumps(report))
        return
    rows = []
    for alias, repository in hub.ALIASES.items():
        on_disk = "-"
        if model := local.get(alias):
            on_disk = f"Ollama's {model.name}" if model.owner == "ollama" else decimal(model.size)
        rows.append((f"{alias} (default)" if alias == default else alias, repository, on_disk))
    print_table(("ALIAS", "REPOSITORY", "ON DISK"), rows)
    notice("`gemlet pull ALIAS` downloads one, and `gemlet list` shows every model on disk.")
