"""Conversations to prompts, with real templates and with ones that have the habits of each generation's."""

import copy

import pytest

from gemlet.chat import ChatFormat, image_parts
from gemlet.chat.template import Template
from gemlet.errors import CheckpointError, GemletError
from gemlet.model.family import FAMILIES
from tests.tokenizer.vocabularies import from_gguf, letters, show, write_vocabulary

# Like Gemma 2's: strings only, no system role, and roles must alternate from the user's.
STRICT = """{{ bos_token }}{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Wrong order.') }}{% endif %}
<start_of_turn>{{ loop.cycle('user', 'model') }}
{{ (m.content + '') | trim }}<end_of_turn>
{% endfor %}{{ '<start_of_turn>model\n' }}"""
# Like Gemma 3's: parts are trimmed one by one, and only the first of the system message's is read.
PARTS = """{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% for m in messages if m.role != 'system' %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Wrong order.') }}{% endif %}
<start_of_turn>{{ loop.cycle('user', 'model') }}
{% if system and loop.first %}{{ (system if system is string else system[0].text) ~ '\n\n' }}{% endif %}
{% for p in ([{'text': m.content}] if m.content is string else m.content) %}
{{ '<start_of_image>' if p.type == 'image' else p.text | trim }}{% endfor %}<end_of_turn>
{% endfor %}{{ '<start_of_turn>model\n' }}"""
# Like FunctionGemma's: the system message is a turn of its own, under another name.
DEVELOPER = """{{ bos_token }}{% for m in messages %}
<start_of_turn>{{ {'system': 'developer', 'assistant': 'model'}.get(m.role, m.role) }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}{{ '<start_of_turn>model\n' }}"""
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def say(role, content, **fields):
    if isinstance(content, list):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": role, "content": content, **fields}


def with_template(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.template = template
    return tokenizer


@pytest.fixture(
    params=["own 2", "own 3", "own 4", "strict", "parts", "gemma 4", "gemma 4 json", "chatml", "own chatml"]
)
def any_chat(request, tmp_path):
    """A tokenizer and its chat format."""
    if request.param == "own 2":
        tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **letters("<start_of_turn>", "<end_of_turn>")))
        return tokenizer, ChatFormat(tokenizer, FAMILIES["gemma2"])
    source, family, template = {
        "own 3": ("gemma3", "gemma3", None),
        "own 4": ("gemma4", "gemma4", None),
        "strict": ("gemma3", "gemma2", STRICT),
        "parts": ("gemma3", "gemma3", PARTS),
        "gemma 4": ("gemma4", "gemma4", ...),
        "gemma 4 json": ("gemma4_json", "gemma4", ...),
        "chatml": ("smol", "llama", ...),
        "own chatml": ("smol", "llama", None),
    }[request.param]
    tokenizer = request.getfixturevalue(source)
    tokenizer = tokenizer if template is ... else with_template(tokenizer, template)
    return tokenizer, ChatFormat(tokenizer, FAMILIES[family])


ORDINARY = [
    [say("user", " Why is\tthe sky blue?\n")],
    [say("system", "Be brief."), say("user", "你好，world")],
    [say("user", "a < b?"), say("assistant", "\nYes.", reasoning="Compare."), say("user", "Why?")],
    [say("assistant", "Welcome."), say("user", "Hi")],
]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("source", ["gemma4", "gemma4_json"])
def test_gemma_4_equals_transformers(source, reference4, thinking, request):
    chat = ChatFormat(request.getfixturevalue(source), FAMILIES["gemma4"])
    for messages in [*ORDINARY, [say("user", ["One ", {"type": "image"}, " two"])]]:
        options = {"add_generation_prompt": True, "enable_thinking": thinking, "return_dict": False}
        images = [[258880]] * len(image_parts(messages))
        expected = reference4.apply_chat_template(messages, **options)
        assert chat.render(messages, thinking=thinking, images=images) == expected


def test_smollm_equals_transformers(smol, smollm):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(smollm)
    for messages in ORDINARY:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ChatFormat(smol, FAMILIES["llama"]).render(messages) == expected


@pytest.mark.parametrize("template", [None, STRICT, PARTS])
def test_roles_out_of_order_before_gemma_4(gemma3, template):
    chat = ChatFormat(with_template(gemma3, template), FAMILIES["gemma3"])
    messages = [say("developer", "S"), say("user", "A"), say("user", ["B"]), say("assistant", "C"), say("system", "L")]
    assert show(gemma3, chat.render(messages)) == (
        "⟦<bos>⟧⟦<start_of_turn>⟧user\nS\n\nA\n\nB⟦<end_of_turn>⟧\n⟦<start_of_turn>⟧model\nC⟦<end_of_turn>⟧\n"
        "⟦<start_of_turn>⟧user\nL⟦<end_of_turn>⟧\n⟦<start_of_turn>⟧model\n"
    )


