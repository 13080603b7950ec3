"""Embedding models, from a GGUF file or from a folder in the layout of sentence-transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.errors import CheckpointError
from gemlet.formats.bert import bert_from_config, bert_from_gguf
from gemlet.formats.checkpoint import model_path
from gemlet.formats.fields import Fields
from gemlet.formats.file_names import MODULES
from gemlet.formats.files import parse_json, quoted, read_json, read_small
from gemlet.formats.gguf.container import GgufFile
from gemlet.formats.gguf.metadata import spec_from_gguf
from gemlet.formats.gguf.ollama import read_model_gguf
from gemlet.formats.hf.config import is_bidirectional, spec_from_config, text_config
from gemlet.formats.hf.safetensors import read_safetensors
from gemlet.formats.spec_rules import BERT_TYPES
from gemlet.formats.tensors import StoredTensor
from gemlet.formats.weights import PREFIXES, gguf_weights, safetensors_weights
from gemlet.model.embedding import BertSpec, DenseSpec, EmbedderSpec, Pooling
from gemlet.model.family import EMBEDDING_GEMMA, EMBEDDING_GEMMA2, Family
from gemlet.model.spec import ModelSpec

# A text is one step, whose memory grows with it. EmbeddingGemma 2 was trained for no more, whatever its files say.
MOST_TOKENS = 8192

_PROJECTION = "embedding_projection.weight"
_GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
# The names that models give to the two prompts, the usual one first.
_PROMPT_NAMES = {"query": ("query", "search_query", "web_search_query"), "document": ("document", "passage", "corpus")}
_GGUF_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last"}
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_OLDER_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls"}

Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class EmbedderCheckpoint:
    path: Path
    spec: EmbedderSpec = field(repr=False)
    tensors: Tensors = field(repr=False)  # the body's, and those that `DenseSpec` names
    metadata: Mapping[str, Any] = field(repr=False)  # GGUF's, or config.json
    is_gguf: bool


class _Dense(NamedTuple):
    weight: StoredTensor
    bias: StoredTensor | None = None
    tanh: bool = False


def open_embedder_checkpoint(path: Path) -> EmbedderCheckpoint:
    """Only headers and settings are read."""
    path = model_path(Path(path))
    return _open_folder(path) if path.is_dir() else _open_gguf(path)


def is_embedder(path: Path) -> bool:
    """Whether the files say how to pool the model's states. A causal model that does could also write text."""
    path = model_path(Path(path))
    return (path / MODULES).exists() if path.is_dir() else _gguf_keys(read_model_gguf(path), path).has("pooling_type")


def _gguf_keys(file: GgufFile, path: Path) -> Fields:
    return Fields(file.metadata, str(path), Fields(file.metadata, str(path)).text("general.architecture") + ".")


