"""Tiny random models that see, with the text decoders of `tests.tiny`, and what transformers makes of images."""

import io
import json
import string
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file

from tests import tiny as text_models
from tests.tiny import IMAGE_END, IMAGE_START, IMAGE_TOKEN, VOCAB

LAYOUTS = ("gemma3-multimodal", "gemma4-e", "gemma4-dense", "gemma4-moe", "gemma4-unified")
GEMMA3 = LAYOUTS[0]

# Every view has more tokens than the decoders' window.
SIDE, GEMMA3_TOKENS, PATCH, BUDGET = 84, 36, 4, 70

# As in the real towers, heads and the MLP's width are not multiples of 32.
_TOWER = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA4 = _TOWER | {"num_key_value_heads": 4, "head_dim": 20, "patch_size": PATCH, "position_embedding_size": 200}
_VISION = {
    GEMMA3: _TOWER | {"image_size": SIDE, "patch_size": 7, "vision_use_head": False},
    "gemma4-e": _GEMMA4 | {"use_clipped_linears": True},
    "gemma4-dense": _GEMMA4 | {"standardize": True},
    "gemma4-moe": _GEMMA4 | {"standardize": True, "num_key_value_heads": 2},
    "gemma4-unified": {"mm_embed_dim": 64, "output_proj_dims": 64, "patch_size": PATCH, "mm_posemb_size": 80},
}

# The names of turn start, turn end, IMAGE_START, IMAGE_END and IMAGE_TOKEN.
_GEMMA3_NAMES = ("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>")
_GEMMA4_NAMES = ("<|turn>", "<turn|>", "<|image>", "<image|>", "<|image|>")
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}OPEN{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}CLOSE\n{% endfor %}OPENmodel\n"
)

PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

# How a camera that writes each orientation stores an upright scene, from the EXIF standard's rows and columns.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


def build(layout: str, vision: dict | None = None, tokens: int = GEMMA3_TOKENS):
    import transformers

    # Among hundreds of tokens some have a near tie between experts, which any rounding decides.
    text = text_models.build_smooth(layout).config.get_text_config()
    settings = {"text_config": text, "vision_config": dict(vision or _VISION[layout])}
    markers = {"boi": IMAGE_START, "eoi": IMAGE_END, "image": IMAGE_TOKEN}
    if layout == GEMMA3:
        model_class = transformers.Gemma3ForConditionalGeneration
        settings |= {f"{name}_token_index": token for name, token in markers.items()} | {"mm_tokens_per_image": tokens}
    else:
        model_class = transformers.Gemma4ForConditionalGeneration
        settings |= {f"{name}_token_id": token for name, token in markers.items()}
    if layout == "gemma4-unified":
        model_class = transformers.Gemma4UnifiedForConditionalGeneration
        settings["audio_config"] = {"audio_embed_dim": 32}  # the converter insists on it
    return text_models.seeded(model_class, settings, zlib.crc32(layout.encode()), _adjust)


def _adjust(model) -> None:
    for name, tensor in model.state_dict().items():
        # Bounds that bite, each different.
        if name.endswith(("put_min", "put_max")):
            tensor.uniform_(1.0, 2.0).mul_(-1 if name.endswith("min") else 1)
            if "o_proj.input" in name:
                tensor.mul_(np.inf)  # as in a bound that was never set
        elif name.endswith("mm_input_projection_weight"):
            tensor.copy_(tensor.half())  # as the converter stores it, whatever type it is asked for


class Seeing:
    """Makes each model and file once. Folders have a tokenizer and a chat template; GGUF files have neither."""

    def __init__(self, root: Path) -> None:
        self._root, self._tiny = root, text_models.Tiny(root, build)
        self.reference = self._tiny.reference

    def folder(self, layout: str) -> Path:
        folder = self._root / layout
        if not folder.exists():
            self._tiny.save(self.reference(layout), layout)
            if layout == GEMMA3:
                # The hub's files have a level that transformers no longer writes, and the converter needs.
                tensors = load_file(folder / "model.safetensors")
                named = {name.replace("_tower.", "_tower.vision_model."): value for name, value in tensors.items()}
                save_file(named, folder / "model.safetensors")
            tokenizer(layout).save_pretrained(folder)
            settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": GEMMA3_TOKENS}
            (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        return folder

    def gguf(self, layout: str, projector_type: str = "ALL_F32") -> Path:
        """model.gguf, in a folder with its mmproj.gguf."""
        folder = self._root / f"{layout}-{projector_type}"
        if not folder.exists():
            source, text = self.folder(layout), self._root / f"{layout}.gguf"
            if not text.exists():
                self._tiny.convert(source, layout)
            folder.mkdir()
            (folder / "model.gguf").hardlink_to(text)
            conversion = text_models._import_converter()
            converter = conversion.get_model_class(type(self.reference(layout)).__name__, mmproj=True)
            converter(source, conversion.base.gguf.LlamaFileType[projector_type], folder / "mmproj.gguf").write()
        return folder / "model.gguf"


def tokenizer(layout: str):
    """Letter by letter, but for runs of newlines, which show whether text is tokenised with its neighbours."""
    import tokenizers
    import transformers

    opening, closing, start, end, image = _GEMMA3_NAMES if layout == GEMMA3 else _GEMMA4_NAMES
    names = ["<pad>", "<eos>", "<bos>", opening, closing, "\n", "\n\n", "\n\n\n", "▁", *string.printable[:94]]
    names += [*(f"<unused{index}>" for index in range(IMAGE_START - len(names))), start, end, image]
    merges = [("\n", "\n"), ("\n\n", "\n")]
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(names, range(VOCAB), strict=True)), merges))
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.add_special_tokens(["<pad>", "<eos>", "<bos>", opening, closing, start, end, image])
    template = _TEMPLATE.replace("OPEN", opening).replace("CLOSE", closing).replace("\n", "{{ '\\n' }}")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pipeline,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens={"boi_token": start, "eoi_token": end, "image_token": image},
        chat_template=template.replace("IMAGE", start if layout == GEMMA3 else image),
    )


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Smooth colour with some grain: no two regions alike, and no symmetry."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(20, 236, (5, 7, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth - 10 + random.integers(0, 21, smooth.shape, np.uint8))


