"""`gemlet ps`: the models that a running server has loaded."""

import json
import os
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection, HTTPException
from typing import Annotated, Any

import typer

from gemlet.cli.list import print_table
from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice
from gemlet.errors import GemletError
from gemlet.planning.sizes import format_size

_TIMEOUT_SECONDS = 10


def command(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="Its port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Its key.  [default: the first in GEMLET_API_KEY]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the models that `gemlet serve` has in memory, and until when."""
    keys = [api_key] if api_key else os.environ.get("GEMLET_API_KEY", "").split()
    headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
    where = f"{host!r:.80}, port {port}"
    try:
        with closing(HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/api/ps", headers=headers)
            answer = json.load(connection.getresponse())
        if "error" in answer:
            raise GemletError(f"The server at {where} refused: {answer['error']!s:.300}")
        rows = [_row(model) for model in answer["models"]]
    except OSError:
        raise GemletError(f"No server answers at {where}; start one with `gemlet serve`, or give --port.") from None
    except (HTTPException, ValueError, KeyError, TypeError):
        raise GemletError(f"What answers at {where} is not `gemlet serve`.") from None
    if as_json:
        print(json.dumps(answer["models"]))
    elif rows:
        print_table(("NAME", "MEMORY", "CONTEXT", "REQUESTS", "UNLOADS", "PROCESSOR"), rows)
    else:
        notice("The server has no model in memory.")


def _row(model: dict[str, Any]) -> list[str]:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    if left > timedelta(days=365):
        unloads = "never"
    elif left >= timedelta(minutes=2):
        unloads = f"in {left.total_seconds() / 60:.0f} min"
    else:
        unloads = f"in {max(0, left.total_seconds()):.0f} s"
    name, context = str(model["name"]).removesuffix(":latest"), f"{model['context_length']:,}"
    return [name, format_size(model["size"]), context, str(model["requests"]), unloads, str(model["processor"])]
