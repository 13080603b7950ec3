"""A teacher's targets: their distribution, their values against transformers, and their files."""

import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gemlet.backends import devices
from gemlet.datasets import Example
from gemlet.errors import ContextError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tuning import soft_targets, teacher
from gemlet.tuning.soft_targets import Span, StoredTargets, is_valid_shard, write_shard
from tests.tiny import VOCAB, build
from tests.tokenizer.vocabularies import from_gguf, letters, write_vocabulary

FIXTURE = Path(__file__).with_name("v1.targets")


def example(seed, length, learnt, last=7):
    tokens = np.random.default_rng(seed).integers(10, 256, length).astype(np.int32)
    weights = np.zeros(length, np.float32)
    weights[learnt] = 1
    return Example(tokens, np.append(tokens[1:], np.int32(last)), weights)


# Past the window, past a step, and with gaps.
EXAMPLES = [example(0, 5, [4]), example(1, 230, [*range(150, 200), 229]), example(2, 40, [0, 3, 38, 39])]


def consult(model, folder, examples=EXAMPLES, tokenizer=None, vocab_size=VOCAB, seed=0, device="cpu"):
    found = teacher.teacher_targets(
        examples, tokenizer, vocab_size, str(model), folder, seed=seed, threads=1, device=device
    )
    return [found[index] for index in range(len(examples))]


def same(first, second):
    return all(np.array_equal(a, b) for x, y in zip(first, second, strict=True) for a, b in zip(x, y, strict=True))


def renormalised(logits, ids):
    shares = np.exp(np.take_along_axis(logits.astype(np.float64), ids, 1))
    return shares / shares.sum(1, keepdims=True)


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.0])
@pytest.mark.parametrize("surveyed", [300, 16_384])
def test_tokens_are_drawn_as_numpy_draws_them_without_replacement(spread, surveyed, monkeypatch):
    monkeypatch.setattr(soft_targets, "_SURVEYED", surveyed)
    random, size, trials = np.random.default_rng(0), 1500, 600
    logits = (spread * random.standard_normal(size)).astype(np.float32)
    wanted = np.exp(logits.astype(np.float64))
    drawn = np.array([soft_targets.draw(logits, random)[0] for _ in range(trials)])
    assert all(len(set(ids)) == 256 for ids in drawn)
    expected = np.array([random.choice(size, 256, replace=False, p=wanted / wanted.sum()) for _ in range(trials)])
    # How often each token is among the 256, and then each fifteenth of the tokens by rank.
    ours, theirs = (np.bincount(ids.ravel(), minlength=size)[np.argsort(logits)] for ids in (drawn, expected))
    variance = (ours + theirs) * (1 - (ours + theirs) / (2 * trials)) + 1
    for groups in (size, 15):
        difference, group_variance = (x.reshape(groups, -1).sum(1) for x in (ours - theirs, variance))
        assert np.abs(difference / np.sqrt(group_variance)).max() < 4.5


def test_a_whole_vocabulary_with_one_certain_token():
    logits = np.zeros(262_144, np.float32)
    logits[12_345] = 200
    ids, probabilities = soft_targets.draw(logits, np.random.default_rng(0))
    assert (ids[0], probabilities[0], len(set(ids))) == (12_345, 1, 256)
    assert abs(ids[1:].mean() / len(logits) - 0.5) < 0.07


def test_a_small_vocabulary_is_padded():
    ids, probabilities = soft_targets.draw(np.log(np.array([1, 3], np.float32)), np.random.default_rng(0))
    assert ids[:2].tolist() == [0, 1]
    np.testing.assert_allclose(probabilities, [0.25, 0.75] + [0] * 254, rtol=1e-6)


@pytest.mark.parametrize(("layout", "device"), [("gemma3", "cpu"), ("gemma4-e", "cpu"), ("gemma3", "torch-cpu")])
def test_probabilities_equal_transformers(tiny, tmp_path, layout, device):
    found = consult(tiny.folder(layout), tmp_path, device=device)
    for each, (ids, probabilities) in zip(EXAMPLES, found, strict=True):
        assert (ids.dtype, probabilities.dtype, ids.shape) == ("i4", "f4", (each.weights.sum(), 256))
        logits = tiny.logits(layout, each.tokens)[each.weights > 0]
        np.testing.assert_allclose(probabilities, renormalised(logits, ids), rtol=1e-3)


