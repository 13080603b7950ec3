"""`gemlet serve`: the OpenAI and Anthropic APIs, and a chat page."""

import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from fastapi import FastAPI

from gemlet import hub
from gemlet.api.embedder import NONE, choose_embedder, load_embedder
from gemlet.cli import options
from gemlet.cli.options import with_groups
from gemlet.cli.ray_options import RayOptions, absolute
from gemlet.cli.terminal import notice
from gemlet.documents.retrieval.corpus import EmbedderChoice
from gemlet.errors import GemletError
from gemlet.planning.sizes import parse_size
from gemlet.server import Settings, create_app
from gemlet.server.listener import Server, bind, url_of


@with_groups
def command(
    *,
    model: options.ModelOption = None,
    embedder: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Serve this embedding model too, and search with it; none for words alone."),
    ] = None,
    documents: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", exists=True, file_okay=False, help="Offer its documents; repeat for several."),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Repeat for several.  [default: those in GEMLET_API_KEY]")
    ] = None,
    no_key: Annotated[bool, typer.Option("--no-key", help="Listen beyond loopback without a key.")] = False,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A name of this server.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="URL", help="A web page that may call it.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The model's name in answers.")] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="Replies that may be running or waiting.")
    ] = Settings.most_requests,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = "32M",
    max_images: Annotated[int, typer.Option(min=0, metavar="N", help="Images in a request.")] = Settings.most_images,
    ray_options: RayOptions,
    no_prefix_routing: Annotated[
        bool, typer.Option("--no-prefix-routing", help="Choose among replicas by their load alone.")
    ] = False,
    loading: options.Serving,
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs, with a chat page at /."""
    keys = api_key or os.environ.get("GEMLET_API_KEY", "").split()
    if not all(key and all("!" <= letter <= "~" for letter in key) for key in keys):
        raise GemletError("A key must be ASCII letters, digits and punctuation, without spaces, and not empty.")
    if no_prefix_routing and not ray_options.replicas:
        raise GemletError("--no-prefix-routing needs --replicas.")
    body_bytes = parse_size(max_body, "--max-body")
    with bind(host, port, loopback_only=not keys and not no_key) as listener:
        model = options.model_for(model, loading.adapters().values())
        name = name or _public_name(options.one_model(None, model))
        settings = Settings(
            name=name,
            embedder_name=_public_name(embedder) if embedder else "",
            keys=keys,
            hosts=[host, *(allow_host or ())],
            origins=[origin.rstrip("/") for origin in allow_origin or ()],
            libraries=[str(folder.resolve()) for folder in documents or ()],
            most_body_bytes=body_bytes,
            most_images=max_images,
            most_requests=max_requests,
        )
        if ray_options.replicas:
            return _serve_replicas(model, embedder, loading, ray_options, settings, not no_prefix_routing, listener)
        searcher = _embedder(embedder, loading.threads)
        loaded, adapted = loading.load(model, name)
        server = Server(create_app(loaded, settings, adapted, searcher))
        notice(f"Serving {', '.join([name, *adapted])} ({loaded.description}) at {url_of(listener)}")
        server.run([listener])


def _serve_replicas(
    model: str | None,
    embedder: str | None,
    loading: options.Serving,
    ray_options: RayOptions,
    settings: Settings,
    by_prefix: bool,
    listener: socket.socket,
) -> None:
    assert ray_options.replicas
    folders = {name: absolute(folder) for name, folder in loading.adapters(settings.name).items()}
    loading = replace(loading, adapter=[f"{name}={folder}" for name, folder in folders.items()])
    embedder = embedder and absolute(embedder)
    if embedder not in (None, NONE) and ray_options.ray_address is None:  # downloaded once, where the progress shows
        hub.resolve(embedder or "", role="embedder")
    with ray_options.connect(model, loading, list(folders.values())) as remote:
        from gemlet.cluster.front import Front, FrontServer
        from gemlet.cluster.pool import deployed

        def build(threads: int) -> FastAPI:
            loaded, adapted = replace(remote.loading, threads=threads).load(remote.model, settings.name)
            own = replace(settings, origins=())  # the front answers browsers
            return create_app(loaded, own, adapted, _embedder(embedder, threads))

        def announce(description: str) -> None:
            names = ", ".join([settings.name, *folders])
            notice(f"Serving {names} ({ray_options.replicas} × {description}) at {url_of(listener)}")

        with deployed(ray_options.replicas, remote.share, build) as pool:
            FrontServer(Front(pool, settings, folders.keys(), by_prefix), announce).run([listener])


def _embedder(name: str | None, threads: int | None) -> EmbedderChoice:
    """The default one is loaded when a search first needs it."""
    if name is None:
        return partial(choose_embedder, None, threads)
    return NONE if name == NONE else load_embedder(name, threads)


def _public_name(model: str) -> str:
    """Clients are not told where files lie."""
    path = Path(model)
    if not path.exists():
        return model
    target = path.resolve()
    # A file in huggingface_hub's cache is a link to a blob that is named by its hash.
    return (path if "blobs" in target.parts else target).name.removesuffix(".gguf")
