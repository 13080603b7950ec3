"""The encoders alone: their embeddings against transformers', and the files that they come from."""

import hashlib
import io
import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import gguf
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from gemlet.engine.request import ImageSpan
from gemlet.errors import CheckpointError, GemletError, NumericalError
from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf
from gemlet.media.encoder import Encoder, open_vision
from gemlet.tokenizer.loader import load_tokenizer
from tests.media import downloads, models
from tests.media.models import BUDGET, GEMMA3, LAYOUTS, distance, features_of, part, picture, processed, saved
from tests.tokenizer.vocabularies import from_gguf

# Native attention rounds keys and values to 16 bits, which is a relative error of up to 5e-4 in each.
ROUNDING = 2e-3

PICTURES = [picture(200, 90, seed=1), picture(61, 150, seed=2)]


def view_of(vision, layout, image) -> ImageSpan:
    items = vision.expand(part(image), image_tokens=None if layout == GEMMA3 else BUDGET, pan_and_scan=False)
    (view,) = [item for item in items if isinstance(item, ImageSpan)]
    return view


def embeddings(vision, layout, image=PICTURES[0]) -> np.ndarray:
    return view_of(vision, layout, image).encode(lambda done, total: None)


def edited(source, target, change):
    """A copy of a folder, whose tensors `change` has edited in place."""
    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_embeddings(seeing, vision_of, layout, form):
    vision = vision_of(getattr(seeing, form)(layout))
    references = features_of(seeing.reference(layout), processed(layout, PICTURES))
    for image, expected in zip(PICTURES, references, strict=True):
        view, reports = view_of(vision, layout, image), []
        ours = view.encode(lambda *report, reports=reports: reports.append(report))
        assert (view.count, ours.dtype) == (len(expected), np.float32)
        assert distance(ours, expected) < ROUNDING
        assert reports == ([(1, 1)] if layout == "gemma4-unified" else [(1, 2), (2, 2)])


@pytest.mark.parametrize("layout", [GEMMA3, "gemma4-e", "gemma4-unified"])
def test_a_quantised_projector(seeing, vision_of, layout):
    path = seeing.gguf(layout, "MOSTLY_Q8_0")
    assert "Q8_0" in {tensor.type for tensor in read_gguf(path.with_name("mmproj.gguf")).tensors.values()}
    (expected,) = features_of(seeing.reference(layout), processed(layout, PICTURES[:1]))
    # Weights and inputs are each rounded by about 0.5%, in a dozen products one after another.
    assert distance(embeddings(vision_of(path), layout), expected) < 0.04


@pytest.mark.parametrize("layout", [GEMMA3, "gemma4-e", "gemma4-unified"])
def test_weights_of_16_bits(seeing, tiny, vision_of, layout):
    model = models.build(layout).bfloat16()
    folder = tiny.save(model, f"{layout}-seeing-bfloat16")
    # Made anew, because the conversion also rounds RoPE's frequencies, which files do not hold.
    reference = models.build(layout)
    reference.load_state_dict(model.state_dict())
    (expected,) = features_of(reference, processed(layout, PICTURES[:1]))
    assert distance(embeddings(vision_of(folder), layout), expected) < ROUNDING
    (expected,) = features_of(seeing.reference(layout), processed(layout, PICTURES[:1]))
    # Rounding the weights costs about as much again as rounding keys and values.
    assert distance(embeddings(vision_of(seeing.gguf(layout, "MOSTLY_F16")), layout), expected) < 2 * ROUNDING


def trained_siglip():
    from transformers import SiglipVisionModel

    tower = SiglipVisionModel.from_pretrained(downloads.siglip(), vision_use_head=False).eval()
    # A Gemma 3 that pools nothing, so that every patch is compared.
    model = models.build(GEMMA3, tower.config.to_dict() | {"num_hidden_layers": 1}, tokens=196)
    model.model.vision_tower, model.config.vision_config = tower, tower.config
    return model


def test_trained_siglip_on_photographs(tiny, vision_of):
    import torch

    model = trained_siglip()
    folder = tiny.save(model, "trained-siglip")
    native, in_float32 = vision_of(folder), vision_of(folder, device="torch-cpu")
    processor = models.gemma3_processor(224).image_processor
    modules = model.model.vision_tower.named_modules()
    keys_and_values = [module for name, module in modules if name.endswith(("k_proj", "v_proj"))]
    for path in downloads.photos():
        with Image.open(path) as photo:
            pixels = torch.from_numpy(np.stack(processor(photo)["pixel_values"]))
        (expected,) = features_of(model, {"pixel_values": pixels})
        assert distance(embeddings(in_float32, GEMMA3, path), expected) < ROUNDING
        # A trained tower magnifies any rounding in a few patches. So the native one is held to what rounding keys and
        # values to 16 bits does to transformers' own worst patch, and to the usual bound in all patches together.
        with ExitStack() as hooks:
            for module in keys_and_values:
                hooks.enter_context(module.register_forward_hook(lambda module, given, result: result.half().float()))
            (rounded,) = features_of(model, {"pixel_values": pixels})
        ours = embeddings(native, GEMMA3, path)
        assert distance(ours, expected) < 2 * distance(rounded, expected)
        assert distance(ours.ravel(), expected.ravel()) < ROUNDING
    shutil.rmtree(folder)