def test_targets_depend_on_the_seed_but_not_on_order_or_company(tiny, tmp_path):
    model = tiny.folder("gemma3")
    together = consult(model, tmp_path / "a")
    assert same(consult(model, tmp_path / "b", [*EXAMPLES[::-1], EXAMPLES[0]]), [*together[::-1], together[0]])
    assert same(consult(model, tmp_path / "a", EXAMPLES[2:]), together[2:])
    assert not same(consult(model, tmp_path / "a", seed=1), together)
    assert not same(consult(tiny.folder("gemma2"), tmp_path / "a"), together)


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each back end that is opened."""
    opened, original = [], teacher.open_backend

    def opening(*arguments, **options):
        opened.append(weakref.ref(backend := original(*arguments, **options)))
        return backend

    monkeypatch.setattr(teacher, "open_backend", opening)
    return opened


def test_only_what_is_missing_is_computed(tiny, tmp_path, monkeypatch, loads):
    monkeypatch.setattr(teacher, "SHARD_TOKENS", 1)
    model, folder, written = tiny.folder("gemma3"), tmp_path / "run", []
    expected = consult(model, tmp_path / "whole")
    assert [backend() for backend in loads] == [None]  # freed

    def interrupted(path, records):
        def some():
            yield next(records)
            if len(written) == 2:
                raise KeyboardInterrupt
            yield from records

        written.append(path)
        write_shard(path, some())

    monkeypatch.setattr(teacher, "write_shard", interrupted)
    with pytest.raises(KeyboardInterrupt):
        consult(model, folder)
    assert list(folder.iterdir()) == written[:1]
    assert same(consult(model, folder), expected)
    assert (len(written), len(loads)) == (4, 3)
    assert same(consult(model, folder, EXAMPLES[::-1]), expected[::-1])
    assert len(loads) == 3

    damaged = bytearray(written[0].read_bytes())
    damaged[-1] ^= 1
    written[0].write_bytes(damaged)
    written[1].write_bytes(written[1].read_bytes()[:20])
    assert same(consult(model, folder), expected)
    assert written[4:] == written[:2]


@pytest.mark.parametrize("student", [VOCAB - 64, VOCAB + 64])
def test_padding_rows_may_differ(tiny, tmp_path, student):
    (ids, probabilities), *_ = consult(tiny.folder("gemma3"), tmp_path, vocab_size=student)
    assert ids.max() < min(student, VOCAB)
    logits = tiny.logits("gemma3", EXAMPLES[0].tokens)[-1:]
    np.testing.assert_allclose(probabilities, renormalised(logits, ids), rtol=1e-3)


@pytest.mark.parametrize(("template", "last", "own", "other"), [(None, 7, 1, 5), ("chat", 5, 5, 1), ("chat", 1, 1, 5)])
def test_the_teacher_s_ways_to_end_count_for_the_student_s(tiny, tmp_path, template, last, own, other):
    path = write_vocabulary(tmp_path / "v.gguf", **letters("<start_of_turn>", "<end_of_turn>"))
    each = example(3, 30, slice(None), last)
    ((ids, probabilities),) = consult(tiny.folder("gemma3"), tmp_path, [each], from_gguf(path, template=template))
    logits = tiny.logits("gemma3", each.tokens)
    logits[:, own] = np.logaddexp(logits[:, own], logits[:, other])
    assert own in ids
    assert other not in ids
    np.testing.assert_allclose(probabilities, renormalised(logits, ids), rtol=1e-3)


def test_unfit_teachers_are_refused_before_they_load(tiny, tmp_path, gemma_270m, gemma4_vocab, loads, monkeypatch):
    with pytest.raises(GemletError, match=r"teacher .*gemma3 does not have .* 320 tokens and the student 262,144"):
        consult(tiny.folder("gemma3"), tmp_path, vocab_size=262_144)
    with pytest.raises(GemletError, match=rf"teacher .*{gemma_270m.name} does not have .* the id \d+ is '<"):
        consult(gemma_270m, tmp_path, tokenizer=from_gguf(gemma4_vocab), vocab_size=262_144)
    short = tiny.save(build("gemma3", max_position_embeddings=128), "short-teacher")
    with pytest.raises(ContextError, match="short-teacher has a context of 128 tokens, but an example has 230"):
        consult(short, tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(GemletError, match="cannot be kept in"):
        consult(tiny.folder("gemma3"), tmp_path / "file")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    with pytest.raises(GemletError, match="targets need"):
        consult(tiny.folder("gemma3"), tmp_path)
    assert not loads


def test_a_teacher_that_fits_neither_the_gpu_nor_the_host_is_refused(tiny, tmp_path, monkeypatch):
    def too_large(*arguments, **options):
        raise devices.TooLargeError("It is too large.")

    for module in (teacher, devices):
        monkeypatch.setattr(module, "choose_device", lambda device, any_gpu: "cuda" if any_gpu else "cpu")
    monkeypatch.setattr("gemlet.backends.torch.TorchBackend", too_large)
    monkeypatch.setenv("GEMLET_MEMORY", "1M")
    with pytest.raises(GemletError, match="needs at least"):
        consult(tiny.folder("gemma3"), tmp_path, device="auto")


def test_a_real_teacher_for_a_student_with_padding(gemma_270m, tmp_path):
    vocabulary = read_vocabulary(open_checkpoint(gemma_270m))
    student = Tokenizer(replace(vocabulary, template="chat"))
    tokens = np.array(student.encode_prompt("one, two, three, four,"), np.int32)
    each = Example(tokens, tokens, (np.arange(len(tokens)) == len(tokens) - 1).astype(np.float32))
    ((ids, probabilities),) = consult(gemma_270m, tmp_path, [each], student, 262_208)
    assert student.name(int(ids[0, probabilities.argmax()])) == " five"


def test_version_1_files_are_read_and_written(tmp_path):
    ids = np.arange(512, dtype=np.int32).reshape(2, 256) * 511
    probabilities = np.array([[1 / 256] * 256, [0.75, 0.25] + [0] * 254], np.float32)
    assert is_valid_shard(FIXTURE, 2, 262_144)
    assert not is_valid_shard(FIXTURE, 3, 262_144)
    stored = StoredTargets([Span(FIXTURE, 0, 2), Span(FIXTURE, 1, 1), Span(tmp_path / "gone", 0, 1)])
    assert same([stored[0], stored[1]], [(ids, probabilities), (ids[1:], probabilities[1:])])
    with pytest.raises(GemletError, match="were removed"):
        stored[2]
    write_shard(tmp_path / "new", zip(ids, probabilities, strict=True))
    assert (tmp_path / "new").read_bytes() == FIXTURE.read_bytes()
