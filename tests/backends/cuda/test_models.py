"""Tiny checkpoints through `gemlet.load`, the engine and the whole back end."""

import weakref
from dataclasses import replace

import numpy as np
import pytest

from gemlet.backends.assistant import Assistant
from gemlet.backends.base import PAGE_TOKENS
from gemlet.conversion import write_model
from gemlet.engine import Prompt, Request, Sampling, snapshot_policy
from gemlet.engine.cache import disk
from gemlet.engine.drafts import Drafter
from gemlet.engine.request import ImageSpan
from gemlet.engine.sampler import Sampler
from gemlet.formats import open_checkpoint
from tests.api.adapters.making import random_adapter
from tests.backends.cuda.models import GREEDY, LENGTH, SCORED, WINDOW, native, together
from tests.backends.cuda.rig import ON_GPU, new_card
from tests.backends.steps import TOLERANCE, Reader, batch_of, error_of, log_softmax, mean_kl, token_ids
from tests.conversion.helpers import with_tokenizer
from tests.draft_costs import surely_the_best
from tests.engine.rig import reconfigure
from tests.media import models as seeing
from tests.media.test_prompts import scores_of
from tests.model.test_assistant import CLUSTERED, their_drafts
from tests.model.test_precision import MOST_KL
from tests.tiny import IMAGE_END, IMAGE_START, IMAGE_TOKEN, LAYOUTS, VOCAB, build, build_assistant

pytestmark = pytest.mark.gpu_kernels


