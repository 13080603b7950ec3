"""Gemma files as Ollama's converter writes them, against transformers, llama.cpp's files and Google's templates."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import gemlet
from gemlet.backends.native.encoder import NativeEncoder
from gemlet.chat.format import ChatFormat
from gemlet.chat.tools import read_tools
from gemlet.conversion.projector import plan_projector, projector_path
from gemlet.formats import open_checkpoint
from gemlet.formats.embedder import is_embedder, open_embedder_checkpoint
from gemlet.formats.gguf import ollama_templates
from gemlet.formats.gguf.container import StringArray, read_gguf, write_gguf
from gemlet.formats.gguf.ollama import read_model_gguf
from gemlet.formats.vision import open_projector
from gemlet.media.encoder import open_vision
from gemlet.model.family import GEMMA3, GEMMA4
from gemlet.model.vision import BOUNDS
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary
from gemlet.tokenizer.vocabulary import CONTROL, NORMAL, USER_DEFINED
from tests.backends.steps import TOLERANCE, error_of, exact, token_ids
from tests.hub.ollama_folder import add
from tests.media.conftest import seeing, vision_of  # noqa: F401 (fixtures)
from tests.media.models import distance, features_of, processed
from tests.media.test_encoders import PICTURES, ROUNDING, embeddings
from tests.tiny import build, logits_of
from tests.tokenizer.vocabularies import from_gguf, letters, show, write_vocabulary

# ruff: noqa: F811
IDS = token_ids(70)
TEXT = "<table><tr><td>你好，world</td></tr>\n\n\n\n\n" + "".join(f"{' ' * n}x{chr(9) * n}the\n" for n in range(1, 41))


class Edited:
    """The keys and float32 tensors of a GGUF file, to be changed and written."""

    def __init__(self, path: Path) -> None:
        file = read_gguf(path)
        self.keys, self.tensors = file.metadata, {name: tensor.floats() for name, tensor in file.tensors.items()}

    def write(self, path: Path) -> Path:
        entries = [(name, "F32", x.shape, lambda x=x: [x.tobytes()]) for name, x in self.tensors.items()]
        write_gguf(path, entries, self.keys)
        return path

    def with_vision_keys(self, projector: "Edited", architecture: str) -> None:
        for key in ("block_count", "embedding_length", "feed_forward_length", "image_size", "patch_size"):
            self.keys[f"{architecture}.vision.{key}"] = projector.keys[f"clip.vision.{key}"]
        self.keys[f"{architecture}.vision.attention.head_count"] = projector.keys["clip.vision.attention.head_count"]


@pytest.fixture
def pulled(monkeypatch, tmp_path):
    """Puts a file in Ollama's folder, as "pulled:latest"."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return lambda file: add(tmp_path, "pulled:latest", file.write(tmp_path / "edited.gguf"))


def assert_matches(reference) -> None:
    model = gemlet.load("pulled", threads=1, cache=False, **exact("cpu"))
    assert model.name == "pulled:latest"
    assert error_of(model.logits(IDS), logits_of(reference, IDS)) < TOLERANCE


def assert_sees(seeing, vision_of, layout, path) -> None:
    (expected,) = features_of(seeing.reference(layout), processed(layout, PICTURES[:1]))
    assert distance(embeddings(vision_of(path), layout), expected) < ROUNDING
    # A converted copy gets the encoder as a projector.
    checkpoint, out = open_checkpoint(path), path.parent.parent / "out.gguf"
    plan_projector(checkpoint, out, gguf=True).write()
    inside, apart = open_vision(checkpoint, progress=False), open_projector(projector_path(out), checkpoint.spec)
    assert inside.spec == apart.spec
    assert all(np.array_equal(tensor.floats(), apart.tensors[name].floats()) for name, tensor in inside.tensors.items())


