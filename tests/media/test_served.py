"""An image over HTTP, in each protocol."""

import base64

import ollama
import pytest

import gemlet
from tests.media.models import GEMMA3, GEMMA3_TOKENS, part, picture, saved
from tests.server.serving import in_thread

TEXT = {"type": "text", "text": "What is it?"}
GREEDY = {"temperature": 0, "regex": "[a-z]{24}"}  # random weights may choose tokens that spell nothing


@pytest.fixture(scope="module")
def model(seeing):
    return gemlet.load(seeing.folder(GEMMA3), threads=1, device="cpu", cache=False, progress=False)


def test_every_protocol_sees_the_image_that_python_does(model):
    images = [picture(90, 60, seed) for seed in (1, 2)]
    expected, other = (
        model.chat([{"role": "user", "content": [part(image), TEXT]}], max_tokens=24, logprobs=0, **GREEDY)
        for image in images
    )
    assert expected.text != other.text and expected.usage.prompt_tokens > GEMMA3_TOKENS
    data = base64.b64encode(saved(images[0])).decode()
    url, options = f"data:image/png;base64,{data}", {"model": "m", "extra_body": GREEDY}

    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    with in_thread(model) as server:
        messages = user({"type": "image_url", "image_url": {"url": url}}, TEXT)
        chat = server.openai.chat.completions.create(messages=messages, max_tokens=24, logprobs=True, **options)
        assert [one.logprob for one in chat.choices[0].logprobs.content] == [one.logprob for one in expected.logprobs]

        items = user({"type": "input_image", "image_url": url}, TEXT | {"type": "input_text"})
        assert server.openai.responses.create(input=items, max_output_tokens=24, **options).output_text == expected.text

        messages = user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, TEXT)
        message = server.anthropic.messages.create(messages=messages, max_tokens=24, **options)
        counted = server.anthropic.messages.count_tokens(model="m", messages=messages)
        assert (message.content[0].text, counted.input_tokens) == (expected.text, expected.usage.prompt_tokens)

        reply = ollama.Client(server.url, trust_env=False).generate(
            "m", TEXT["text"], images=[saved(images[0])], options=GREEDY
        )
        assert (reply.response, reply.prompt_eval_count) == (expected.text, expected.usage.prompt_tokens)
