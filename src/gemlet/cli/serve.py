"""`gemlet serve`: the OpenAI, Anthropic and Ollama APIs, and a chat page."""

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from fastapi import FastAPI

from gemlet import hub
from gemlet.api.embedder import NONE, choose_embedder, load_embedder
from gemlet.api.loader import adapter_path
from gemlet.cli import options
from gemlet.cli.options import with_groups
from gemlet.cli.ray_options import RayOptions, absolute
from gemlet.cli.terminal import notice
from gemlet.documents.retrieval.corpus import EmbedderChoice
from gemlet.errors import GemletError
from gemlet.planning.sizes import parse_size
from gemlet.server import Settings, request_log
from gemlet.server.app import loading_app
from gemlet.server.catalog import Offer, offers_of
from gemlet.server.listener import Server, bind, url_of
from gemlet.server.model_source import Source
from gemlet.server.service import Service
from gemlet.server.settings import IDLE_SECONDS, parse_keep_alive


@with_groups
def command(
    *,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="An alias, a hub repository with an optional :QUANT, a folder or a GGUF file. Repeat for several; "
            "the first is the default.  [default: see `gemlet default`]",
        ),
    ] = None,
    only: Annotated[bool, typer.Option("--only", help="Offer only these models, and not the others on disk.")] = False,
    keep_alive: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Unload an idle model after 30s, 1h...; -1 for never.  [default: 5m; never for -m]"
        ),
    ] = None,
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
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The first model's name.")] = None,
    allow_pull: Annotated[bool, typer.Option("--allow-pull", help="Let Ollama's clients download models.")] = False,
    allow_delete: Annotated[bool, typer.Option("--allow-delete", help="Let them delete gemlet's downloads.")] = False,
    control_tokens: Annotated[
        bool, typer.Option("--control-tokens", help="Let a raw prompt spell control tokens, as some editors do.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log no requests, only what goes wrong.")] = False,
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
    """Serve models over the OpenAI, Anthropic and Ollama APIs, with a chat page at /."""
    keys = api_key or os.environ.get("GEMLET_API_KEY", "").split()
    if not all(key and all("!" <= letter <= "~" for letter in key) for key in keys):
        raise GemletError("A key must be ASCII letters, digits and punctuation, without spaces, and not empty.")
    if no_prefix_routing and not ray_options.replicas:
        raise GemletError("--no-prefix-routing needs --replicas.")
    if ray_options.replicas and (allow_pull or allow_delete):
        raise GemletError("--allow-pull and --allow-delete do not work with --replicas, whose disks may differ.")
    if only and allow_pull:
        raise GemletError("--only would hide the models that --allow-pull downloads; give one of them.")
    body_bytes = parse_size(max_body, "--max-body")
    idle_seconds = None if keep_alive is None else parse_keep_alive(keep_alive)
    with bind(host, port, loopback_only=not keys and not no_key) as listener:
        models = model or [options.one_model(None, options.model_for(None, loading.adapters().values()))]
        names = [name or _public_name(models[0]), *map(_public_name, models[1:])]
        lineup = _Lineup(models, names, embedder, loading, idle_seconds, only)
        lineup.check()
        settings = Settings(
            name=names[0],
            embedder_name=_public_name(embedder) if embedder else "",
            keys=keys,
            hosts=[host, *(allow_host or ())],
            origins=[origin.rstrip("/") for origin in allow_origin or ()],
            libraries=[str(folder.resolve()) for folder in documents or ()],
            control_tokens=control_tokens,
            allow_pull=allow_pull,
            allow_delete=allow_delete,
            log_requests=not quiet,
            most_body_bytes=body_bytes,
            most_images=max_images,
            most_requests=max_requests,
        )
        if ray_options.replicas:
            return _serve_replicas(lineup, ray_options, settings, not no_prefix_routing, listener)
        app = lineup.app(settings)
        _explain(app.state.service)
        notice(f"Serving {', '.join(lineup.offered)} ({app.state.description}) at {url_of(listener)}")
        if not quiet:
            request_log.show()
        Server(app).run([listener])


