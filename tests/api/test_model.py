"""The Python interface on real weights."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gemlet
from gemlet.engine.cache.disk_format import Folder
from tests.tiny import build

PASSAGE = (
    "The tenant shall pay the rent of 4,250 euros on the third working day of each month, and shall keep the"
    " courtyard free of bicycles.\n承租人应于每月第三个工作日支付租金，并保持院内整洁。\n"
)
SCORED = {"max_tokens": 4, "temperature": 0, "logprobs": 2}


def test_a_base_model_continues_text(gemma):
    reply = gemma.generate("Monday, Tuesday, Wednesday,", max_tokens=4, temperature=0)
    assert reply.text == " Thursday, Friday,"
    assert (reply.finish_reason, reply.usage) == ("length", gemlet.Usage(7, 0, 4))
    assert gemma.detokenize(reply.token_ids) == reply.text
    assert not gemma.is_chat


def test_text_gets_one_bos_and_ids_get_none(gemma):
    ids = gemma.tokenize("Hi there")
    replies = [gemma.generate(prompt, **SCORED).logprobs for prompt in ("Hi there", "<bos>Hi there", [2, *ids], ids)]
    assert replies[0] == replies[1] == replies[2] != replies[3]


def test_log_probabilities_are_those_of_the_logits(gemma):
    ids = [2, *gemma.tokenize("你好，")]
    reply = gemma.generate(ids, max_tokens=3, seed=0, logprobs=5, repetition_penalty=1.2)
    logits = gemma.logits(ids + reply.token_ids)
    assert (logits.shape, logits.dtype) == ((len(ids) + 3, gemma.vocab_size), np.float32)
    for row, found in zip(logits[len(ids) - 1 : -1].astype(np.float64), reply.logprobs, strict=True):
        assert found.logprob == pytest.approx(row[found.token_id] - np.log(np.exp(row).sum()), abs=1e-5)
        assert [other.token_id for other in found.alternatives] == np.argsort(-row)[:5].tolist()


def test_a_chat_model_answers_and_does_not_read_earlier_turns_again(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = smol.chat(messages, max_tokens=40, temperature=0)
    assert "Paris" in first.text
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Italy?"}]
    with smol.chat_stream(messages, max_tokens=20, temperature=0) as stream:
        assert "Rome" in "".join(chunk.text for chunk in stream)
    assert stream.reply.usage.cached_tokens >= first.usage.prompt_tokens + first.usage.completion_tokens - 1


def test_threads_get_the_replies_that_they_would_get_alone(gemma):
    def ask(seed):
        return gemma.generate(PASSAGE[: 10 + 20 * seed], max_tokens=5, seed=seed, logprobs=0).logprobs

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(ask, range(5))) == list(map(ask, range(5)))


def test_a_closed_or_dropped_stream_lets_go_of_its_pages(gemma):
    closed, dropped = (gemma.generate_stream("One, two,", ignore_eos=True) for _ in range(2))
    next(closed)
    assert closed.reply.finish_reason is None
    del dropped
    closed.close()
    assert (closed.reply.finish_reason, list(closed)) == ("cancelled", [])
    assert gemma.engine.pages.live_bytes == [0, 0]


def test_copying_a_passage_takes_few_steps_and_the_same_tokens(gemma, monkeypatch):
    prompt, options = PASSAGE * 2 + PASSAGE[:30], {"max_tokens": 30, "temperature": 0}
    plain, steps, forward = gemma.generate(prompt, **options), [], gemma.engine.backend.forward
    monkeypatch.setattr(gemma.engine, "config", replace(gemma.engine.config, drafting=True))
    monkeypatch.setattr(gemma.engine.backend, "forward", lambda batch: steps.append(batch) or forward(batch))
    assert gemma.generate(prompt, **options).token_ids == plain.token_ids
    assert len(steps) <= 10


def test_text_is_read_while_it_arrives_and_gives_the_same_reply(gemma):
    text, read = PASSAGE * 3, threading.Event()

    def pieces():
        yield from (text[at : min(at + 7, 400)] for at in range(0, 400, 7))
        assert read.wait(120)  # the rest comes only once most of the first part has been computed
        yield text[400:]

    def note(stage, done, total):
        if total is None and done > 80:
            read.set()

    reply, whole = gemma.generate(pieces(), on_progress=note, **SCORED), gemma.generate(text, **SCORED)
    assert (reply.logprobs, reply.usage) == (whole.logprobs, whole.usage)


def test_a_message_may_still_be_arriving(smol):
    whole = smol.chat([{"role": "user", "content": PASSAGE}], **SCORED)
    assert smol.chat([{"role": "user", "content": iter(PASSAGE)}], **SCORED).logprobs == whole.logprobs


def test_the_error_of_an_iterator_reaches_the_caller(gemma):
    with pytest.raises(ZeroDivisionError):
        gemma.generate(str(1 / number) for number in (2, 1, 0))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([2, 262_144], {}, "262144 is outside"),
        ([2, -1], {}, "-1 is outside"),
        ([[2], 3], {}, "flat list"),
        ([2.5], {}, "whole numbers"),
        (b"bytes", {}, "flat list"),
        ("\ud800", {}, "surrogate"),
        ([2] * 40_000, {}, "40000 tokens.* 32768"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_k": 1.5}, "top_k must be a whole number"),
        ("a", {"top_p": -0.1}, "top_p must be"),
        ("a", {"max_tokens": -1}, "max_tokens must be"),
        ("a", {"stop": 3}, "stop must be"),
    ],
)
def test_bad_requests_are_named(gemma, prompt, options, message):
    with pytest.raises(gemlet.GemletError, match=message):
        gemma.generate(prompt, **options)


@pytest.mark.parametrize("top_k", [0, 64])
def test_a_top_p_of_0_is_greedy(gemma, top_k):
    sampled = gemma.generate("Once upon", max_tokens=6, temperature=5, top_k=top_k, top_p=0)
    assert sampled.token_ids == gemma.generate("Once upon", max_tokens=6, temperature=0).token_ids


def test_an_unknown_option_is_a_type_error(gemma):
    with pytest.raises(TypeError, match="max_token'"):
        gemma.generate("a", max_token=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be"),
        ({"context": 1 << 20}, "1048576 .* 2048"),
        ({"kv_type": "q3"}, "q3"),
        ({"device": "abacus"}, "abacus"),
        ({"cache": "disk"}, "cache must be"),
    ],
)
def test_bad_ways_to_load_are_named(tiny, options, message):
    with pytest.raises(gemlet.GemletError, match=message):
        gemlet.load(tiny.folder("gemma3"), **options)


@pytest.mark.parametrize(
    ("cache", "setting", "expected"),
    [
        (True, "", [0, 599, 599]),
        ("memory", "on", [0, 599, 0]),
        (True, "memory", [0, 599, 0]),
        (False, "on", [0, 0, 0]),
        (True, "off", [0, 0, 0]),
    ],
)
def test_the_store_can_be_kept_off_the_disk_or_switched_off(tiny, monkeypatch, cache, setting, expected):
    monkeypatch.setenv("GEMLET_CACHE", setting)
    first, second = (gemlet.load(tiny.folder("gemma3"), cache=cache) for _ in range(2))
    assert [model.generate([5] * 600, max_tokens=1).usage.cached_tokens for model in (first, first, second)] == expected
    assert bool(Folder().size()) == bool(expected[-1])


def test_weights_of_the_same_shape_share_no_prefix(tiny):
    tuned = build("gemma3")
    tuned.model.layers[0].mlp.up_proj.weight.mul_(1.01)
    for path in (tiny.folder("gemma3"), tiny.save(tuned, "tuned")):
        assert gemlet.load(path).generate([5] * 600, max_tokens=1).usage.cached_tokens == 0


def test_the_native_back_end_never_imports_torch(tiny):
    code = "import sys, gemlet; gemlet.load(sys.argv[1], device='cpu').generate([1], max_tokens=2); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tiny.folder("gemma3")], text=True).split()
    assert "gemlet.engine" in modules
    assert not {"torch", "transformers"} & set(modules)


def test_the_manual_names_the_whole_public_interface():
    manual = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/reference/python.md").read_text()))
    members = [name for holder in (gemlet.Model, gemlet.Stream) for name in vars(holder) if not name.startswith("_")]
    keys = gemlet.api.options.ChatOptions.__optional_keys__ | gemlet.api.options.GenerateOptions.__optional_keys__
    options = [name for name in keys if not name.startswith("_")]
    assert {*gemlet.__all__, *members, *options} <= manual
