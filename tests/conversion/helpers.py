import string

import gguf
import numpy as np

import gemlet
from tests.tiny import IMAGE_START, VOCAB

IDS = np.random.default_rng(0).integers(IMAGE_START, size=40).tolist()  # past two windows
TEXT = "the man in the van, and then an ant.\n\n中文  Ünknown 42"


def logits(path, ids=IDS, **options):
    return gemlet.load(path, threads=1, device="cpu", cache=False, **options).logits(ids)


def load_reference(folder):
    """Fails on any weight that transformers misses or does not know."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model, found = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def gguf_bytes(path):
    """Name -> (type, shape, bytes), as the `gguf` package reads them."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, t.shape.tolist()[::-1], t.data.tobytes()) for t in tensors}


def gguf_values(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def tokenizer():
    """Gemma's kind, with as many tokens as the tiny models have rows."""
    import transformers

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("t", "he"), ("i", "n"), ("▁", "a"), ("a", "n"), ("▁a", "n")]
    merges += [("▁", "an"), ("\n", "\n")]
    names = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    names += [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\n.,中文", *string.ascii_lowercase]
    names += dict.fromkeys(left + right for left, right in merges)
    names += [f"<unused{index}>" for index in range(VOCAB - len(names))]
    made = transformers.GemmaTokenizer(vocab={name: token for token, name in enumerate(names)}, merges=merges)
    made.add_tokens(names[5:7], special_tokens=True)
    made.add_bos_token = True
    return made


def with_tokenizer(tiny, model, name: str):
    """A saved model whose only tokenizer file is tokenizer.json."""
    folder = tiny.save(model, name)
    tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def train(model, folder):
    """Twenty steps of PEFT on `TEXT`, which change `model`. Saves the adapter, and returns the merged model."""
    import peft
    import torch

    ids = torch.tensor([tokenizer().encode(TEXT)])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([weight for weight in tuned.parameters() if weight.requires_grad], lr=3e-3)
    for _ in range(20):
        tuned(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload()
