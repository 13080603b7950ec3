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

from gemlet.backends.base import Backend, Floats, Ints
from gemlet.backends.devices import choose_device, open_backend
from gemlet.chat.family_template import is_base
from gemlet.datasets import Example
from gemlet.datasets.encoder import text_end
from gemlet.engine.batch import Stepper
from gemlet.engine.cache.pages import Pages
from gemlet.engine.sampler import check_finite
from gemlet.engine.sequence import Sequence, lay_out
from gemlet.errors import ContextError, GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.formats.files import quoted
from gemlet.formats.fingerprint import fingerprint
from gemlet.hub import resolver
from gemlet.planning import check_fits
from gemlet.planning.sizes import format_size
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tuning.choices import draw
from gemlet.tuning.target_files import RECORD, VERSION, Span, Targets, is_sound, write_shard

SHARD_TOKENS = 4096  # read for one file, and so about the most that an interruption costs

_HEAD_ROWS = 32  # whose logits exist at once
_MOST_PADDING = 128  # rows by which two models' tables of one vocabulary may differ
_AWAITS_RESULTS = ("<|tool_response>", "<start_function_response>")  # stop tokens that do not end a turn


class _Lesson(NamedTuple):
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
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Targets:
    """`tokenizer` and `vocab_size` are the student's. Only what `folder` lacks is computed, and counted in tokens."""
    checkpoint = open_checkpoint(resolver.resolve(teacher, progress=True))
    shared = min(vocab_size, checkpoint.spec.vocab_size)
    lessons = [_lesson(example, tokenizer) for example in examples]
    run_key = f"{VERSION} {fingerprint(checkpoint)} {shared} {seed} ".encode()
    spans: dict[bytes, Span] = {}
    missing: dict[Path, list[_Lesson]] = {}
    try:
        for shard in _shards(lessons):
            name = hashlib.sha256(run_key + b"".join(lesson.key for lesson in shard)).hexdigest()[:32]
            path, first = folder / f"{name}.targets", 0
            for lesson in shard:
                spans[lesson.key] = Span(path, first, len(lesson.positions))
                first += len(lesson.positions)
            if not is_sound(path, first, shared):
                missing[path] = shard
        if missing:
            _check_vocabulary(teacher, checkpoint, tokenizer, vocab_size, lessons)
            check_room = partial(_check_room, teacher, checkpoint, folder, missing.values())
            check_room(choose_device(device))
            load = partial(open_backend, device=device, threads=threads, on_fallback=partial(check_room, "cpu"))
            _teach(load(checkpoint.spec, checkpoint.tensors), missing, shared, seed, on_progress)
            gc.collect()  # the student needs the teacher's memory now
    except OSError as error:
        raise GemletError(f"The teacher's targets cannot be kept in {folder}: {error.strerror}.") from None
    return Targets([spans[lesson.key] for lesson in lessons])


def _lesson(example: Example, tokenizer: Tokenizer | None) -> _Lesson:
    tokens, positions = example.tokens, np.flatnonzero(example.weights).astype(np.int32)
    endings: list[int] = []
    if tokenizer:
        # A chat teacher ends with a token that a base student cannot write, and a base teacher with the wrong one.
        ends = sorted(tokenizer.stop_ids - set(map(tokenizer.control_id, _AWAITS_RESULTS)))
        wanted = example.targets[positions]
        endings = [text_end(tokenizer)] if ends and is_base(tokenizer) else wanted[np.isin(wanted, ends)][:1].tolist()
        endings += [token for token in ends if endings and token != endings[0]]
    numbers = np.concatenate([[len(tokens), len(positions)], tokens, positions, endings]).astype("<i4")
    return _Lesson(hashlib.sha256(numbers.tobytes()).digest(), tokens, positions, endings)


def _shards(lessons: Iterable[_Lesson]) -> Iterator[list[_Lesson]]:
    """The same whatever the examples' order, and with each only once."""
    shard: list[_Lesson] = []
    size = 0
    for _, lesson in sorted({lesson.key: lesson for lesson in lessons}.items()):
        shard.append(lesson)
        size += len(lesson.tokens)
        if size >= SHARD_TOKENS:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _check_vocabulary(
    name: str, teacher: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int, lessons: abc.Sequence[_Lesson]
) -> None:
    refusal, size = f"The teacher {name} does not have the student's vocabulary", teacher.spec.vocab_size
    if abs(size - vocab_size) > _MOST_PADDING or any(lesson.tokens.max() >= size for lesson in lessons):
        raise GemletError(f"{refusal}: it has {size:,} tokens and the student {vocab_size:,}.")
    if tokenizer is None or (own := load_tokenizer(teacher)) is None:
        return
    pairs = islice(zip(own.pieces(), tokenizer.pieces(), strict=False), min(size, vocab_size))
    for token, (theirs, ours) in enumerate(pairs):
        # Control tokens have no text, and formats disagree on which tokens are control tokens.
        if (theirs != ours or not ours) and own.name(token) != tokenizer.name(token):
            names = f"{quoted(own.name(token))} to it and {quoted(tokenizer.name(token))} to the student"
            raise GemletError(f"{refusal}: the id {token} is {names}.")


def _check_room(name: str, teacher: Checkpoint, folder: Path, shards: Iterable[list[_Lesson]], device: str) -> None:
    lessons = [lesson for shard in shards for lesson in shard]
    context = min(teacher.spec.context, check_fits(teacher, kv_type="f16", device=device).longest_context)
    if (longest := max(len(lesson.tokens) for lesson in lessons)) > context:
        cause = "has a context of" if context == teacher.spec.context else "fits in memory only with a context of"
        raise ContextError(
            f"The teacher {name} {cause} {context:,} tokens, but an example has {longest:,}; lower --max-length."
        )
    folder.mkdir(parents=True, exist_ok=True)
    needed = RECORD.itemsize * sum(len(lesson.positions) for lesson in lessons)
    if needed > (free := shutil.disk_usage(folder).free):
        raise GemletError(
            f"The teacher's targets need {format_size(needed)}, but {folder} has {format_size(free)} free."
        )


def _teach(
    backend: Backend, shards: dict[Path, list[_Lesson]], shared: int, seed: int, on_progress: Callable[[int, int], None]
) -> None:
    done, total = 0, sum(len(lesson.tokens) for shard in shards.values() for lesson in shard)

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
    backend: Backend, lessons: abc.Sequence[_Lesson], seed: int, advance: Callable[[int], None]
) -> Iterator[_Position]:
    stepper, pages = Stepper(backend), Pages(backend)
    for lesson in lessons:
        random = np.random.default_rng([seed, int.from_bytes(lesson.key)])
        sequence, wanted, done = Sequence(pages), set(lesson.positions.tolist()), 0
        sequence.replace(*lay_out(lesson.tokens.tolist()))
        for hidden in stepper.read(sequence, min(wanted), backend.step_rows):
            for position, row in enumerate(hidden, sequence.done - len(hidden)):
                if position in wanted:
                    yield _Position(row.copy(), lesson.endings, random)
            advance(sequence.done - done)
            done = sequence.done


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
