"""The engine: every open request shares each step.

It has no thread of its own. Whoever waits for a result takes a turn at running steps, for everybody.
"""

import gc
import threading
from collections import abc
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import numpy as np

from gemlet.backends.base import Backend, Candidates, Floats
from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.admission import admit
from gemlet.engine.branches import Branch, read_branches
from gemlet.engine.cache.disk import DiskStore
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.prefix_store import PrefixStore
from gemlet.engine.cache.snapshots import Scope, Tokens
from gemlet.engine.config import EngineConfig
from gemlet.engine.draft_costs import MOST_DRAFTED
from gemlet.engine.drafts import Drafter, DraftHistory
from gemlet.engine.job import Job, PromptUpdate
from gemlet.engine.model_runner import ModelRunner, Slice
from gemlet.engine.request import Item, Prompt, Request
from gemlet.engine.sampler import Scores, check_finite, scores_of
from gemlet.engine.sequence import PlacedImage, Sequence, lay_out
from gemlet.engine.waiters import Waiters
from gemlet.errors import ClosedError, ContextError, GemletError
from gemlet.fork_guard import unforked
from gemlet.system import on_fork, return_freed_memory

MOST_RUNNING = 64  # further requests wait, since each running one holds pages and a row of logits
_SCORED_ROWS = 32  # whose logits exist at once


