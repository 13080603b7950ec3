"""From a job's files to all that the loop needs of them. Nothing here needs PyTorch."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemlet.datasets import Example, Row, encode_rows, read_rows, tuning_template
from gemlet.datasets.records import read_text
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.hub import resolver
from gemlet.model.adapter import Adapter
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tokenizer.terms import place_terms
from gemlet.tuning.order import hold_out, plan_steps
from gemlet.tuning.settings import Job, Recipe

DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class TrainingSet:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    words: Adapter  # only its terms and template
    spellings: Mapping[int, Sequence[int]]  # each new term's tokens before it was one
    examples: Sequence[Example]
    validation: Sequence[Example]
    steps: Sequence[Sequence[int]]  # indices into `examples`

    def digest(self) -> str:
        """Of what is trained on and validated with, and in which order."""
        digest = hashlib.sha256(repr((self.steps, sorted(self.words.terms.items()))).encode())
        for example in (*self.examples, *self.validation):
            for array in (example.tokens, example.targets, example.weights):
                digest.update(array.tobytes())
        return digest.hexdigest()


def gather(job: Job, recipe: Recipe, *, progress: bool) -> TrainingSet:
    """Every file is read and checked before the model is so much as downloaded."""
    files = [read_rows(path, job.columns) for path in job.data]
    given = read_rows(job.validation, job.columns) if job.validation else None
    terms = _read_terms(job.terms) if job.terms else []

    checkpoint = open_checkpoint(resolver.resolve(job.model, progress=progress))
    spec = checkpoint.spec
    if (tokenizer := load_tokenizer(checkpoint)) is None:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer, so it cannot be trained on text.")
    if recipe.max_length and recipe.max_length > spec.context:
        raise GemletError(f"--max-length {recipe.max_length} is more than this model's context of {spec.context}.")
    converses = any(row.messages for rows in files for row in rows)
    words = Adapter({}, terms=place_terms(checkpoint, terms))
    if words.terms and not spec.tied_head and not recipe.full:
        raise GemletError("This model's head is apart from its embedding, so new terms need --full.")
    spellings = {token: tokenizer.encode(term) for token, term in words.terms.items()}
    words = replace(words, template=tuning_template(tokenizer, spec.family) if converses else None)
    if words.terms:
        tokenizer = load_tokenizer(checkpoint, words) or tokenizer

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
    return TrainingSet(checkpoint, tokenizer, words, spellings, examples, validation, steps)


def _read_terms(path: Path) -> list[str]:
    if not (terms := [line for line in read_text(path).split("\n") if line.strip()]):
        raise GemletError(f"{path} has no terms; give one on each line.")
    return terms