def test_trained_siglip_in_16_bits(tiny, vision_of):
    """As Gemma's towers are published, which the native back end multiplies as integers. `-s` shows the cosines."""
    import torch

    model = trained_siglip().bfloat16()
    folder = tiny.save(model, "trained-siglip-bfloat16")
    native, processor = vision_of(folder), models.gemma3_processor(224).image_processor
    model.float()
    images = {path.name: Image.open(io.BytesIO(path.read_bytes())) for path in downloads.photos()}
    for name, image in (images | {"a printed page": models.printed_page()}).items():
        (expected,) = features_of(model, {"pixel_values": torch.from_numpy(np.stack(processor(image)["pixel_values"]))})
        ours = embeddings(native, GEMMA3, image)
        cosines = np.vecdot(ours, expected) / np.linalg.norm(ours, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{name}: the worst patch's cosine is {cosines.min():.5f}")
        assert cosines.min() >= 0.99
        assert np.median(cosines) >= 0.9999
    shutil.rmtree(folder)


@pytest.mark.parametrize("layout", [GEMMA3, "gemma4-e", "gemma4-unified"])
def test_names_as_in_memory_and_as_saved(seeing, tiny, vision_of, tmp_path, layout):
    expected = embeddings(vision_of(seeing.folder(layout)), layout)
    state = {name: tensor.numpy() for name, tensor in seeing.reference(layout).state_dict().items()}
    written = load_file(tiny.save(seeing.reference(layout), f"{layout}-seeing") / "model.safetensors")
    for index, tensors in enumerate([state, written]):
        folder = shutil.copytree(seeing.folder(layout), tmp_path / str(index))
        save_file(tensors, folder / "model.safetensors")
        assert np.array_equal(embeddings(vision_of(folder), layout), expected)


def test_an_early_gemma3_projector_with_swapped_names(seeing, vision_of, tmp_path):
    path = seeing.gguf(GEMMA3)
    reader = gguf.GGUFReader(path.with_name("mmproj.gguf"))
    writer = gguf.GGUFWriter(tmp_path / "mmproj-model-f16.gguf", "clip")
    for key, field in reader.fields.items():
        if key.startswith("clip."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        name = tensor.name.replace("ffn_up", "?").replace("ffn_down", "ffn_up").replace("?", "ffn_down")
        writer.add_tensor(name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    early = vision_of(shutil.copy(path, tmp_path))
    assert np.array_equal(embeddings(early, GEMMA3), embeddings(vision_of(path), GEMMA3))


def test_keys_follow_pixels_settings_and_weights(seeing, vision_of, tmp_path):
    layout, image = "gemma4-e", PICTURES[0]
    vision = vision_of(seeing.folder(layout))
    key = view_of(vision, layout, image).key
    assert view_of(vision_of(seeing.folder(layout)), layout, saved(image, "BMP")).key == key
    touched = image.copy()
    touched.putpixel((100, 40), (255, 255, 255))
    flat = [Image.new("RGB", size) for size in ((20, 10), (10, 20))]
    retrained = edited(seeing.folder(layout), tmp_path / "copy", lambda t: t[_PROJECTION].fill(1))
    others = [view_of(vision, layout, other).key for other in (touched, *flat)]
    others += [vision.expand(part(image), image_tokens=140)[1].key, view_of(vision_of(retrained), layout, image).key]
    assert len({key, *others}) == 6


def test_keys_differ_from_those_of_the_float_encoder(seeing):
    checkpoint, pixels = (
        open_vision(open_checkpoint(seeing.folder(GEMMA3)), progress=False),
        np.zeros((84, 84, 3), "u1"),
    )
    released = hashlib.sha256(checkpoint.identity() + b"84 84 " + pixels.tobytes()).digest()
    assert Encoder(checkpoint, None).span(pixels).key != released


def test_markers_in_the_real_vocabularies(seeing, vision_of, gemma_270m, gemma4_vocab):
    real = {GEMMA3: load_tokenizer(open_checkpoint(gemma_270m)), "gemma4-e": from_gguf(gemma4_vocab)}
    for layout, end in ((GEMMA3, 256_000), ("gemma4-e", 258_882)):
        for tokenizer in (real[layout], None):
            items = vision_of(seeing.gguf(layout), tokenizer).expand(part(PICTURES[0]))
            assert [item for item in items if isinstance(item, int)] == [255_999, end]
    with pytest.raises(CheckpointError, match="vocabulary lacks <start_of_image>"):
        vision_of(seeing.gguf(GEMMA3), real["gemma4-e"]).expand(part(PICTURES[0]))


@pytest.mark.parametrize(
    ("layout", "message"),
    [("gemma2", "only text"), ("gemma3", "only text"), ("gemma4-e", "only text"), ("gemma3n", "Gemma 3n on text")],
)
def test_models_that_cannot_see(tiny, vision_of, layout, message):
    with pytest.raises(GemletError, match=message):
        vision_of(tiny.folder(layout)).expand(part(PICTURES[0]))


def test_the_real_270m_reads_only_text(gemma_270m):
    with pytest.raises(GemletError, match="only text"):
        open_vision(open_checkpoint(gemma_270m), progress=False)


def test_a_missing_or_foreign_projector(seeing, vision_of, tmp_path):
    vision, image = vision_of(shutil.copy(seeing.gguf(GEMMA3), tmp_path)), part(PICTURES[0])
    with pytest.raises(CheckpointError, match="mmproj in its name, beside"):
        vision.expand(image)
    own, foreign = (seeing.gguf(layout).with_name("mmproj.gguf").read_bytes() for layout in (GEMMA3, "gemma4-e"))
    cases = {"another model: its type is 'gemma4v'": foreign, "truncated": own[:-100]}
    for message, data in (cases | {"not an image projector": seeing.gguf(GEMMA3).read_bytes()}).items():
        (tmp_path / "mmproj.gguf").write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            vision.expand(image)
    # A refusal is not remembered.
    (tmp_path / "mmproj.gguf").write_bytes(own)
    assert np.array_equal(embeddings(vision, GEMMA3), embeddings(vision_of(seeing.gguf(GEMMA3)), GEMMA3))


@pytest.mark.parametrize("layout", [GEMMA3, "gemma4-e"])
def test_the_projector_of_another_size(seeing, layout):
    checkpoint = open_checkpoint(seeing.gguf(layout))
    wider = replace(checkpoint, spec=replace(checkpoint.spec, width=2560))
    with pytest.raises(CheckpointError, match=r"another model: .* 96 values, and this model takes 2,560"):
        open_vision(wider, progress=False)


_PROJECTION = "model.embed_vision.embedding_projection.weight"
_LAYER = "model.vision_tower.encoder.layers.1."
_ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: [t.pop(name) for name in list(t) if "vision" in name], CheckpointError, "without its image encoder"),
        (lambda t: t.pop(_LAYER + "mlp.up_proj.output_max"), CheckpointError, "lacks .*up_proj.output_max"),
        (lambda t: t.update({_PROJECTION: t[_PROJECTION][:32]}), CheckpointError, r"\[32, 64\], but .* \[96, 64\]"),
        (lambda t: t.update({_LAYER + "layer_scalar": 2 * _ONE}), CheckpointError, "no part of the image encoder"),
        (lambda t: t[_PROJECTION].fill(np.nan), NumericalError, "NaN"),
    ],
)
def test_damaged_weights(seeing, vision_of, tmp_path, change, error, message):
    vision = vision_of(edited(seeing.folder("gemma4-e"), tmp_path / "copy", change))
    with pytest.raises(error, match=message):
        embeddings(vision, "gemma4-e")


