"""Choosing among file names like those of published repositories."""

import pytest

from gemlet.hub.selection import choose, projector_beside
from tests.formats.helpers import refused

GOOGLE = ["gemma-4-E2B-it-mmproj.gguf", "gemma-4-E2B_q4_0-it.gguf"]
GGML = [
    "gemma-4-E2B-it-Q4_0.gguf",
    "gemma-4-E2B-it-Q8_0.gguf",
    "mmproj-gemma-4-E2B-it-Q8_0.gguf",
    "mmproj-gemma-4-E2B-it-bf16.gguf",
    "mtp-gemma-4-E2B-it-Q4_0.gguf",
]
MANY = [
    "BF16/g-BF16-00001-of-00002.gguf",
    "BF16/g-BF16-00002-of-00002.gguf",
    "MTP/g-Q8_0.gguf",
    "config.json",
    *(f"g-{quant}.gguf" for quant in ("IQ4_XS", "Q4_0", "Q4_0_4_4", "Q4_K_M", "Q6_K", "Q8_0", "UD-Q6_K_XL", "f16")),
    "imatrix_g.gguf",
    *(f"mmproj-{quant}.gguf" for quant in ("BF16", "F16", "F32")),
]


@pytest.mark.parametrize(
    ("names", "name", "model", "projector"),
    [
        (GOOGLE, "a/b", GOOGLE[1], GOOGLE[0]),
        (GOOGLE, "a/b:Q4_0", GOOGLE[1], GOOGLE[0]),
        (GGML, "a/b", GGML[0], GGML[3]),
        (GGML, "a/b:q8_0", GGML[1], GGML[3]),
        (
            ["gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf"],
            "a/b",
            "gemma-3-4b-it-q4_0.gguf",
            "mmproj-model-f16-4B.gguf",
        ),
        (["plain.gguf"], "a/b", "plain.gguf", ""),
        (MANY, "a/b", "g-Q4_K_M.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b-qat", "g-Q4_0.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b:Q8_0", "g-Q8_0.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b:Q6_K", "g-Q6_K.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b:UD-Q6_K_XL", "g-UD-Q6_K_XL.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b:F16", "g-f16.gguf", "mmproj-F16.gguf"),
        (MANY, "a/b:BF16", MANY[0], "mmproj-F16.gguf"),
    ],
)
def test_the_model_and_its_projector(names, name, model, projector):
    repository, _, quant = name.partition(":")
    choice = choose(names, quant, repository)
    assert (choice.gguf, choice.projector) == (model, projector)


@pytest.mark.parametrize(
    ("names", "quant", "words"),
    [
        (GGML, "Q5_K_M", "no 'Q5_K_M' file; it has Q4_0, Q8_0"),
        (GGML, GGML[2], "has no 'mmproj"),
        (GGML[2:], "", "holds no model"),
        (["config.json", "pytorch_model.bin"], "", "holds no model"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "holds no model"),
        (["config.json", "model.safetensors"], "Q4_0", "no GGUF model"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "", "several models.*a-Q4_0.gguf, b-Q4_0.gguf"),
        (["g-00002-of-00002.gguf"], "", "lacks g-00001-of-00002.gguf"),
    ],
)
def test_listings_without_one_clear_model(names, quant, words):
    with refused(words):
        choose(names, quant, "a/b")


def test_in_a_folder_of_many_models_each_gets_its_own_projector_or_none():
    pairs = {
        "gemma-4-E2B_q4_0-it.gguf": "gemma-4-E2B-it-mmproj.gguf",
        "gemma-4-E4B-it-Q8_0.gguf": "mmproj-gemma-4-E4B-it-Q8_0.gguf",
        "gemma-3-4b-it-q4_0.gguf": "mmproj-model-f16-4B.gguf",
        "gemma-3-1b-it-q4_0.gguf": None,
    }
    names = [*pairs, *filter(None, pairs.values())]
    assert {model: projector_beside(model, names, "here") for model in pairs} == pairs
    with refused("several image projectors"):
        projector_beside("mine.gguf", ["mine.gguf", "mmproj-a.gguf", "mmproj-b.gguf"], "here")


def test_conversions_of_one_model_to_several_types_find_their_own_projectors():
    pairs = {name: f"mmproj-{name}" for name in ("tuned-q4_0.gguf", "tuned-q4_k_m.gguf", "tuned.gguf")}
    assert {model: projector_beside(model, [*pairs, *pairs.values()], "here") for model in pairs} == pairs


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "dspark"])
def test_a_draft_file_is_not_a_candidate(kind):
    drafts = [f"{kind}-g-Q4_K_M.gguf", f"drafts/{kind.upper()}-g-Q8_0.gguf"]
    assert choose([*drafts, "g-Q8_0.gguf"], "", "a/b").gguf == "g-Q8_0.gguf"
    with refused("holds no model"):
        choose(drafts, "", "a/b")
