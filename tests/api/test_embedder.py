import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import gemlet
from gemlet import CheckpointError, GemletError
from gemlet.backends.native.encoder import NativeEncoder
from gemlet.formats.embedder import open_embedder_checkpoint
from gemlet.tokenizer.embedder import load_embedder_tokenizer
from tests.embedders import LAYOUTS
from tests.tiny import WINDOW

# The longest is several windows and pages long.
TEXTS = ["it", "a cat sits 猫", "the rent is due on the first day of each month " * 3, "x"]
SENTENCES = [
    "Late payments bear interest at 6% a year.",
    "逾期付款按年利率6%计息。",
    "The tenant may keep a cat, but no dog.",
    "ＡＢＣ公司（以下简称“甲方”）于2024年3月5日签署本合同。",
]


def load(folder, **options):
    return gemlet.load_embedder(folder, threads=options.pop("threads", 1), **options)


def copy_of(model, tmp_path, **files):
    folder = shutil.copytree(model.folder, tmp_path / "copy")
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["query", "document"])
def test_vectors_are_those_of_transformers(tiny_embedder, layout, kind):
    model = tiny_embedder(layout)
    assert len(model.ids(TEXTS[2])) > 4 * WINDOW
    expected = np.stack([model.vector(model.ids(text, kind), kind) for text in TEXTS])
    # BERT's GELU is the exact one, and gemlet's is the tanh form.
    tolerance = 3e-4 if "bert" in layout else 2e-5
    np.testing.assert_allclose(load(model.folder, quantise=False).embed(TEXTS, kind), expected, atol=tolerance)
    assert (load(model.folder).embed(TEXTS, kind) * expected).sum(1).min() > 0.998


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_16_bit_weights_are_quantised_as_their_floats_are(tiny_embedder, tmp_path, kind):
    import safetensors.torch
    import torch

    found = []
    for name, stored in (("narrow", getattr(torch, kind)), ("wide", torch.float32)):
        file = shutil.copytree(tiny_embedder("roberta").folder, tmp_path / name) / "model.safetensors"
        tensors = safetensors.torch.load_file(file)
        safetensors.torch.save_file({k: v.to(getattr(torch, kind)).to(stored) for k, v in tensors.items()}, file)
        found.append(load(file.parent).embed(TEXTS).tobytes())
    assert found[0] == found[1]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_weight_that_cannot_be_quantised_is_reported(tiny_embedder, tmp_path, value):
    import safetensors.numpy

    file = copy_of(tiny_embedder("bert"), tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["encoder.layer.0.output.dense.weight"][3, 5] = value
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(gemlet.NumericalError):
        load(file.parent).embed("it")


def gemma2_as_gguf(model, path):
    """With the keys and names that llama.cpp's gemma-embedding2.cpp reads. Its pinned converter is too old."""
    import safetensors.numpy

    writer = gguf.GGUFWriter(path, "gemma-embedding2")
    keys = {"block_count": 6, "context_length": 256, "embedding_length": 96, "embedding_length_out": 64}
    keys |= {"feed_forward_length": 160, "embedding_length_per_layer_input": 32, "pooling_type": 1}
    keys |= {"attention.head_count": 4, "attention.sliding_window": 2 * WINDOW, "attention.causal": False}
    keys |= {"attention.head_count_kv": [2] * 5 + [1], "attention.sliding_window_pattern": [True] * 5 + [False]}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: 64, f"{name}_swa": 32}
    for key, value in keys.items():
        writer.add_key_value(f"gemma-embedding2.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 6)
    for name, tensor in safetensors.numpy.load_file(model.folder / "model.safetensors").items():
        name = f"model.{name}".replace(".ple_block.", ".").replace(".ple.", ".").removesuffix(".weight")
        writer.add_tensor(f"{'output' if 'embedding_proj' in name else names.get_name(name)}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("layout", ["embeddinggemma", "embeddinggemma2", "bert"])
def test_a_gguf_file_gives_the_vectors_of_its_folder(tiny, tiny_embedder, tmp_path, layout):
    model = tiny_embedder(layout)
    folder = model.folder
    if layout == "embeddinggemma2":
        file = gemma2_as_gguf(model, tmp_path / "model.gguf")
    elif layout == "bert":  # the converter keeps no dense layer of a BERT
        folder = copy_of(model, tmp_path, modules=json.loads((folder / "modules.json").read_text())[:2])
        file = tiny.convert(folder, "embedder-bert")
    else:
        file = tiny.convert(folder, "embedder-gemma", sentence_transformers_dense_modules=True)
    texts = [model.ids(text) for text in TEXTS]
    first, second = (
        NativeEncoder(one.spec, one.tensors, 1, quantise=False).encode(texts)
        for one in map(open_embedder_checkpoint, (folder, file))
    )
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_an_embeddinggemma_without_its_dense_layers_is_refused(tiny, tiny_embedder, tmp_path):
    model = tiny_embedder("embeddinggemma")
    folder = copy_of(model, tmp_path, modules=json.loads((model.folder / "modules.json").read_text())[:2])
    for path in (folder, tiny.convert(model.folder, "embedder-without-dense")):
        with pytest.raises(CheckpointError, match="lacks the dense layers"):
            load(path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batched_equals_alone_on_any_threads(tiny_embedder, layout):
    folder = tiny_embedder(layout).folder
    one, three, texts = load(folder), load(folder, threads=3), TEXTS * 5
    alone = np.stack([one.embed(text) for text in texts])
    assert three.embed(texts).tobytes() == alone.tobytes()
    with ThreadPoolExecutor(4) as pool:
        assert np.stack(list(pool.map(one.embed, texts))).tobytes() == alone.tobytes()


def test_a_long_text_is_the_mean_of_its_pieces_and_all_of_it_counts(tiny_embedder):
    model = tiny_embedder("embeddinggemma2")
    embedder, half = load(model.folder, quantise=False), " abcdefg" * 25
    pieces = [model.ids(part[1:]) for part in (half, half.upper())]
    assert len(pieces[0]) == len(pieces[1]) <= embedder.max_tokens < 2 * len(half)
    expected = sum(map(model.vector, pieces))
    text = (half + half.upper())[1:]
    np.testing.assert_allclose(embedder.embed(text), expected / np.linalg.norm(expected), atol=2e-5)
    assert embedder.count_tokens(text) == 2 * len(pieces[0])


def test_a_prompt_is_added_once(tiny_embedder):
    embedder = load(tiny_embedder("embeddinggemma2").folder)
    query = embedder.embed("rent", "query").tobytes()
    written = "task: search result | query: rent"
    assert query == embedder.embed(written).tobytes() == embedder.embed(written, None).tobytes()
    assert query != embedder.embed("rent").tobytes()


def test_only_a_model_trained_for_it_gives_shorter_vectors(tiny_embedder):
    embedder = load(tiny_embedder("embeddinggemma").folder)
    start = embedder.embed("rent")[:32]
    np.testing.assert_allclose(embedder.embed("rent", dimensions=32), start / np.linalg.norm(start), atol=1e-6)
    with pytest.raises(GemletError, match="not trained for fewer"):
        load(tiny_embedder("bert").folder).embed("rent", dimensions=32)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((5,), "list of strings"),
        (([5],), "must be a string"),
        ((["\ud800"],), "not valid Unicode"),
        (("a", "poem"), "no prompt called 'poem'"),
        (("a", "query", 65), "from 1 to 64"),
    ],
)
def test_bad_arguments_are_named(tiny_embedder, arguments, cause):
    embedder = load(tiny_embedder("embeddinggemma2").folder)
    assert embedder.embed([]).shape == (0, 64)
    with pytest.raises(GemletError, match=cause):
        embedder.embed(*arguments)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules": {}}, "not a list of modules"),
        ({"modules": [{"type": "Transformer"}, {"type": "LSTM"}]}, "gemlet runs a transformer"),
        ({"modules": [{"type": "Transformer"}, {"type": "Pooling", "path": "../x"}]}, "folder beside it"),
        ({"1_Pooling/config": {"pooling_mode_max_tokens": True}}, "pooling 'max_tokens'"),
        ({"2_Dense/config": {"activation_function": "torch.nn.ReLU"}}, "activation 'ReLU'"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tiny_embedder, tmp_path, files, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(copy_of(tiny_embedder("bert"), tmp_path, **files))


def test_each_kind_of_model_is_refused_in_the_place_of_the_other(tiny, tiny_embedder):
    for path in (tiny.folder("gemma3"), tiny.gguf("gemma3")):
        with pytest.raises(CheckpointError, match="not an embedding model"):
            load(path)
    for layout in ("embeddinggemma", "embeddinggemma2", "bert"):
        with pytest.raises(CheckpointError, match="give it to `gemlet embed`"):
            gemlet.load(tiny_embedder(layout).folder)


def test_the_trained_minilm_matches_transformers(minilm):
    import torch
    import transformers

    tokenizer, model = (kind.from_pretrained(minilm) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    with torch.inference_mode():
        states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in SENTENCES)
        expected = torch.nn.functional.normalize(torch.stack(list(states))).numpy()
    embedder = load(minilm)
    vectors = embedder.embed(SENTENCES)
    assert (vectors * expected).sum(1).min() >= 0.999 and embedder.max_tokens == 128
    assert vectors[0] @ vectors[1] > 0.8 > 0.3 > vectors[0] @ vectors[2]
    assert not {0, 1, 2, 250001} & set(embedder._tokenizer.encode("<s> a</s><pad><mask>"))


def test_text_never_gives_a_control_token(tiny_embedder):
    for layout in ("embeddinggemma2", "bert"):
        tokenizer = load_embedder_tokenizer(open_embedder_checkpoint(tiny_embedder(layout).folder))
        assert (tokenizer.before, tokenizer.after) == ([2], [1])
        assert min(tokenizer.encode("<bos>it<eos><start_of_turn>")) > 6


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_gguf_vocabulary_splits_text_as_its_source_does(minilm, kind):
    import base64
    from types import SimpleNamespace

    import tokenizers

    from gemlet.model.embedding import BertSpec, EmbedderSpec

    if kind == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "late", "pay", "##ments", "6", "%", ".", "付", "款", "cafe"]
        source = tokenizers.BertWordPieceTokenizer({word: token for token, word in enumerate(words)})
        marked = [word if word[0] == "[" else word[2:] if word[0] == "#" else f"▁{word}" for word in words]
        keys = {"tokens": marked, "unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    else:
        settings = json.loads((minilm / "tokenizer.json").read_bytes())
        del settings["model"]["vocab"][30_000:], settings["added_tokens"][-1]
        source, (names, scores) = (
            tokenizers.Tokenizer.from_str(json.dumps(settings)),
            zip(*settings["model"]["vocab"], strict=True),
        )
        charsmap = np.frombuffer(base64.b64decode(settings["normalizer"]["precompiled_charsmap"]), np.uint8)
        keys = {"tokens": names, "scores": np.array(scores), "precompiled_charsmap": charsmap}
        keys |= {"unknown_token_id": 3, "bos_token_id": 0, "eos_token_id": 2}
    keys |= {"model": kind, "token_type": np.array([3] * 4 + [1] * (len(keys["tokens"]) - 4))}
    spec = EmbedderSpec(BertSpec(len(keys["tokens"]), 32, 512, 1, 1, 32, 1e-12), "mean", 512)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    encode, before, after = load_embedder_tokenizer(
        SimpleNamespace(path=minilm, spec=spec, metadata=metadata, is_gguf=True)
    )
    for text in [*SENTENCES, "Café  payments\n"]:
        assert before + encode(text) + after == source.encode(text).ids
