import json
import shutil

import pytest
import tokenizers

from gemlet.formats import open_checkpoint
from tests.tokenizer.vocabularies import BYTES

# <unused5> to <unused7> have the ids of the image markers, and <unused8> has no row.
TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", *BYTES, "▁", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS += ["ab", "▁c", "▁cd", "abd", *"ABCDEFGHIJKLMNOPQRST", *(f"<unused{n}>" for n in range(9))]
MERGES = [("a", "b"), ("▁", "c"), ("▁c", "d"), ("ab", "d")]
TEMPLATE = "{{ messages[0].content }}<unused4>"


def small_tokenizer() -> tokenizers.Tokenizer:
    ids = {name: token for token, name in enumerate(TOKENS)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, MERGES, byte_fallback=True))
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.add_special_tokens([*TOKENS[:5], "<unused3>"])
    return pipeline


@pytest.fixture
def base(tiny, tmp_path):
    """A tiny model with a template, whose free tokens are <unused0> to <unused3>, with the ids 312 to 315."""
    folder = shutil.copytree(tiny.folder("gemma3-multimodal"), tmp_path / "base")
    small_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return open_checkpoint(folder)
