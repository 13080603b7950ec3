"""Runs a teacher over the examples once, and keeps a sample of its distribution at every position that is learnt."""

import gc
import hashlib
import shutil
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemlet import hub
from gemlet.backends.base import Backend, Floats, Ints
from gemlet.backends.devices import choose_device, open_backend
from gemlet.chat.family_template import is_base
from gemlet.datasets import Example
from gemlet.datasets.encoder import text_end
from gemlet.engine.cache.pages import Pages
from gemlet.engine.model_runner import ModelRunner
from gemlet.engine.sampler import check_finite
from gemlet.engine.sequence import Sequence, lay_out
from gemlet.errors import ContextError, GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.files import quoted
from gemlet.formats.fingerprint import fingerprint
from gemlet.planning import check_fits
from gemlet.planning.sizes import format_size
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tuning.soft_targets import RECORD, VERSION, Span, StoredTargets, draw, is_valid_shard, write_shard

OnProgress = Callable[[int, int], None]  # tokens done, and in all

SHARD_TOKENS = 4096  # input tokens in a shard, and so about the most work that an interruption loses

_HEAD_ROWS = 32  # positions whose logits are in memory at once
_MOST_PADDING = 128  # rows by which two models' tables of one vocabulary may differ
_AWAITS_RESULTS = ("<|tool_response>", "<start_function_response>")  # stop tokens that do not end a turn


class _TeacherInput(NamedTuple):
    """All that an example's targets depend on, given a teacher and a seed."""

    key: bytes  # a digest of the rest
    tokens: Ints
    positions: Ints
    endings: list[int]  # tokens that all mean "the end", the student's own first; empty if that is not known


def teacher_targets(
    examples: abc.Sequence[Example],
    tokenizer: Tokenizer | None,
    vocab_size: int,
    teacher: str,
    folder: Path,
    *,
    seed: int,
    threads: int | None,
    device: str,
    on_progress: OnProgress = lambda done, total: None,
) -> StoredTargets:
    """`tokenizer` and `vocab_size` are the student's. Only what `folder` lacks is computed, and counted in tokens."""
    checkpoint = open_checkpoint(hub.resolve(teacher, progress=True))
    shared = min(vocab_size, checkpoint.spec.vocab_size)
    inputs = [_teacher_input(example, tokenizer) for example in examples]
    run_key = f"{VERSION} {fingerprint(checkpoint)} {shared} {seed} ".encode()
    spans: dict[bytes, Span] = {}
    missing: dict[Path, list[_TeacherInput]] = {}
    try:
        for shard in _shards(inputs):
            name = hashlib.sha256(run_key + b"".join(item.key for item in shard)).hexdigest()[:32]
            path, first = folder / f"{name}.targets", 0
            for item in shard:
                spans[item.key] = Span(path, first, len(item.positions))
                first += len(item.positions)
            if not is_valid_shard(path, first, shared):
                missing[path] = shard
        if missing:
            _check_vocabulary(teacher, checkpoint, tokenizer, vocab_size, inputs)
            check_room = partial(_check_room, teacher, checkpoint, folder, missing.values())
            check_room(choose_device(device, any_gpu=True))
            on_fallback = partial(check_room, "cpu")
            load = partial(open_backend, device=device, threads=threads, on_fallback=on_fallback, any_gpu=True)
            _write_targets(load(checkpoint.spec, checkpoint.tensors), missing, shared, seed, on_progress)
            gc.collect()  # the student needs the teacher's memory now
    except OSError as error:
        raise GemletError(f"The teacher's targets cannot be kept in {folder}: {error.strerror}.") from None
    return StoredTargets([spans[item.key] for item in inputs])


def _teacher_input(example: Example, tokenizer: Tokenizer | None) -> _TeacherInput:
    tokens, positions = example.tokens, np.flatnonzero(example.weights).astype(np.int32)
    endings: list[int] = []
    if tokenizer:
        # A chat teacher ends with a token that a base student cannot write, and a base teacher with the wrong one.
        ends = sorted(tokenizer.stop_ids - set(map(tokenizer.control_id, _AWAITS_RESULTS)))
        wanted = example.targets[positions]
        endings = [text_end(tokenizer)] if ends and is_base(tokenizer) else wanted[np.isin(wanted, ends)][:1].tolist()
        endings += [token for token in ends if endings and token != endings[0]]
    numbers = np.concatenate([[len(tokens), len(positions)], tokens, positions, endings]).astype("<i4")
    return _TeacherInput(hashlib.sha256(numbers.tobytes()).digest(), tokens, positions, endings)


