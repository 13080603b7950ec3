import random
from dataclasses import replace

import pytest

import gemlet
from gemlet.evaluation.haystack import WORDINGS, language_of, sentences
from gemlet.evaluation.needle import REPLY_TOKENS, Needle


def quietly(done: int, total: int) -> None:
    assert 0 <= done <= total


@pytest.fixture(scope="module")
def gemma(gemma_270m):
    return gemlet.load(gemma_270m, device="cpu", cache="memory")


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_real_base_model_finds_the_key(gemma, language):
    outcome = Needle([192], [50], language).run(gemma, quietly)
    assert outcome.scores == {"found": 1, "cells": [{"length": 192, "depth": 50, "found": 1, "trials": 1}]}


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("chat", [False, True])
def test_prompts_have_their_length_and_the_key_its_depth(gemma, language, chat):
    trial, wording = Needle([1000, 3000], [0, 30, 100], language, trials=2), WORDINGS[language]
    cases = list(trial.cases(gemma, trial.lengths, chat))
    assert len({case.key for case in cases}) == len(cases) == 12
    for case in cases:
        assert case.length - 25 < len(case.ids) + REPLY_TOKENS <= case.length
        text = gemma.detokenize(case.ids)
        inner = text.partition(wording.opening)[2].partition(wording.question)[0]
        before, after = inner.split(wording.needle.format(key=case.key))
        assert 100 * len(before) / len(before + after) == pytest.approx(case.depth, abs=3)
        # The pieces add up to the very tokens that the whole text would get.
        message = {"role": "user", "content": wording.opening + inner + wording.question + wording.request}
        assert case.ids == (gemma.chat_format.render([message]) if chat else [2, *gemma.tokenize(text)])
    assert list(trial.cases(gemma, [1000], chat)) == cases[6:]
    assert next(replace(trial, seed=1).cases(gemma, [1000], chat)).ids[20:200] != cases[6].ids[20:200]


def test_reusing_the_filler_changes_no_reply(lettered):
    trial = Needle([1500, 4096], [0, 40, 80, 100])
    with pytest.warns(UserWarning, match="Left out.*4,096"):
        warm, cold = (trial.run(gemlet.load(lettered, 1, "cpu", cache=cache), quietly) for cache in ("memory", False))
    assert [row["prediction"] for row in warm.predictions] == [row["prediction"] for row in cold.predictions]
    cached = [row["cached_tokens"] for row in warm.predictions]
    assert cached[0] == 0 and cached[2] > 0.35 * 1300 and cached[3] > 0.75 * 1300
    assert warm.scores["found"] == 0 and len(warm.scores["cells"]) == 4


def test_a_haystack_is_used_as_it_is(gemma):
    text = "第一条　为了保护民事主体的合法权益，制定本法。\n\n" * 100
    assert (language_of(text + "GPU and CPU"), language_of("Beijing is 北京 in Chinese.")) == ("zh", "en")
    trial = Needle([500], [50], "zh", text)
    (case,) = trial.cases(gemma, [500], False)
    shown = gemma.detokenize(case.ids).replace(WORDINGS["zh"].needle.format(key=case.key), "")
    assert text[:500] in shown
    for length, cause in (20_000, "haystack has"), (40, "too short"):
        with pytest.raises(gemlet.GemletError, match=cause):
            list(trial.cases(gemma, [length], False))


def test_sentences_are_short_and_lose_nothing():
    generator = random.Random(0)
    for _ in range(50):
        text = "".join(generator.choices(["word", " ", ". ", "\n", "。", "长" * 150, " " * 300], k=30))
        pieces = list(sentences(text))
        assert "".join(pieces) == text and max(map(len, pieces)) <= 201
    assert list(sentences("It is 3.5 m. Yes!\nNo")) == ["It is 3.5 m.", " Yes!", "\nNo"]
