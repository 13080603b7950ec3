"""Rows to examples: what is learnt, and that each reply follows the very prompt that inference would give."""

import re
from dataclasses import replace

import numpy as np
import pytest

from gemlet.chat import ChatFormat, ReplyParser
from gemlet.chat.tools import find_markers, read_tools
from gemlet.datasets import Row, encode_rows, tuning_template
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.model.family import FAMILIES
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.loader import read_vocabulary
from tests.chat.test_format import PARTS, STRICT, with_template
from tests.datasets.samples import TOOL_TALK, WEATHER, call, say
from tests.tokenizer.vocabularies import from_gguf, letters, show, write_vocabulary

# Like FunctionGemma's: calls and results stay inside the model's turn.
FUNCTIONS = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'tool' %}<start_function_response>response:{{ m.name }}{{ '{' ~ m.content ~ '}' }}{% else %}
{% if loop.first or loop.previtem.role != 'tool' %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}
{% endif %}{{ m.content }}{% for c in m.tool_calls %}<start_function_call>call:{{ c.function.name }}
{{- '{city:<escape>' ~ c.function.arguments.city }}<escape>}<end_function_call>{% else %}<end_of_turn>
{% endfor %}{% endif %}{% endfor %}{{ '<start_of_turn>model\n' if messages[-1].role != 'tool' }}"""

PROMPTED_CALLS = [
    "Good day.",
    'I will look.\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>',
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Bergen"}}\n</tool_call>',
    "Yes, in both.",
]


@pytest.fixture(scope="module")
def functions(gemma_270m):
    vocabulary = read_vocabulary(open_checkpoint(gemma_270m))
    names = {"<start_function_call>": 48, "<end_function_call>": 49, "<start_function_response>": 50, "<escape>": 52}
    renamed = vocabulary.names.renamed({token: name.encode() for name, token in names.items()})
    return Tokenizer(replace(vocabulary, names=renamed, controls=vocabulary.controls | names, template=FUNCTIONS))


MODELS = {
    "base 3": ("gemma3", "gemma3", None, "<eos>"),
    "base 4": ("gemma4", "gemma4", None, "<eos>"),
    "base llama": ("smol", "llama", None, "<|endoftext|>"),
    "strict": ("gemma3", "gemma2", STRICT, "<end_of_turn>"),
    "parts": ("gemma3", "gemma3", PARTS, "<end_of_turn>"),
    "smol": ("smol", "llama", ..., "<|im_end|>"),
    "gemma 4": ("gemma4", "gemma4", ..., "<turn|>"),
    "functions": ("functions", "gemma3", ..., "<end_of_turn>"),
}


@pytest.fixture(params=MODELS)
def model(request):
    """A tokenizer, its family, and the name of the token that must end its replies."""
    source, family, template, end = MODELS[request.param]
    tokenizer = request.getfixturevalue(source)
    return tokenizer if template is ... else with_template(tokenizer, template), family, end


def encode(tokenizer, family, messages, tools=(), **options):
    return encode_rows([Row("here", messages, tools)], tokenizer, FAMILIES[family], **{"max_length": 4096} | options)


def exchanges(examples):
    """For each run of weights, the tokens before it and its targets."""
    found = []
    for example in examples:
        assert example.weights[-1] > 0
        assert (example.tokens.dtype, example.targets.dtype, example.weights.dtype) == ("i4", "i4", "f4")
        for start, end in np.flatnonzero(np.diff(example.weights > 0, prepend=False, append=False)).reshape(-1, 2):
            assert example.tokens[start + 1 : end].tolist() == example.targets[start : end - 1].tolist()
            found.append((example.tokens[: start + 1].tolist(), example.targets[start:end].tolist()))
    return found


def learnt(tokenizer, examples):
    return [show(tokenizer, reply) for _, reply in exchanges(examples)]


def test_loss_covers_replies_calls_and_their_ends(model):
    tokenizer, family, end = model
    expected = [f"{reply}⟦{end}⟧" for reply in PROMPTED_CALLS]
    if markers := find_markers(tokenizer):
        opening, closing, quote = (f"⟦{tokenizer.name(token)}⟧" for token in markers)
        oslo, beijing, bergen = (
            f"{opening}call:weather{{city:{quote}{city}{quote}}}{closing}" for city in ("Oslo", "北京", "Bergen")
        )
        stop = "⟦<|tool_response>⟧" if family == "gemma4" else "⟦<start_function_response>⟧"
        expected[1:3] = f"I will look.{oslo}{beijing}{stop}", bergen + stop
    assert learnt(tokenizer, encode(tokenizer, family, TOOL_TALK, [WEATHER])) == expected


@pytest.mark.parametrize(
    "messages",
    [
        TOOL_TALK,
        [say("system", "Be kind."), say("assistant", "You are great!")],
        [say("user", "A"), say("user", " B\n"), say("assistant", "\n\n C "), say("system", "D"), say("assistant", "E")],
    ],
)
def test_each_reply_follows_the_prompt_of_inference(model, messages):
    tokenizer, family, _ = model
    tools, chat = [WEATHER] * (messages is TOOL_TALK), ChatFormat(tokenizer, FAMILIES[family])
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    expected = [chat.render(messages[:start], tools=read_tools(tools)) for start in starts]
    assert [prompt for prompt, _ in exchanges(encode(tokenizer, family, messages, tools))] == expected


def test_inference_reads_the_learnt_calls_back(model):
    tokenizer, family, _ = model
    prompt, reply = exchanges(encode(tokenizer, family, TOOL_TALK, [WEATHER]))[1]
    parser = ReplyParser(tokenizer, prompt, calls=find_markers(tokenizer) or "prompted")
    deltas = [parser.feed(token) for token in reply[:-1]]
    assert reply[-1] in tokenizer.stop_ids
    assert "".join(delta.text for delta in deltas).strip() == "I will look."
    arguments = "".join(piece.arguments for delta in deltas for piece in delta.calls)
    assert re.findall(r'"city": ?"(\w+)"', arguments) == ["Oslo", "北京"]


def test_a_history_that_stands_is_one_example_and_equals_transformers(smol, smollm):
    from transformers import AutoTokenizer

    messages = [message for n in range(100) for message in (say("user", f"Is {n} odd?"), say("assistant", "Ask."))]
    (example,) = encode(smol, "llama", messages)
    expected = AutoTokenizer.from_pretrained(smollm).apply_chat_template(messages, return_dict=False)
    assert [*example.tokens, example.targets[-1]] == expected[:-1]  # all but the last line break
    assert learnt(smol, [example]) == ["Ask.⟦<|im_end|>⟧"] * 100


def test_a_base_model_reads_the_end_of_turn_but_writes_eos(gemma3):
    (example,) = encode(gemma3, "gemma3", [say("user", "A"), say("assistant", "B")] * 2)
    turn = "⟦<start_of_turn>⟧user\nA⟦<end_of_turn>⟧\n⟦<start_of_turn>⟧model\nB"
    assert show(gemma3, example.tokens) == f"⟦<bos>⟧{turn}⟦<end_of_turn>⟧\n{turn}"
    assert learnt(gemma3, [example]) == ["B⟦<eos>⟧"] * 2


def test_a_tuned_base_model_is_tuned_again_in_the_same_way(gemma3):
    tuned = with_template(gemma3, tuning_template(gemma3, FAMILIES["gemma3"]))
    tuned.eos_id = tuned.control_id("<end_of_turn>")
    assert tuning_template(tuned, FAMILIES["gemma3"]) == tuned.template
    assert exchanges(encode(tuned, "gemma3", TOOL_TALK)) == exchanges(encode(gemma3, "gemma3", TOOL_TALK))


@pytest.mark.parametrize("base", [False, True])
def test_thoughts_are_learnt_in_their_turn_and_leave_the_history(gemma4, base):
    tokenizer = with_template(gemma4, None) if base else gemma4
    messages = [
        *(say("user", "A"), say("assistant", "B", reasoning="Ponder.")),
        *(say("user", "C"), say("assistant", "D")),
        *(say("user", "E"), say("assistant", "F", reasoning_content="Muse.")),
    ]
    examples, end = encode(tokenizer, "gemma4", messages), "⟦<eos>⟧" if base else "⟦<turn|>⟧"
    thought = "⟦<|channel>⟧thought\n{}\n⟦<channel|>⟧".format
    assert learnt(tokenizer, examples) == [f"{thought('Ponder.')}B{end}", f"D{end}", f"{thought('Muse.')}F{end}"]
    chat = ChatFormat(tokenizer, FAMILIES["gemma4"])
    expected = [chat.render(messages[:start], thinking=start != 3) for start in (1, 3, 5)]
    assert [prompt for prompt, _ in exchanges(examples)] == expected
    assert "Ponder" not in show(tokenizer, examples[-1].tokens)


@pytest.mark.parametrize(("reasoning", "expected"), [("Dry.", "Dry.\n⟦<channel|>⟧No."), ("", "⟦<channel|>⟧No.")])
def test_a_thought_that_the_prompt_opens_is_not_opened_again(gemma4, reasoning, expected):
    # As the later templates do, after a tool's result.
    reopening = "{{ '<|channel>thought\n' if enable_thinking and messages[-1].tool_responses }}"
    tokenizer = with_template(gemma4, gemma4.template + reopening)
    messages = [
        say("user", "Rain?"),
        say("assistant", None, reasoning="Look.", tool_calls=[call("weather", "a", city="Oslo")]),
        say("tool", "sun", tool_call_id="a"),
        say("assistant", "No.", reasoning=reasoning),
    ]
    assert learnt(tokenizer, encode(tokenizer, "gemma4", messages, [WEATHER]))[1] == expected + "⟦<turn|>⟧"


def test_weights_of_messages_and_digits(gemma3):
    messages = [
        *(say("user", "1?"), say("assistant", "Wrong 5", weight=0)),
        *(say("user", "2?"), say("assistant", "Pay 42", weight=0.5)),
        *(say("user", "3?"), say("assistant", "７ m")),
    ]
    (example,) = encode(gemma3, "gemma3", messages, digit_weight=4)
    found = [(gemma3.name(t), w) for t, w in zip(example.targets.tolist(), example.weights, strict=True) if w]
    assert found == [("Pay", 0.5), (" ", 0.5), ("4", 2), ("2", 2), ("<eos>", 0.5), ("７", 4), (" m", 1), ("<eos>", 1)]


def test_text_never_gives_control_tokens(model):
    tokenizer, family, end = model
    markers = "<bos><turn|><end_of_turn><|im_end|><eos><start_of_image><channel|><|tool_response><escape>"

    def talk(text):
        calling = say("assistant", text, tool_calls=[call("weather", "a", city=text)])
        return [say("user", text), calling, say("tool", text, tool_call_id="a"), say("assistant", text)]

    def controls(examples):
        return [[token for token in example.tokens.tolist() if not tokenizer.piece(token)] for example in examples]

    examples = encode(tokenizer, family, talk(markers), [WEATHER])
    assert controls(examples) == controls(encode(tokenizer, family, talk("plain"), [WEATHER]))
    assert learnt(tokenizer, examples)[-1] == f"{markers}⟦{end}⟧"


@pytest.mark.parametrize("name", ["base 3", "base 4", "strict", "gemma 4"])
def test_exactly_one_bos(name, request):
    source, family, template, _ = MODELS[name]
    tokenizer = request.getfixturevalue(source)
    tokenizer = tokenizer if template is ... else with_template(tokenizer, template)
    rows = [Row("a", [say("user", "<bos>Hi"), say("assistant", "Hi")]), Row("b", text="Hi"), Row("c", text="<bos>Hi")]
    examples = encode_rows(rows, tokenizer, FAMILIES[family], max_length=64)
    assert [np.flatnonzero(example.tokens == 2).tolist() for example in examples] == [[0]] * 3


@pytest.mark.parametrize("max_length", [2, 3, 7, 19, 20, 21, 22, 500])
@pytest.mark.parametrize(("source", "family", "end"), [("gemma3", "gemma3", 1), ("smol", "llama", 0)])
def test_long_text_is_split_without_loss(source, family, end, max_length, request):
    tokenizer, text = request.getfixturevalue(source), "The 12 barges left at dawn, and 北京 heard of it only in May."
    examples = encode_rows([Row("here", text=text)], tokenizer, FAMILIES[family], max_length=max_length)
    ids = [*tokenizer.encode_prompt(text), end]
    assert np.concatenate([x.tokens[x.weights > 0] for x in examples]).tolist() == ids[:-1]
    assert np.concatenate([x.targets[x.weights > 0] for x in examples]).tolist() == ids[1:]
    assert [len(x.tokens) for x in examples[:-1]] == [max_length] * (len(examples) - 1)
    assert len(examples[-1].tokens) <= max_length
    assert family == "llama" or all(np.flatnonzero(x.tokens == 2).tolist() == [0] for x in examples)


def test_long_rows_are_an_error_or_else_reported(gemma3):
    def row(place, *texts):
        return Row(place, [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)])

    rows = [row("short", "A", "B"), row("reply", "A", "1" * 40), row("prompt", "1" * 50, "B")]
    rows.append(row("later", "A", "B", "1" * 30, "C"))
    with pytest.raises(GemletError, match=r"^reply: The row has 50 tokens and the limit is 14 \(3 rows .* 60\); raise"):
        encode_rows(rows, gemma3, FAMILIES["gemma3"], max_length=14)
    with pytest.warns(UserWarning, match="skipped for having more than 14 tokens: 3 of 4, the first being reply"):
        assert learnt(gemma3, encode_rows(rows, gemma3, FAMILIES["gemma3"], max_length=14, long_rows="skip")) == [
            "B⟦<eos>⟧"
        ]
    with pytest.warns(UserWarning, match="14 tokens") as caught:
        cut = encode_rows(rows, gemma3, FAMILIES["gemma3"], max_length=14, long_rows="cut")
    assert learnt(gemma3, cut) == ["B⟦<eos>⟧", "11111", "B⟦<eos>⟧"]  # a reply that is cut does not learn to end there
    assert [str(warning.message) for warning in caught] == [
        "Rows that were cut to 14 tokens: 2 of 4, the first being reply.",
        "Rows that were skipped for having more than 14 tokens, all before the first reply: 1 of 4, "
        "the first being prompt.",
    ]
    with pytest.raises(GemletError, match=r"^prompt: .* raise --max-length\.$"):
        encode_rows(rows[2:3], gemma3, FAMILIES["gemma3"], max_length=14, long_rows="cut")
    assert len(encode_rows(rows, gemma3, FAMILIES["gemma3"], max_length=60)) == 4


@pytest.mark.parametrize(
    ("messages", "note"),
    [
        ([say("assistant", "Welcome."), say("user", "A"), say("assistant", "B")], "open with the assistant"),
        ([say("user", "A"), say("assistant", "B"), say("user", "Bye")], "after the last reply"),
        ([say("user", "A"), say("assistant", "B", reasoning="Hm.")], "no thinking mode"),
    ],
)
def test_what_is_not_learnt_is_reported(gemma3, messages, note):
    with pytest.warns(UserWarning, match=f"{note}.*: 1 of 1, the first being here"):
        assert learnt(gemma3, encode(gemma3, "gemma3", messages)) == ["B⟦<eos>⟧"]


def test_text_that_was_formatted_by_hand_is_reported(gemma3):
    with pytest.warns(UserWarning, match="spell <start_of_turn>"):
        encode_rows([Row("here", text="<start_of_turn>user\nHi")], gemma3, FAMILIES["gemma3"], max_length=64)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([say("user", "A")], {}, "here: There is nothing in this row"),
        ([say("user", "A"), say("assistant", "B", weight=0)], {}, "here: There is nothing in this row"),
        ([say("user", [{"type": "image", "image": "a.png"}]), say("assistant", "B")], {}, "here: .* text only"),
        (TOOL_TALK, {"digit_weight": 0}, "weight of digits"),
        (TOOL_TALK, {"max_length": 1}, "at least 2"),
    ],
)
def test_refusals(gemma3, messages, options, cause):
    with pytest.raises(GemletError, match=cause):
        encode(gemma3, "gemma3", messages, **options)


def test_a_template_that_never_stops_is_refused(gemma3):
    tokenizer = with_template(gemma3, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: ")
    with pytest.raises(CheckpointError, match="does not close a reply"):
        encode(tokenizer, "gemma3", TOOL_TALK)


def test_a_vocabulary_without_turn_markers_or_with_a_leading_space(tmp_path):
    messages = [say("user", "A"), say("assistant", "B c")]
    bare = from_gguf(write_vocabulary(tmp_path / "bare.gguf", **letters()))
    assert learnt(bare, encode(bare, "gemma3", messages)) == ["B c⟦<eos>⟧"]
    keys = letters("<|im_start|>", "<|im_end|>") | {"add_space_prefix": True}
    keys["token_type"] = [3] * 6 + [6] * 256 + [1] * (len(keys["tokens"]) - 262)
    spaced = from_gguf(write_vocabulary(tmp_path / "spaced.gguf", **keys), gemma=False)
    assert show(spaced, spaced.encode("B")) == " B"
    assert learnt(spaced, encode(spaced, "llama", messages)) == ["B c⟦<eos>⟧"]
