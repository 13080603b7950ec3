"""Real vocabularies against independent references."""

import json
import random
import subprocess
import sys

import pytest
import tokenizers

from gemlet.errors import GemletError
from gemlet.tokenizer import encoders
from tests.tokenizer.vocabularies import from_gguf, write_vocabulary

RUNS = [blank * count + "x" for blank in "\t \n" for count in range(1, 41)] + [" " * 100, "\n" * 63, "你好，world"]
FRAGMENTS = [
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", " " * 17, "\n" * 16, ".", "..", "-", "---", "=", "*", "a", "aa", "ab"),
    *("the", "ing", "The", "'s", "'LL", "2024", "3.14", "你好", "法律", "，", "한국어", "é", "𠮷", "🙂", "> </", "/*"),
]
NEXT_CASE = "\n__ggml_vocab_test__\n"
GEMMAS = ["gemma3", "gemma4", "gemma4_json"]


def mixtures(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 30))) for _ in range(count)]


def published_cases(path):
    texts = path.with_name(path.name + ".inp").read_bytes().decode().removesuffix(NEXT_CASE).split(NEXT_CASE)
    lines = path.with_name(path.name + ".out").read_text().splitlines()
    return [(text, [int(token) for token in line.split()]) for text, line in zip(texts, lines, strict=True)]


@pytest.mark.parametrize("source", ["gemma4", "gemma4_json"])
def test_gemma_4_passes_its_published_cases(source, gemma4_vocab, request):
    tokenizer, cases = request.getfixturevalue(source), published_cases(gemma4_vocab)
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm"])
def test_llama_layout_vocabularies_pass_their_published_cases(name, llama_cpp_source):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = from_gguf(path, gemma=False)
    for text, ids in published_cases(path):
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text
    assert tokenizer.encode_prompt("") == {"gpt-2": [], "llama-bpe": [128000], "llama-spm": [1]}[name]


@pytest.mark.parametrize("source", GEMMAS)
def test_ids_equal_transformers(source, reference4, request):
    """Gemma 3 and 4 have the same ordinary tokens, so Gemma 4's merges are a reference for Gemma 3's scores too."""
    tokenizer = request.getfixturevalue(source)
    for text in RUNS + mixtures(2000):
        assert tokenizer.encode(text) == reference4.encode(text, add_special_tokens=False), text


@pytest.mark.parametrize("source", ["gemma3", "gemma4"])
def test_short_texts_need_only_a_part_of_the_vocabulary(source, gemma_270m, gemma4_vocab, reference4, monkeypatch):
    """A fresh tokenizer splits its first texts with models made for them."""
    monkeypatch.setattr(encoders, "_SHORT_TEXTS", 10**6)
    monkeypatch.delattr(encoders.ScoredEncoder, "_whole")
    tokenizer = from_gguf(gemma_270m if source == "gemma3" else gemma4_vocab)
    for text in [*RUNS[::7], *mixtures(100), "\0", "internationalization", "中华人民共和国民法典" * 200]:
        assert tokenizer.encode(text) == reference4.encode(text, add_special_tokens=False), text


def test_html_tags_are_whole_tokens_in_gemma_3_only(gemma3, gemma4, reference4):
    assert gemma3.encode("<table></s>") == [168, 212]
    assert gemma4.encode("<table></s>") == reference4.encode("<table></s>", add_special_tokens=False)
    assert gemma3.piece(212) == gemma4.piece(212) == b"</s>"


@pytest.mark.parametrize("source", [*GEMMAS, "smol"])
def test_text_round_trips_and_yields_no_control_id(source, request):
    tokenizer = request.getfixturevalue(source)
    names = [*list(tokenizer.controls)[:200], *list(tokenizer.controls)[-20:], "<start_of_image>", "<|channel>"]
    for text in ["", " a ", "▁▂▃ ▁▁ x▁", "a\0b", "<0x41>", "\ufeff\ufffd", " ".join(names), "".join(names)]:
        ids = tokenizer.encode(text)
        assert set(ids).isdisjoint(tokenizer.controls.values())
        assert tokenizer.decode(ids) == text


def test_marker_names_are_ordinary_text_in_both_formats(gemma4, gemma4_json):
    text = 'call <|tool_call>, <|"|> or <|channel>thought<channel|><turn|>'
    assert gemma4_json.encode(text) == gemma4.encode(text)


def test_markers_that_files_label_as_text_are_control(gemma3, gemma4, gemma4_json):
    assert [gemma3.control_id(name) for name in ("<start_of_image>", "<end_of_image>")] == [255999, 256000]
    names = [
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
        "<|channel>",
        "<channel|>",
    ]
    for tokenizer in (gemma4, gemma4_json):
        assert [tokenizer.control_id(name) for name in names] == [48, 49, 50, 51, 52, 100, 101]
        assert tokenizer.control_id("<end_of_turn>") is None


def test_stop_ids(gemma3, gemma4, gemma4_json, smol):
    assert gemma3.stop_ids == {1, 106}
    assert gemma4.stop_ids == gemma4_json.stop_ids == {1, 106, 50}
    assert smol.stop_ids == {0, 2}


@pytest.mark.parametrize("source", GEMMAS)
def test_a_raw_prompt_has_one_bos(source, request):
    tokenizer = request.getfixturevalue(source)
    assert tokenizer.encode_prompt("Hi") == tokenizer.encode_prompt("<bos>Hi") == [2, *tokenizer.encode("Hi")]
    assert tokenizer.encode_prompt("") == [2]
    assert tokenizer.encode_prompt("<bos><bos>a<bos>").count(2) == 1


def test_smollm_adds_no_bos(smol):
    assert smol.encode_prompt("Hi") == smol.encode("Hi")


def test_pieces_and_names(gemma3):
    (word,), (first, *_) = gemma3.encode(" sky"), gemma3.encode("\U000e0fff")
    assert (gemma3.piece(word), gemma3.name(word)) == (b" sky", " sky")
    assert (gemma3.piece(first), gemma3.name(first)) == (b"\xf3", "<0xF3>")
    assert (gemma3.piece(106), gemma3.name(106)) == (b"", "<end_of_turn>")
    assert gemma3.piece(262144) == gemma3.piece(-1) == b""
    assert gemma3.decode([2, word, first, 106]) == " sky\ufffd"


def test_a_lone_surrogate_is_refused(gemma3):
    with pytest.raises(GemletError, match=r"character 2 is the lone surrogate U\+DC80"):
        gemma3.encode("ab\udc80")


def test_a_million_characters_on_one_line(gemma4):
    text = "乙方应在三十日内支付" * 100_000
    assert gemma4.decode(gemma4.encode(text)) == text


def test_smollm_equals_tokenizers_from_both_formats(smol, smollm, tmp_path):
    reference = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    model = json.loads(reference.to_str())["model"]
    names = sorted(model["vocab"], key=model["vocab"].get)
    path = write_vocabulary(
        tmp_path / "smollm.gguf",
        model="gpt2",
        pre="smollm",
        tokens=names,
        token_type=[3 if token in reference.get_added_tokens_decoder() else 1 for token in range(len(names))],
        merges=[" ".join(pair) for pair in model["merges"]],
    )
    for tokenizer in (smol, from_gguf(path, gemma=False)):
        for text in RUNS + mixtures(300):
            ids = tokenizer.encode(text)
            assert ids == reference.encode(text).ids, text
            assert tokenizer.decode(ids) == text


def test_importing_loads_no_tokenizer_or_template_library():
    code = "import sys, gemlet.chat; print(sorted({'jinja2', 'tokenizers', 'sentencepiece'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