class Engine:
    def __init__(self, backend: Backend, config: EngineConfig) -> None:
        self.backend, self.config = backend, config
        self.page_budget = config.page_budget  # any thread may change it, and the next step follows
        self.step_lock: AbstractContextManager[object] = nullcontext()  # engines that share one take turns to compute
        self.on_close: list[Callable[[], None]] = []  # each lets go of something that must not outlive the weights
        self.closed = False
        self.pages = Pages(backend)
        self.store: PrefixStore | None = None
        if cache := config.cache:
            self.store = PrefixStore(cache.memory_bytes, cache.disk and DiskStore(self.pages, cache.disk))
            self.pages.limit(cache.rooms, self.store.give_way)
        self._runner = ModelRunner(backend)
        self._drafts = DraftHistory(config.clock)
        self._jobs: list[Job] = []
        self._waiters = Waiters()
        self._short_first = False
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread whose turn it is
        self._forked = self._released = False
        _ENGINES.add(self)

    @property
    def context(self) -> int:
        return self.config.context or self.backend.spec.context

    @property
    def step_rows(self) -> int:
        return self.config.step_rows or self.backend.step_rows

    def after_fork(self) -> None:
        """In the child, which has none of the threads that were waiting for a turn or for their requests."""
        self._changed, self._driver, self._forked = threading.Condition(), None, True
        self._waiters = Waiters()
        for job in self._jobs:
            self.cancel(job, GemletError("A stream cannot be read in a forked process; start another one there."))

    def submit(self, request: Request, prompt: Prompt | None) -> Job:
        new_drafter = partial(Drafter, self._drafts, self.config.draft_model) if self.config.drafting else None
        job = Job(request, self.context, self.pages, self.store, new_drafter)
        if prompt is not None:
            self.update(job, prompt)
        with self._changed:
            if self.closed:
                raise ClosedError
            self._jobs = [*self._jobs, job]
            self._changed.notify_all()
        return job

    def update(self, job: Job, prompt: Prompt) -> None:
        """Replace the job's prompt, until it is complete. Whatever the two have in common is kept."""
        tokens, images = self._lay_out(prompt.items, prompt.complete)
        with self._changed:
            job.update = PromptUpdate(tokens, images, prompt.boundaries, prompt.complete)
            job.stats.submitted_tokens = len(tokens)
            self._changed.notify_all()

    def cancel(self, job: Job, error: BaseException | None = None) -> None:
        """The job ends before the next step."""
        with self._changed:
            job.error, job.cancelled = job.error or error, True
            self._changed.notify_all()

    def close(self) -> None:
        """End every job, which writes what is due to the disk, and free the memory. It waits for the current step."""
        self._refuse_callbacks()
        with self._changed:
            self.closed = True
            for job in self._jobs:
                if not job.cancelled:
                    self.cancel(job, ClosedError("The model was closed before the reply ended."))
            self._changed.notify_all()
        self.run_until(lambda: not self._jobs)
        with self._changed:
            self._changed.wait_for(lambda: not self._driver)  # from now on, no turn reaches the back end
            if self._released:
                return
            self._released, self.store = True, None
            self.config = replace(self.config, draft_model=None, upkeep=None)
            for let_go in self.on_close:
                let_go()
            gc.collect()  # an image encoder, for one, refers to itself
            self.backend.close()
        return_freed_memory()

    def run_until(self, ready: Callable[[], object]) -> None:
        def has_work() -> bool:
            return any(job.cancelled for job in self._jobs) or any(job.runnable for job in self._jobs[:MOST_RUNNING])

        while not ready():
            with self._turn(ready, has_work) as mine:
                if mine:
                    self._step()

    def when(self, ready: Callable[[], object]) -> Future[None]:
        """`run_until`, for a caller that must not block."""
        future = self._waiters.add(ready, self.run_until)
        with self._changed:
            self._changed.notify_all()  # their thread may be asleep, and this one ready already
        return future

    def hidden_states(self, items: abc.Sequence[Item], adapter: LoadedAdapter | None = None) -> Floats:
        return np.concatenate(list(self._read(items, adapter, lambda hidden: hidden)))

    def logits(self, items: abc.Sequence[Item], adapter: LoadedAdapter | None = None) -> Floats:
        rows = sum(getattr(item, "count", 1) for item in items)
        logits, done = None, 0
        for part in self._read(items, adapter, lambda hidden: self._head(hidden, adapter)):
            check_finite(part)
            logits = np.empty((rows, part.shape[1]), np.float32) if logits is None else logits
            logits[done : done + len(part)] = part
            done += len(part)
        assert logits is not None
        return logits

    def scores(
        self, ids: abc.Sequence[int], alternatives: int, adapter: LoadedAdapter | None = None, first: int = 0
    ) -> Iterator[Scores]:
        """Of each token after `ids[first]`. Between two steps others get their turn, and the caller may give up."""
        following = iter(ids[first + 1 :])
        for hidden in self._read(ids, adapter, lambda hidden: hidden, first):
            for start in range(0, len(hidden), _SCORED_ROWS):
                with self._turn():
                    logits = self._head(hidden[start : start + _SCORED_ROWS], adapter)
                for row, token in zip(logits, following, strict=False):
                    yield scores_of(row, token, alternatives)

    def branch_logits(
        self, stem: abc.Sequence[int], branches: abc.Sequence[Branch], adapter: LoadedAdapter | None = None
    ) -> Iterator[Floats]:
        """For each branch, the logits of its wanted rows. The stem is read once for all, and nothing is stored."""
        self._lay_out([*stem, *max((branch.ids for branch in branches), key=len, default=())], complete=True)
        steps = read_branches(
            self._runner, partial(Sequence, self.pages, adapter=adapter), stem, branches, self.step_rows
        )
        while True:
            with self._turn():
                if (step := next(steps, None)) is None:
                    return
                hidden, counts = step
                check_finite(hidden)
                logits = np.split(self._head(hidden, adapter), np.cumsum(counts)[:-1]) if counts else []
            yield from logits

    def stored_length(self, ids: abc.Sequence[int], scope: Scope, adapter: LoadedAdapter | None) -> int:
        """The positions that the prefix store would supply to this prompt. No page is loaded."""
        if not (store := self.store):
            return 0
        sequence = Sequence(self.pages, adapter=adapter, scope=scope)
        sequence.replace(*self._lay_out(ids, complete=True))
        with self._turn():
            return store.longest(sequence.prefix())

    def _head(self, hidden: Floats, adapter: LoadedAdapter | None) -> Floats:
        logits = self.backend.logits(hidden)
        if adapter and adapter.head_rows:
            for state, row in zip(hidden, logits, strict=True):
                adapter.head_rows.correct(state, row)
        return logits

    def _read(
        self, items: abc.Sequence[Item], adapter: LoadedAdapter | None, then: Callable[[Floats], Floats], first: int = 0
    ) -> Iterator[Floats]:
        sequence = Sequence(self.pages, adapter=adapter)
        sequence.replace(*self._lay_out(items, complete=True))
        steps = self._runner.read(sequence, first, self.step_rows)
        while sequence.computed < sequence.length:
            with self._turn():
                hidden = next(steps)
                check_finite(hidden)
                result = then(hidden)
            yield result

    def _lay_out(self, items: abc.Sequence[Item], complete: bool) -> tuple[Tokens, list[PlacedImage]]:
        tokens, images = lay_out(items)
        if complete and not len(tokens):
            raise GemletError("The prompt is empty.")
        if len(tokens) > self.context:
            count = len(tokens) if complete else f"at least {len(tokens)}"
            raise ContextError(f"The prompt has {count} tokens, but {self.config.context_name} is {self.context}.")
        return tokens, images

    @contextmanager
    def _turn(
        self, needless: Callable[[], object] = lambda: False, useful: Callable[[], bool] = lambda: True
    ) -> Iterator[bool]:
        """Wait for the back end to be free and `useful`; gives False if that became `needless` meanwhile."""
        me = threading.get_ident()
        self._refuse_callbacks()
        if self._forked and not self.backend.survives_fork:
            raise GemletError("PyTorch cannot be used after a fork; start the process with the spawn method instead.")
        try:
            with self._changed:
                self._changed.wait_for(lambda: needless() or (not self._driver and (useful() or self.closed)))
                if not needless():
                    if self.closed and not self._jobs:
                        raise ClosedError
                    self._driver = me
            with unforked(), self.step_lock if self._driver == me else nullcontext():
                yield self._driver == me
        finally:
            if self._driver == me:
                with self._changed:
                    self._driver = None
                    self._changed.notify_all()

    def _refuse_callbacks(self) -> None:
        if self._driver == threading.get_ident():
            raise GemletError("A model cannot be used from inside one of its own callbacks.")

    def _step(self) -> None:
        upkeep = None if self.closed else self.config.upkeep
        if upkeep and not any(job.stats.first_token_at for job in self._jobs):
            upkeep.before_replies()
        try:
            # A caller who cancels waits for that, and should not have to wait for a step as well.
            if cancelled := [job for job in self._jobs if job.cancelled]:
                for job in cancelled:
                    job.finish("cancelled")
            elif plan := self._plan():
                self._carry_out(plan)
                self._run_ahead(list(plan))
        finally:
            with self._changed:
                self._jobs = [job for job in self._jobs if not job.finish_reason]
        if upkeep and not self._jobs:
            upkeep.after_replies()

    def _plan(self) -> dict[Job, Slice]:
        """A row for each reply, then prompts in the order of their arrival, but for the short ones' turns."""
        running = self._admitted()
        most_drafts = _most_drafts(len(running))
        plan: dict[Job, Slice] = {}
        replies = [job for job in running if job.replying]
        if replies and most_drafts > 0 and self.config.drafting:
            self._drafts.budget.begin_step(len(replies), sum(job.sequence.length for job in replies))
        rows = len(replies) + max(1, self.step_rows // 4) if replies and self.config.paced else self.step_rows
        for job in replies + self._reading_order([job for job in running if not job.replying]):
            if rows <= 0 and not job.replying:
                break
            with _failing(job):
                if part := job.plan(self._runner, rows, most_drafts):
                    plan[job] = part
                    rows -= part.end - part.sequence.computed
        return plan

    def _admitted(self) -> list[Job]:
        jobs = self._jobs[:MOST_RUNNING]
        running = admit(jobs, self.page_budget, self.step_rows)
        for job in jobs:
            if job in running:
                job.admitted = True
            elif job.admitted:
                with _failing(job):
                    job.preempt()
        return running

    def _reading_order(self, jobs: list[Job]) -> list[Job]:
        """Prompts under half as long as the oldest go first in every other step, so that neither kind is starved.

        Those of like length keep their order, since a later one may then find the earlier one's prefix in the store.
        """
        self._short_first = not self._short_first
        lengths = {job: job.stats.submitted_tokens for job in jobs}
        return sorted(jobs, key=lambda job: self._short_first and 2 * lengths[job] >= lengths[jobs[0]])

    def _run_ahead(self, jobs: list[Job]) -> None:
        if self.backend.run_ahead and jobs == self._jobs:
            most_drafts = _most_drafts(len(jobs))
            tokens = [token for job in jobs if job.reply and (token := job.reply.next_token(most_drafts)) is not None]
            if len(tokens) == len(jobs):
                self.backend.run_ahead(tokens)

    def _compute(self, plan: dict[Job, Slice]) -> list[Candidates]:
        choices = [choice for job, part in plan.items() if job.reply and part.wanted for choice in job.reply.choices]
        batch = self._runner.batch(list(plan.values()))
        found = self.backend.step(batch, choices)
        self._drafts.budget.end_step(len(batch.tokens))
        return found

    def _carry_out(self, plan: dict[Job, Slice]) -> None:
        try:
            found = self._compute(plan)
        except Exception as error:
            for job in plan:
                job.finish("cancelled", error)
            return
        # Up to here an interruption costs only the step, which the next turn repeats.
        first = 0
        for job, part in plan.items():
            rows, first = slice(first, first + part.wanted), first + part.wanted
            try:
                reason = job.advance(part, found[rows])
            except BaseException as error:
                job.finish("cancelled", error, consistent=not job.replying)
                if not isinstance(error, Exception):
                    raise
            else:
                if reason:
                    job.finish(reason)


def _most_drafts(replies: int) -> int:
    """Drafts use arithmetic that a step would leave idle while it waits for memory. A batch leaves none."""
    return (MOST_DRAFTED + 1) // replies - 1


_ENGINES: WeakSet[Engine] = WeakSet()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine.after_fork()


on_fork(after_in_child=_after_fork)


@contextmanager
def _failing(job: Job) -> Iterator[None]:
    """One request's error, such as from its image or its callback, is no concern of the others."""
    try:
        yield
    except Exception as error:
        job.finish("cancelled", error)
