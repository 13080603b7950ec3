"""No damaged file crashes the native code or gives a traceback: it runs, or it is refused in one sentence."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers

from tests.checkpoint.helpers import assert_one_sentence, rewrite
from tests.text.vocabularies import BYTES

# For each model. Set GEMLET_MUTATIONS to search further.
COUNT = int(os.environ.get("GEMLET_MUTATIONS", "100"))

MARKERS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
TOKENS = [*MARKERS, *BYTES, "▁", *"abcdefghijklmnopqrstuvwxyz", "it", "▁it"]
MERGES = [("i", "t"), ("▁", "it")]
TEMPLATE = "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"


def gguf_model(source: Path, folder: Path, merges: bool) -> Path:
    """With a vocabulary, and with its matrices in three quantised types."""
    vocabulary = {"tokens": TOKENS, "token_type": [1] * len(TOKENS), "bos_token_id": 2}
    if merges:
        vocabulary |= {"model": "gemma4", "merges": [" ".join(pair) for pair in MERGES]}
    else:
        vocabulary |= {"model": "llama", "scores": [-float(token) for token in range(len(TOKENS))]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | {"tokenizer.chat_template": TEMPLATE}
    kinds, tensors = [gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q5_1", "Q8_0")], {}
    for index, tensor in enumerate(gguf.GGUFReader(source).tensors):
        if tensor.data.ndim > 1 and tensor.data.shape[-1] % 32 == 0:
            tensors[tensor.name] = gguf.quantize(tensor.data, kinds[index % 3]), kinds[index % 3]
    return rewrite(source, folder / "model.gguf", keys, tensors)


def folder_model(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = tokenizers.models.BPE({name: token for token, name in enumerate(TOKENS)}, MERGES, byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.add_special_tokens(MARKERS)
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": {"content": "<eos>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("layout", "form"),
    [
        *[(layout, "gguf") for layout in ("gemma3", "gemma3n", "gemma4-e", "gemma4-moe", "llama")],
        *[(layout, "safetensors") for layout in ("gemma3-multimodal", "gemma4-moe", "llama")],
    ],
)
def test_a_damaged_model_runs_or_is_refused(tiny, tmp_path, layout, form, pytestconfig):
    if form == "gguf":
        model = gguf_model(tiny.gguf(layout), tmp_path, merges=layout.startswith("gemma4"))
    else:
        model = folder_model(tiny.folder(layout), tmp_path)
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.checkpoint.mutations", model, "0", str(COUNT)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-300:]
    outcomes = [line.split(" ", 2) for line in done.stdout.splitlines()]
    assert [outcome for outcome in outcomes if outcome[1] == "FAILED"] == []
    refusals = [json.loads(outcome[2]) for outcome in outcomes if outcome[1] == "refused"]
    for message in refusals:
        assert_one_sentence(message)
    # Damage that is always caught, or never, would prove little.
    assert len(outcomes) == COUNT and COUNT / 10 < len(refusals) < COUNT * 9 / 10
