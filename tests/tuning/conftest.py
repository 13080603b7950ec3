import json
import string

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.tiny import build

CONTROLS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
NAMES = [*CONTROLS, *(f"<unused{n}>" for n in range(20)), "▁", "\n", *string.printable[:94], *"违约金合同条款"]
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}


def write_model(tiny, name, seed):
    """A base Gemma 3 that spells letter by letter. The checked-in checkpoint needs its bits, so numpy makes them."""
    model = build("gemma3", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    random = np.random.RandomState(seed)
    for _, tensor in sorted(model.named_parameters()):
        spread = 0.25 if tensor.ndim == 1 else 0.125
        tensor.copy_(torch.tensor(random.randint(-256, 257, tensor.shape) * (spread / 256)))
    folder = tiny.save(model, name)
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(NAMES)}, [], unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Replace(" ", "▁"), decoders.Replace("▁", " ")
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="package")
def speller(tiny):
    return write_model(tiny, "speller", 0)


@pytest.fixture(scope="package")
def other_speller(tiny):
    return write_model(tiny, "other-speller", 1)


@pytest.fixture
def colours(tmp_path):
    rows = [f"{lead}{thing},{colour}\n" for lead in ("", "the ", "some ") for thing, colour in COLOURS.items()]
    (path := tmp_path / "colours.csv").write_text("prompt,response\n" + "".join(rows))
    return path


@pytest.fixture
def train(cli, speller, colours, tmp_path):  # noqa: F811
    """`gemlet train` into the folder `name`, which it returns. With `refused`, the error instead."""

    def run(name, *options, data=(colours,), refused=False, status=0):
        arguments = ["train", *data, "-o", tmp_path / name, "-m", speller, "--threads", 1, *options]
        if refused:
            return cli(*arguments, status=status or 1).err.splitlines()[-1]
        cli(*arguments, status=status)
        return tmp_path / name

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