@dataclass(frozen=True)
class _Lineup:
    """The models that the command names, and how they are to run."""

    models: Sequence[str]  # as they were given
    names: Sequence[str]  # as clients see them
    embedder: str | None
    loading: options.Serving
    idle_seconds: float | None
    only: bool

    @property
    def offered(self) -> list[str]:
        return [self.names[0], *self.loading.adapters(self.names[0]), *self.names[1:]]

    def check(self) -> None:
        """What can be found wrong before anything is downloaded."""
        offered = self.offered
        if twice := next((name for name in offered if offered.count(name) > 1), None):
            raise GemletError(f"Two models are called {twice!r:.80}; give the first another name with --name.")
        self.loading.load_options().checked()
        for folder in self.loading.adapters().values():
            adapter_path(folder)

    def app(self, settings: Settings) -> FastAPI:
        named_seconds = math.inf if self.idle_seconds is None else self.idle_seconds
        on_demand_seconds = IDLE_SECONDS if self.idle_seconds is None else self.idle_seconds
        searcher = _embedder(self.embedder, self.loading.threads)
        adapters, load_options = self.loading.adapters(), self.loading.load_options()
        files = [self._fetch(model) for model in self.models]
        first = Source(self.names[0], files[0], load_options, adapters=[*adapters.values()], keep_alive=named_seconds)
        named, sources = offers_of(first, adapters), {first.path: first}
        for name, own in zip(self.names[1:], files[1:], strict=True):
            source = first.beside(name, own, named_seconds, download=True)
            named.append(Offer(name, sources.setdefault(source.path, source)))
        return loading_app(named, settings, searcher, None if self.only else on_demand_seconds)

    def _fetch(self, model: str) -> hub.LocalModel:
        self.loading.fetch(model)
        files = hub.model_at(hub.resolve(model))
        if files.problem:
            raise GemletError(files.problem)
        return files


def _explain(service: Service) -> None:
    named = service.catalog.named
    if waiting := [offer.name for offer in named if not service.pool.resident(offer.source)]:
        notice(f"Left to load when asked for: {', '.join(waiting)}.")
    if others := len(service.catalog.offers()) - len(named):
        notice(f"Clients can also ask for the other models on disk ({others}), unless you give --only.")


def _serve_replicas(
    lineup: _Lineup, ray_options: RayOptions, settings: Settings, by_prefix: bool, listener: socket.socket
) -> None:
    assert ray_options.replicas
    folders = {name: absolute(folder) for name, folder in lineup.loading.adapters().items()}
    loading = replace(lineup.loading, adapter=[f"{name}={folder}" for name, folder in folders.items()])
    first, *others = map(absolute, lineup.models)
    embedder = lineup.embedder and absolute(lineup.embedder)
    if ray_options.ray_address is None:  # downloaded once, where the progress shows
        for model in others:
            loading.fetch(model)
        if embedder and embedder != NONE:
            hub.resolve(embedder, role="embedder")
    with ray_options.connect(first, loading, [*folders.values(), *others, *settings.libraries]) as remote:
        from gemlet.cluster.front import Front, FrontServer
        from gemlet.cluster.pool import deployed

        def build(threads: int) -> FastAPI:
            running = replace(remote.loading, threads=threads)
            own = replace(lineup, models=[remote.model, *others], embedder=embedder, loading=running)
            return own.app(replace(settings, origins=()))  # the front answers browsers

        def announce(description: str) -> None:
            names = ", ".join(lineup.offered)
            notice(f"Serving {names} ({ray_options.replicas} × {description}) at {url_of(listener)}")
            if settings.log_requests:
                request_log.show()

        with deployed(ray_options.replicas, remote.share, build) as pool:
            FrontServer(Front(pool, settings, lineup.offered[1:], by_prefix), announce).run([listener])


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
