"""Whole models with images in their prompts, against transformers and against themselves."""

import base64
import json
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from PIL import ExifTags, Image

import gemlet
from gemlet.backends.native import NativeBackend
from gemlet.engine.request import ImageSpan
from gemlet.errors import ContextError, GemletError
from gemlet.media.vision import BUDGETS
from tests.backends.steps import error_of, exact, log_softmax
from tests.engine.rig import reconfigure
from tests.media import models
from tests.media.models import BUDGET, GEMMA3, LAYOUTS, STORED, lettering, logits_of, part, picture, saved
from tests.tiny import IMAGE_TOKEN, VOCAB, WINDOW

# Native attention rounds keys and values to 16 bits. torch, in float32, differs only in the order of its sums.
BOUND = {"cpu": 2e-3, "torch-cpu": 5e-5}

GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": VOCAB}
FIRST, SECOND, THIRD = picture(200, 90, seed=1), picture(61, 150, seed=2), picture(61, 150, seed=3)
KINDS = (GEMMA3, "gemma4-e", "gemma4-dense")  # an image sees ahead in all layers, in none, and in the local ones


def user(*parts) -> list[dict]:
    content = [{"type": "text", "text": each} if isinstance(each, str) else part(each) for each in parts]
    return [{"role": "user", "content": content}]


MESSAGES = user("Here are two pictures:", FIRST, SECOND, "Which of the two is the brighter one?")


def load(path, device="cpu", **options):
    return gemlet.load(path, threads=1, **exact(device), **{"cache": False, "progress": False} | options)


def settings(layout: str) -> dict:
    return {} if layout == GEMMA3 else {"image_tokens": BUDGET}


def ask(model, layout, messages, **options):
    return model.chat(messages, **GREEDY | settings(layout) | options)


def scores_of(reply) -> np.ndarray:
    """`[reply tokens, VOCAB]` log-probabilities."""
    rows = [sorted((other.token_id, other.logprob) for other in token.alternatives) for token in reply.logprobs]
    return np.array(rows)[..., 1]


def prompt_of(model, messages, **options) -> list[int | ImageSpan]:
    """What `chat` gives to the engine."""
    prompts, submit = [], model.engine.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.engine, "submit", lambda *given: prompts.append(given[1]) or submit(*given))
        model.chat_stream(messages, **options).close()
    return list(prompts[0].items)


def ids_of(items) -> list[int]:
    return [
        token for item in items for token in ([IMAGE_TOKEN] * item.count if isinstance(item, ImageSpan) else [item])
    ]


class Expected(NamedTuple):
    ids: list[int]
    inputs: dict
    logits: np.ndarray


@pytest.fixture(scope="module")
def expected(seeing):
    @cache
    def make(layout: str) -> Expected:
        ids, inputs = models.prepared(layout, MESSAGES)
        return Expected(ids, inputs, logits_of(seeing.reference(layout), ids, inputs))

    return make


@pytest.mark.parametrize("device", BOUND)
@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits(seeing, expected, layout, form, device):
    model, (ids, _, logits) = load(getattr(seeing, form)(layout), device), expected(layout)
    # The GGUF files have no vocabulary, so the views go between the reference's ids.
    expanded = (model._vision.expand(part(image), **settings(layout)) for image in (FIRST, SECOND))
    views = (item for items in expanded for item in items if isinstance(item, ImageSpan))
    starts = [at for at, token in enumerate(ids) if token != IMAGE_TOKEN or ids[at - 1] != IMAGE_TOKEN]
    items = [next(views) if ids[at] == IMAGE_TOKEN else ids[at] for at in starts]
    assert min(item.count for item in items if isinstance(item, ImageSpan)) > 2 * WINDOW
    reconfigure(model.engine, step_rows=50)  # the first step would end inside the first image
    assert ids[49] == ids[50] == IMAGE_TOKEN
    assert error_of(model.engine.logits(items), logits) < BOUND[device]


@pytest.mark.parametrize("device", BOUND)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reply_about_two_images(seeing, expected, layout, device):
    """Unlike `logits`, a reply skips the layers that a prompt's rows do not need."""
    model, (ids, inputs, _) = load(seeing.folder(layout), device), expected(layout)
    assert ids_of(prompt_of(model, MESSAGES, **settings(layout))) == ids
    reply = ask(model, layout, MESSAGES, max_tokens=3)
    assert reply.usage.prompt_tokens == len(ids)
    # As the reference would take this id for a place to put an image.
    assert IMAGE_TOKEN not in reply.token_ids[:-1]
    logits = logits_of(seeing.reference(layout), ids + reply.token_ids[:-1], inputs)[len(ids) - 1 :]
    assert error_of(scores_of(reply), log_softmax(logits)) < BOUND[device]


