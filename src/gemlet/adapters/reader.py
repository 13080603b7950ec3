"""From a folder in PEFT's format to an `Adapter`. Whatever would change PEFT's results is honoured or refused."""

import math
import os
import re
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from gemlet.adapters.names import CONFIG, ROWS, TERMS, VERSION, WEIGHTS, WRAPPER, modules
from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.fields import Fields
from gemlet.formats.files import names_in, open_file, quoted, read_json
from gemlet.formats.hf.safetensors import read_safetensors_file
from gemlet.formats.weights import PREFIXES
from gemlet.model.adapter import Adapter, LowRank
from gemlet.tokenizer.hf import folder_template, folder_vocabulary
from gemlet.tokenizer.loader import own_template, read_vocabulary

Values = NDArray[np.float32]

# Settings that make PEFT compute something else, when they are not empty.
_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole trained modules",
    "target_parameters": "LoRA on experts or other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT adds variants as `use_NAME` or `NAME_config`. Only these are known to need nothing more when the adapter runs.
_KNOWN_VARIANTS = {
    *("use_rslora", "runtime_config", "megatron_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Most others, such as PiSSA, rewrite the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_TABLE = re.compile(r"\b(embed_tokens|lm_head)")
_MEDIA = re.compile(r"vision|audio|multi_modal")


def read_adapter(path: Path, checkpoint: Checkpoint) -> Adapter:
    """`path` is the adapter's folder, or its settings or weights. Its terms are checked with the tokenizer."""
    folder = _adapter_folder(Path(path))
    held = open_file(folder / CONFIG)
    reader = _Reader(folder, checkpoint)
    rows, matrices, template = reader.rows(), reader.matrices(), folder_template(folder)
    terms = reader.terms() if (folder / TERMS).exists() else {}
    if rows and not terms:
        reader.refuse_new_tokens(list(rows))
    # A writer takes the settings away before it replaces any other file.
    if not (held.path.exists() and os.path.samestat(os.fstat(held.descriptor), held.path.stat())):
        raise CheckpointError(f"The adapter in {folder} was replaced while it was read; try again.")
    return Adapter(matrices, rows, terms, None if template == own_template(checkpoint) else template)


def base_of(path: Path) -> str | None:
    """The name of the model that an adapter says it is for."""
    config = _adapter_folder(path) / CONFIG
    name = Fields(read_json(config), str(config)).get("base_model_name_or_path")
    return name if name and isinstance(name, str) else None


def _adapter_folder(path: Path) -> Path:
    if path.name in (CONFIG, WEIGHTS):
        path = path.parent
    elif os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name that is too long)
        raise CheckpointError(f"{path} is a file, but an adapter is a folder with {CONFIG} and {WEIGHTS}.")
    names = names_in(path)
    if CONFIG not in names:
        reason = "it was copied or written only in part" if WEIGHTS in names else "it holds no adapter"
        raise CheckpointError(f"{path} has no {CONFIG}, so {reason}.")
    if WEIGHTS not in names:
        if "adapter_model.bin" in names:
            raise CheckpointError(f"{path} has only pickled PyTorch weights; save the adapter as safetensors.")
        raise CheckpointError(f"{path} lacks {WEIGHTS}.")
    return path


class _Reader:
    """Each method takes the tensors that it understands out of `tensors`."""

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.folder, self.checkpoint, self.spec = folder, checkpoint, checkpoint.spec
        self.config = Fields(read_json(folder / CONFIG), str(folder / CONFIG))
        self.refuse_variants()
        file = read_safetensors_file(folder / WEIGHTS)
        for name, kind in file.other_types.items():
            self.refuse(f"stores {quoted(name)} as {quoted(kind)}, not as F32, F16 or BF16")
        if not file.tensors:
            self.refuse("has no weights")
        self.tensors = {name.removeprefix(WRAPPER): tensor for name, tensor in file.tensors.items()}

    def refuse_variants(self) -> None:
        if (method := self.config.text("peft_type")) != "LORA":
            self.unsupported(f"the method {quoted(method)}")
        for key, value in self.config.values.items():
            if value and key in _REFUSED:
                self.unsupported(f"{_REFUSED[key]} ({key})")
            if value and (key.startswith("use_") or key.endswith("_config")) and key not in _KNOWN_VARIANTS:
                self.unsupported(f"the variant of LoRA {quoted(key)}")
        if (start := self.config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            self.refuse(f"began as {quoted(start)}, which may change the base model; have PEFT save it as plain LoRA")

    def rows(self) -> dict[int, Values]:
        name = next((name for prefix in PREFIXES if (name := f"{prefix}embed_tokens{ROWS}") in self.tensors), None)
        tokens = self.config.get("trainable_token_indices")
        if name is None:
            if tokens and not any(name.endswith(ROWS) for name in self.tensors):
                self.refuse("lacks the rows of its trainable tokens")
            return {}
        if isinstance(tokens, dict):
            tokens = next((ids for key, ids in tokens.items() if name.endswith(key + ROWS)), None)
        if not isinstance(tokens, list) or any(type(n) is not int for n in tokens) or len(set(tokens)) < len(tokens):
            self.config.invalid("trainable_token_indices", "a list of different token ids")
        for token in tokens:
            self.check_token(token)
        rows = self.take(name, (len(tokens), self.spec.width))
        # Some releases of PEFT save a tied head's rows as well.
        for head in [name for name in self.tensors if name.endswith("lm_head" + ROWS)]:
            if self.spec.tied_head and np.array_equal(self.tensors[head].floats(), rows):
                del self.tensors[head]
        return dict(zip(tokens, rows, strict=True))

    def matrices(self) -> dict[str, LowRank]:
        """Call this after `rows`, since it refuses every tensor that is left."""
        for name in self.tensors:
            if _TABLE.search(name) or not _FACTOR.fullmatch(name):
                self.unsupported(f"{_kind_of(name)} ({quoted(name)})")
        places, shapes = modules(self.spec), self.spec.shapes()
        # Layers that share another's keys and values have projections for them in some releases of transformers.
        sharing = [index for index, layer in enumerate(self.spec.layers) if layer.kv_source != index]
        unread = {f"layers.{index}.self_attn.{part}_proj" for index in sharing for part in "kv"}
        found: dict[str, LowRank] = {}
        for module in dict.fromkeys(name.rsplit(".", 2)[0] for name in self.tensors):
            inner = min((module.removeprefix(prefix) for prefix in PREFIXES), key=len)
            if inner in unread:
                continue
            if inner not in places:
                self.skip(module)
                continue
            names = places.pop(inner)
            outputs, inputs = shapes[names[0]]
            rank, scale = self.rank_and_scale(module)
            a = self.take(module + ".lora_A.weight", (rank, inputs))
            b = self.take(module + ".lora_B.weight", (len(names) * outputs, rank))
            if len(names) > 1:
                found |= _by_layer(names, LowRank(a, b, scale))
            elif a.any() or b.any():
                found[names[0]] = LowRank(a, b, scale)
        return {name: found[name] for name in shapes if name in found}

    def skip(self, module: str) -> None:
        """Ignore a module of an image or audio encoder if its B is all zeros, as tuning on text leaves it."""
        if "experts" in module:
            self.unsupported(f"LoRA on experts ({quoted(module)})")
        if not _MEDIA.search(module):
            self.refuse(f"was made for another model: {self.checkpoint.path} has no {quoted(module)}")
        if self.take(module + ".lora_B.weight").any():
            self.unsupported(f"trained vision or audio weights ({quoted(module)})")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        fields, key = self.setting(module, "rank_pattern", "r")
        rank = fields.integer(key)
        fields, key = self.setting(module, "alpha_pattern", "lora_alpha")
        fields.number(key, low=-1e12)  # only to check it, as this rounds
        return rank, fields.get(key) / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)

    def setting(self, module: str, patterns: str, default: str) -> tuple[Fields, str]:
        """The first pattern that matches whole parts at the end of the module's name, as in PEFT."""
        section = self.config.section(patterns)
        try:
            key = next((key for key in section.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except (re.error, OverflowError, RecursionError):
            self.config.invalid(patterns, "an object whose keys are regular expressions")
        return (self.config, default) if key is None else (section, key)

    def terms(self) -> dict[int, str]:
        own = Fields(read_json(self.folder / TERMS), str(self.folder / TERMS))
        if (version := own.integer("version")) > VERSION:
            self.refuse(f"has format version {version}, which needs a newer gemlet")
        listed = own.section("terms")
        if not all(re.fullmatch(r"0|[1-9][0-9]{0,8}", key) for key in listed.values):
            own.invalid("terms", "an object whose keys are token ids")
        return {self.check_token(int(key)): listed.text(key) for key in listed.values}

    def refuse_new_tokens(self, tokens: list[int]) -> None:
        """Rows that were trained for tokens added to another tokenizer would never be reached through this one."""
        theirs = folder_vocabulary(self.folder, gemma=self.spec.family.vocabulary.is_gemma)
        if not (theirs and (ours := read_vocabulary(self.checkpoint))):
            return
        for token in tokens:
            if token < len(theirs.names) and (token >= len(ours.names) or theirs.names[token] != ours.names[token]):
                self.unsupported(f"a token that its own tokenizer adds ({quoted(theirs.names[token].decode())})")

    def check_token(self, token: int) -> int:
        if not 0 <= token < self.spec.vocab_size:
            self.refuse(f"changes the token {quoted(token)}, but the model has only {self.spec.vocab_size} tokens")
        return token

    def take(self, name: str, shape: tuple[int, int] | None = None) -> Values:
        if name not in self.tensors:
            self.refuse(f"lacks the tensor {quoted(name)}")
        tensor = self.tensors.pop(name)
        if shape and tensor.shape != shape:
            self.refuse(
                f"was made for another model or rank: {quoted(name)} has the shape {list(tensor.shape)}, "
                f"but its settings and {self.checkpoint.path} call for {list(shape)}"
            )
        if not np.isfinite(values := tensor.floats()).all():
            self.refuse(f"has NaN or infinity in {quoted(name)}")
        return values

    def unsupported(self, what: str) -> NoReturn:
        self.refuse(f"uses {what}, which gemlet does not run; merge it with PEFT and load the merged model")

    def refuse(self, fault: str) -> NoReturn:
        raise CheckpointError(f"The adapter in {self.folder} {fault}.")


def _kind_of(name: str) -> str:
    if _TABLE.search(name):
        return "LoRA on an embedding or the head" if ".lora_" in name else "an embedding or head of its own"
    if name.endswith("bias"):
        return "biases"
    return "DoRA" if "magnitude" in name else "weights other than LoRA's"


def _by_layer(names: list[str], whole: LowRank) -> dict[str, LowRank]:
    """Give each layer its rows of B, without the ranks that are zero there: gemlet wrote those for other layers."""
    parts = {}
    for name, b in zip(names, np.split(whole.b, len(names)), strict=True):
        if (used := b.any(axis=0)).any():
            parts[name] = LowRank(whole.a[used], np.ascontiguousarray(b[:, used]), whole.scale)
    return parts
