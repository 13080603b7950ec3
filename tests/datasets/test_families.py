"""What is learnt from a conversation in Qwen's and Mistral's templates."""

import pytest

from gemlet.chat import ChatFormat
from gemlet.chat.tools import read_tools
from tests.chat.test_format import with_template
from tests.datasets.samples import TOOL_TALK, WEATHER, say
from tests.datasets.test_encoding import PROMPTED_CALLS, encode, exchanges, learnt
from tests.tokenizer.families import NAMES
from tests.tokenizer.vocabularies import show


@pytest.mark.parametrize("source", ["from_folder", "from_gguf"])
@pytest.mark.parametrize("name", NAMES)
def test_replies_and_their_ends_are_learnt_after_the_prompts_of_inference(samples, name, source):
    tokenizer, family = getattr(samples[name], source), samples[name].family
    examples = encode(tokenizer, family.name, TOOL_TALK, [WEATHER])
    if "qwen" in name:
        replies = [text.replace("\n\n", "\n") + "⟦<|im_end|>⟧" for text in PROMPTED_CALLS]
        replies = [
            text.replace("<tool_call>", "⟦<tool_call>⟧").replace("</tool_call>", "⟦</tool_call>⟧") for text in replies
        ]
    else:
        replies = [("" if name == "tekken" else " ") + text + "⟦</s>⟧" for text in PROMPTED_CALLS]
    assert learnt(tokenizer, examples) == replies
    chat = ChatFormat(tokenizer, family)
    prompts = [chat.render(TOOL_TALK[:start], tools=read_tools([WEATHER])) for start in (2, 4, 7, 9)]
    assert [prompt for prompt, _ in exchanges(examples)] == prompts


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reasoning", ["", "Add them.\n"])
@pytest.mark.filterwarnings("ignore:Rows whose reasoning")
def test_an_exchange_equals_transformers(samples, name, reasoning):
    sample, messages = samples[name], [say("user", "1 + 2?"), say("assistant", "It is 3.", reasoning_content=reasoning)]
    (example,) = encode(sample.from_gguf, sample.family.name, messages)
    expected = sample.reference.apply_chat_template(messages, return_dict=False)
    assert [*example.tokens, example.targets[-1]] == (expected[:-1] if "qwen" in name else expected)  # a line break


@pytest.mark.parametrize("opened", [False, True])
def test_thoughts_are_learnt_in_their_turn_and_leave_the_history(samples, opened):
    tokenizer = samples["qwen3"].from_gguf
    if opened:
        tokenizer = with_template(tokenizer, tokenizer.template + "{{ '<think>\\n' if enable_thinking }}")
    messages = [
        *(say("user", "A"), say("assistant", "B", reasoning="Ponder.")),
        *(say("user", "C"), say("assistant", "D")),
    ]
    examples = encode(tokenizer, samples["qwen3"].family.name, messages)
    start = "" if opened else "⟦<think>⟧\n"
    assert learnt(tokenizer, examples) == [f"{start}Ponder.\n⟦</think>⟧\n\nB⟦<|im_end|>⟧", "D⟦<|im_end|>⟧"]
    assert "Ponder" not in show(tokenizer, examples[-1].tokens)


def test_a_thought_spelled_in_a_reply_is_text_and_is_warned_of(samples):
    sample, reply = samples["qwen3"], "<think>Hm.</think>B"
    with pytest.warns(UserWarning, match="spell <think>.*reasoning"):
        examples = encode(sample.from_gguf, sample.family.name, [say("user", "A"), say("assistant", reply)])
    assert learnt(sample.from_gguf, examples) == [reply + "⟦<|im_end|>⟧"]