@pytest.mark.parametrize("layout", KINDS)
def test_steps_of_any_size_give_the_same_bits(seeing, layout):
    model, scores = load(seeing.folder(layout)), []
    for step_rows in (1000, 50, 7):
        reconfigure(model.engine, step_rows=step_rows)
        scores.append(scores_of(ask(model, layout, MESSAGES)))
    assert np.array_equal(scores[0], scores[1]) and np.array_equal(scores[0], scores[2])


@pytest.mark.parametrize("layout", KINDS)
def test_an_image_never_sees_a_later_one(seeing, layout):
    model = load(seeing.folder(layout))
    prompts = [prompt_of(model, user(FIRST, later), **settings(layout)) for later in (SECOND, THIRD)]
    second = max(at for at, item in enumerate(prompts[0]) if isinstance(item, ImageSpan))
    before = len(ids_of(prompts[0][:second]))
    one, other = map(model.engine.logits, prompts)
    assert np.array_equal(one[:before], other[:before])
    assert (one[before:] != other[before:]).any(axis=1).all()


@pytest.mark.parametrize("layout", KINDS)
def test_batched_equals_alone(seeing, layout):
    model, conversations = load(seeing.folder(layout)), [MESSAGES, user("No image."), user(THIRD, "And this?")]
    streams = [model.chat_stream(messages, **GREEDY | settings(layout)) for messages in conversations]
    for stream in streams:
        list(stream)
    for stream, messages in zip(streams, conversations, strict=True):
        assert np.array_equal(scores_of(stream.reply), scores_of(ask(model, layout, messages)))


def test_pan_and_scan(seeing):
    messages = user("A drawing:\n", picture(2688, 896), picture(300, 700, seed=4), picture(512, 500), "\nWhat is it?")
    model = load(seeing.folder(GEMMA3))
    for options, views in (({}, 4 + 3 + 1), ({"pan_and_scan": False}, 3)):
        ids, inputs = models.prepared(GEMMA3, messages, **options)
        items = prompt_of(model, messages, **options)
        assert (ids_of(items), len(inputs["pixel_values"])) == (ids, views)
        assert error_of(model.engine.logits(items), logits_of(seeing.reference(GEMMA3), ids, inputs)) < BOUND["cpu"]


@pytest.mark.parametrize("budget", [*BUDGETS, None])
def test_budgets_larger_than_a_step(seeing, budget):
    layout, messages = "gemma4-unified", user(picture(1920, 1080), "Read it.")
    model = load(seeing.folder(layout))
    reconfigure(model.engine, step_rows=128)
    ids, inputs = models.prepared(layout, messages, budget or 280)
    reply = ask(model, layout, messages, image_tokens=budget, max_tokens=1)
    assert reply.usage.prompt_tokens == len(ids)
    logits = logits_of(seeing.reference(layout), ids, inputs)[-1:]
    assert error_of(scores_of(reply), log_softmax(logits)) < BOUND["cpu"]


@pytest.mark.parametrize("layout", KINDS)
def test_cached_equals_cold_and_another_image_is_no_hit(seeing, layout):
    warm, cold = load(seeing.folder(layout), cache="memory"), load(seeing.folder(layout))
    opening = "Here are two pictures:"
    items = prompt_of(cold, MESSAGES, **settings(layout))
    first, second = (len(ids_of(items[:at])) for at, item in enumerate(items) if isinstance(item, ImageSpan))
    touched = SECOND.copy()
    touched.putpixel((60, 149), (255, 255, 255))
    follow_up = [{"role": "assistant", "content": [{"type": "text", "text": "The first."}]}, *user(THIRD, "And this?")]
    total = len(ids_of(items))
    # Messages, the tokens that an earlier prompt supplies, and the images left to encode.
    for messages, cached, encoded in [
        (MESSAGES, 0, 2),
        (MESSAGES, total - 1, 0),
        (user(opening, saved(FIRST, "BMP"), SECOND, "Which of the two is the brighter one?"), total - 1, 0),
        (user(opening, FIRST, THIRD, "Which of the two is the brighter one?"), second, 1),
        (user(opening, FIRST, touched, "Which of the two is the brighter one?"), second, 1),
        (user(opening, SECOND, FIRST, "Which of the two is the brighter one?"), first, 2),
        (MESSAGES + follow_up, total - len("model\n"), 1),
    ]:
        reports = []
        reply = ask(warm, layout, messages, on_progress=lambda *report, reports=reports: reports.append(report))
        assert (reply.usage.cached_tokens, reports.count(("image", 2, 2))) == (cached, encoded)
        assert np.array_equal(scores_of(reply), scores_of(ask(cold, layout, messages)))


@pytest.fixture
def towers(monkeypatch) -> list:
    """Grows by one whenever a model starts to read its image encoder's weights."""
    made, make = [], NativeBackend.block_runner
    monkeypatch.setattr(NativeBackend, "block_runner", lambda *given: made.append(None) or make(*given))
    return made