def lettering() -> Image.Image:
    """How much ink each pixel has."""
    ink = Image.new("L", (64, 24))
    ImageDraw.Draw(ink).text((2, 2), "gemlet", fill=255)
    return ink


def printed_page() -> Image.Image:
    """A ruled table on white. Blank patches are the ones in which a trained tower magnifies errors most."""
    page = Image.new("RGB", (600, 800), "white")
    draw = ImageDraw.Draw(page)
    for row in range(12):
        draw.text((60, 80 + 30 * row), f"Item {row + 1}, delivered in week {3 * row + 2}: {1379 * row:,}", fill="black")
        draw.line((50, 100 + 30 * row, 550, 100 + 30 * row), fill="black")
    return page


def saved(image: Image.Image, kind: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def part(image) -> dict:
    return {"type": "image", "image": image}


def gemma3_processor(side: int = SIDE):
    import transformers

    size = {"height": side, "width": side}
    images = transformers.Gemma3ImageProcessorPil(size=size)
    return transformers.Gemma3Processor(images, tokenizer(GEMMA3), image_seq_length=GEMMA3_TOKENS)


def processed(layout: str, images: list[Image.Image], budget: int = BUDGET, patch: int = PATCH) -> dict:
    """The reference model's image arguments."""
    import transformers

    if layout == GEMMA3:
        return {"pixel_values": gemma3_processor().image_processor(images, return_tensors="pt")["pixel_values"]}
    # The 12B's own processor needs torchvision. It differs only in joining each 3 by 3 patches into one.
    patch, pool = (3 * patch, 1) if layout == "gemma4-unified" else (patch, 3)
    processor = transformers.Gemma4ImageProcessorPil(patch_size=patch, pooling_kernel_size=pool, max_soft_tokens=budget)
    inputs = processor(images, return_tensors="pt")
    return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}


def prepared(layout: str, messages: list[dict], budget: int = BUDGET, pan_and_scan: bool = True):
    """transformers' token ids and image arguments for a conversation."""
    images = [each["image"] for message in messages for each in message["content"] if each["type"] == "image"]
    words = tokenizer(layout)
    text = words.apply_chat_template(messages, tokenize=False)
    if layout == GEMMA3:
        options = {"do_pan_and_scan": pan_and_scan, "add_special_tokens": False, **PAN_AND_SCAN}
        inputs = gemma3_processor()(text=text, images=images, return_tensors="pt", **options)
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}
    # Gemma 4's whole processor needs torchvision, for videos. This is all that it does to the text.
    inputs = processed(layout, images, budget)
    patches = (inputs["image_position_ids"][..., 0] >= 0).sum(1).tolist()
    counts = [count // (1 if layout == "gemma4-unified" else 9) for count in patches]
    runs = [words.boi_token + words.image_token * count + words.eoi_token for count in counts]
    text = "".join(piece + run for piece, run in zip(text.split(words.image_token), [*runs, ""], strict=True))
    return words.encode(text, add_special_tokens=False), inputs


def features_of(model, inputs: dict) -> list[np.ndarray]:
    import torch

    with torch.inference_mode():
        return [rows.numpy() for rows in model.model.get_image_features(**inputs, return_dict=True).pooler_output]


def logits_of(model, ids: list[int], inputs: dict) -> np.ndarray:
    """With the masks that transformers generates with: the 12B's plain forward call opens its global layers too."""
    import torch

    tokens = torch.tensor([ids])
    kinds = {"token_type_ids" if "Gemma3" in type(model).__name__ else "mm_token_type_ids": (tokens == IMAGE_TOKEN) * 1}
    with torch.inference_mode():
        states, positions = torch.zeros(1, len(ids), 1), torch.arange(len(ids))[None]
        masks = model.create_masks_for_generate(model.config, states, None, None, positions, **kinds)
        return model(input_ids=tokens, attention_mask=masks, use_cache=False, **inputs).logits[0].numpy()


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The greatest error of a row, relative to that row's length."""
    assert ours.shape == theirs.shape
    return float((np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max())
