"""Putting a model together: its files, a back end, the prefix store and the means of drafting."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from gemlet import hub
from gemlet.api.model import Model
from gemlet.api.options import whole_number
from gemlet.backends.assistant import open_assistant
from gemlet.backends.base import Backend, CardBackend, KvType
from gemlet.backends.devices import check_types, choose_device, open_backend
from gemlet.engine import Engine, LoadedAdapter
from gemlet.engine.cache.disk import DiskStore
from gemlet.engine.cache.prefix_store import PrefixStore
from gemlet.engine.drafts import AssistantModel, Proposer, SmallerModel
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.assistant import is_assistant
from gemlet.formats.fingerprint import fingerprint
from gemlet.model.adapter import Adapter, wording_of
from gemlet.planning import check_fits, fit_on_cards
from gemlet.planning.fit import Fit
from gemlet.planning.sizes import GIB, parse_size
from gemlet.shortlist import load_shortlist
from gemlet.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")
Name = str | os.PathLike[str]

MOST_THREADS = 1024
DISK_BUDGET = 10 * GIB


def load(
    model: Name = hub.DEFAULT_MODEL,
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
    return load_each(
        model,
        [adapter],
        threads=threads,
        device=device,
        context=context,
        kv_type=kv_type,
        dtype=dtype,
        cache=cache,
        exact_head=exact_head,
        draft=draft,
        progress=progress,
    )[0]


def load_each(
    model: Name,
    adapter_folders: Sequence[Name | None],
    *,
    threads: int | None = None,
    device: str = "auto",
    context: int | None = None,
    kv_type: KvType = "f16",
    dtype: Literal["bfloat16", "float32"] | None = None,
    cache: bool | Literal["memory"] = True,
    exact_head: bool = False,
    draft: bool | Name = True,
    progress: bool = True,
    window: int | None = None,
) -> list[Model]:
    """A model for each adapter, or for None the model itself. They share their weights and one engine."""
    paths = [None if folder is None else adapter_path(folder) for folder in adapter_folders]
    threads, context = whole_number("threads", threads, 1, MOST_THREADS), whole_number("context", context, 1)
    check_types(kv_type, dtype)
    cache, chosen = cache_mode(cache), choose_device(device)
    checkpoint = open_checkpoint(hub.resolve(model, progress=progress))
    if window:  # the spec is part of the fingerprint, so stored prefixes and shortlists are kept apart
        layers = tuple(replace(layer, window=layer.window and window) for layer in checkpoint.spec.layers)
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, layers=layers))
    if context and context > checkpoint.spec.context:
        raise GemletError(f"A context of {context} is more than the {checkpoint.spec.context} that this model has.")
    adapters = [_read_adapter(path, checkpoint) if path else None for path in paths]
    fit = _fit(checkpoint, adapters, context, kv_type, chosen, dtype)

    def fit_on_cpu() -> None:
        nonlocal fit
        fit = _fit(checkpoint, adapters, context, kv_type, "cpu", None)

    opened: list[Backend] = []  # the model's, and then a draft model's

    def backend_for(checkpoint: Checkpoint, on_fallback: Callable[[], None] | None = None) -> Backend:
        spec, tensors = checkpoint.spec, checkpoint.tensors
        backend = open_backend(
            spec, tensors, device=device, threads=threads, kv_type=kv_type, dtype=dtype, on_fallback=on_fallback
        )
        opened.append(backend)
        return backend

    # Reading the weights leaves the interpreter free.
    tokenizers = _meanwhile(lambda: _tokenizers(checkpoint, adapters))
    engine = Engine(backend_for(checkpoint, fit_on_cpu), context)
    if not exact_head:
        engine.shortlist = load_shortlist(checkpoint, engine.backend)
    engine.drafting = bool(draft)
    if draft and draft is not True:
        engine.draft_model = _draft_model(
            hub.resolve(draft, progress=progress, check=False), engine, tokenizers()[0], backend_for
        )
    adaptations = [_adaptation(adapter, engine) if adapter else None for adapter in adapters]
    if isinstance(engine.backend, CardBackend):  # only now, since the draft model and the adapters are on the cards too
        drafting = next((backend for backend in opened[1:] if isinstance(backend, CardBackend)), None)
        fit = _holding(fit_on_cards(engine.backend, drafting, context), context)
    if context:
        engine.context_name = "the context that was set"
    elif fit.longest_context < engine.context:
        engine.context, engine.context_name = fit.longest_context, "the longest context that fits in memory"
    engine.page_budget = fit.page_bytes
    if cache:
        engine.store = _prefix_store(engine, checkpoint, fit.store_bytes, on_disk=cache is True)
        engine.pages.limit(fit.store_rooms, engine.store.give_way)
    first = Model(checkpoint, engine, tokenizers()[0], progress)
    return list(map(first.with_adapter, adaptations, tokenizers()))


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


def _adaptation(adapter: Adapter, engine: Engine) -> LoadedAdapter:
    from gemlet.adapters import adapter_fingerprint

    return LoadedAdapter(engine.backend, adapter, adapter_fingerprint(adapter))


def _tokenizers(checkpoint: Checkpoint, adapters: Sequence[Adapter | None]) -> list[Tokenizer | None]:
    """Adapters with the same terms and template share one."""
    distinct = {wording_of(adapter): adapter for adapter in adapters}
    loaded = {wording: load_tokenizer(checkpoint, adapter) for wording, adapter in distinct.items()}
    return [loaded[wording_of(adapter)] for adapter in adapters]


def _fit(
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter | None],
    context: int | None,
    kv_type: KvType,
    device: str,
    dtype: str | None,
) -> Fit:
    return _holding(check_fits(checkpoint, kv_type=kv_type, device=device, dtype=dtype, adapters=adapters), context)


def _holding(fit: Fit, context: int | None) -> Fit:
    if context and context > fit.longest_context:
        raise GemletError(
            f"A context of {context} does not fit in memory; the longest that does is {fit.longest_context}."
        )
    return fit


def _meanwhile(work: Callable[[], T]) -> Callable[[], T]:
    """Start `work` on another thread. The function returned waits for its result."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    def wait() -> T:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run)
    thread.start()
    return wait