def test_gemma_3_1b_has_its_own_keys_for_rope_and_a_cap_that_the_model_lacks(tiny, pulled):
    reference = build("gemma3", rope_theta=5e5, rope_local_base_freq=300.0)
    file = Edited(tiny.convert(tiny.save(reference, "ollama-1b"), "ollama-1b"))
    file.keys["gemma3.rope.global.freq_base"] = file.keys.pop("gemma3.rope.freq_base")
    file.keys["gemma3.rope.local.freq_base"] = file.keys.pop("gemma3.rope.freq_base_swa")
    file.keys["gemma3.final_logit_softcapping"] = 30.0
    pulled(file)
    assert_matches(reference)


def test_gemma_3_4b_lacks_its_epsilon_and_rope_and_holds_its_encoder(seeing, vision_of, pulled):
    layout = "gemma3-multimodal"
    file = Edited(seeing.gguf(layout))
    file.keys = {key: value for key, value in file.keys.items() if ".rope." not in key and "epsilon" not in key}
    file.keys |= {"gemma3.context_length": 131_072, "gemma3.mm.tokens_per_image": 36}
    file.with_vision_keys(Edited(seeing.gguf(layout).with_name("mmproj.gguf")), "gemma3")
    replacements = {"vision_tower.vision_model.embeddings": "v", "vision_tower.vision_model": "v"}
    replacements |= {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"} | {"self_attn.out_proj": "attn_output"}
    replacements |= {"encoder.layers": "blk", "multi_modal_projector": "mm", "projection_weight": "projection.weight"}
    for name, values in load_file(seeing.folder(layout) / "model.safetensors").items():
        for old, new in replacements.items():
            name = name.replace(old, new)
        if name.startswith(("v.", "mm.")):
            file.tensors[name] = values + 1 if name.endswith("emb_norm.weight") else values
    path = pulled(file)
    assert_matches(seeing.reference(layout))
    assert_sees(seeing, vision_of, layout, path)


def test_gemma_3n_has_its_own_keys_and_fewer_per_layer_rows(tiny, pulled):
    reference = build("gemma3n", rope_local_base_freq=300.0, vocab_size_per_layer_input=319)
    weights = load_file(tiny.save(reference, "ollama-3n") / "model.safetensors")
    file = Edited(tiny.convert(tiny.save(reference, "ollama-3n"), "ollama-3n"))
    file.tensors["per_layer_token_embd.weight"] = weights["model.embed_tokens_per_layer.weight"]
    file.keys["gemma3n.head_dim"] = file.keys.pop("gemma3n.attention.key_length")
    file.keys = {key: x for key, x in file.keys.items() if not key.endswith(("value_length", "softcapping", "_swa"))}
    file.keys["gemma3n.rope.freq_base_local"] = 300.0
    pulled(file)
    assert_matches(reference)


@pytest.mark.parametrize("layout", ["gemma4-e", "gemma4-moe"])
def test_gemma_4_holds_its_encoders_and_names_its_experts_scale_otherwise(seeing, vision_of, pulled, layout):
    file, projector = Edited(seeing.gguf(layout)), Edited(seeing.gguf(layout).with_name("mmproj.gguf"))
    file.with_vision_keys(projector, "gemma4")
    tensors = file.tensors | projector.tensors
    file.tensors = {
        name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"): x for name, x in tensors.items()
    }
    for name in [name for name in tensors if "gate_up_exps" in name]:
        halves = np.split(file.tensors.pop(name), 2, axis=1)
        file.tensors |= {name.replace("gate_up", "gate"): halves[0], name.replace("gate_up", "up"): halves[1]}
    if layout == "gemma4-e":
        linears = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
        bounds = [file.tensors.pop(f"v.blk.{n}.{linear}.{end}") for n in (0, 1) for linear in linears for end in BOUNDS]
        file.tensors["v.clamp_data"] = np.concatenate([*bounds, np.zeros(4, np.float32)])
    path = pulled(file)
    assert_matches(seeing.reference(layout))
    assert_sees(seeing, vision_of, layout, path)
    # Only the larger models are given an empty thought when they are not to think.
    assert ("thought\\n<channel|>" in open_checkpoint(path).metadata["tokenizer.chat_template"]) == ("moe" in layout)


def test_embeddinggemma_is_stored_as_a_gemma_3(tiny, tiny_embedder, pulled):
    model = tiny_embedder("embeddinggemma")
    file = Edited(tiny.convert(model.folder, "ollama-embedder", sentence_transformers_dense_modules=True))
    file.keys = {key.replace("gemma-embedding.", "gemma3."): value for key, value in file.keys.items()}
    file.keys |= {"general.architecture": "gemma3", "gemma3.attention.causal": False}
    names = {
        "dense_2.weight": "dense.0.weight",
        "dense_3.weight": "dense.1.weight",
        "output_norm.weight": "norm.weight",
    }
    file.tensors = {names.get(name, name): values for name, values in file.tensors.items()}
    checkpoint, ids = open_embedder_checkpoint(pulled(file)), model.ids("Late payments bear interest. " * 4)
    (vector,) = NativeEncoder(checkpoint.spec, checkpoint.tensors, 1, quantise=False).encode([ids])
    assert is_embedder(checkpoint.path) and checkpoint.spec.prompts["query"] == model.prompts["query"]
    np.testing.assert_allclose(vector / np.linalg.norm(vector), model.vector(ids), atol=2e-5)


def test_llama_cpps_files_are_read_as_they_are(tiny, gemma_270m):
    """So their fingerprints stay the same."""
    for path in (gemma_270m, *map(tiny.gguf, ("gemma3", "gemma3n", "gemma4-e"))):
        ours, plain = read_model_gguf(path), read_gguf(path)
        assert (list(ours.metadata), list(ours.tensors)) == (list(plain.metadata), list(plain.tensors))


def test_gemma_3s_user_defined_tokens_are_labelled_as_normal(gemma_270m):
    checkpoint = open_checkpoint(gemma_270m)
    tokens, kinds, scores = (checkpoint.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "scores"))
    # As in tokenizer.model, from which Ollama keeps only five control tokens' types.
    relabelled = np.isin(kinds, (USER_DEFINED, CONTROL)) & (np.arange(len(kinds)) > 3)
    keys = {
        "tokens": StringArray.of([*(token.replace(" ", "▁") for token in tokens), "<image_soft_token>", "[PAD0]"]),
        "token_type": np.append(np.where(relabelled, NORMAL, kinds), [USER_DEFINED] * 2),
        "scores": np.append(np.where(scores == -1000, np.where(relabelled, 0, scores), scores), [-1000, -1]),
    }
    metadata = {**checkpoint.metadata, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    theirs, text = load_tokenizer(replace(checkpoint, metadata=metadata)), TEXT + "<start_of_turn>[PAD0]"
    assert theirs.encode(text) == load_tokenizer(checkpoint).encode(text)


def test_gemma_4s_vocabulary_is_labelled_as_sentencepiece_with_ids_for_scores(gemma4_vocab, tmp_path):
    keys = read_gguf(gemma4_vocab).metadata
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": np.arange(262_144, dtype=np.float32)}
    write_gguf(path := tmp_path / "v.gguf", [("any", "F32", (1,), lambda: [bytes(4)])], keys)
    tokenizer = Tokenizer(gguf_vocabulary(path, read_model_gguf(path).metadata, gemma=True))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{gemma4_vocab}.inp").read_text("utf-8").removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{gemma4_vocab}.out").read_text().splitlines()]
    assert list(map(tokenizer.encode, texts)) == expected


