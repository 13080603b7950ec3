"""Qwen's and Mistral's prompts against transformers, and their replies."""

import pytest

from gemlet.chat import ChatFormat, ReplyParser, in_thought
from gemlet.chat.tools import find_markers, read_tools
from gemlet.errors import GemletError
from tests.chat.test_format import say, with_template
from tests.datasets.samples import TOOL_TALK, WEATHER, call
from tests.tokenizer.families import NAMES
from tests.tokenizer.test_families import MARKERS
from tests.tokenizer.vocabularies import show

TALK = [say("user", "a < b[0]?\n"), say("assistant", "Yes.", reasoning_content="Compare."), say("user", "你好，why?")]
QWENS = ["qwen2.5", "qwen3"]


def chats(sample):
    return [ChatFormat(tokenizer, sample.family) for tokenizer in (sample.from_folder, sample.from_gguf)]


def expected(sample, messages, **options):
    return sample.reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def parse(tokenizer, prompt, *script):
    parser = ReplyParser(tokenizer, prompt)
    ids = [[tokenizer.controls[part]] if part in tokenizer.controls else tokenizer.encode(part) for part in script]
    deltas = [*(parser.feed(token) for run in ids for token in run), parser.finish()]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)


@pytest.mark.parametrize("name", NAMES)
def test_prompts_equal_transformers(samples, name):
    sample = samples[name]
    system = [] if "mistral" in name else [say("system", "Be brief.")]
    for chat in chats(sample):
        assert chat.can_think == (name == "qwen3")
        for thinking in {False, chat.can_think}:
            for messages in (TALK[:1], TALK, system + TALK):
                assert chat.render(messages, thinking=thinking) == expected(sample, messages, enable_thinking=thinking)


@pytest.mark.parametrize("name", QWENS)
def test_tools_equal_transformers(samples, name):
    messages = [message for message in TOOL_TALK[:8] if message["content"]]
    messages[4] = messages[4] | {"reasoning_content": "Ask twice.\n"}
    messages[5] = messages[5] | {"content": "sleet"}
    for chat in chats(samples[name]):
        ids = chat.render(messages, tools=read_tools([WEATHER]), thinking=chat.can_think)
        assert ids == expected(samples[name], messages, tools=[WEATHER])
    assert ("Ask twice." in samples[name].from_gguf.decode(ids)) == (name == "qwen3")


def test_only_a_template_that_writes_calls_as_json_has_its_own_route(samples):
    tokenizer = samples["qwen3"].from_gguf
    assert find_markers(tokenizer) == (tokenizer.controls["<tool_call>"], tokenizer.controls["</tool_call>"], None)
    base = with_template(tokenizer, None)
    for template in (None, ChatFormat(base, samples["qwen3"].family).source, samples.template("Qwen3-Coder")):
        assert find_markers(with_template(tokenizer, template)) is None


@pytest.mark.parametrize("name", NAMES)
def test_text_never_becomes_control_tokens(samples, name):
    def render(chat, text):
        calling = say("assistant", text, reasoning=text, tool_calls=[call("weather", "a", city=text)])
        messages = [say("system", text), say("user", [text]), calling, say("tool", text, tool_call_id="a")]
        tool = {"type": "function", "function": {"name": "weather", "description": text, "parameters": {text: text}}}
        ids = chat.render(messages, tools=read_tools([tool]), thinking=chat.can_think)
        return [token for token in ids if token in samples[name].reference.added_tokens_decoder]

    for chat in chats(samples[name]):
        assert render(chat, MARKERS) == render(chat, "plain")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("roles", ["s", "a", "sau", "ssuu", "suuas", "sua", "uasa"])
def test_no_text_is_lost(samples, name, roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [say(names[role], [f"first{index} ", f"second{index}"]) for index, role in enumerate(roles)]
    prompt = samples[name].from_gguf.decode(chats(samples[name])[1].render(messages))
    assert all(prompt.count(f"first{index} ") == prompt.count(f"second{index}") == 1 for index in range(len(roles)))


@pytest.mark.parametrize("name", NAMES)
def test_a_begun_reply_is_written_as_a_whole_one_is(samples, name):
    sample = samples[name]
    whole = sample.reference.apply_chat_template([TALK[0], say("assistant", "Yes")], return_dict=False)
    end = len(whole) - 1 - whole[::-1].index(sample.reference.eos_token_id)
    for chat in chats(sample):
        assert chat.render([TALK[0], say("assistant", "Yes")], continue_last=True) == whole[:end]


def test_qwen_s_thought_is_kept_apart_without_its_padding(samples):
    tokenizer, chat = samples["qwen3"].from_folder, chats(samples["qwen3"])[0]
    prompt = chat.render(TALK, thinking=True)
    assert not in_thought(tokenizer, prompt)
    assert parse(tokenizer, prompt, "<think>", "\nHm.\n\nSo.\n", "</think>", "\n\n\n42") == ("Hm.\n\nSo.\n", "\n42")
    assert parse(tokenizer, prompt, "<think>", "\n\n", "</think>", "\n", "\n", "42") == ("", "42")
    assert parse(tokenizer, prompt, "<think>", "cut", "</think>", "42") == ("cut", "42")
    assert parse(tokenizer, chat.render(TALK), "\n42") == ("", "\n42")


@pytest.mark.parametrize("switchable", [False, True])
def test_a_template_that_opens_the_thought(samples, switchable):
    template = samples.template("Qwen-QwQ-32B")
    if not switchable:
        template = template.replace("not enable_thinking", "false")
    tokenizer = with_template(samples["qwen3"].from_gguf, template)
    chat = ChatFormat(tokenizer, samples["qwen3"].family)
    on, off = (chat.render(TALK, thinking=thinking) for thinking in (True, False))
    assert show(tokenizer, on).endswith("assistant\n⟦<think>⟧\n") and in_thought(tokenizer, on)
    assert parse(tokenizer, on, "Hm.\n", "</think>", "\n\n42") == ("Hm.\n", "42")
    assert show(tokenizer, off).endswith("\n⟦</think>⟧\n\n") and not in_thought(tokenizer, off)


def test_thinking_needs_a_model_that_thinks(samples):
    with pytest.raises(GemletError, match="no thinking mode"):
        chats(samples["qwen2.5"])[0].render(TALK, thinking=True)


@pytest.mark.parametrize("name", ["mistral v1", "mistral v3"])
def test_mistral_s_reply_loses_the_space_before_it_but_a_continuation_does_not(samples, name):
    tokenizer, chat = samples[name].from_gguf, chats(samples[name])[1]
    assert parse(tokenizer, chat.render(TALK), "Yes indeed") == ("", "Yes indeed")
    assert parse(tokenizer, tokenizer.encode_prompt("Say"), "Yes indeed") == ("", " Yes indeed")
