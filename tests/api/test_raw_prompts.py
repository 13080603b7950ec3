"""Filling in the middle, and raw prompts that name control tokens."""

import pytest

import gemlet
from gemlet.api.raw_prompts import encode_raw
from gemlet.tokenizer.vocabulary import CONTROL
from tests.api.scripted import Scripted
from tests.tokenizer.vocabularies import from_gguf, letters, show, write_vocabulary

FIM = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>")


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    """Its markers are CodeGemma's, and like those they are labelled as plain text."""
    path = write_vocabulary(tmp_path_factory.mktemp("coder") / "vocabulary.gguf", **letters(*FIM, "<start_of_turn>"))
    return Scripted(tiny, "gemma1", from_gguf(path))


def read(scripted, text, **options):
    return show(scripted.tokenizer, scripted.model.prompt_ids(text, **options))


def test_a_gap_is_laid_out_as_in_codegemmas_manual(coder):
    suffix = "\nif __name__ == '__main__':\n   sys.exit(0)"
    expected = f"⟦<bos>⟧⟦<|fim_prefix|>⟧import ⟦<|fim_suffix|>⟧{suffix}⟦<|fim_middle|>⟧"
    assert read(coder, "import ", suffix=suffix) == expected
    assert read(coder, "", suffix="") == "⟦<bos>⟧⟦<|fim_prefix|>⟧⟦<|fim_suffix|>⟧⟦<|fim_middle|>⟧"
    assert read(coder, "a", suffix=None) == "⟦<bos>⟧a"


def test_every_text_round_a_gap_stays_text(coder):
    text = "<bos>" + "".join(FIM)
    assert read(coder, text, suffix=text, other_files=[(text, text)]) == (
        f"⟦<bos>⟧{text}\n{text}⟦<|file_separator|>⟧⟦<|fim_prefix|>⟧{text}⟦<|fim_suffix|>⟧{text}⟦<|fim_middle|>⟧"
    )


@pytest.mark.parametrize(
    "names", [("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")]
)
def test_other_vocabularies_use_their_own_tokens(tmp_path, names):
    keys = letters(*names)
    keys["token_type"][4:7] = [CONTROL] * 3
    tokenizer = from_gguf(write_vocabulary(tmp_path / "vocabulary.gguf", **keys))
    ids = encode_raw(tokenizer, "x", {"suffix": "y", "other_files": [("a.py", "z")]})
    assert show(tokenizer, ids) == "⟦<bos>⟧a.py\nz\n\n⟦{}⟧x⟦{}⟧y⟦{}⟧".format(*names)


@pytest.mark.parametrize("stop", [*FIM, "<eos>"])
def test_a_filled_gap_ends_at_any_marker(coder, stop):
    text = coder.tokenizer.encode
    raw = "<|fim_prefix|>import <|fim_suffix|>\n<|fim_middle|>"
    for prompt, options in [("import ", {"suffix": "\n"}), (raw, {"control_tokens": True})]:
        reply = coder.says(text("sys"), stop, text("more")).generate(prompt, **options)
        assert (reply.text, reply.finish_reason) == ("sys", "stop")


def test_other_replies_go_past_the_markers(coder):
    text = coder.tokenizer.encode
    assert coder.says(text("a"), "<|file_separator|>", text("b"), "<eos>").generate("x").text == "ab"


def test_a_model_without_the_tokens_says_so(coder, gemma):
    assert coder.model.can_infill and not gemma.can_infill
    with pytest.raises(gemlet.GemletError, match="no fill-in-the-middle tokens"):
        gemma.generate("a", suffix="")


@pytest.mark.parametrize("opening", ["", "<bos>", "<bos><bos>"])
def test_control_tokens_are_read_only_when_asked_for_and_bos_is_never_doubled(coder, opening):
    text = "<start_of_turn>user\n<start_of<eos>_turn> <nothing>"
    expected = "⟦<bos>⟧⟦<start_of_turn>⟧user\n<start_of⟦<eos>⟧_turn> <nothing>"
    assert read(coder, opening + text, control_tokens=True) == expected
    assert read(coder, text) == read(coder, text, control_tokens=False) == f"⟦<bos>⟧{text}"


def test_a_raw_prompt_can_spell_what_the_chat_template_writes(smol):
    ids = smol.prompt_ids([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}])
    raw = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n你好<|im_end|>\n<|im_start|>assistant\n"
    assert smol.prompt_ids(raw, control_tokens=True) == ids != smol.prompt_ids(raw)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"suffix": 3}, "must be a string"),
        ([4], {"suffix": ""}, "prompt must be a string"),
        (iter("a"), {"control_tokens": True}, "prompt must be a string"),
        ("a", {"control_tokens": "no"}, "true or false"),
        ("a", {"suffix": "", "control_tokens": True}, "not both"),
        ("a", {"other_files": [("a", "b")]}, "needs a suffix"),
        ("a", {"suffix": "", "other_files": ["ab"]}, "list of pairs"),
        ("\ud800", {"control_tokens": True}, "surrogate"),
    ],
)
def test_bad_options_are_named(coder, prompt, options, message):
    with pytest.raises(gemlet.GemletError, match=message):
        coder.model.generate(prompt, **options)


def test_a_chat_takes_neither(coder):
    with pytest.raises(TypeError, match="control_tokens"):
        coder.model.chat([{"role": "user", "content": "a"}], control_tokens=True)
