"""The short, listed and async forms give the replies of the plain ones."""

import asyncio
import threading

import numpy as np
import pydantic
import pytest

import gemlet
from gemlet.api import model as model_module
from tests.engine.rig import tokens
from tests.media.conftest import seeing  # noqa: F401 (a fixture)
from tests.media.models import GEMMA3

SEEDED = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": 2}  # equal scores mean equal bits
TEXTS = ["hi", "你好", "A somewhat longer question than the others"]


class Turn(pydantic.BaseModel):
    left: bool


@pytest.fixture
def model(seeing):  # noqa: F811
    with gemlet.load(seeing.folder(GEMMA3), 1, "cpu", cache=False, draft=False) as model:
        yield model


def user(text):
    return [{"role": "user", "content": text}]


def said(replies):
    return [reply.logprobs for reply in replies]


def before_steps(model, call):
    step = model.engine.backend.step

    def watched(batch, choices):
        call(batch)
        return step(batch, choices)

    model.engine.backend.step = watched


def test_a_text_is_a_users_message(model):
    assert model.chat("hi", **SEEDED).logprobs == model.chat(user("hi"), **SEEDED).logprobs
    assert model.count_tokens("hi") == model.count_tokens(user("hi"))


def test_a_list_is_one_batch_that_equals_each_alone(model):
    prompts, messages = [*TEXTS, tokens(9), np.array(tokens(4))], [*TEXTS, user("hello")]
    alone = [model.generate(prompt, **SEEDED) for prompt in prompts]
    chats = [model.chat(each, **SEEDED) for each in messages]
    assert all(isinstance(reply, gemlet.Reply) for reply in alone + chats)
    steps = []
    before_steps(model, steps.append)
    assert said(model.generate(prompts, **SEEDED)) == said(alone)
    assert [len(step.tables) for step in steps] == [5] * 6
    assert said(model.chat(messages, **SEEDED)) == said(chats)
    assert said(model.generate(("hi",), **SEEDED)) == said(alone[:1])


def test_a_bad_prompt_in_a_list_is_named_before_any_is_computed(model, monkeypatch):
    steps = []
    before_steps(model, steps.append)
    with pytest.raises(gemlet.ContextError, match="index 2"):
        model.generate(["a", "b", [5] * 5000])
    model.generate("c", max_tokens=1)
    assert [len(step.tables) for step in steps] == [1]
    with pytest.raises(gemlet.GemletError, match="one prompt"):
        model.generate_stream(["a", "b"])
    monkeypatch.setattr(model_module, "MOST_PROMPTS", 2)
    with pytest.raises(gemlet.GemletError, match="up to 2 prompts, not 3"):
        model.chat(TEXTS)


def test_the_async_forms_equal_the_plain_ones(model):
    async def main():
        async with await model.achat_stream("hi", **SEEDED) as stream:
            chunks = [chunk async for chunk in stream]
        assert chunks == list(model.chat_stream("hi", **SEEDED)) and stream.reply.finish_reason == "length"
        stream = await model.agenerate_stream("hi", **SEEDED)
        assert [chunk async for chunk in stream] == list(model.generate_stream("hi", **SEEDED))
        assert said(await model.achat(TEXTS, **SEEDED)) == said(model.chat(TEXTS, **SEEDED))
        assert isinstance((await model.achat("hi", schema=Turn, seed=1)).parsed, Turn)
        with pytest.raises(gemlet.ContextError):
            await model.agenerate([5] * 5000)

    asyncio.run(main())


def test_many_tasks_share_steps_and_one_thread_while_the_loop_stays_free(model):
    prompts, steps, gate = [tokens(3, seed) for seed in range(50)], [], threading.Event()
    alone = model.generate(prompts, **SEEDED)

    def note(batch):
        assert gate.wait(60)  # only the loop opens it
        steps.append((len(batch.tables), threading.current_thread()))

    async def main():
        replies = asyncio.gather(*(model.agenerate(prompt, **SEEDED) for prompt in prompts))
        while len(model.engine._jobs) < len(prompts):
            await asyncio.sleep(0.001)
        gate.set()
        return await replies

    before_steps(model, note)
    assert said(asyncio.run(main())) == said(alone)
    sizes, threads = zip(*steps, strict=True)
    assert max(sizes) == 50 and len(set(threads)) == 1


@pytest.mark.parametrize("form", ["reply", "list", "stream"])
def test_cancelling_the_task_cancels_the_reply(model, form):
    steps, gate, kept = [], threading.Event(), []

    async def ask():
        if form != "stream":
            return await model.achat("hi" if form == "reply" else TEXTS, ignore_eos=True)
        kept.append(await model.achat_stream("hi", ignore_eos=True))
        return [chunk async for chunk in kept[0]]

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(ask())

        def note(batch):
            steps.append(batch.tokens)
            if len(steps) == 3:
                loop.call_soon_threadsafe(task.cancel)
                loop.call_soon_threadsafe(loop.call_later, 0.05, gate.set)
                assert gate.wait(60)

        before_steps(model, note)
        with pytest.raises(asyncio.CancelledError):
            await task
        while model.engine._jobs:  # with nobody reading
            await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(main(), 60))
    assert len(steps) == 3 and model.engine.pages.live_bytes == [0, 0]


def test_a_task_that_waits_for_its_input_holds_up_no_other_and_hears_of_closing(model):
    more = threading.Event()

    def pieces():
        yield "Once"
        more.wait(60)

    async def main():
        slow = asyncio.create_task((await model.agenerate_stream(pieces())).__anext__())
        assert (await model.agenerate("hi", **SEEDED)).finish_reason == "length"
        await asyncio.to_thread(model.close)
        with pytest.raises(gemlet.ClosedError):
            await slow

    asyncio.run(asyncio.wait_for(main(), 60))
    more.set()


def test_embedding_has_an_async_form_that_can_be_cancelled(tiny_embedder):
    embedder, read = gemlet.load_embedder(tiny_embedder("bert").folder, 1), []
    np.testing.assert_array_equal(asyncio.run(embedder.aembed(TEXTS)), embedder.embed(TEXTS))
    encode, cancelled = embedder._parts.encoder.encode, threading.Event()

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(embedder.aembed(TEXTS * 200))
        task.add_done_callback(lambda task: cancelled.set())

        def watched(*arguments):
            read.append(loop.call_soon_threadsafe(task.cancel))
            assert cancelled.wait(60)
            return encode(*arguments)

        embedder._parts.encoder.encode = watched
        await asyncio.wait([task])

    asyncio.run(main())  # which waits for the thread
    assert len(read) == 1
