"""A job's examples, and the order in which they are trained on. Nothing here needs PyTorch."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from gemlet import hub
from gemlet.datasets import Example, Row, encode_rows, tuning_template
from gemlet.datasets.records import read_text
from gemlet.documents.review.examples import read_examples
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.model.adapter import Adapter
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tokenizer.terms import place_terms
from gemlet.tuning.settings import Job, Recipe

DEFAULT_LENGTH = 4096

MOST_HELD_OUT = 200


@dataclass(frozen=True)
class TrainingSet:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    vocabulary: Adapter  # an adapter that holds only the new terms and the template
    spellings: Mapping[int, Sequence[int]]  # each new term's tokens before it was one
    examples: Sequence[Example]
    validation: Sequence[Example]
    steps: Sequence[Sequence[int]]  # indices into `examples`

    def digest(self) -> str:
        """A hash of the training and validation examples and of their order."""
        digest = hashlib.sha256(repr((self.steps, sorted(self.vocabulary.terms.items()))).encode())
        for example in (*self.examples, *self.validation):
            for array in (example.tokens, example.targets, example.weights):
                digest.update(array.tobytes())
        return digest.hexdigest()


def load_training_set(job: Job, recipe: Recipe, *, progress: bool) -> TrainingSet:
    """Every file is read and checked before the model is downloaded."""
    files = [read_examples(path, job.columns) for path in job.data]
    given = read_examples(job.validation, job.columns) if job.validation else None
    terms = _read_terms(job.terms) if job.terms else []

    checkpoint = open_checkpoint(hub.resolve(job.model, progress=progress))
    spec = checkpoint.spec
    if (tokenizer := load_tokenizer(checkpoint)) is None:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer, so it cannot be trained on text.")
    if recipe.max_length and recipe.max_length > spec.context:
        raise GemletError(f"--max-length {recipe.max_length} is more than this model's context of {spec.context}.")
    has_chats = any(row.messages for rows in files for row in rows)
    vocabulary = Adapter({}, terms=place_terms(checkpoint, terms))
    if vocabulary.terms and not spec.tied_head and not recipe.full:
        raise GemletError("This model's head is apart from its embedding, so new terms need --full.")
    spellings = {token: tokenizer.encode(term) for token, term in vocabulary.terms.items()}
    vocabulary = replace(vocabulary, template=tuning_template(tokenizer, spec.family) if has_chats else None)
    if vocabulary.terms:
        tokenizer = load_tokenizer(checkpoint, vocabulary) or tokenizer

    def encode(rows: Sequence[Row]) -> list[Example]:
        length = recipe.max_length or min(DEFAULT_LENGTH, spec.context)
        return encode_rows(
            rows,
            tokenizer,
            spec.family,
            max_length=length,
            long_rows=recipe.long_rows,
            digit_weight=recipe.digit_weight,
        )

    examples: list[Example] = []
    validation, by_file = encode(given) if given else [], []
    for rows in files:
        encoded = encode(rows)
        held = set() if given else hold_out(encoded, recipe)
        validation += [encoded[index] for index in sorted(held)]
        by_file.append(range(len(examples), len(examples) + len(encoded) - len(held)))
        examples += [example for index, example in enumerate(encoded) if index not in held]
    steps = plan_steps(by_file, {index: len(example.tokens) for index, example in enumerate(examples)}, recipe)
    return TrainingSet(checkpoint, tokenizer, vocabulary, spellings, examples, validation, steps)


def _read_terms(path: Path) -> list[str]:
    if not (terms := [line for line in read_text(path).split("\n") if line.strip()]):
        raise GemletError(f"{path} has no terms; give one on each line.")
    return terms


def hold_out(examples: Sequence[Example], recipe: Recipe) -> set[int]:
    """The examples of a file that are kept for validation. A conversation is never on both sides."""
    owners = list(accumulate(int(not example.continues) for example in examples))
    count = min(int(owners[-1] * recipe.holdout), MOST_HELD_OUT)
    held = set(_shuffled(range(1, owners[-1] + 1), recipe.seed)[:count])
    return {index for index, owner in enumerate(owners) if owner in held}


def plan_steps(files: Sequence[Sequence[int]], lengths: Mapping[int, int], recipe: Recipe) -> list[list[int]]:
    """The examples of each step. They follow from the recipe alone, so a resumed run needs only a step number.

    `files` hold the keys of `lengths`. With `stages`, each file has all its epochs before the next begins.
    """
    steps = []
    for stage, examples in enumerate(files if recipe.stages else [[index for file in files for index in file]]):
        for epoch in range(recipe.epochs):
            order = _shuffled(examples, recipe.seed, stage, epoch)
            batches = list(
                fill_batches(order, lengths, recipe.pack) if recipe.pack else _every(order, recipe.batch_size)
            )
            for first in range(0, len(batches), recipe.accumulate):
                steps.append([index for batch in batches[first : first + recipe.accumulate] for index in batch])
    return steps


def fill_batches(examples: Sequence[int], lengths: Mapping[int, int], tokens: int) -> Iterator[list[int]]:
    """Consecutive whole examples of up to `tokens` tokens in all. A longer example is alone."""
    run: list[int] = []
    held = 0
    for index in examples:
        if run and held + lengths[index] > tokens:
            yield run
            run, held = [], 0
        run.append(index)
        held += lengths[index]
    if run:
        yield run


def shard_for_process(examples: Sequence[int], lengths: Mapping[int, int], process: int, processes: int) -> list[int]:
    """One process's part of a step. Examples go, longest first, to the least loaded process."""
    loads, own = [0] * processes, set()
    for index in sorted(examples, key=lambda index: -lengths[index]):
        least = loads.index(min(loads))
        loads[least] += lengths[index]
        if least == process:
            own.add(index)
    return [index for index in examples if index in own]


def _every(examples: list[int], count: int) -> Iterator[list[int]]:
    return (examples[first : first + count] for first in range(0, len(examples), count))


def _shuffled(examples: Sequence[int], *seed: int) -> list[int]:
    # Unlike numpy's newer generators, RandomState is promised to give the same numbers in every version.
    return [examples[index] for index in np.random.RandomState(seed).permutation(len(examples))]
