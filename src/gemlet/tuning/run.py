"""A training run: its set-up, the loop with its checkpoints, and writing the result."""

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
from gemlet.tuning.network import Network
from gemlet.tuning.settings import Job, Launch, Machine, Recipe
from gemlet.tuning.soft_targets import StoredTargets
from gemlet.tuning.state import History, identity, read_history, restore_state, save_state
from gemlet.tuning.teacher import teacher_targets
from gemlet.tuning.trainer import ProcessGroup, Trainer, process_group
from gemlet.tuning.training_set import TrainingSet
from gemlet.tuning.weights import TrainingWeights

SAVE_SECONDS = 300
_VALIDATIONS = 4  # after the one before training

Log = Callable[[str], None]
OnProgress = Callable[[str, int, int, str], None]  # the stage, how much is done, of how much, and that in words


def train(
    job: Job, recipe: Recipe, machine: Machine, dataset: TrainingSet, launch: Launch, log: Log, on_progress: OnProgress
) -> dict[str, Any]:
    """Returns the report, which the main process also writes beside the result."""
    machine = replace(machine, threads=machine.threads or max(1, usable_cores() // launch.local_size))
    torch.set_num_threads(machine.threads or 1)
    with process_group(launch, machine.device) as group:
        try:
            run = _Run(job, recipe, machine, dataset, group, log, on_progress)
            run.loop()
        except RuntimeError as error:
            if not lacks_memory(error):
                raise
            options = "--checkpointing on" if recipe.full else "--checkpointing on, --base-weights packed"
            raise GemletError(
                f"Training ran out of memory on {group.device}; use {options} or a lower --max-length."
            ) from None
    return run.finish()


class _Run:
    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        machine: Machine,
        dataset: TrainingSet,
        group: ProcessGroup,
        log: Log,
        progress: OnProgress,
    ) -> None:
        self._job, self._recipe, self._dataset, self._group, self._log = job, recipe, dataset, group, log
        self._progress, self._started, self._path = progress, time.monotonic(), job.out / folder.STATE
        self._identity, self._history = identity(job, recipe, dataset), History()
        # The teacher is known only by its name, which may be a different path on each machine.
        if not group.agrees_on(zlib.crc32(json.dumps(self._identity | {"teacher": bool(job.teacher)}).encode())):
            raise GemletError("The processes were given different models, data or options.")
        # With no checkpoint yet it starts afresh, so that a scheduler can give the same command every time.
        if job.resume and self._path.exists():
            self._history = read_history(self._path, self._identity)
        if not group.agrees_on(len(self._history.losses)):
            raise GemletError(f"Not every process sees the same {self._path}; copy it to each machine.")
        if group.launch.is_main:
            folder.clear_leftovers(job.out)

        checkpoint, device = dataset.checkpoint, group.device
        type_name = machine.dtype or default_dtype(str(device))
        dtype = DTYPES[type_name]
        longest = max(len(example.tokens) for example in (*dataset.examples, *dataset.validation))
        budget = plan_budget(
            checkpoint, recipe, machine, device, dtype, longest=longest, local_processes=group.launch.local_size
        )
        # Before the student loads, so that the two are never in memory together.
        self._teacher = self._run_teacher(job.teacher, machine) if job.teacher else None
        self._weights = TrainingWeights(
            checkpoint, recipe, device, dtype, packed=budget.packed, spellings=dataset.spellings
        )
        network = Network(checkpoint.spec, self._weights, budget.kept_rows)
        self._trainer = Trainer(network, recipe, group, budget.pass_tokens)
        how = [f"{device} in {type_name}"]
        if group.launch.size > 1:
            how.append(f"{group.launch.size} processes")
        if budget.packed:
            how.append("packed base weights")
        fullest = max(sum(len(dataset.examples[index].tokens) for index in step) for step in dataset.steps)
        if budget.kept_rows < max(longest, min(fullest // group.launch.size, budget.pass_tokens)):
            how.append("activation checkpointing")
        log(f"Training {len(self._weights.gradients):,} weights on {', '.join(how)}.")
        if job.resume:
            self._resume()

    def loop(self) -> None:
        dataset, history, steps = self._dataset, self._history, len(self._dataset.steps)
        validate_every = self._job.validate_every or -(-steps // _VALIDATIONS)
        saved_at, between_steps = time.monotonic(), True
        try:
            for step in range(len(history.losses), steps):
                if step % validate_every == 0:
                    self._validate()
                loss = self._trainer.compute_gradients(dataset.examples, dataset.steps[step], self._teacher)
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
            can_save = lacks_memory(error) if isinstance(error, RuntimeError) else not isinstance(error, NumericalError)
            if can_save and between_steps and history.losses:
                self._log(f"Saving step {len(history.losses)} for --resume; Ctrl-C now skips this.")
                self._save()
            raise

    def finish(self) -> dict[str, Any]:
        job, dataset, history = self._job, self._dataset, self._history
        report = {
            "version": 1,
            "model": job.model,
            "teacher": job.teacher,
            "data": list(map(str, job.data)),
            "recipe": asdict(self._recipe),
            "examples": len(dataset.examples),
            "validation_examples": len(dataset.validation),
            "trained_weights": len(self._weights.gradients),
            "seconds": round(time.monotonic() - self._started, 1),
            **asdict(history),
        }
        if not self._group.launch.is_main:
            return report
        try:
            folder.write_plot(job.out, history.losses, history.validation)
            with folder.publish(job.out, report) as path:
                weights = self._weights
                if self._recipe.full:
                    write_model(
                        dataset.checkpoint,
                        path,
                        "f32",
                        adapter=dataset.vocabulary,
                        weights=weights.whole(),
                        threads=torch.get_num_threads(),
                        on_progress=lambda stage, done, total: self._progress(stage, done, total, ""),
                    )
                else:
                    adapter = replace(dataset.vocabulary, matrices=weights.low_ranks(), rows=weights.term_rows())
                    write_adapter(adapter, path, dataset.checkpoint, job.model)
        except (KeyboardInterrupt, GemletError, OSError, MemoryError):
            self._save()
            raise
        return report

    def _run_teacher(self, teacher: str, machine: Machine) -> StoredTargets:
        """The first process runs the teacher, and the others then find its targets on the disk."""
        dataset, is_main = self._dataset, self._group.launch.is_main
        if not is_main:
            self._group.wait()
        targets = teacher_targets(
            dataset.examples,
            dataset.tokenizer,
            dataset.checkpoint.spec.vocab_size,
            teacher,
            self._job.out / folder.TEACHER,
            seed=self._recipe.seed,
            threads=machine.threads,
            device=machine.device,
            on_progress=lambda done, total: self._progress("teacher", done, total, f"{done:,} of {total:,} tokens"),
        )
        # PyTorch keeps what the teacher freed, and that may be on the other processes' GPUs.
        torch.cuda.empty_cache()
        if is_main:
            self._group.wait()
        return targets

    def _resume(self) -> None:
        if done := len(self._history.losses):
            restore_state(self._path, self._trainer.state())
        self._trainer.set_step(done)
        self._log(f"Resuming after step {done}." if done else "There is no checkpoint yet, so this run starts afresh.")

    def _validate(self) -> None:
        done, results = len(self._history.losses), self._history.validation
        if self._dataset.validation and not (results and results[-1][0] == done):
            results.append((done, self._trainer.validate(self._dataset.validation)))
            self._log(f"Validation loss {f'after step {done}' if done else 'before training'}: {results[-1][1]:.4f}")

    def _save(self) -> None:
        if self._group.launch.is_main:
            save_state(self._path, self._identity, self._history, self._trainer.state())
            folder.write_plot(self._job.out, self._history.losses, self._history.validation)
