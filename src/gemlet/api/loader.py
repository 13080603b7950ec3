"""Putting a model together: its files, a back end, the prefix store and the means of drafting."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from gemlet import hub
from gemlet.api.assistants import fetch_assistant, stored_assistant
from gemlet.api.model import Model
from gemlet.api.options import MOST_THREADS, whole_number
from gemlet.backends.assistant import Assistant, open_assistant
from gemlet.backends.base import Backend, KvType
from gemlet.backends.devices import check_types, choose_device, open_backend
from gemlet.backends.native import NativeBackend
from gemlet.engine import CacheConfig, DiskConfig, Engine, EngineConfig, LoadedAdapter
from gemlet.engine.drafts import AssistantModel, Proposer, SmallerModel
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.assistant import AssistantCheckpoint, is_assistant, open_assistant_checkpoint
from gemlet.formats.fingerprint import fingerprint
from gemlet.model.adapter import Adapter, wording_of
from gemlet.pipeline import meanwhile
from gemlet.planning import check_fits, fit_on_cards
from gemlet.planning.fit import Fit
from gemlet.planning.sizes import GIB, parse_size
from gemlet.planning.weights import assistant_bytes
from gemlet.shortlist import background
from gemlet.shortlist.store import find_sketch
from gemlet.storage import cache_mode
from gemlet.tokenizer import Tokenizer, load_tokenizer

Name = str | os.PathLike[str]

DISK_BUDGET = 10 * GIB


@dataclass(frozen=True)
class LoadOptions:
    """How a model is to run. All but the last four are arguments of `load`."""

    threads: int | None = None
    device: str = "auto"
    dtype: Literal["bfloat16", "float32"] | None = None
    context: int | None = None
    kv_type: KvType = "f16"
    cache: bool | Literal["memory"] = True
    exact_head: bool = False
    draft: bool | Name = True
    progress: bool = True
    window: int | None = None  # narrows the local layers' window, to measure what that costs
    paced: bool = False  # see `EngineConfig`
    auto_shortlist: bool = True  # off for measurements, which a build or a change of head would disturb
    download: bool = True  # of a missing image projector; off where a client chose the model

    def checked(self) -> Self:
        threads = whole_number("threads", self.threads, 1, MOST_THREADS)
        context = whole_number("context", self.context, 1)
        check_types(self.kv_type, self.dtype)
        auto = background.is_enabled() and self.auto_shortlist and not self.exact_head
        return replace(self, threads=threads, context=context, cache=cache_mode(self.cache), auto_shortlist=auto)


def load(
    model: Name | None = None,
    threads: int | None = None,
    device: str = "auto",
    adapter: Name | None = None,
    *,
    context: int | None = None,
    kv_type: KvType = "f16",
    dtype: Literal["bfloat16", "float32"] | None = None,
    cache: bool | Literal["memory"] = True,
    exact_head: bool = False,
    draft: bool | Name = True,
    progress: bool = True,
) -> Model:
    """Load an alias, a hub repository with optional `:QUANT`, a folder or a GGUF file. See docs/reference/python.md."""
    options = LoadOptions(threads, device, dtype, context, kv_type, cache, exact_head, draft, progress)
    return load_each(hub.default_model() if model is None else model, [adapter], options)[0]


def load_each(model: Name, adapter_folders: Sequence[Name | None], options: LoadOptions) -> list[Model]:
    """A model for each adapter, or for None the model itself. They share their weights and one engine."""
    paths = [None if folder is None else adapter_path(folder) for folder in adapter_folders]
    options, device = options.checked(), choose_device(options.device)
    checkpoint = _open_checkpoint(fetch(model, options.draft is True, options.progress), options)
    adapters = [_read_adapter(path, checkpoint) if path else None for path in paths]

    def fit_on(device: str, dtype: str | None, assistant: AssistantCheckpoint | None = None) -> Fit:
        size = assistant_bytes(assistant) if assistant else 0
        found = check_fits(
            checkpoint, kv_type=options.kv_type, device=device, dtype=dtype, adapters=adapters, assistant_bytes=size
        )
        return _holding(found, options.context)

    fits = [fit_on(device, options.dtype)]  # the last counts
    draft_path = named = None
    if not isinstance(options.draft, bool) and options.draft:
        draft_path = hub.resolve(options.draft, progress=options.progress, role="draft")
        if is_assistant(draft_path):
            named = open_assistant_checkpoint(draft_path, checkpoint.spec)
            fits.append(fit_on(device, options.dtype, named))
    wait = meanwhile(lambda: _tokenizers(checkpoint, adapters))  # reading the weights leaves the interpreter free
    backend = _open_backend(checkpoint, options, on_fallback=lambda: fits.append(fit_on("cpu", None, named)))
    tokenizers = wait()
    draft_model, draft_backend = _draft_model(draft_path, backend, tokenizers[0], options)
    native = backend if isinstance(backend, NativeBackend) else None
    if native and options.draft is True and (stored := stored_assistant(model, checkpoint.spec)):
        # An assistant that nobody asked for must not cost the model its place in memory, nor any of its context.
        with suppress(GemletError, ValueError):
            fit = _holding(fit_on("cpu", None, stored), options.context or checkpoint.spec.context)
            draft_model = AssistantModel(Assistant(stored, native))
            fits.append(fit)
    loaded = [_load_adapter(adapter, backend) if adapter else None for adapter in adapters]
    if backend.page_rooms():  # only now, since the draft model and the adapters are on the cards too
        fits.append(_holding(fit_on_cards(backend, draft_backend, options.context), options.context))
    config = _engine_config(checkpoint, fits[-1], draft_model, options)
    if native and options.auto_shortlist and not native.shortlisted:
        upkeep = background.AutoShortlist(checkpoint, native, options.threads, fits[-1].page_bytes or 0)
        config = replace(config, upkeep=upkeep)
    first = Model(checkpoint, Engine(backend, config), tokenizers[0], options.progress, options.download)
    return list(map(first.with_adapter, loaded, tokenizers))


def fetch(model: Name, with_assistant: bool, progress: bool = True) -> Path:
    """An assistant comes only together with its model, so that a stored model never waits for the network."""
    if stored := hub.on_disk(model):
        return stored
    path = hub.resolve(model, progress=progress)
    if with_assistant:
        fetch_assistant(model, progress=progress)
    return path


def adapter_path(folder: object) -> Path:
    """Checked before a model is downloaded for it."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise GemletError(f"An adapter is given by the path of its folder, not by {folder!r:.40}.")
    if not os.path.exists(path := os.path.expanduser(folder)):  # noqa: PTH110, PTH111 (Path's raise on odd names)
        raise GemletError(f"There is no adapter at {path}.")
    return Path(path)