def _open_gguf(path: Path) -> EmbedderCheckpoint:
    file = read_model_gguf(path)
    keys, stored = _gguf_keys(file, path), dict(file.tensors)
    families = {family.gguf.architecture + ".": family for family in (EMBEDDING_GEMMA, EMBEDDING_GEMMA2)}
    family = families.get(keys.prefix)
    output = stored.pop("output.weight", None)  # a causal model's is a head, which nothing reads
    body: ModelSpec | BertSpec
    if keys.prefix == "bert.":
        body, tensors = bert_from_gguf(keys, stored)
    else:
        body = spec_from_gguf(GgufFile(file.metadata, stored), str(path), family)
        tensors = gguf_weights(body, stored, str(path))
    if not (kind := keys.integer("pooling_type", 0, low=0) or (1 if family else 0)):
        raise _no_embedder(path, "it does not say how to pool its tokens")
    if kind not in _GGUF_POOLINGS or "cls.output.weight" in stored:
        keys.unsupported("a classifier or a cross-encoder")
    if family is EMBEDDING_GEMMA2:
        weights = [output]
    else:
        names = [name for name in ("dense_2.weight", "dense_3.weight") if family or name in stored]
        weights = [stored.get(name) for name in names]
    dense = [_Dense(weight) for weight in weights if weight]
    if len(dense) < len(weights):
        raise _lacks_dense(path)
    spec = _spec(body, _GGUF_POOLINGS[kind], family)
    if isinstance(body, ModelSpec) and family and body.window:
        spec = replace(spec, radius=body.window // 2)
    return _with_dense(EmbedderCheckpoint(path, spec, tensors, file.metadata, is_gguf=True), dense)


def _open_folder(folder: Path) -> EmbedderCheckpoint:
    config = _settings(folder / "config.json")
    files, kind = read_safetensors(folder), config.text("model_type")
    family, dense = None, []
    body: ModelSpec | BertSpec
    if kind in BERT_TYPES:
        body, tensors = bert_from_config(config, files.tensors)
    else:
        if kind.startswith("embedding_gemma2"):
            family = EMBEDDING_GEMMA2
            # Its per-layer embeddings have Gemma 4's names, inside modules of their own.
            stored = {name.replace(".ple_block.", "."): tensor for name, tensor in files.tensors.items()}
            files = replace(files, tensors={f".{k}".replace(".ple.", ".")[1:]: one for k, one in stored.items()})
            dense = [_Dense(stored[name]) for prefix in PREFIXES if (name := prefix + _PROJECTION) in stored]
        elif is_bidirectional(text_config(config)):
            if not kind.startswith("gemma3"):
                config.unsupported(f"a {quoted(kind)} model with bidirectional attention")
            family = EMBEDDING_GEMMA
        body = replace(spec_from_config(config.values, config.source, family), tied_head=True)
        _, tensors = safetensors_weights(body, files, str(folder))

    spec = _spec(body, "mean", family)
    if isinstance(body, ModelSpec) and family and body.window:
        # The first version's config gives the window's width, and the second's its radius.
        spec = replace(spec, radius=body.window // 2 if family is EMBEDDING_GEMMA else body.window)
    if (folder / MODULES).exists():
        spec, after = _with_modules(spec, folder)
        dense += after
    elif family is not EMBEDDING_GEMMA2:
        raise _no_embedder(folder, f"it has no {MODULES}, which would say how to pool its tokens")
    if family and not dense:
        raise _lacks_dense(folder)
    if config.flag("is_matryoshka") or config.has("matryoshka_dimensions"):
        spec = replace(spec, matryoshka=True)
    return _with_dense(EmbedderCheckpoint(folder, spec, tensors, config.values, is_gguf=False), dense)


def _spec(body: ModelSpec | BertSpec, pooling: Pooling, family: Family | None) -> EmbedderSpec:
    spec = EmbedderSpec(body, pooling, min(body.context, MOST_TOKENS))
    return replace(spec, prompts=_GEMMA_PROMPTS, matryoshka=True) if family else spec


def _with_modules(spec: EmbedderSpec, folder: Path) -> tuple[EmbedderSpec, list[_Dense]]:
    source = folder / MODULES
    modules = parse_json(b'{"modules": %b}' % read_small(source), str(source)).get("modules")
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{source} is not a list of modules.")
    listed = [Fields(module, str(source)) for module in modules]
    kinds = [module.text("type").rpartition(".")[2] for module in listed]
    if kinds[-1:] == ["Normalize"]:  # every vector is, at the end
        kinds.pop()
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense"} or listed[0].text("path", ""):
        listed_kinds = quoted(", ".join(kinds))
        raise CheckpointError(f"{source} lists {listed_kinds}; gemlet runs a transformer, pooling and dense layers.")
    for module in listed[1 : len(kinds)]:
        if not module.text("path").replace("_", "").isalnum():
            module.invalid("path", "the name of a folder beside it")
    pooling, *dense = (folder / module.text("path") for module in listed[1 : len(kinds)])
    pooled = _settings(pooling / "config.json")
    text = _settings(folder / "sentence_bert_config.json", optional=True)
    return replace(
        spec,
        pooling=_pooling(pooled),
        pools_prompt=pooled.flag("include_prompt", True),
        max_tokens=min(spec.max_tokens, text.integer("max_seq_length", spec.max_tokens)),
        lower_case=text.flag("do_lower_case"),
        prompts=_prompts(_settings(folder / "config_sentence_transformers.json", optional=True)) or spec.prompts,
    ), [_dense(each) for each in dense]


def _pooling(settings: Fields) -> Pooling:
    """Older files have a flag for each mode, and newer ones name it."""
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.values.items() if on is True and "_mode_" in key]
    named = settings.get("pooling_mode", [_OLDER_POOLINGS.get(flag, flag) for flag in flags])
    if (mode := "+".join(map(str, named)) if isinstance(named, list) else str(named)) not in _POOLINGS:
        settings.unsupported(f"the pooling {quoted(mode)}")
    return _POOLINGS[mode]


def _prompts(settings: Fields) -> dict[str, str]:
    named = settings.section("prompts")
    prompts = {name: named.text(name, "") for name in named.values}
    default = prompts.get(settings.text("default_prompt_name", ""))
    for kind, names in _PROMPT_NAMES.items():
        prompts[kind] = next(filter(None, map(prompts.get, names)), default or "")
    return prompts if any(prompts.values()) else {}


def _dense(folder: Path) -> _Dense:
    settings, tensors = _settings(folder / "config.json"), read_safetensors(folder).tensors
    activation = settings.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        settings.unsupported(f"the activation {quoted(activation)}")
    if "linear.weight" not in tensors or tensors.keys() - {"linear.weight", "linear.bias"}:
        raise CheckpointError(f"{folder} does not hold one linear layer as safetensors.")
    return _Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation == "Tanh")


def _with_dense(checkpoint: EmbedderCheckpoint, layers: list[_Dense]) -> EmbedderCheckpoint:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != "head"}
    width, specs = checkpoint.spec.body.width, []
    for index, (weight, bias, tanh) in enumerate(layers):
        if weight.shape[1:] != (width,) or (bias and bias.shape != weight.shape[:1]):
            raise CheckpointError(
                f"{checkpoint.path} has a dense layer of {list(weight.shape)} after a width of {width}."
            )
        tensors |= {f"dense.{index}": weight} | ({f"dense.{index}.bias": bias} if bias else {})
        width = weight.shape[0]
        specs.append(DenseSpec(width, bias is not None, tanh))
    return replace(checkpoint, spec=replace(checkpoint.spec, dense=tuple(specs)), tensors=tensors)


def _settings(path: Path, *, optional: bool = False) -> Fields:
    return Fields({} if optional and not path.exists() else read_json(path), str(path))


def _no_embedder(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is not an embedding model: {reason}.")


def _lacks_dense(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} lacks the dense layers of EmbeddingGemma, without which its vectors are wrong.")
