"""The options with which `serve` and `extract` run on Ray."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Generic, TypeVar

import typer

from gemlet.cli.options import Loading, Serving, one_model
from gemlet.cli.terminal import notice
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.cluster.connection import Share

L = TypeVar("L", Loading, Serving)


@dataclass(frozen=True)
class RemoteModel(Generic[L]):
    """What to load, in terms that hold in another process with another working folder."""

    share: "Share"
    model: str
    loading: L


@dataclass(frozen=True)
class RayOptions:
    replicas: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Run this many copies of the model on Ray.")
    ] = None
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster to join.  [default: start one here]")
    ] = None

    def __post_init__(self) -> None:
        if self.ray_address is not None and not self.replicas:
            raise GemletError("--ray-address needs --replicas.")

    @contextmanager
    def connect(self, model: str | None, loading: L, adapters: Sequence[str]) -> Iterator[RemoteModel[L]]:
        """`adapters` are the folders that `loading` names, already made `absolute`."""
        from gemlet import hub
        from gemlet.cluster.connection import Cluster

        assert self.replicas
        cluster = Cluster(self.replicas, self.ray_address)
        model, draft = absolute(one_model(None, model)), loading.draft and absolute(loading.draft)
        models: list[str] = [model, draft] if draft else [model]
        if self.ray_address is None:  # downloaded once, where the progress shows
            loading.fetch(model)
            if draft:
                hub.resolve(draft, role="draft")
        paths = [name for name in (*models, *adapters) if name.startswith("/")]
        with cluster.connect(loading.threads, loading.device, paths) as share:
            noun = "replica" if self.replicas == 1 else "replicas"
            notice(f"Loading the model in {self.replicas} {noun}.")
            yield RemoteModel(share, model, replace(loading, draft=draft))


def absolute(name: str) -> str:
    """If it is a path here. Anything else may be the hub's, or a path on the nodes."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's raise on odd names)
    return os.path.abspath(path) if os.path.exists(path) else name  # noqa: PTH100, PTH110
