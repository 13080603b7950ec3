"""The models that are in memory. They share one budget of memory, and take turns at the same cores.

A request holds its model for as long as it needs it, and only a model that nobody holds is unloaded. Models load one
at a time, in the order in which they were asked for. If one has to wait for the memory of a model that is in use, new
requests for that model wait as well, or a steady flow of them would keep it for ever.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gemlet.api import Embedder, Model
from gemlet.engine import Engine
from gemlet.planning.sizes import available_memory
from gemlet.server.errors import log
from gemlet.server.model_source import Claim, Loaded, Source

GiveWay = Callable[[], None] | None  # asks work in the background to end, since its memory is needed

_CHECK_SECONDS = 0.1  # how often a request that waits looks whether it is still wanted


class FairLock:
    """First come, first served. A thread that takes a plain lock again at once, as a driver does, would keep it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._queue.append(me)
            self._changed.wait_for(lambda: self._queue[0] == me)

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()


@dataclass(eq=False)
class _Slot:
    """A model, from the first request for it until it is unloaded."""

    source: Source
    keep_alive: float
    claim: Claim = field(default_factory=Claim)
    models: Loaded = ()  # empty until it has loaded
    error: Exception | None = None
    holds: list["Hold"] = field(default_factory=list)
    draining: bool = False  # another model is waiting for its memory
    used_at: float = field(default_factory=time.time)
    expiry: threading.Timer | None = None

    @property
    def engine(self) -> Engine | None:
        return self.models[0].engine if self.models and isinstance(self.models[0], Model) else None

    @property
    def used_bytes(self) -> int:
        return self.claim.fixed + (sum(self.engine.pages.live_bytes) if self.engine else 0)

    def resident(self) -> "Resident":
        model, idle_since = self.models[0], time.time() if self.holds else self.used_at
        context = model.context if isinstance(model, Model) else model.max_tokens
        return Resident(self.source, model, context, self.used_bytes, len(self.holds), idle_since + self.keep_alive)


@dataclass(eq=False)
class Hold:
    slot: _Slot
    give_way: GiveWay

    @property
    def models(self) -> Loaded:
        return self.slot.models


class Resident(NamedTuple):
    """A loaded model at one moment."""

    source: Source
    model: Model | Embedder
    context: int
    used_bytes: int
    requests: int
    expires_at: float  # seconds since the epoch, or infinity


