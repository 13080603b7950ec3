"""Qwen's and Mistral's vocabularies, read from both formats and written to both."""

from dataclasses import replace

import pytest
import transformers

from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf, write_gguf
from gemlet.tokenizer import IncrementalPrompt, Tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary, tokenizer_keys
from gemlet.tokenizer.hf import folder_vocabulary, tokenizer_files
from tests.tokenizer.families import NAMES, SIZE
from tests.tokenizer.test_tokenizer import mixtures, published_cases
from tests.tokenizer.vocabularies import from_gguf, write_vocabulary

# Before a leading space, transformers leaves out the space that sentencepiece adds.
TEXTS = [text.lstrip(" ") for text in mixtures(150)]
TEXTS += ["cafe\u0301 \u212b \uf900", "getValue toString it's IT'S", "a;\n// b.\n/c", "1234567 100"]
MARKERS = "<think></think><tool_call></tool_call><tool_response><|im_end|><|endoftext|>[INST][/INST][TOOL_CALLS]<s></s>"


def test_qwen_passes_its_published_cases(llama_cpp_source):
    path = llama_cpp_source / "models" / "ggml-vocab-qwen2.gguf"
    tokenizer, cases = from_gguf(path, gemma=False), published_cases(path)
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode_prompt(text) == ids, text
        assert tokenizer.decode(ids) == text
    assert tokenizer.stop_ids == {151643, 151645}
    assert min(tokenizer.controls.values()) == 151643
    assert max(tokenizer.encode("[PAD151646]")) < 151643  # this file labels its padding as text


@pytest.mark.parametrize("name", NAMES)
def test_both_formats_equal_transformers(samples, name):
    sample = samples[name]
    for tokenizer in (sample.from_folder, sample.from_gguf):
        for text in TEXTS:
            assert tokenizer.encode_prompt(text) == sample.reference.encode(text), repr(text)
        stops = {"<|im_end|>", "<|endoftext|>"} if "qwen" in name else {"</s>"}
        assert set(map(tokenizer.name, tokenizer.stop_ids)) == stops
        assert tokenizer.encode_prompt("") == ([] if "qwen" in name else [1])


@pytest.mark.parametrize("name", NAMES)
def test_markers_in_text_stay_text(samples, name):
    for tokenizer in (samples[name].from_folder, samples[name].from_gguf):
        ids = tokenizer.encode(MARKERS)
        assert tokenizer.decode(ids) == MARKERS
        assert set(ids).isdisjoint(samples[name].reference.added_tokens_decoder)


def test_a_gemma_term_may_be_named_like_a_qwen_marker(tmp_path):
    keys = {"model": "llama", "tokens": ["<bos>", "a", "<think>"], "scores": [0.0] * 3, "token_type": [3, 1, 4]}
    assert from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys)).encode("a<think>") == [1, 2]


def test_text_that_normalising_changes_may_arrive_in_pieces(samples):
    tokenizer, text = samples["qwen3"].from_gguf, ("Un cafe\u0301. " + "And then some plain words. " * 9) * 5
    prompt = IncrementalPrompt(tokenizer.encode_prompt, tokenizer)
    guessed = [token for letter in text for token in prompt.feed(letter)]
    assert guessed == prompt.finish()[: len(guessed)]
    assert len(prompt.finish()) - len(guessed) < 80


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_becomes_the_keys_of_llama_cpp_and_a_folder_again(samples, name, tiny, tmp_path):
    sample, checkpoint = samples[name], open_checkpoint(tiny.folder("llama"))
    spec = replace(checkpoint.spec, family=sample.family, vocab_size=len(sample.keys["tokens"]))
    vocabulary = folder_vocabulary(sample.folder, gemma=False)
    write_gguf(
        path := tmp_path / "out.gguf", [], tokenizer_keys(replace(checkpoint, spec=spec, eos_ids=()), vocabulary)
    )
    keys = read_gguf(path).metadata
    for key in sample.keys.keys() & {"model", "pre", "eos_token_id"}:
        assert keys[f"tokenizer.ggml.{key}"] == sample.keys[key]
    for key in sample.keys.keys() & {"tokens", "merges"}:
        assert list(keys[f"tokenizer.ggml.{key}"]) == sample.keys[key]
    assert list(keys["tokenizer.ggml.token_type"][1:]) == sample.keys["token_type"][1:]  # <unk> becomes a control
    assert keys["tokenizer.ggml.add_bos_token"] == ("qwen" not in name)

    again = gguf_vocabulary(path, keys, gemma=False)
    for file, data in tokenizer_files(again).items():
        (tmp_path / file).write_bytes(data)
    ours, theirs = Tokenizer(again), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert ours.encode_prompt(text) == theirs.encode(text) == sample.reference.encode(text), repr(text)
    assert theirs.chat_template == sample.reference.chat_template
    if name == "qwen3":  # other engines look for these in text from which special tokens have been removed
        assert theirs.decode(range(SIZE, len(theirs)), skip_special_tokens=True) == "".join(sample.keys["tokens"][-6:])