def _read_adapter(path: Path, checkpoint: Checkpoint) -> Adapter:
    from gemlet.adapters import read_adapter

    return read_adapter(path, checkpoint)


def _load_adapter(adapter: Adapter, backend: Backend) -> LoadedAdapter:
    from gemlet.adapters import adapter_fingerprint

    return LoadedAdapter(backend, adapter, adapter_fingerprint(adapter))


def _tokenizers(checkpoint: Checkpoint, adapters: Sequence[Adapter | None]) -> list[Tokenizer | None]:
    """Adapters with the same terms and template share one."""
    distinct = {wording_of(adapter): adapter for adapter in adapters}
    loaded = {wording: load_tokenizer(checkpoint, adapter) for wording, adapter in distinct.items()}
    return [loaded[wording_of(adapter)] for adapter in adapters]


def _holding(fit: Fit, context: int | None) -> Fit:
    if context and context > fit.longest_context:
        raise GemletError(
            f"A context of {context} does not fit in memory; the longest that does is {fit.longest_context}."
        )
    return fit


def _open_checkpoint(path: Path, options: LoadOptions) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    spec = checkpoint.spec
    if options.context and options.context > spec.context:
        raise GemletError(f"A context of {options.context} is more than the {spec.context} that this model has.")
    if not options.window:
        return checkpoint
    # The spec is part of the fingerprint, so stored prefixes and shortlists are kept apart.
    layers = tuple(replace(layer, window=layer.window and options.window) for layer in spec.layers)
    return replace(checkpoint, spec=replace(spec, layers=layers))


def _open_backend(
    checkpoint: Checkpoint, options: LoadOptions, on_fallback: Callable[[], None] | None = None
) -> Backend:
    return open_backend(
        checkpoint.spec,
        checkpoint.tensors,
        device=options.device,
        threads=options.threads,
        kv_type=options.kv_type,
        dtype=options.dtype,
        sketch=None if options.exact_head else find_sketch(checkpoint),
        on_fallback=on_fallback,
    )


def _draft_model(
    path: Path | None, target: Backend, tokenizer: Tokenizer | None, options: LoadOptions
) -> tuple[Proposer | None, Backend | None]:
    """With its back end, if it has one of its own."""
    if not path:
        return None, None
    if is_assistant(path):
        return AssistantModel(open_assistant(path, target)), None
    checkpoint = open_checkpoint(path)
    own = load_tokenizer(checkpoint)
    sample = "Drafts need the same words: 草稿模型需要相同的词表。 for (i = 0; i < 10; ++i)"
    if own and tokenizer and own.encode(sample) != tokenizer.encode(sample):
        raise GemletError(
            f"{hub.name_of(checkpoint.path)} cannot draft for this model, since their vocabularies differ."
        )
    check_fits(checkpoint, kv_type="f16", device="cpu")
    backend = _open_backend(checkpoint, replace(options, exact_head=False))  # its guesses never change a reply
    return SmallerModel(backend, target.spec.vocab_size), backend


def _engine_config(
    checkpoint: Checkpoint, fit: Fit, draft_model: Proposer | None, options: LoadOptions
) -> EngineConfig:
    def budget(name: str, default: int) -> int:
        return parse_size(text, name) if (text := os.environ.get(name)) else default

    cache = disk = None
    if options.cache is True:
        label = hub.name_of(checkpoint.path)
        disk = DiskConfig(fingerprint(checkpoint), label, budget("GEMLET_CACHE_DISK", DISK_BUDGET))
    if options.cache:
        cache = CacheConfig(budget("GEMLET_CACHE_MEMORY", fit.store_bytes), disk, fit.store_rooms)
    config = EngineConfig(
        page_budget=fit.page_bytes,
        cache=cache,
        paced=options.paced,
        drafting=bool(options.draft),
        draft_model=draft_model,
    )
    if options.context:
        return replace(config, context=options.context, context_name="the context that was set")
    if fit.longest_context < checkpoint.spec.context:
        return replace(config, context=fit.longest_context, context_name="the longest context that fits in memory")
    return config