@pytest.mark.parametrize(
    ("layout", "settings", "message"),
    [
        (GEMMA3, {"hidden_act": "relu"}, "activation 'relu'"),
        (GEMMA3, {"image_size": 90}, "do not divide"),
        (GEMMA3, {"image_size": 7}, "do not divide"),
        ("gemma4-e", {"num_key_value_heads": 3}, "4 query heads over 3"),
        ("gemma4-e", {"head_dim": 10}, "heads of size 10"),
        ("gemma4-e", {"patch_size": "big"}, "patch_size as 'big'"),
    ],
)
def test_bad_settings(seeing, layout, settings, message):
    checkpoint = open_checkpoint(seeing.folder(layout))
    config = json.loads(json.dumps(checkpoint.metadata))
    config["vision_config"] |= settings
    with pytest.raises(CheckpointError, match=message):
        open_vision(replace(checkpoint, metadata=config), progress=False)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (GEMMA3, {"image_tokens": 280}, "always takes 36 tokens"),
        (GEMMA3, {"pan_and_scan": "no"}, "true or false"),
        ("gemma4-e", {"image_tokens": 100}, "70, 140, 280, 560 or 1120, not 100"),
        ("gemma4-e", {"pan_and_scan": True}, "Pan & Scan is Gemma 3's"),
        ("gemma4-e", {"image_tokens": 1120}, "sides of up to 800 pixels"),
    ],
)
def test_bad_options(seeing, vision_of, layout, options, message):
    with pytest.raises(GemletError, match=message):
        vision_of(seeing.folder(layout)).expand(part(picture(500, 50)), **options)
