"""The template that tuning stores with a base model gives other engines the prompts that the model was tuned on."""

import pytest

from gemlet.chat import ChatFormat
from gemlet.chat.tools import read_tools
from gemlet.datasets import tuning_template
from gemlet.model.family import FAMILIES
from tests.chat.test_format import ORDINARY, with_template
from tests.datasets.samples import TOOL_TALK, WEATHER, say
from tests.tokenizer.vocabularies import from_gguf, letters, write_vocabulary

PARTS = [{"type": "text", "text": text} for text in (" One ", "two ")]
CONVERSATIONS = [
    *((messages, None) for messages in ORDINARY),
    ([say("system", "Alone.")], None),
    ([say("system", ""), say("user", "A")], None),
    ([say("developer", PARTS), say("system", " More. "), say("user", PARTS)], None),
    ([say("system", "S"), say("assistant", "A"), say("user", "B"), say("user", PARTS), say("system", "Late.")], None),
    ([say("user", "Hi")], [WEATHER, {"type": "function", "function": {"name": "now"}}]),
    *((TOOL_TALK[:end], [WEATHER]) for end in (2, 7, 9)),
]


@pytest.mark.parametrize(
    ("source", "family", "thinking"),
    [("gemma4", "gemma4", False), ("gemma4", "gemma4", True), ("gemma3", "gemma3", False), ("smol", "llama", False)],
)
def test_gemlet_and_transformers_give_the_prompts_of_the_bare_model(source, family, thinking, request):
    from transformers.utils.chat_template_utils import render_jinja_template

    bare = with_template(request.getfixturevalue(source), None)
    template = tuning_template(bare, FAMILIES[family])
    chats = ChatFormat(bare, FAMILIES[family]), ChatFormat(with_template(bare, template), FAMILIES[family])
    reference = request.getfixturevalue("reference4") if family == "gemma4" else None
    for messages, tools in CONVERSATIONS:
        without, stored = (chat.render(messages, tools=read_tools(tools), thinking=thinking) for chat in chats)
        assert stored == without
        options = {"tools": tools, "chat_template": template, "add_generation_prompt": True}
        (text,), _ = render_jinja_template([messages], bos_token="<bos>", enable_thinking=thinking, **options)
        assert text == b"".join(bare.piece(token) or bare.name(token).encode() for token in without).decode()
        if reference:
            assert reference.apply_chat_template(messages, enable_thinking=thinking, **options)["input_ids"] == without


def test_a_finished_conversation_opens_no_turn(reference4, gemma4):
    template = tuning_template(with_template(gemma4, None), FAMILIES["gemma4"])
    text = reference4.apply_chat_template(TOOL_TALK[1:3], chat_template=template, tokenize=False)
    assert text == "<bos><|turn>user\nHello<turn|>\n<|turn>model\nGood day.<turn|>\n"


def test_no_template_for_a_model_that_has_one_or_can_have_none(gemma4, smol, tmp_path):
    assert tuning_template(gemma4, FAMILIES["gemma4"]) is None
    assert tuning_template(smol, FAMILIES["llama"]) is None
    assert (
        tuning_template(from_gguf(write_vocabulary(tmp_path / "v.gguf", **letters()), gemma=False), FAMILIES["llama"])
        is None
    )


def test_the_first_release_s_template_is_still_recognised(gemma3):
    stored = "{#- gemlet: the template of a base model, whose replies end with its end-of-text token. -#}..."
    assert tuning_template(with_template(gemma3, stored), FAMILIES["gemma3"]) == stored
