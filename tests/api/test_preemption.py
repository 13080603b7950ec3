"""A reply that is preempted is the reply that it would have been, whatever it is made with."""

import pytest

import gemlet
from gemlet.api.loader import LoadOptions, load_each
from tests.api.adapters.making import random_adapter
from tests.engine.rig import reconfigure, tokens
from tests.media.conftest import seeing  # noqa: F401 (a fixture)
from tests.media.models import GEMMA3, part, picture
from tests.tiny import build_assistant

SEEDED = {"max_tokens": 40, "seed": 1, "ignore_eos": True}


def check_preempted(model, start):
    """`start()` gives a stream, which is read once alone, and once with a preemption after every few chunks."""
    alone, engine = start(), model.engine
    expected = list(alone)
    with model.generate_stream([1], ignore_eos=True) as older:
        stream, chunks = start(), []
        for chunk in stream:
            chunks.append(chunk)
            if len(chunks) % 3 == 0 and not stream.ready:
                while older.ready:
                    next(older)
                engine.page_budget = 0
                next(older)
                engine.page_budget = None
    assert chunks == expected and stream.stats.preemptions >= 2
    assert (stream.reply.usage, stream.reply.parsed) == (alone.reply.usage, alone.reply.parsed)


@pytest.fixture(scope="module")
def models(seeing, tmp_path_factory):  # noqa: F811
    path = seeing.folder(GEMMA3)
    adapters = [None, random_adapter(path, tmp_path_factory.mktemp("adapter") / "all", 1)]
    models = load_each(path, adapters, LoadOptions(1, "cpu", cache=False, progress=False))
    reconfigure(models[0].engine, step_rows=16)  # so that an image's rows are dropped, and must be encoded again
    return models


@pytest.mark.parametrize("logprobs", [None, 2])  # with them, forced tokens go through a step as drafts
def test_a_grammar(models, logprobs):
    options = SEEDED | {"max_tokens": 100, "logprobs": logprobs, "regex": r"([a-z]{4}, then ){5}done"}
    check_preempted(models[0], lambda: models[0].chat_stream([{"role": "user", "content": "Go"}], **options))


def test_an_image_and_an_adapter(models):
    messages = [{"role": "user", "content": [part(picture(40, 40)), {"type": "text", "text": "What is it?"}]}]
    progress = []

    def start():
        progress.append([])
        return models[1].chat_stream(
            messages,
            logprobs=2,
            on_progress=lambda stage, *_: progress[-1].append(stage),
            **SEEDED | {"max_tokens": 12},
        )

    check_preempted(models[0], start)
    assert progress[0].count("image") == progress[1].count("image") > 0


def test_an_assistant(tiny):
    assistant = tiny.save(build_assistant("gemma4-e"), "preempted-assistant")
    model = gemlet.load(tiny.folder("gemma4-e"), 1, "cpu", cache=False, draft=assistant)
    check_preempted(model, lambda: model.generate_stream(tokens(100), logprobs=2, **SEEDED))
