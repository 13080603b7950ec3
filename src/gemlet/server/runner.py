"""One thread drives each engine for every request, and hands each step's chunks to the event loop at once."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemlet.api import Chunk, Reply, Stream
from gemlet.engine import Engine
from gemlet.server.errors import ApiError
from gemlet.server.metrics import Metrics

RunEvent = tuple[int, Chunk | Reply | BaseException]  # (which of a request's replies, what happened to it)


class Run:
    """The replies to one request. Each ends with a `Reply` or an error in `events`, unless the run was cancelled."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[RunEvent | None] = asyncio.Queue()  # None only wakes the reader
        self.streams: list[Stream] = []
        self.cancelled = False

    @property
    def prompt_tokens(self) -> int:
        """Of the first reply, even before the engine has come to it."""
        return self.streams[0].stats.submitted_tokens

    def cancel(self) -> None:
        self.cancelled = True
        for stream in self.streams:
            stream.cancel()


@dataclass(eq=False)
class _Followed:
    run: Run
    index: int
    engine: Engine
    stream: Stream
    last_token_at: float = 0.0


class Runner:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._lock = threading.Lock()
        self._followed: Sequence[_Followed] = ()  # replaced and never changed, so that it can be read unlocked
        self._driven: set[Engine] = set()
        self.stopping: ApiError | None = None
        metrics.running.set_function(lambda: sum(bool(one.stream.stats.started_at) for one in self._followed))
        metrics.waiting.set_function(lambda: sum(not one.stream.stats.started_at for one in self._followed))

    def follow(self, run: Run, engine: Engine, stream: Stream) -> None:
        run.streams.append(stream)
        with self._lock:
            self._followed = [*self._followed, _Followed(run, len(run.streams) - 1, engine, stream)]
            if engine not in self._driven:
                # It lives only while there is work, so an app needs no start or stop of its own.
                threading.Thread(target=self._drive, args=(engine,), name="gemlet-driver", daemon=False).start()
                self._driven.add(engine)
        if self.stopping or run.cancelled:
            stream.cancel(self.stopping)

    def stop(self) -> None:
        """End every reply, now and from now on, with an error that says why."""
        self.stopping = ApiError(503, "The server is stopping.")
        for one in self._followed:
            one.stream.cancel(self.stopping)

    def _drive(self, engine: Engine) -> None:
        while True:
            with self._lock:
                if not self._on(engine):
                    self._driven.remove(engine)
                    return
            try:
                engine.run_until(lambda: any(one.stream.ready for one in self._on(engine)))
            except Exception as error:  # the clients must hear of it, or they would wait for ever
                for one in self._on(engine):
                    one.stream.cancel(error)
            self._deliver(engine)

    def _on(self, engine: Engine) -> list[_Followed]:
        return [one for one in self._followed if one.engine is engine]

    def _deliver(self, engine: Engine) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Run, RunEvent]]] = {}
        for one in self._on(engine):
            for item in self._collect(one):
                by_loop.setdefault(one.run.loop, []).append((one.run, (one.index, item)))
        for loop, batch in by_loop.items():
            if not loop.is_closed():
                loop.call_soon_threadsafe(_post, batch)

    def _collect(self, one: _Followed) -> Iterator[Chunk | Reply | BaseException]:
        stats = one.stream.stats
        if stats.last_token_at > one.last_token_at > 0:
            self._metrics.between_tokens.observe(stats.last_token_at - one.last_token_at)
        one.last_token_at = stats.last_token_at
        try:
            while one.stream.ready:
                yield next(one.stream)
            return
        except StopIteration:
            failure = None
        except Exception as error:
            failure = error
        reply = one.stream.reply
        self._metrics.ended(stats, reply, failed=failure is not None)
        with self._lock:
            self._followed = [other for other in self._followed if other is not one]
        yield failure or reply


def _post(batch: list[tuple[Run, RunEvent]]) -> None:
    for run, event in batch:
        run.events.put_nowait(event)
