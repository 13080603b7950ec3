"""Real vocabularies through both formats, against transformers and llama.cpp's own files and converter."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import transformers

from gemlet.errors import CheckpointError
from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import StringArray, read_gguf, write_gguf
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary, tokenizer_keys
from gemlet.tokenizer.hf import folder_vocabulary, tokenizer_files
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tokenizer.vocabulary import CONTROL, Merges
from tests.tiny import _import_converter

_PARTS = [
    "the",
    " quick",
    "ing",
    "A",
    "12345",
    "你好，",
    "世界",
    "<table>",
    "</",
    ">",
    "é",
    "🙂",
    "\U000e0fff",
    "'s",
    ".",
]


def texts():
    rng = random.Random(0)
    runs = [blank * count + "x" for blank in " \t\n" for count in range(1, 70)]
    blanks = [" ", "  ", "\n", "\n\n", "\t", " " * 33]
    return runs + ["".join(rng.choices(_PARTS + blanks, k=rng.randint(1, 20))) for _ in range(300)]


def saved(vocabulary, folder):
    for name, data in tokenizer_files(vocabulary).items():
        (folder / name).write_bytes(data)
    return folder


def keys_for(tiny, layout, vocabulary, path, rows=None, eos_ids=()):
    checkpoint = open_checkpoint(tiny.folder(layout))
    spec = replace(checkpoint.spec, vocab_size=rows or len(vocabulary.names))
    write_gguf(path, [], tokenizer_keys(replace(checkpoint, spec=spec, eos_ids=eos_ids), vocabulary))
    return read_gguf(path).metadata


def assert_same_keys(ours, theirs, *names):
    for key in (f"tokenizer.ggml.{name}" for name in names):
        a, b = (side[key].raw() if isinstance(side[key], StringArray) else side[key] for side in (ours, theirs))
        assert np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b, key


def test_gemma_3_splits_alike_as_scores_as_merges_and_as_scores_again(gemma_270m, tiny, tmp_path):
    vocabulary = read_vocabulary(open_checkpoint(gemma_270m))
    original, theirs = Tokenizer(vocabulary), transformers.AutoTokenizer.from_pretrained(saved(vocabulary, tmp_path))
    from_json = folder_vocabulary(tmp_path, gemma=True)
    assert isinstance(from_json.rules, Merges)  # and so is read the quick way
    keys = keys_for(tiny, "gemma3", from_json, tmp_path / "out.gguf", rows=262_208, eos_ids=(1, 106))
    assert (keys["tokenizer.ggml.model"], len(keys["tokenizer.ggml.tokens"])) == ("llama", 262_208)
    assert keys["tokenizer.ggml.eot_token_id"] == 106
    marks = ("bos_token_id", "eos_token_id", "padding_token_id", "add_bos_token", "add_space_prefix")
    assert_same_keys(keys, read_gguf(gemma_270m).metadata, *marks)
    again = Tokenizer(gguf_vocabulary(tmp_path, keys, gemma=True))
    for text in texts():
        assert theirs.encode(text) == again.encode_prompt(text) == original.encode_prompt(text), repr(text)
        assert theirs.decode(original.encode(text)) == text


def test_gemma_4_comes_back_as_llama_cpp_s_own_vocabulary(gemma4_vocab, tiny, tmp_path):
    theirs = read_gguf(gemma4_vocab).metadata
    folder = saved(gguf_vocabulary(gemma4_vocab, theirs, gemma=True), tmp_path)
    keys = keys_for(tiny, "gemma4-dense", folder_vocabulary(folder, gemma=True), tmp_path / "out.gguf")
    names = ("model", "tokens", "merges", "token_type", "bos_token_id", "eos_token_id", "add_bos_token")
    assert_same_keys(keys, theirs, *names)
    assert keys["tokenizer.chat_template"] == theirs["tokenizer.chat_template"]


def test_smollm_has_the_keys_of_llama_cpp_s_converter(smollm, tiny, tmp_path):
    conversion = _import_converter()
    file_type = conversion.base.gguf.LlamaFileType.ALL_F32
    conversion.get_model_class("LlamaForCausalLM")(smollm, file_type, tmp_path / "theirs.gguf").write_vocab()
    theirs = read_gguf(tmp_path / "theirs.gguf").metadata
    keys = keys_for(tiny, "llama", read_vocabulary(open_checkpoint(smollm)), tmp_path / "out.gguf")
    assert_same_keys(keys, theirs, "model", "pre", "tokens", "merges", "token_type", "bos_token_id", "eos_token_id")
    assert not keys["tokenizer.ggml.add_bos_token"]
    assert keys["tokenizer.chat_template"] == theirs["tokenizer.chat_template"]

    ours = transformers.AutoTokenizer.from_pretrained(saved(gguf_vocabulary(smollm, keys, gemma=False), tmp_path))
    reference = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    for text in [*texts(), "<|im_start|>user\nHi<|im_end|>"]:
        assert ours.encode(text) == reference.encode(text).ids, repr(text)


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_other_vocabularies_split_alike_after_both_formats(llama_cpp_source, tiny, tmp_path, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    vocabulary = gguf_vocabulary(path, read_gguf(path).metadata, gemma=False)
    original, from_json = Tokenizer(vocabulary), folder_vocabulary(saved(vocabulary, tmp_path), gemma=False)
    keys = keys_for(tiny, "llama", from_json, tmp_path / "out.gguf")
    for other in (Tokenizer(from_json), Tokenizer(gguf_vocabulary(path, keys, gemma=False))):
        for text in texts():
            assert other.encode_prompt(text) == original.encode_prompt(text), repr(text)


def test_tokens_without_a_row_are_dropped_and_every_stop_token_is_listed(worded, tiny, tmp_path):
    vocabulary = read_vocabulary(open_checkpoint(worded))
    keys = keys_for(tiny, "gemma3", vocabulary, tmp_path / "out.gguf", rows=318, eos_ids=(1, 6, 4, 3))
    assert list(keys["tokenizer.ggml.tokens"]) == [name.decode() for name in vocabulary.names][:318]
    assert keys["tokenizer.ggml.token_type"][5] == CONTROL
    assert keys["tokenizer.ggml.eos_token_ids"].tolist() == [1, 6, 4, 3]


def test_a_way_of_splitting_that_gguf_lacks_is_refused(smollm, tiny, tmp_path):
    vocabulary = read_vocabulary(open_checkpoint(smollm))
    vocabulary.rules.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(CheckpointError, match="GGUF cannot describe"):
        keys_for(tiny, "llama", vocabulary, tmp_path / "out.gguf")