class ModelPool:
    def __init__(self) -> None:
        self._budget = available_memory()
        self._changed = threading.Condition()  # nothing slow happens under it, so the event loop may take it
        self._slots: dict[Path, _Slot] = {}
        self._closing = 0  # models that have left `_slots` and still have their memory
        self._loading = FairLock()
        self.step_lock = FairLock()

    def residents(self) -> list[Resident]:
        with self._changed:
            return [slot.resident() for slot in self._loaded()]

    def resident(self, source: Source) -> Resident | None:
        return next((one for one in self.residents() if one.source.path == source.path), None)

    def engines(self) -> list[Engine]:
        with self._changed:
            return [slot.engine for slot in self._loaded() if slot.engine]

    def adopt(self, source: Source, models: Loaded) -> None:
        """Takes in a model that was loaded before any request came."""
        slot = _Slot(source, source.keep_alive, source.claim(self._budget))
        with self._changed:
            self._slots[source.path] = slot
            self._install(slot, models)

    def has_room(self, source: Source) -> bool:
        claim = source.claim(self._budget)
        with self._changed:
            return _fit([claim, *_claims(self._loaded())], self._budget)

    def acquire(self, source: Source, check: Callable[[], None], keep_alive: float | None, give_way: GiveWay) -> Hold:
        """Blocks until the model is loaded, or `check` raises."""
        with self._changed:
            while (slot := self._slots.get(source.path)) and slot.draining:
                check()
                self._changed.wait(_CHECK_SECONDS)
            if slot is None:
                slot = self._slots[source.path] = _Slot(source, source.keep_alive)
                # On a thread of its own, since this request may leave while others still want the model. It is no
                # daemon, since one that is in native code when the interpreter ends aborts the process.
                threading.Thread(target=self._load, args=(slot,), name="gemlet-loader", daemon=False).start()
            slot.holds.append(hold := Hold(slot, give_way))
            if keep_alive is not None and not slot.source.pinned:
                slot.keep_alive = keep_alive
            try:
                while not slot.models:
                    if slot.error:
                        raise slot.error
                    check()
                    self._changed.wait(_CHECK_SECONDS)
            except BaseException:
                self.release(hold)
                raise
            return hold

    def release(self, hold: Hold) -> None:
        with self._changed:
            hold.slot.holds.remove(hold)
            self._rest(hold.slot)
            self._changed.notify_all()

    def unload(self, source: Source) -> None:
        """Now, or once the requests that hold it have ended."""
        with self._changed:
            if (slot := self._slots.get(source.path)) and not slot.source.pinned:
                slot.keep_alive = 0
                self._rest(slot)

    def _loaded(self) -> list[_Slot]:
        return [slot for slot in self._slots.values() if slot.models]

    def _load(self, slot: _Slot) -> None:
        try:
            with self._loading:
                slot.claim = slot.source.claim(self._budget)
                if not self._make_room(slot):
                    return
                models = slot.source.load()
                log.info("Loaded %s.", slot.source.name)
                with self._changed:
                    self._install(slot, models)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold whatever weights had been read
            with self._changed:
                slot.error = error
                del self._slots[slot.source.path]
                self._changed.notify_all()

    def _install(self, slot: _Slot, models: Loaded) -> None:
        slot.models = models
        stepper = models[0].engine if isinstance(models[0], Model) else models[0]
        stepper.step_lock = self.step_lock
        self._share_pages()
        self._rest(slot)
        self._changed.notify_all()

    def _make_room(self, slot: _Slot) -> bool:
        """False if all who asked for the model have left meanwhile."""
        with self._changed:
            while slot.holds:
                self._changed.wait_for(lambda: not self._closing)
                if not (victims := self._victims(slot.claim)):
                    return True
                for victim in victims:
                    victim.draining = True
                    if not victim.holds:
                        self._evict(victim)
                    for hold in victim.holds:
                        if hold.give_way:
                            hold.give_way()
                self._changed.wait()
                for victim in victims:
                    victim.draining = False
            del self._slots[slot.source.path]
            return False

    def _victims(self, claim: Claim) -> list[_Slot]:
        """The models that must go. Those in use are the first to be kept, and then the most recently used."""
        loaded = self._loaded()
        # Other programs may have taken memory since the server started.
        budget = min(self._budget, available_memory() + sum(slot.used_bytes for slot in loaded))
        kept = [slot for slot in loaded if slot.source.pinned]
        if not _fit([claim, *_claims(kept)], budget):
            return []  # nothing would help, and loading says so
        for slot in sorted(loaded, key=lambda slot: (bool(slot.holds), slot.used_at), reverse=True):
            if slot not in kept and _fit([claim, slot.claim, *_claims(kept)], budget):
                kept.append(slot)
        return [slot for slot in loaded if slot not in kept]

    def _share_pages(self) -> None:
        """Each engine may fill the pages that it has claimed, and an equal part of the memory that nobody has."""
        loaded = self._loaded()
        unclaimed = self._budget - sum(claim.total for claim in _claims(loaded))
        engines = [(slot.engine, slot.claim.pages) for slot in loaded if slot.engine and not slot.source.pinned]
        for engine, pages in engines:
            if pages is not None and (planned := engine.config.page_budget) is not None:
                engine.page_budget = max(0, min(planned, pages + unclaimed // len(engines)))

    def _rest(self, slot: _Slot) -> None:
        """Starts a model's time of idleness anew, if it is idle."""
        if slot.holds or not slot.models:
            return
        slot.used_at = time.time()
        if slot.expiry:
            slot.expiry.cancel()
        if not slot.keep_alive:
            self._evict(slot)
        elif slot.keep_alive < threading.TIMEOUT_MAX:
            slot.expiry = threading.Timer(slot.keep_alive, self._expire, (slot,))
            slot.expiry.daemon = True
            slot.expiry.start()

    def _expire(self, slot: _Slot) -> None:
        with self._changed:
            if slot.expiry is threading.current_thread() and slot.models and not slot.holds:
                self._evict(slot)

    def _evict(self, slot: _Slot) -> None:
        if slot.expiry:
            slot.expiry.cancel()
        del self._slots[slot.source.path]
        self._closing += 1
        model, slot.models = slot.models[0], ()  # closing it closes those with adapters too
        threading.Thread(target=self._close, args=(model, slot.source.name), name="gemlet-unloader").start()

    def _close(self, model: Model | Embedder, name: str) -> None:
        try:
            model.close()
            log.info("Unloaded %s.", name)
        finally:
            with self._changed:
                self._closing -= 1
                self._share_pages()
                self._changed.notify_all()


def _claims(slots: Sequence[_Slot]) -> list[Claim]:
    return [slot.claim for slot in slots]


def _fit(claims: Sequence[Claim], budget: int) -> bool:
    """A lone model that generates gives up pages for embedders, or each question of a RAG tool would reload it."""
    if sum(claim.generates for claim in claims) <= 1:
        return sum(claim.fixed for claim in claims) <= budget
    return sum(claim.total for claim in claims) <= budget
