"""A model that the server can load: its files, how it is to run, and the memory that it will need."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gemlet import hub
from gemlet.api import Embedder, Model
from gemlet.api.embedder import load_embedder
from gemlet.api.loader import LoadOptions, load_each
from gemlet.backends.base import stored_kv
from gemlet.backends.devices import choose_device
from gemlet.formats import open_checkpoint
from gemlet.planning.footprint import Footprint
from gemlet.planning.sizes import MIB, parse_size
from gemlet.planning.weights import resident_bytes, stored_sizes

Loaded = Sequence[Model] | Sequence[Embedder]  # the model itself, and then the model with each adapter

_EMBEDDER_ROOM = 128 * MIB  # for its tokenizer and one step


class Claim(NamedTuple):
    """A model's part of the server's memory, in bytes."""

    fixed: int = 0  # weights, workspace and tokenizer
    total: int = 0  # with its prefix store and `pages`
    pages: int | None = None  # for one reply that fills its context; None if they are not in this memory
    generates: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    files: hub.LocalModel  # only the operator and the list of models on disk ever say where they are
    options: LoadOptions = field(default_factory=lambda: LoadOptions(device="cpu"))
    is_embedder: bool = False
    adapters: Sequence[str] = ()  # their folders
    keep_alive: float = math.inf  # seconds for which it stays loaded while idle
    pinned: bool = False  # never unloaded, since others have loaded it and may go on using it

    @property
    def path(self) -> Path:
        return self.files.path.absolute()

    @property
    def context(self) -> int:
        """The most that it can have. Memory may allow less once it is loaded."""
        own = self.files.context
        return own if self.is_embedder else min(own, self.options.context or own)

    def load(self) -> Loaded:
        if self.is_embedder:
            return [load_embedder(self.path, self.options.threads)]
        return load_each(self.path, [None, *self.adapters], self.options)

    def claim(self, budget: int) -> Claim:
        """What it would take if it had all of `budget`, so that its context does not depend on its neighbours."""
        if self.is_embedder:
            size = self.files.size + _EMBEDDER_ROOM
            return Claim(size, size)
        if choose_device(self.options.device) != "cpu":
            return Claim(0, budget, generates=True)  # a model plans for all of a card, so it must be alone
        checkpoint = open_checkpoint(self.path)
        kv_type = stored_kv(self.options.kv_type, (tensor.type for tensor in checkpoint.tensors.values()))
        weights = resident_bytes(stored_sizes(checkpoint.tensors))
        footprint = Footprint(checkpoint.spec, weights, budget, kv_type, is_gguf=checkpoint.is_gguf)
        store = footprint.store_budget
        if given := os.environ.get("GEMLET_CACHE_MEMORY"):
            store = parse_size(given, "GEMLET_CACHE_MEMORY")
        parts = footprint.parts(footprint.longest_context(self.context))
        fixed, pages = budget - footprint.spare, parts.global_pages + parts.local_pages
        return Claim(fixed, fixed + store + pages, pages, generates=True)

    def beside(self, name: str, files: hub.LocalModel, keep_alive: float, *, download: bool) -> "Source":
        """Another model that runs as this one does, but for what suits only this one: adapters and a draft model."""
        context = self.options.context and min(self.options.context, files.context)
        options = replace(self.options, context=context, draft=bool(self.options.draft), download=download)
        return Source(name, files, options, files.role == "embedder", keep_alive=keep_alive)