def assert_follows(logits, prompt, reply) -> None:
    """`logits` gives the reference's, for some token ids."""
    expected = log_softmax(logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :])
    assert error_of(scores_of(reply), expected) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_and_batched_replies_match_transformers(tiny, load, steps, layout):
    model, prompts = load(tiny.folder(layout)), [token_ids(LENGTH, 1), token_ids(3, 2)]
    assert LENGTH > 2 * WINDOW
    assert error_of(model.logits(prompts[0]), tiny.logits(layout, prompts[0])) < TOLERANCE

    steps.clear()
    replies = together(*(model.generate_stream(prompt, max_tokens=3, **SCORED) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_follows(lambda ids: tiny.logits(layout, ids), prompt, reply)
    assert [(step.rows, step.sequences) for step in steps] == [(LENGTH + 3, 2), (2, 2), (2, 2)]
    assert steps[0].batch.survivors[-1] == 2  # the other rows stopped early


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cached_prefix_gives_what_transformers_computes_cold(tiny, load, layout):
    model, first = load(tiny.folder(layout), cache="memory"), token_ids(LENGTH, 1)
    model.generate(first, max_tokens=1, **GREEDY)
    second = first[:-2] + token_ids(3, 2)
    reply = model.generate(second, max_tokens=2, **SCORED)
    assert reply.usage.cached_tokens == LENGTH - 2
    assert_follows(lambda ids: tiny.logits(layout, ids), second, reply)


def test_steps_in_which_no_row_is_wanted(tiny, load, steps):
    """The last two layers are local, so rows far from the end need only the first layer's keys."""
    model, prompt = load(tiny.folder("gemma3")), token_ids(PAGE_TOKENS + 2 * WINDOW + 18)
    reconfigure(model.engine, step_rows=16)
    assert_follows(lambda ids: tiny.logits("gemma3", ids), prompt, model.generate(prompt, max_tokens=2, **SCORED))
    assert steps[0].batch.survivors == [0, 0, 0]
    for layer in (0, 1):
        assert any(0 < step.batch.survivors[layer] < step.rows for step in steps)


def test_a_prefix_comes_back_from_disk(tiny, load, monkeypatch):
    monkeypatch.setattr(snapshot_policy, "LEAST_ON_DISK", 64)
    monkeypatch.setattr(disk, "_FILING_TOKENS", 64)
    path, document = tiny.folder("gemma2"), token_ids(700 if ON_GPU else 66)
    load(path, cache=True).generate(document, max_tokens=1, **GREEDY)
    prompt = document + token_ids(2, 1)
    reply = load(path, cache=True).generate(prompt, max_tokens=2, **SCORED)
    assert reply.usage.cached_tokens == len(document)
    assert_follows(lambda ids: tiny.logits("gemma2", ids), prompt, reply)


def test_drafts_from_the_prompt_leave_a_reply_unchanged(tiny, load, steps):
    """The bias makes the reply repeat the prompt, until the penalties end that in the middle of some drafts."""
    path, prompt = tiny.folder("gemma2"), [1] + [7] * 7
    options = {"max_tokens": 9, "logit_bias": {7: 12.0}, "frequency_penalty": 2.0, **GREEDY}
    expected = native(path).generate(prompt, **options).token_ids
    assert expected[:3] == [7] * 3 != expected[-3:]
    assert load(path, draft=True).generate(prompt, **options).token_ids == expected
    assert len(steps) < len(expected) < sum(step.rows for step in steps[1:]) + 1
    assert all(all(step.candidates) for step in steps)


def test_an_assistant_drafts_as_in_transformers(tiny, load, monkeypatch):
    assistant = build_assistant("gemma4-e", **CLUSTERED)
    assistant.config.text_config.sliding_window = WINDOW
    folder = tiny.save(assistant, "assistant")
    assistant = type(assistant).from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    asked, drafts_of = [], Assistant.drafts

    def spy(self, tables, length, token, hidden, pick):
        asked.append((length, found := []))
        for draft in drafts_of(self, tables, length, token, hidden, pick):
            found.append(draft)
            yield draft

    monkeypatch.setattr(Assistant, "drafts", spy)
    monkeypatch.setattr(Sampler, "predict", surely_the_best)
    monkeypatch.setattr(Drafter, "_copy", lambda *_: [])  # a random model repeats itself, and copies come first
    path, prompt, options = tiny.folder("gemma4-e"), token_ids(LENGTH, 2), {"max_tokens": 4, **GREEDY}
    reply = load(path, draft=folder).generate(prompt, **options).token_ids
    assert reply == native(path).generate(prompt, **options).token_ids

    length, drafts = asked[0]
    tokens, expected = their_drafts(tiny.reference("gemma4-e"), assistant, (prompt + reply)[: length + 1])
    assert len(drafts) > 1 and [token for token, _ in drafts] == tokens[: len(drafts)]
    found = np.stack([logits for _, logits in drafts])
    assert error_of(found[np.isfinite(found)], expected[: len(found)][np.isfinite(found)]) < TOLERANCE


def test_sequences_with_different_adapters_share_a_step(tiny, load, steps, tmp_path):
    """The native back end's adapters are compared with PEFT's elsewhere."""
    path = tiny.folder("gemma2")
    adapters = [random_adapter(path, tmp_path / "a", 0), None, random_adapter(path, tmp_path / "b", 1, only="down")]
    models, prompts = load(path, adapters), [token_ids(length, length) for length in (6, 2, 3)]
    pairs = list(zip(models, prompts, strict=True))
    replies = together(*(model.generate_stream(prompt, max_tokens=2, **SCORED) for model, prompt in pairs))
    for adapter, prompt, reply in zip(adapters, prompts, replies, strict=True):
        reference = native(path, adapter=adapter)
        assert_follows(reference.logits, prompt, reply)
        assert not adapter or error_of(reference.logits(prompt), tiny.logits("gemma2", prompt)) > 10 * TOLERANCE
    assert [step.sequences for step in steps] == [3, 3]

    expected = native(path, adapter=adapters[0]).generate(prompts[1], max_tokens=2, **GREEDY).token_ids
    streams = (model.generate_stream(prompts[1], max_tokens=2, **GREEDY) for model in models[1::-1])
    assert together(*streams)[1].token_ids == expected


def test_an_image_goes_through_the_tower_and_sees_ahead(tiny, load):
    layout, image = "gemma3-multimodal", seeing.picture(200, 90)
    model = load(tiny.folder(layout))
    view = next(x for x in model._vision.expand(seeing.part(image), pan_and_scan=False) if isinstance(x, ImageSpan))
    before, after = [5, 6, IMAGE_START], [IMAGE_END, 7]
    pixels = seeing.gemma3_processor(56).image_processor([image], return_tensors="pt")["pixel_values"]
    ids = before + [IMAGE_TOKEN] * view.count + after
    expected = seeing.logits_of(tiny.reference(layout), ids, {"pixel_values": pixels})
    assert error_of(model.engine.logits([*before, view, *after]), expected) < TOLERANCE


@pytest.mark.parametrize(("layout", "homes"), [("gemma4-e", (0, 0, 0, 1, 1)), ("gemma4-moe", (0, 0, 1))])
def test_layers_on_two_cards(tiny, load, card, plans, layout, homes):
    """In the first, the layers that share keys and values are not on the card which holds those."""
    cards, prompt = (card, new_card()), token_ids(WINDOW + 2)
    model = load(tiny.folder(layout), cards=[cards[home] for home in homes])
    assert_follows(lambda ids: tiny.logits(layout, ids), prompt, model.generate(prompt, max_tokens=3, **SCORED))
    assert {segment.card for segment in plans[0].segments} == set(cards)


class Alternating:
    """A constraint that allows ids of the other parity than the last token's."""

    complete = looping = False

    def __init__(self) -> None:
        self._last = 0

    def masks(self, drafts):
        return [np.arange(VOCAB) % 2 != token % 2 for token in (self._last, *drafts)]

    def forced(self):
        return []

    def take(self, token) -> None:
        self._last = token


def test_sampling_on_the_card_draws_the_tokens_that_the_host_does(tiny, load, steps):
    penalties = {"repetition_penalty": 1.7, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    cases = [
        (Sampling(), False),
        (Sampling(0.8, 8, top_p=0.9, seed=1), False),
        (Sampling(logit_bias={3: 6.0, 300: 6.5}, **penalties), False),
        (Sampling(1.0, 5, min_p=0.05, logit_bias={4: 7.0, 9: 7.0}, seed=2, **penalties), True),
        (Sampling(1.0, 0, seed=3), True),  # needs every logit
    ]

    def replies(model) -> list[list[int]]:
        engine, said, jobs = model.engine, [[] for _ in cases], []
        for (sampling, masked), own in zip(cases, said, strict=True):
            options = {"constraint": Alternating() if masked else None, "on_token": lambda x, own=own: own.append(x.id)}
            jobs.append(engine.submit(Request(sampling, 5, **options), Prompt([3, 9])))
        engine.run_until(lambda: all(job.finish_reason for job in jobs))
        assert [job.error for job in jobs] == [None] * len(cases)
        return said

    path = tiny.folder("gemma1")
    assert replies(load(path)) == replies(native(path))
    assert [[bool(each) for each in step.candidates] for step in steps] == [[True] * 4 + [False]] * 5


@pytest.mark.parametrize(("file_type", "kv_type"), [("Q4_0", "f16"), ("Q4_K_M", "q8")])
def test_a_quantised_file_runs_as_its_values(tiny, load, tmp_path, file_type, kv_type):
    """The torch back end computes in float32 with the same weights, and so shows what rounding costs."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "sliding_window": WINDOW}
    folder = with_tokenizer(tiny, build("gemma3", **sizes), f"wide-{file_type}")
    write_model(open_checkpoint(folder), path := tmp_path / "model.gguf", file_type, threads=1)
    assert file_type[:4] in {tensor.type for tensor in open_checkpoint(path).tensors.values()}
    model, prompt = load(path, kv_type=kv_type), token_ids(LENGTH)
    reply = model.generate(prompt, max_tokens=2, **SCORED)
    expected = native(path, device="torch-cpu", dtype="float32").logits(prompt + reply.token_ids[:1])
    assert mean_kl(scores_of(reply), expected[-2:]) < MOST_KL
    assert 0 < mean_kl(model.logits(prompt), expected[:-1]) < MOST_KL


def test_a_step_that_would_reach_outside_the_pages_is_refused(tiny, load):
    backend = load(tiny.folder("gemma2")).engine.backend
    batch = batch_of([(Reader(backend), [1, 2])])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        backend.forward(replace(batch, tokens=np.int32([1, VOCAB])))
    with pytest.raises(ValueError, match="without a page"):
        backend.forward(replace(batch, positions=batch.positions + 63, key_ranges=batch.key_ranges + 63))


def test_a_preempted_reply_goes_on_and_closing_frees_the_card(tiny, load):
    model, prompt = load(tiny.folder("gemma1")), token_ids(3, 2)
    older, younger = (model.generate_stream(prompt, max_tokens=2, **SCORED) for _ in range(2))
    next(older)
    model.engine.page_budget = 0
    for reply in together(older, younger):
        assert_follows(lambda ids: tiny.logits("gemma1", ids), prompt, reply)
    assert younger.stats.preemptions == 1

    backend = model.engine.backend
    parts = [weakref.ref(part) for part in (backend.weights, backend.decoder, *backend._workspaces.values())]
    model.close()
    assert [part() for part in parts] == [None] * len(parts)