def call(number: int, **arguments) -> dict:
    return {"id": f"c{number}", "type": "function", "function": {"name": "find", "arguments": arguments}}


ROW = {"type": "object", "properties": {"n": {"type": "integer", "description": "A count."}}, "required": ["n"]}
PROPERTIES = {
    "unit": {"type": "string", "enum": ["°C", "°F"], "description": "Of heat."},
    "rows": {"type": "array", "items": ROW},
    "tags": {"type": "array", "items": {"type": "string", "enum": ["a"], "maxLength": 3}},
    "type": ROW | {"type": ["object", "null"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["unit", "rows"]}
TOOLS = read_tools(
    [{"type": "function", "function": f} for f in ({"name": "find", "parameters": SCHEMA}, {"name": "now"})]
)
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "你好 <turn|> "},
    {"role": "assistant", "content": "Hello.", "reasoning": "An old thought."},
    {"role": "user", "content": [{"type": "text", "text": " Look "}, {"type": "text", "text": "up."}]},
    {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call(1, unit="°C", rows=[{"n": 1.5}], a=True), call(2)]},
    {"role": "tool", "tool_call_id": "c1", "content": "20"},
    {"role": "tool", "tool_call_id": "c2", "content": ""},
]


@pytest.mark.parametrize("thinking", [False, True])
def test_gemma_4s_template_gives_googles_prompts(tmp_path, llama_cpp_source, thinking):
    google = (llama_cpp_source / "models/templates/google-gemma-4-31B-it.jinja").read_text("utf-8")
    pairs = ("turn", "channel", "tool", "tool_call", "tool_response")
    keys = letters(*(f"<|{name}>" for name in pairs), *(f"<{name}|>" for name in pairs), "<|think|>", '<|"|>')
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys))
    chats = [(CHAT[1:2], []), (CHAT[:4], []), (CHAT[1:4], TOOLS), (CHAT, TOOLS)]
    prompts = []
    for tokenizer.template in (ollama_templates.GEMMA4_LARGE, google):
        chat = ChatFormat(tokenizer, GEMMA4)
        prompts.append([show(tokenizer, chat.render(said, thinking=thinking, tools=tools)) for said, tools in chats])
    if thinking:  # since July 2026, Google's opens the thought that follows a result
        prompts[1][-1] += "⟦<|channel>⟧thought\n"
    assert prompts[0] == prompts[1]


