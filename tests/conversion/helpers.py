import gguf
import numpy as np

import gemlet
from tests.tiny import IMAGE_START

IDS = np.random.default_rng(0).integers(IMAGE_START, size=40).tolist()  # past two windows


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
