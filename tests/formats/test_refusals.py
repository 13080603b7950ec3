"""Each way in which a model's files go wrong gets one sentence that names the cause."""

import json
import os
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gemlet
from gemlet.cli import main
from gemlet.formats import open_checkpoint
from tests.formats.helpers import refused, rewrite

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 253115424\n"
NOT_THE_FILE = {
    "empty": (b"", "is empty"),
    "pointer": (POINTER, "Git LFS pointer.*git lfs pull"),
    "page": (b"\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
}
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path) -> Path:
    return shutil.copytree(tiny.folder("llama"), tmp_path / "model")


@pytest.fixture
def path(tmp_path) -> Path:
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        *NOT_THE_FILE.values(),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "is not a GGUF file"),
        (b"GG", "is not a GGUF file"),
        (b"GGUF\x03\0\0\0\x01", "is truncated"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims to hold"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "impossibly large"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_the_command_prints_one_line_for_a_file_that_is_no_model(path, content, words, capsys, monkeypatch):
    if content is not None:
        path.write_bytes(content)
    with refused(words):
        open_checkpoint(path)
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr("sys.stdin", nothing)
        assert main(["run", "-m", str(path), "Hi"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and str(path) in err


@pytest.mark.parametrize("fault", NOT_THE_FILE)
@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json"]
)
def test_a_folder_with_one_file_that_did_not_arrive(folder, name, fault):
    content, words = NOT_THE_FILE[fault]
    if name == "tokenizer_config.json":
        (folder / "tokenizer.json").write_text("{}")
    (folder / name).write_bytes(content)
    with refused(f"{name} .*{words}"):
        gemlet.load(folder, threads=1, device="cpu")


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_a_file_cut_anywhere_is_truncated(tiny, folder, path, form):
    file = shutil.copy(tiny.gguf("llama"), path) if form == "gguf" else folder / "model.safetensors"
    size = file.stat().st_size
    with refused(f"has {size - 100:,} bytes of {size:,}"):
        os.truncate(file, size - 100)
        open_checkpoint(file)
    for length in (size // 2, *range(4000, 8, -13)):
        os.truncate(file, length)
        with refused("is truncated"):
            open_checkpoint(file)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    with refused("not a regular file"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "phi3"}, "architecture 'phi3'; gemlet runs Gemma"),
        ({"general.architecture": "qwen3moe"}, "architecture 'qwen3moe'.*experts only in Gemma 4"),
        ({"llama.expert_count": 8}, "a llama model with experts"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling of type 'longrope'"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_beta_fast": 8.0}, "its own yarn_beta_fast"),
        ({"general.architecture": "clip"}, "image projector"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.block_count": None}, "lacks the setting llama.block_count"),
        ({"llama.block_count": 4}, "lacks the tensor blk.3"),
        ({"llama.block_count": 2}, "blk.2.*no part of the model"),
        ({"llama.feed_forward_length": 128}, r"shape \[160, 96\], but its settings call for \[128, 96\]"),
    ],
)
def test_a_gguf_file_of_something_else(tiny, path, keys, words):
    with refused(words):
        open_checkpoint(rewrite(tiny.gguf("llama"), path, keys))


def test_a_gguf_tensor_type_without_kernels_is_named(tiny, path):
    tensors = {"blk.0.ffn_up.weight": (np.zeros((160, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}
    with refused("'blk.0.ffn_up.weight' in tensor type IQ2_XXS"):
        open_checkpoint(rewrite(tiny.gguf("llama"), path, tensors=tensors))
    known, future = (struct.pack("<QI", 160, code) for code in (gguf.GGMLQuantizationType.IQ2_XXS, 99))
    path.write_bytes(path.read_bytes().replace(known, future, 1))
    with refused("tensor type number 99"):
        open_checkpoint(path)


def test_a_vocabulary_is_not_a_model(gemma4_vocab):
    with refused("only a vocabulary"):
        open_checkpoint(gemma4_vocab)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "phi3"}, "architecture 'phi3'; gemlet runs Gemma"),
        ({"model_type": "qwen2_moe"}, "architecture 'qwen2_moe'.*experts only in Gemma 4"),
        ({"model_type": "mixtral"}, "architecture 'mixtral'.*experts only in Gemma 4"),
        ({"model_type": "qwen3", "attention_bias": True}, r"biases \(attention_bias\)"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE scaling of type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}}, "YaRN with its own mscale"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised by 'bitsandbytes'"),
        ({"hidden_size": "96"}, "gives hidden_size as '96'"),
        ({"vocab_size": 400}, "its settings call for"),
    ],
)
def test_a_config_of_something_else(folder, changes, words):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with refused(words):
        open_checkpoint(folder)


def test_safetensors_of_something_else(folder):
    file = folder / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {UP: tensors[UP].astype(np.int8)}, file)
    with refused(f"{UP} in tensor type 'I8'"):
        open_checkpoint(folder)
    file.write_bytes(b"PK\x03\x04" + bytes(100))
    with refused("is not a safetensors file"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "holds no model"),
        (["model.safetensors"], "no config.json"),
        (["config.json", "pytorch_model.bin"], "pickled"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter"),
        (["a-Q4_0.gguf", "a-Q8_0.gguf"], "several models.*a-Q4_0.gguf, a-Q8_0.gguf"),
    ],
)
def test_a_folder_without_one_model(tmp_path, names, words):
    for name in names:
        (tmp_path / name).touch()
    with refused(words):
        open_checkpoint(tmp_path)
