"""The torch back end's pages and attention, alone and under the engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemlet
from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS
from gemlet.backends.torch import attention, paged_attention, weights
from tests.backends.steps import TOLERANCE, Reader, backend_for, error_of, logits, mean_kl, step, token_ids

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def load(path, **options):
    return gemlet.load(path, threads=1, device="torch-cpu", **options)


def assert_same_reply(found, expected) -> None:
    """torch's sums depend on a step's shape, so the last bits may differ."""
    assert found.token_ids == expected.token_ids
    ours, theirs = ([entry.logprob for entry in reply.logprobs] for reply in (found, expected))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("layout", ["gemma2", "gemma4-e", "gemma4-moe"])
@pytest.mark.parametrize("tight", [False, True])
def test_sequences_of_unlike_lengths_share_a_step(tiny, monkeypatch, layout, tight):
    if tight:
        monkeypatch.setattr(attention, "MAX_SCORES", 1000)
        monkeypatch.setattr(paged_attention, "MAX_GATHERED", 128)
        monkeypatch.setattr(weights, "CHUNK_VALUES", 1000)
    backend = backend_for(tiny.folder(layout), device="torch-cpu")
    sizes = [(70, 1), (100, 1), (3, 1), (90, 20), (65, 30), (1, 66)]  # tokens before the step, and in it
    texts = [token_ids(before + new, seed) for seed, (before, new) in enumerate(sizes)]
    readers = [Reader(backend) for _ in sizes]
    step([(reader, ids[:before]) for reader, ids, (before, _) in zip(readers, texts, sizes, strict=True)])
    results = step([(reader, ids[reader.length :]) for reader, ids in zip(readers, texts, strict=True)])
    for ids, hidden in zip(texts, results, strict=True):
        assert error_of(backend.logits(hidden), tiny.logits(layout, ids)[-len(hidden) :]) < TOLERANCE


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_exported_pages_carry_a_sequence_to_another_back_end(tiny, dtype, kv_type):
    options, ids = {"device": "torch-cpu", "dtype": dtype, "kv_type": kv_type}, token_ids(100)
    old, new = (Reader(backend_for(tiny.folder("gemma4-e"), **options)) for _ in range(2))
    old.read(ids[:90])
    new.length = old.length
    for kind in (GLOBAL, LOCAL):
        exported = [old.backend.export_page(kind, page) for page in old.tables[kind].pages]
        assert {len(data) for data in exported} == {old.backend.page_bytes[kind]}
        new.tables[kind].pages.extend(new.backend.import_page(kind, data) for data in exported)
    hidden = new.read(ids[90:])
    np.testing.assert_array_equal(hidden, old.read(ids[90:]))
    assert mean_kl(new.backend.logits(hidden), tiny.logits("gemma4-e", ids)[90:]) < 0.01


def test_local_pages_are_reused_and_come_back_empty(tiny):
    backend, ids = backend_for(tiny.folder("gemma3"), device="torch-cpu"), token_ids(8 * PAGE_TOKENS)
    kept = backend.new_page(LOCAL)  # or the pool would start afresh
    assert error_of(logits(backend, ids, PAGE_TOKENS), tiny.logits("gemma3", ids)) < TOLERANCE
    assert backend.pools[GLOBAL].slots == 8 and backend.pools[LOCAL].slots <= 4
    reused = backend.new_page(LOCAL)
    assert reused.slot != kept.slot and not backend.export_page(LOCAL, reused).any()


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e"])
def test_cached_equals_cold(tiny, layout):
    cold, warm = (load(tiny.folder(layout), cache=cache) for cache in (False, "memory"))
    prompt = token_ids(400)
    first = warm.generate(prompt, **GREEDY)
    for later in (prompt, prompt + first.token_ids + token_ids(30, seed=1), prompt[:-5] + token_ids(30, seed=2)):
        reply = warm.generate(later, **GREEDY)
        assert reply.usage.cached_tokens >= 350
        assert_same_reply(reply, cold.generate(later, **GREEDY))


def test_a_prompt_on_disk_serves_only_the_same_numerics(tiny):
    folder, prompt = tiny.folder("gemma3"), token_ids(1100)
    cold = load(folder).generate(prompt, **GREEDY)
    again = load(folder).generate(prompt, **GREEDY)
    assert again.usage.cached_tokens >= 1000
    assert_same_reply(again, cold)
    assert gemlet.load(folder, threads=1, device="cpu").generate(prompt, **GREEDY).usage.cached_tokens == 0


def test_batched_equals_alone(tiny):
    model = load(tiny.folder("gemma4-moe"), cache=False)
    prompts = [token_ids(count, seed=count) for count in (1, 20, 70, 300)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [model.generate_stream(prompt, **GREEDY) for prompt in prompts]
        list(pool.map(list, streams))
    for prompt, stream in zip(prompts, streams, strict=True):
        assert_same_reply(stream.reply, model.generate(prompt, **GREEDY))
