"""An engine over a tiny model, watched. Replies carry their log-probabilities, so equal replies mean equal bits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemlet.backends.devices import open_backend
from gemlet.engine import CacheConfig, DiskConfig, Engine, EngineConfig, Job, Prompt, Request, Sampling, Token
from gemlet.formats import open_checkpoint
from tests.tiny import IMAGE_START

PLENTY = 1 << 30
SCORED = Sampling(logprobs=3)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, IMAGE_START, count).tolist()


def reconfigure(engine, **settings):
    engine.config = replace(engine.config, **settings)


class Run(NamedTuple):
    job: Job
    tokens: list[Token]

    @property
    def ids(self):
        return [token.id for token in self.tokens]


class Rig:
    def __init__(self, path, *, memory=None, disk=None, weights="weights", threads=1, kv_type="f16", **settings):
        checkpoint = open_checkpoint(path)
        self.backend = open_backend(checkpoint.spec, checkpoint.tensors, device="cpu", threads=threads, kv_type=kv_type)
        self.stored_kv = self.backend.kv_type
        cache = None if memory is None else CacheConfig(memory, disk and DiskConfig(weights, "tiny", disk))
        self.engine = Engine(self.backend, EngineConfig(cache=cache, **settings))
        self.steps = []  # for each: its rows, then the rows that each layer's output was computed for
        forward, steps = self.backend.forward, self.steps

        def watched(batch):
            steps.append((len(batch.tokens), list(batch.survivors)))
            return forward(batch)

        self.backend.forward = watched

    def start(self, prompt, max_tokens=4, sampling=SCORED, **options):
        said = []
        request = Request(sampling, max_tokens, on_token=lambda token: bool(said.append(token)), **options)
        return Run(self.engine.submit(request, Prompt(prompt) if isinstance(prompt, list) else prompt), said)

    def finish(self, *runs):
        self.engine.run_until(lambda: all(run.job.finish_reason for run in runs))
        for run in runs:
            if run.job.error:
                raise run.job.error

    def run(self, prompt, *arguments, **options):
        run = self.start(prompt, *arguments, **options)
        self.finish(run)
        return run

    def take_steps(self, count):
        """Fewer if there is nothing left to compute."""
        goal = len(self.steps) + count
        self.engine.run_until(lambda: len(self.steps) >= goal or not any(job.runnable for job in self.engine._jobs))

    @property
    def rows(self):
        return sum(rows for rows, _ in self.steps)