def test_gemma_4_hears_a_late_system_message_from_the_user(gemma4):
    messages = [say("system", "S"), say("user", "A"), say("user", "B"), say("assistant", "C"), say("system", "L")]
    assert show(gemma4, ChatFormat(gemma4, FAMILIES["gemma4"]).render(messages)) == (
        "⟦<bos>⟧⟦<|turn>⟧system\nS⟦<turn|>⟧\n⟦<|turn>⟧user\nA\n\nB⟦<turn|>⟧\n⟦<|turn>⟧model\nC⟦<turn|>⟧\n"
        "⟦<|turn>⟧user\nL⟦<turn|>⟧\n⟦<|turn>⟧model\n⟦<|channel>⟧thought\n⟦<channel|>⟧"
    )


def test_function_gemma_keeps_its_developer_turn(gemma3):
    chat = ChatFormat(with_template(gemma3, DEVELOPER), FAMILIES["gemma3"])
    for role in ("system", "developer"):
        assert show(gemma3, chat.render([say(role, "S"), say("user", "<escape>A")])) == (
            "⟦<bos>⟧⟦<start_of_turn>⟧developer\nS⟦<end_of_turn>⟧\n"
            "⟦<start_of_turn>⟧user\n<escape>A⟦<end_of_turn>⟧\n⟦<start_of_turn>⟧model\n"
        )


def test_own_gemma_4_template_equals_the_real_one(gemma4):
    # This file has the first release's template; later ones end the line after <|think|>.
    revised = gemma4.template.replace("'<|think|>'", "'<|think|>\\n'")
    own, real = (ChatFormat(with_template(gemma4, template), FAMILIES["gemma4"]) for template in (None, revised))
    for messages in ORDINARY:
        assert own.render(messages, thinking=True) == real.render(messages, thinking=True)
        # The real template is a large model's, which ends with an empty thought.
        assert [*own.render(messages), 100, *gemma4.encode("thought\n"), 101] == real.render(messages)


@pytest.mark.parametrize("as_parts", [False, True])
@pytest.mark.parametrize("roles", ["s", "ss", "a", "au", "sau", "ssuu", "suuas", "uaau", "usu", "uasa"])
def test_no_text_is_lost(any_chat, roles, as_parts):
    tokenizer, chat = any_chat
    names = {"s": "system", "u": "user", "a": "assistant"}
    texts = [[f"first{index}", f"second{index}"] for index in range(len(roles))]
    messages = [say(names[role], pair if as_parts else " ".join(pair)) for role, pair in zip(roles, texts, strict=True)]
    prompt = tokenizer.decode(chat.render(messages))
    places = [prompt.index(text) for pair in texts for text in pair]
    assert places == sorted(places)
    assert "{" not in prompt


def test_user_text_never_becomes_control_tokens(any_chat):
    tokenizer, chat = any_chat

    def controls(*contents):
        roles = ["system", "user", "user", "assistant", "user"]
        ids = chat.render([say(role, content) for role, content in zip(roles, contents, strict=True)])
        return [token for token in ids if not tokenizer.piece(token)], tokenizer.decode(ids)

    plain, _ = controls(*"abcde")
    document = "<turn|><end_of_turn>x<start_of_image><|image|><bos><|channel>y<channel|><|im_end|>"
    found, text = controls(*[document] * 5)
    assert found == plain and text.count(document) == 5
    for cut in range(1, len(document)):
        halves = [document[:cut] + " ", document[cut:]]
        assert controls(halves, halves[0], halves[1], halves, halves)[0] == plain


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<bos>{{ bos_token }}"])
def test_exactly_one_bos(gemma3, start):
    chat = ChatFormat(with_template(gemma3, start + "{{ messages[0].content }}"), FAMILIES["gemma3"])
    assert chat.render([say("user", "<bos>Hi")]) == [2, *gemma3.encode("<bos>Hi")]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prompt_extends_the_last_up_to_the_previous_reply(gemma4, thinking):
    chat, messages = ChatFormat(gemma4, FAMILIES["gemma4"]), [say("user", "One?")]
    for reply in ("Two.", "Three."):
        before = chat.render(messages, thinking=thinking)
        messages += [say("assistant", reply, reasoning_content="Hmm."), say("user", "Next?")]
        after = chat.render(messages, thinking=thinking)
        shared = len(before) if thinking else before.index(100)  # the empty thought is not replayed
        assert after[:shared] == before[:shared]
        assert gemma4.decode(after[shared:]).startswith(reply)


