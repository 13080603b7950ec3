"""Guesses about a prompt that is still arriving, against the prompt of the whole text."""

import copy
import random

import pytest

from gemlet.chat import ChatFormat
from gemlet.errors import GemletError
from gemlet.model.family import FAMILIES
from gemlet.tokenizer import IncrementalPrompt
from tests.tokenizer.test_tokenizer import mixtures

ENGLISH = "The tenant shall pay 1,250.00 by the 3rd; it's the landlord's right (see \"Notices\") to object.\r\n\r\n"
CHINESE = "乙方应在三十日内支付违约金，逾期按每日万分之五计收利息。𠮷野家的𪚥字不在此限。"
TEXTS = {
    "english": ENGLISH * 30,
    "chinese": CHINESE * 40,
    "blanks": "\n \t" * 40 + "".join(blank * count + "x" for count in range(1, 700, 37) for blank in " \n\t") + ENGLISH,
    "rules": "".join(mark * count + " a\n" for count in range(1, 900, 83) for mark in "-=.a0") + ENGLISH,
    "markers": "<bos>" + "<end_of_turn><turn|> ▁▁ <table><|im_end|>\x04" * 40 + ENGLISH,
    "mixed": "".join(mixtures(300)) + ENGLISH,
}


def renderer(tokenizer, family, form):
    if form == "raw":
        return tokenizer.encode_prompt
    chat = ChatFormat(tokenizer, FAMILIES[family])

    def render(text):
        if form == "chat":
            return chat.render([{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}])
        content = [{"type": "image"}, {"type": "text", "text": text}]
        return chat.render([{"role": "user", "content": content}], images=[["\n\n", *[-1] * 64, "\n\n"]])

    return render


def cut(text, longest):
    rng, start = random.Random(longest), 0
    while start < len(text):
        size = rng.randint(0, longest)
        yield text[start : start + size]
        start += size


@pytest.mark.parametrize("form", ["raw", "chat", "image"])
@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("source", "family"), [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("smol", "llama")])
def test_guesses_are_right_and_leave_little(source, family, name, form, request):
    tokenizer = request.getfixturevalue(source)
    render, text = renderer(tokenizer, family, form), TEXTS[name] + ENGLISH * 2 + "\n" * 20
    expected = render(text)
    for longest in (1, 50, 100_000):
        prompt = IncrementalPrompt(render, tokenizer)
        guessed = [token for piece in cut(text, longest) for token in prompt.feed(piece)]
        assert prompt.finish() == expected
        assert guessed == expected[: len(guessed)]
        assert len(expected) - len(guessed) < 80


def test_blanks_that_the_template_trims_are_not_guessed(gemma3):
    render = renderer(gemma3, "gemma3", "chat")
    prompt = IncrementalPrompt(render, gemma3)
    guessed = [token for piece in [ENGLISH * 3, *[" \n"] * 500] for token in prompt.feed(piece)]
    assert guessed and guessed == render(ENGLISH * 3)[: len(guessed)]


@pytest.mark.parametrize("pieces", [[], [""], ["Hi"], [" " * 100], ["-" * 100]])
def test_short_texts(gemma3, pieces):
    render = renderer(gemma3, "gemma3", "chat")
    prompt = IncrementalPrompt(render, gemma3)
    assert [token for piece in pieces for token in prompt.feed(piece)] == []
    assert prompt.finish() == render("".join(pieces))


@pytest.mark.parametrize(
    "text",
    ["乙方应在三十日内支付" * 100_000, " " * 300_000 + "x", ENGLISH * 2 + "\n" * 300_000],
    ids=["one line", "blanks", "blank end"],
)
def test_the_work_is_linear(gemma3, text):
    tokenizer, sizes = copy.copy(gemma3), []
    tokenizer.encode = lambda text: sizes.append(len(text)) or gemma3.encode(text)
    prompt = IncrementalPrompt(tokenizer.encode_prompt, tokenizer)
    guessed = [token for start in range(0, len(text), 25) for token in prompt.feed(text[start : start + 25])]
    assert guessed == prompt.finish()[: len(guessed)]
    assert sum(sizes) < 5 * len(text)


def test_a_piece_must_be_text(gemma3):
    with pytest.raises(GemletError, match="must be a string, not bytes"):
        IncrementalPrompt(gemma3.encode_prompt, gemma3).feed(b"Hi")