def cache_mode(asked: object) -> bool | Literal["memory"]:
    """The stricter of what the caller and the environment allow."""
    modes: dict[str, bool | Literal["memory"]] = {"off": False, "memory": "memory", "on": True}
    if (allowed := os.environ.get("GEMLET_CACHE") or "on") not in modes:
        raise GemletError(f"GEMLET_CACHE must be on, memory or off, not {allowed!r:.40}.")
    order = list(modes.values())
    if asked not in order:
        raise GemletError(f'cache must be True, "memory" or False, not {asked!r:.40}.')
    return order[min(order.index(modes[allowed]), order.index(asked))]


def _prefix_store(engine: Engine, checkpoint: Checkpoint, memory_bytes: int, *, on_disk: bool) -> PrefixStore:
    def budget(name: str, default: int) -> int:
        return parse_size(text, name) if (text := os.environ.get(name)) else default

    disk = None
    if on_disk:
        size = budget("GEMLET_CACHE_DISK", DISK_BUDGET)
        disk = DiskStore(engine.pages, fingerprint(checkpoint), checkpoint.path.name, size)
    return PrefixStore(budget("GEMLET_CACHE_MEMORY", memory_bytes), disk)


def _draft_model(
    path: Path, engine: Engine, tokenizer: Tokenizer | None, backend_for: Callable[[Checkpoint], Backend]
) -> Proposer:
    if is_assistant(path):
        return AssistantModel(open_assistant(path, engine.backend))
    checkpoint = open_checkpoint(path)
    own = load_tokenizer(checkpoint)
    sample = "Drafts need the same words: 草稿模型需要相同的词表。 for (i = 0; i < 10; ++i)"
    if own and tokenizer and own.encode(sample) != tokenizer.encode(sample):
        raise GemletError(f"{checkpoint.path.name} cannot draft for this model, since their vocabularies differ.")
    check_fits(checkpoint, kv_type="f16", device="cpu")
    backend = backend_for(checkpoint)
    return SmallerModel(backend, load_shortlist(checkpoint, backend), engine.backend.spec.vocab_size)