def test_gemma_3s_and_functiongemmas_templates(tmp_path):
    ends = [f"<{end}_{what}>" for what in ("of_turn", "function_call", "function_response") for end in ("start", "end")]
    keys = letters(*ends, "<start_function_declaration>", "<end_function_declaration>", "<escape>")
    path = write_vocabulary(tmp_path / "v.gguf", **keys)

    def prompt(template, messages, tools=()):
        tokenizer = from_gguf(path, template=template)
        ids = ChatFormat(tokenizer, GEMMA3).render(messages, tools=tools)
        return show(tokenizer, ids).replace("⟦", "").replace("⟧", "")

    assert prompt(ollama_templates.GEMMA3, CHAT[:4]) == (
        "<bos><start_of_turn>user\n Be brief. \n\n你好 <turn|><end_of_turn>\n<start_of_turn>model\n"
        "Hello.<end_of_turn>\n<start_of_turn>user\nLookup.<end_of_turn>\n<start_of_turn>model\n"
    )
    tool = {"name": "find", "description": "Finds.", "parameters": ROW}
    called = [*CHAT[:2], {"role": "assistant", "tool_calls": [call(1, n=2)]}, CHAT[5]]
    assert prompt(ollama_templates.FUNCTION_GEMMA, called, read_tools([{"type": "function", "function": tool}])) == (
        "<bos><start_of_turn>developer\nBe brief.<start_function_declaration>declaration:find{description:<escape>"
        "Finds.<escape>,parameters:{properties:{n:{description:<escape>A count.<escape>,type:<escape>INTEGER<escape>}},"
        "required:[<escape>n<escape>],type:<escape>OBJECT<escape>}}<end_function_declaration><end_of_turn>\n"
        "<start_of_turn>user\n你好 <turn|><end_of_turn>\n<start_of_turn>model\n<start_function_call>call:find{n:2}"
        "<end_function_call><start_function_response>response:find{value:<escape>20<escape>}<end_function_response>"
    )


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED])
def test_codegemmas_markers_are_control_tokens_however_they_are_labelled(tmp_path, kind):
    markers = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>"]
    keys = letters(*markers)
    keys["token_type"][4:8] = [kind] * 4
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys))
    assert list(map(tokenizer.control_id, markers)) == [4, 5, 6, 7]
    assert show(tokenizer, tokenizer.encode("".join(markers))) == "".join(markers)