def test_an_image_read_by_an_earlier_process_is_not_encoded_again(seeing, towers):
    folder, question = seeing.folder(GEMMA3), "What is it? " * 45
    first, again = (ask(load(folder, cache=True), GEMMA3, user(FIRST, question)) for _ in range(2))
    assert (first.usage.cached_tokens, again.usage.cached_tokens, len(towers)) == (0, first.usage.prompt_tokens - 1, 1)
    assert np.array_equal(scores_of(first), scores_of(again))
    other = ask(load(folder, cache=True), GEMMA3, user(THIRD, question))
    assert other.usage.cached_tokens <= len("<>user\n<") and len(towers) == 2


def test_vision_weights_wait_for_an_image(seeing, towers, tmp_path):
    model = load(seeing.folder(GEMMA3))
    ask(model, GEMMA3, user("Only text."))
    assert not towers and "_encoder" not in vars(model._vision)
    for image in (FIRST, SECOND):
        ask(model, GEMMA3, user(image))
        assert len(towers) == 1
    (tmp_path / "model.gguf").hardlink_to(seeing.gguf(GEMMA3))
    (tmp_path / "mmproj.gguf").write_text("never opened")
    assert np.array_equal(load(tmp_path / "model.gguf").logits([2, 9]), load(seeing.gguf(GEMMA3)).logits([2, 9]))


@pytest.mark.parametrize("layout", [GEMMA3, "gemma4-e"])
def test_a_picture_is_the_same_however_it_is_stored(seeing, layout):
    model = load(seeing.folder(layout))

    def keys(data: bytes) -> list[bytes]:
        url = {"url": "data:image/png;base64," + base64.b64encode(data).decode()}
        items = prompt_of(model, [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}])
        return [item.key for item in items if isinstance(item, ImageSpan)]

    upright = keys(saved(FIRST))
    for orientation, store in STORED.items():
        exif, stored = Image.Exif(), Image.fromarray(store(np.asarray(FIRST)))
        exif[ExifTags.Base.Orientation] = orientation
        assert keys(saved(stored, exif=exif)) == upright
        assert (keys(saved(stored)) == upright) == (orientation == 1)
    ink = lettering()
    on_white = Image.fromarray(255 - np.asarray(ink))
    assert keys(saved(Image.merge("LA", [Image.new("L", ink.size), ink]))) == keys(saved(on_white))


def test_text_cannot_pose_as_an_image(seeing):
    model = load(seeing.folder(GEMMA3))
    ids = ids_of(prompt_of(model, user("<start_of_image><image_soft_token>", FIRST, "<end_of_image>")))
    assert [ids.count(token) for token in range(VOCAB - 3, VOCAB)] == [1, 1, models.GEMMA3_TOKENS]


def test_refusals_leave_the_model_usable(seeing, towers):
    model = load(seeing.folder(GEMMA3), context=100)
    audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    for messages, error, message in [
        (user(FIRST, saved(SECOND)[:300]), GemletError, "damaged"),
        (user(Image.new("1", (9000, 9000))), GemletError, "over the limit of 80,000,000 pixels"),
        ([{"role": "user", "content": [audio]}], GemletError, "holds audio"),
        ([{"role": "system", "content": [part(FIRST)]}, *user("?")], GemletError, "in a user message"),
        (user(FIRST, SECOND, THIRD), ContextError, r"has 1\d\d tokens, but .* is 100"),
    ]:
        with pytest.raises(error, match=message):
            model.chat(messages)
    assert not towers
    assert ask(model, GEMMA3, user(FIRST)).usage.completion_tokens == 4


@pytest.mark.parametrize(("layout", "message"), [("gemma3", "reads only text"), ("gemma3n", "Gemma 3n on text only")])
def test_a_model_that_cannot_see_says_so(tiny, layout, message):
    folder = tiny.save(tiny.reference(layout), f"{layout}-chatting")
    models.tokenizer(GEMMA3).save_pretrained(folder)
    with pytest.raises(GemletError, match=message):
        load(folder).chat(user(FIRST, "What is it?"))


def test_the_command_line(seeing, tmp_path):
    folder, files = seeing.folder("gemma4-e"), [tmp_path / "one.png", tmp_path / "two.png"]
    for image, file in zip((FIRST, SECOND), files, strict=True):
        image.save(file)
    command = [sys.executable, "-m", "gemlet", "run", "Which?", "-m", folder, "--threads", "1", "--device", "cpu"]
    command += ["--json", "--temperature", "0", "--max-tokens", "4", "--image-tokens", "70"]
    done = subprocess.run([*command, "--image", files[0], "--image", files[1]], input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr
    found, reply = json.loads(done.stdout), ask(load(folder), "gemma4-e", user(*files, "Which?"), ignore_eos=False)
    assert (found["token_ids"], found["usage"]["prompt_tokens"]) == (reply.token_ids, reply.usage.prompt_tokens)
