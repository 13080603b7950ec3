"""A run from its material to its result: set-up, the loop with its checkpoints, and writing what was learned."""

import json
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from gemlet.adapters import write_adapter
from gemlet.backends.torch.backend import DTYPES, default_dtype
from gemlet.backends.torch.placement import lacks_memory
from gemlet.conversion import write_model
from gemlet.errors import GemletError, NumericalError
from gemlet.system import usable_cores
from gemlet.tuning import folder
from gemlet.tuning.budget import plan_budget
from gemlet.tuning.launch import Launch
from gemlet.tuning.network import Network
from gemlet.tuning.process_group import ProcessGroup, join
from gemlet.tuning.settings import Job, Machine, Recipe
from gemlet.tuning.state import History, identity, read_history, restore_state, save_state
from gemlet.tuning.teacher import teacher_targets
from gemlet.tuning.trainer import Lessons, Trainer
from gemlet.tuning.training_set import TrainingSet
from gemlet.tuning.weights import TrainingWeights

SAVE_SECONDS = 300
_VALIDATIONS = 4  # after the one before training

Say = Callable[[str], None]
OnProgress = Callable[[str, int, int, str], None]  # the stage, how much is done, of how much, and that in words


def train(
    job: Job, recipe: Recipe, machine: Machine, material: TrainingSet, launch: Launch, say: Say, on_progress: OnProgress
) -> dict[str, Any]:
    """Returns the report, which the leading process also writes beside the result."""
    machine = replace(machine, threads=machine.threads or max(1, usable_cores() // launch.local_size))
    torch.set_num_threads(machine.threads or 1)
    with join(launch, machine.device) as team:
        try:
            run = _Run(job, recipe, machine, material, team, say, on_progress)
            run.loop()
        except RuntimeError as error:
            if not lacks_memory(error):
                raise
            options = "--checkpointing on" + ", --base-weights packed" * (not recipe.full)
            raise GemletError(
                f"Training ran out of memory on {team.device}; use {options} or a lower --max-length."
            ) from None
    return run.finish()


class _Run:
    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        machine: Machine,
        material: TrainingSet,
        team: ProcessGroup,
        say: Say,
        progress: OnProgress,
    ) -> None:
        self._job, self._recipe, self._material, self._team, self._say = job, recipe, material, team, say
        self._progress, self._started, self._path = progress, time.monotonic(), job.out / folder.STATE
        self._identity, self._history = identity(job, recipe, material), History()
        # The teacher is known only by its name, which may be a different path on each machine.
        if not team.agrees_on(zlib.crc32(json.dumps(self._identity | {"teacher": bool(job.teacher)}).encode())):
            raise GemletError("The processes were given different models, data or options.")
        # With no checkpoint yet it starts afresh, so that a scheduler can give the same command every time.
        if job.resume and self._path.exists():
            self._history = read_history(self._path, self._identity)
        if not team.agrees_on(len(self._history.losses)):
            raise GemletError(f"Not every process sees the same {self._path}; copy it to each machine.")
        if team.launch.leads:
            folder.clear_leftovers(job.out)

        checkpoint, device = material.checkpoint, team.device
        type_name = machine.dtype or default_dtype(str(device))
        dtype = DTYPES[type_name]
        longest = max(len(example.tokens) for example in (*material.examples, *material.validation))
        budget = plan_budget(
            checkpoint, recipe, machine, device, dtype, longest=longest, sharers=team.launch.local_size
        )
        # Before the student loads, so that the two are never in memory together.
        self._teacher = self._consult(job.teacher, machine) if job.teacher else None
        self._weights = TrainingWeights(
            checkpoint, recipe, device, dtype, packed=budget.packed, spellings=material.spellings
        )
        network = Network(checkpoint.spec, self._weights, budget.kept_rows)
        self._trainer = Trainer(network, recipe, team, budget.pass_tokens)
        how = [f"{device} in {type_name}"] + [f"{team.launch.size} processes"] * (team.launch.size > 1)
        fullest = max(sum(len(material.examples[index].tokens) for index in step) for step in material.steps)
        twice = budget.kept_rows < max(longest, min(fullest // team.launch.size, budget.pass_tokens))
        how += ["packed base weights"] * budget.packed + ["activation checkpointing"] * twice
        say(f"Training {len(self._weights.gradients):,} weights on {', '.join(how)}.")
        if job.resume:
            self._resume()

    def loop(self) -> None:
        material, history, steps = self._material, self._history, len(self._material.steps)
        validate_every = self._job.validate_every or -(-steps // _VALIDATIONS)
        saved_at, between_steps = time.monotonic(), True
        try:
            for step in range(len(history.losses), steps):
                if step % validate_every == 0:
                    self._validate()
                loss = self._trainer.find_gradients(material.examples, material.steps[step], self._teacher)
                between_steps = False
                self._trainer.update(self._recipe.rate_at(step, steps))
                history.losses.append(loss)
                between_steps = True
                self._progress("train", step + 1, steps, f"step {step + 1:,} of {steps:,}, loss {loss:.3f}")
                every = self._job.save_every
                if (step + 1) % every == 0 if every else time.monotonic() - saved_at > SAVE_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
            self._validate()
        except (KeyboardInterrupt, GemletError, RuntimeError) as error:
            # After any other failure the device, or the weights, cannot be trusted.
            sound = lacks_memory(error) if isinstance(error, RuntimeError) else not isinstance(error, NumericalError)
            if sound and between_steps and history.losses:
                self._say(f"Saving step {len(history.losses)} for --resume; Ctrl-C now skips this.")
                self._save()
            raise

    def finish(self) -> dict[str, Any]:
        job, material, history = self._job, self._material, self._history
        report = {
            "version": 1,
            "model": job.model,
            "teacher": job.teacher,
            "data": list(map(str, job.data)),
            "recipe": asdict(self._recipe),
            "examples": len(material.examples),
            "validation_examples": len(material.validation),
            "trained_weights": len(self._weights.gradients),
            "seconds": round(time.monotonic() - self._started, 1),
            **asdict(history),
        }
        if not self._team.launch.leads:
            return report
        try:
            folder.write_plot(job.out, history.losses, history.validation)
            with folder.publishing(job.out, report) as path:
                weights = self._weights
                if self._recipe.full:
                    write_model(
                        material.checkpoint,
                        path,
                        "f32",
                        adapter=material.words,
                        weights=weights.whole(),
                        threads=torch.get_num_threads(),
                        on_progress=lambda stage, done, total: self._progress(stage, done, total, ""),
                    )
                else:
                    adapter = replace(material.words, matrices=weights.low_ranks(), rows=weights.term_rows())
                    write_adapter(adapter, path, material.checkpoint, job.model)
        except (KeyboardInterrupt, GemletError, OSError, MemoryError):
            self._save()
            raise
        return report

    def _consult(self, teacher: str, machine: Machine) -> Lessons:
        """The first process runs the teacher, and the others then find its targets on the disk."""
        material, leads = self._material, self._team.launch.leads
        if not leads:
            self._team.wait()
        lessons = teacher_targets(
            material.examples,
            material.tokenizer,
            material.checkpoint.spec.vocab_size,
            teacher,
            self._job.out / folder.TEACHER,
            seed=self._recipe.seed,
            threads=machine.threads,
            device=machine.device,
            on_progress=lambda done, total: self._progress("teacher", done, total, f"{done:,} of {total:,} tokens"),
        )
        # PyTorch keeps what the teacher freed, and that may be on the other processes' GPUs.
        torch.cuda.empty_cache()
        if leads:
            self._team.wait()
        return lessons

    def _resume(self) -> None:
        if done := len(self._history.losses):
            restore_state(self._path, self._trainer.state())
        self._trainer.go_on_from(done)
        self._say(f"Resuming after step {done}." if done else "There is no checkpoint yet, so this run starts afresh.")

    def _validate(self) -> None:
        done, results = len(self._history.losses), self._history.validation
        if self._material.validation and not (results and results[-1][0] == done):
            results.append((done, self._trainer.validate(self._material.validation)))
            self._say(f"Validation loss {f'after step {done}' if done else 'before training'}: {results[-1][1]:.4f}")

    def _save(self) -> None:
        if self._team.launch.leads:
            save_state(self._path, self._identity, self._history, self._trainer.state())
            folder.write_plot(self._job.out, self._history.losses, self._history.validation)