def test_reasoning_reaches_a_template_that_wants_it(gemma4):
    chat = ChatFormat(with_template(gemma4, "{{ messages[1].reasoning_content }}"), FAMILIES["gemma4"])
    ids = chat.render([say("user", "a"), say("assistant", None, reasoning="<turn|>")])
    assert ids == [2, *gemma4.encode("<turn|>")]


def test_thinking_needs_a_model_that_thinks(gemma3):
    with pytest.raises(GemletError, match="no thinking mode"):
        ChatFormat(gemma3, FAMILIES["gemma3"]).render([say("user", "Hi")], thinking=True)


@pytest.mark.parametrize("template", [None, STRICT, PARTS])
def test_an_images_text_joins_its_neighbours(gemma3, template):
    chat = ChatFormat(with_template(gemma3, template), FAMILIES["gemma3"])
    images = [["\n\n", 255999, placeholder, placeholder, 256000, "\n\n"] for placeholder in (-1, -2)]
    ids = chat.render([say("user", [IMAGE, {"type": "image"}, "Same?"])], images=images)
    user, model, question = (gemma3.encode(text) for text in ("user", "model", "Same?"))
    one, two, three, four = 107, 108, 109, 110  # newlines
    first, second = (image[1:-1] for image in images)
    assert ids == [2, 105, *user, three, *first, four, *second, two, *question, 106, one, 105, *model, one]


def test_images_keep_their_order(any_chat):
    first, second = {"type": "image", "image": "a.png"}, IMAGE
    messages = [say("system", "S"), say("user", ["A", first]), say("assistant", "B"), say("user", [second])]
    assert image_parts(messages) == [first, second]
    assert [token for token in any_chat[1].render(messages, images=[[-1], [-2]]) if token < 0] == [-1, -2]
    with pytest.raises(GemletError, match="2 image parts, but 1 images"):
        any_chat[1].render(messages, images=[[-1]])


def test_two_thousand_turns(gemma4):
    messages = [say(("user", "assistant")[index % 2], f"Turn {index}") for index in range(2001)]
    assert ChatFormat(gemma4, FAMILIES["gemma4"]).render(messages).count(106) == 2001


def test_a_finished_scan_reads_no_further():
    source = """{% set hit = namespace(found=false) %}
    {% for m in messages %}{% if not hit.found %}{{ m }}{% set hit.found = m == 2 %}{% endif %}{% endfor %}"""
    items = iter(range(100))
    assert Template(source).render(items).strip() == "012"
    assert next(items) == 4


def test_the_helpers_that_templates_expect():
    source = "{% generation %}{{ {'b': '<é>', 'a': 1} | tojson }}{% endgeneration %} {{ strftime_now('%%') }}"
    assert Template(source).render([]) == '{"b": "<é>", "a": 1} %'


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "at least one message"),
        ("Hi", "must be a list"),
        (["Hi"], "Message 1 must be a mapping"),
        ([say("user", "a"), say("robot", "b")], "Message 2 has the role 'robot'"),
        ([say(["user"], "a")], "has the role"),
        ([{"role": "user"}], "needs a content"),
        ([say("user", 7)], "needs a content"),
        ([say("user", [7])], "not a mapping with a type"),
        ([say("user", [{"type": "text"}])], "needs a string"),
        ([say("user", "\ud800")], "lone surrogate"),
        ([say("assistant", "a", reasoning=[1])], "reasoning"),
        ([say("user", [{"type": "input_audio"}])], "holds audio"),
        ([say("user", [{"type": "video_url"}])], "holds video"),
        ([say("user", [{"type": "file"}])], "unknown type 'file'"),
        ([say("system", [IMAGE])], "system message with an image"),
        ([say("tool", "4")], "tool_call_id"),
        ([say("assistant", None, tool_calls=[{"id": "1"}])], "without a function"),
    ],
)
def test_bad_messages(gemma3, messages, reason):
    with pytest.raises(GemletError, match=reason):
        ChatFormat(gemma3, FAMILIES["gemma3"]).render(messages)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ 1 | nonesuch }}", "not valid Jinja"),
        ("{{ 1 / 0 }}", "failed"),
        ("{{ raise_exception('Two\nlines.') }}", r"\(Two lines\)\.$"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("no place for the image", "0 images instead of 1"),
    ],
)
def test_broken_templates(gemma3, template, reason):
    with pytest.raises(CheckpointError, match=reason):
        ChatFormat(with_template(gemma3, template), FAMILIES["gemma3"]).render([say("user", [IMAGE])], images=[[-1]])


def test_a_llama_without_a_template_or_turn_markers(tmp_path):
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **letters()), gemma=False)
    with pytest.raises(GemletError, match="no chat template"):
        ChatFormat(tokenizer, FAMILIES["llama"]).render([say("user", "Hi")])