def _shards(inputs: Iterable[_TeacherInput]) -> Iterator[list[_TeacherInput]]:
    """Shards do not depend on the examples' order, and hold a repeated example only once."""
    shard: list[_TeacherInput] = []
    size = 0
    for _, item in sorted({item.key: item for item in inputs}.items()):
        shard.append(item)
        size += len(item.tokens)
        if size >= SHARD_TOKENS:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _check_vocabulary(
    name: str, teacher: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int, inputs: abc.Sequence[_TeacherInput]
) -> None:
    refusal, size = f"The teacher {name} does not have the student's vocabulary", teacher.spec.vocab_size
    if abs(size - vocab_size) > _MOST_PADDING or any(item.tokens.max() >= size for item in inputs):
        raise GemletError(f"{refusal}: it has {size:,} tokens and the student {vocab_size:,}.")
    if tokenizer is None or (own := load_tokenizer(teacher)) is None:
        return
    pairs = islice(zip(own.pieces(), tokenizer.pieces(), strict=False), min(size, vocab_size))
    for token, (theirs, ours) in enumerate(pairs):
        # Control tokens have no text, and formats disagree on which tokens are control tokens.
        if (theirs != ours or not ours) and own.name(token) != tokenizer.name(token):
            names = f"{quoted(own.name(token))} to it and {quoted(tokenizer.name(token))} to the student"
            raise GemletError(f"{refusal}: the id {token} is {names}.")


def _check_room(
    name: str, teacher: Checkpoint, folder: Path, shards: Iterable[list[_TeacherInput]], device: str
) -> None:
    inputs = [item for shard in shards for item in shard]
    context = min(teacher.spec.context, check_fits(teacher, kv_type="f16", device=device).longest_context)
    if (longest := max(len(item.tokens) for item in inputs)) > context:
        cause = "has a context of" if context == teacher.spec.context else "fits in memory only with a context of"
        raise ContextError(
            f"The teacher {name} {cause} {context:,} tokens, but an example has {longest:,}; lower --max-length."
        )
    folder.mkdir(parents=True, exist_ok=True)
    needed = RECORD.itemsize * sum(len(item.positions) for item in inputs)
    if needed > (free := shutil.disk_usage(folder).free):
        raise GemletError(
            f"The teacher's targets need {format_size(needed)}, but {folder} has {format_size(free)} free."
        )


def _write_targets(
    backend: Backend, shards: dict[Path, list[_TeacherInput]], shared: int, seed: int, on_progress: OnProgress
) -> None:
    done, total = 0, sum(len(item.tokens) for shard in shards.values() for item in shard)

    def advance(count: int) -> None:
        nonlocal done
        on_progress(done := done + count, total)

    advance(0)
    for path, shard in shards.items():
        write_shard(path, _records(backend, _hidden_rows(backend, shard, seed, advance), shared))


class _Position(NamedTuple):
    hidden: Floats
    endings: list[int]
    random: np.random.Generator  # one for all of an example's positions


def _hidden_rows(
    backend: Backend, inputs: abc.Sequence[_TeacherInput], seed: int, advance: Callable[[int], None]
) -> Iterator[_Position]:
    runner, pages = ModelRunner(backend), Pages(backend)
    for item in inputs:
        random = np.random.default_rng([seed, int.from_bytes(item.key)])
        sequence, wanted, done = Sequence(pages), set(item.positions.tolist()), 0
        sequence.replace(*lay_out(item.tokens.tolist()))
        for hidden in runner.read(sequence, min(wanted), backend.step_rows):
            for position, row in enumerate(hidden, sequence.computed - len(hidden)):
                if position in wanted:
                    yield _Position(row.copy(), item.endings, random)
            advance(sequence.computed - done)
            done = sequence.computed


def _records(backend: Backend, positions: Iterator[_Position], shared: int) -> Iterator[tuple[Ints, Floats]]:
    """Short examples share their passes over the head. Only the first `shared` tokens can be drawn."""
    while batch := list(islice(positions, _HEAD_ROWS)):
        logits = backend.logits(np.stack([position.hidden for position in batch]))
        check_finite(logits)
        for row, (_, endings, random) in zip(logits[:, :shared], batch, strict=True):
            if ends := [token for token in endings if token < shared]:
                together = np.logaddexp.reduce(row[ends])
                row[ends] = together - 1e4  # never drawn, yet finite
                row[ends[0]] = together
            yield draw(row, random)
