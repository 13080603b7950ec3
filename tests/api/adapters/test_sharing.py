"""Adapters that share an engine: one step, one prefix store and one budget of memory."""

import numpy as np
import pytest

import gemlet
from gemlet.api.loader import LoadOptions, load_each
from gemlet.backends.native.shortlist import Shortlist
from gemlet.errors import GemletError
from gemlet.shortlist.build import ensure_shortlist
from tests.api.adapters.making import random_adapter
from tests.engine.rig import reconfigure, tokens
from tests.tiny import VOCAB, build

SCORED = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 2}  # equal scores mean equal bits
DOCUMENT = tokens(600)


@pytest.fixture(scope="module")
def path(tiny):
    return tiny.convert(tiny.folder("gemma4-e"), "shared-q8", "MOSTLY_Q8_0")


@pytest.fixture(scope="module")
def adapters(path, tmp_path_factory):
    """None, every matrix with rows of the embedding, and a few matrices."""
    root, rows = tmp_path_factory.mktemp("adapters"), np.random.default_rng(0).normal(0, 0.1, (VOCAB, 96))
    rows = {token: rows[token].astype(np.float32) for token in range(0, VOCAB, 3)}
    return [None, random_adapter(path, root / "all", 1, rows=rows), random_adapter(path, root / "up", 2, only=".up")]


def replies(streams):
    for stream in streams:
        list(stream)
    return [stream.reply for stream in streams]


def watch_steps(model, monkeypatch):
    steps, step = [], model.engine.backend.step
    monkeypatch.setattr(
        model.engine.backend, "step", lambda batch, choices: steps.append(batch) or step(batch, choices)
    )
    return steps


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_mixed_batch_equals_each_alone(path, adapters, monkeypatch, device):
    prompts = [tokens(length, length) for length in (70, 3, 40, 9, 100, 21)]
    alone = [gemlet.load(path, 1, device, adapter, cache=False, draft=False) for adapter in adapters]
    expected = [alone[index % 3].generate(prompt, **SCORED) for index, prompt in enumerate(prompts)]
    assert len({tuple(model.generate(prompts[0], **SCORED).logprobs) for model in alone}) == 3

    models = load_each(path, adapters, LoadOptions(threads=3, device=device, cache=False))
    reconfigure(models[0].engine, step_rows=37)
    steps = watch_steps(models[0], monkeypatch)
    found = replies([models[index % 3].generate_stream(prompt, **SCORED) for index, prompt in enumerate(prompts)])
    assert max(len({id(changes) for changes in step.changes}) for step in steps) == 3
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        if device == "cpu":
            assert ours.logprobs == theirs.logprobs
        else:
            np.testing.assert_allclose(*([one.logprob for one in r.logprobs] for r in (ours, theirs)), atol=1e-3)


def test_drafts_change_nothing(tiny, path, adapters, monkeypatch):
    options = SCORED | {"max_tokens": 30}
    plain = gemlet.load(path, 1, "cpu", adapters[1], cache=False, draft=False).generate(tokens(20), **options)
    model = gemlet.load(path, 1, "cpu", adapters[1], cache=False, draft=path)
    steps = watch_steps(model, monkeypatch)
    assert model.generate(tokens(20), **options).logprobs == plain.logprobs
    assert any(len(step.tokens) > 1 for step in steps[1:])


@pytest.mark.parametrize("restart", [False, True])
def test_each_adapter_resumes_from_its_own_prefixes_only(path, adapters, restart):
    def start(cache=True if restart else "memory"):
        return load_each(path, adapters, LoadOptions(threads=1, device="cpu", cache=cache))

    models = start()
    for index, cold in enumerate(start(cache=False)):
        assert models[index].generate(DOCUMENT + tokens(9, 1), **SCORED).usage.cached_tokens == 0
        models = start() if restart else models
        reply = models[index].generate(DOCUMENT + tokens(9, 2), **SCORED)
        assert reply.usage.cached_tokens == len(DOCUMENT)
        assert reply.logprobs == cold.generate(DOCUMENT + tokens(9, 2), **SCORED).logprobs


def test_stored_prefixes_follow_an_adapters_values_and_not_its_folder(path, tmp_path):
    def cached(folder, seed):
        model = gemlet.load(path, 1, "cpu", random_adapter(path, tmp_path / folder, seed))
        return model.generate(DOCUMENT, max_tokens=1).usage.cached_tokens

    assert [cached("a", 1), cached("a", 2), cached("b", 1)] == [0, 0, len(DOCUMENT) - 1]


def test_a_shortlist_gives_way_to_replaced_rows(tiny, tmp_path, monkeypatch):
    path = tiny.save(build("gemma2", vocab_size=33_003, num_hidden_layers=2), "adapted-shortlist")
    ensure_shortlist(path, threads=1, force=True)
    # The model's own favourites lose their rows, and other tokens get rows that can win.
    favourites = np.argsort(-gemlet.load(path, 1, "cpu").logits(tokens(8))[-1])[:200].tolist()
    strong = np.random.default_rng(0).normal(0, 0.15, (100, 96)).astype(np.float32)
    rows = dict.fromkeys(favourites, np.zeros(96, np.float32)) | dict(enumerate(strong, 20_000))
    adapter = random_adapter(path, tmp_path, 0, size=0.01, rows=rows)
    short, exact = (gemlet.load(path, 1, "cpu", adapter, cache=False, exact_head=exact) for exact in (False, True))
    searches, candidates = [], Shortlist.candidates
    monkeypatch.setattr(Shortlist, "candidates", lambda *arguments: searches.append(1) or candidates(*arguments))
    for options in ({"temperature": 0}, {"temperature": 1, "top_k": 4, "seed": 1, "logit_bias": {20_001: 1}}):
        ours, theirs = (m.generate(tokens(8), max_tokens=20, ignore_eos=True, **options) for m in (short, exact))
        assert ours.token_ids == theirs.token_ids
        assert searches and not rows.keys().isdisjoint(ours.token_ids)


def test_memory_counts_adapters(cli, path, adapters, monkeypatch):
    plain, adapted = cli.json("plan", path, "--context", 256), cli.json("plan", path, "--adapter", adapters[2])
    ups = 4 * (96 + 160) + 3 * (96 + 320)  # the inputs and outputs of `up`, which is wider in three layers
    assert (plain["adapter_bytes"], adapted["adapter_bytes"]) == (0, ups * 4 * 2)  # rank 4, in 16 bits
    assert "Adapters" in cli("plan", path, "--adapter", adapters[2]).out
    monkeypatch.setenv("GEMLET_MEMORY", f"{plain['total_bytes'] // 1024 + 1}K")
    assert gemlet.load(path, 1, "cpu").context >= 256
    with pytest.raises(GemletError, match="needs at least"):
        gemlet.load(path, 1, "cpu", adapters[2])


@pytest.mark.parametrize("adapter", ["missing", "", 5, "a\0b", "x" * 5000, "~nobody-at-all/a"])
def test_a_wrong_path_is_refused_before_the_model_is_looked_for(adapter):
    with pytest.raises(GemletError, match="adapter"):
        gemlet.load("./no-such-model.gguf", adapter=adapter)
