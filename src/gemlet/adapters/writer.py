"""From an `Adapter` to a folder that PEFT loads."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from gemlet.adapters.names import CONFIG, ROWS, TERMS, VERSION, WEIGHTS, WRAPPER, decoder_prefix, modules
from gemlet.errors import GemletError, NumericalError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.file_names import TOKENIZER_FILES
from gemlet.formats.hf.safetensors import write_safetensors
from gemlet.formats.tensors import Entry
from gemlet.model.adapter import Adapter, LowRank
from gemlet.model.spec import ModelSpec
from gemlet.storage import write_atomically
from gemlet.tokenizer.hf import tokenizer_files
from gemlet.tokenizer.loader import read_vocabulary


def write_adapter(adapter: Adapter, folder: Path, checkpoint: Checkpoint, base_name: str) -> None:
    """Replaces any adapter in `folder`, and leaves its other files. `base_name` tells PEFT's users what to load."""
    prefix, tokens = decoder_prefix(checkpoint), sorted(map(int, adapter.rows))
    pairs = {prefix + module: pair for module, pair in _by_module(adapter, checkpoint.spec).items()}
    entries = [_entry(f"{module}.lora_A.weight", pair.a) for module, pair in pairs.items()]
    entries += [_entry(f"{module}.lora_B.weight", pair.b) for module, pair in pairs.items()]
    if tokens:
        entries.append(_entry(f"{prefix}embed_tokens{ROWS}", np.stack([adapter.rows[token] for token in tokens])))
    files = {TERMS: _json({"version": VERSION, "terms": {str(token): term for token, term in adapter.terms.items()}})}
    if adapter.terms and (vocabulary := read_vocabulary(checkpoint, adapter)):
        files |= tokenizer_files(vocabulary)  # for PEFT's users; gemlet reads only the terms
    if adapter.template:
        files["chat_template.jinja"] = adapter.template.encode()
    files[CONFIG] = _json(_config(pairs, tokens, base_name))
    try:
        _install(Path(folder), files, entries)
    except OSError as error:
        raise GemletError(f"The adapter cannot be written to {folder}: {error.strerror}.") from None


def _install(folder: Path, files: Mapping[str, bytes], entries: list[Entry]) -> None:
    """Write every file before replacing any. The config is removed first and put back last, so nothing loads a mix."""
    if not any((folder / name).exists() for name in (CONFIG, TERMS)):
        for name in ("config.json", *TOKENIZER_FILES):
            if (folder / name).exists():
                raise GemletError(f"{folder} holds a model's {name}; write the adapter to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".tmp", ".adapter.", folder) as temporary:
        staged = Path(temporary)
        write_safetensors(staged / WEIGHTS, entries, {"format": "pt"})
        for name, data in files.items():
            write_atomically(staged / name, data, private=False)
        # Beside an adapter these count as its own, so none may be left from an earlier one.
        for name in (CONFIG, *TOKENIZER_FILES):
            (folder / name).unlink(missing_ok=True)
        for name in (*(name for name in files if name != CONFIG), WEIGHTS, CONFIG):
            (staged / name).replace(folder / name)


def _by_module(adapter: Adapter, spec: ModelSpec) -> dict[str, LowRank]:
    places, shapes = modules(spec), spec.shapes()
    if strange := adapter.matrices.keys() - {name for names in places.values() for name in names}:
        raise GemletError(f"An adapter cannot change {min(strange)} in this model.")
    pairs = {}
    for module, names in places.items():
        parts = [adapter.matrices.get(name) for name in names]
        if any(parts):
            pairs[module] = _joined(parts)
    if not pairs:  # PEFT needs a module to adapt, even to load rows alone
        module, (name, *_) = next(iter(places.items()))
        outputs, inputs = shapes[name]
        pairs[module] = LowRank(np.zeros((1, inputs), np.float32), np.zeros((outputs, 1), np.float32), 1.0)
    return pairs


def _joined(parts: list[LowRank | None]) -> LowRank:
    """One pair for a module whose rows are these matrices'. Parts that differ in A each get ranks of their own."""
    present = {index: part for index, part in enumerate(parts) if part}
    first = next(iter(present.values()))
    scale = max((part.scale for part in present.values()), key=abs)
    shared = all(np.array_equal(part.a, first.a) for part in present.values())
    a = first.a if shared else np.concatenate([part.a for part in present.values()])
    b, start = np.zeros((len(parts), len(first.b), len(a)), np.float32), 0
    for index, part in present.items():
        b[index, :, start : start + len(part.a)] = part.b * (part.scale / (scale or 1))
        start += 0 if shared else len(part.a)
    return LowRank(a, b.reshape(-1, len(a)), scale)


def _config(pairs: Mapping[str, LowRank], tokens: list[int], base_name: str) -> dict[str, object]:
    """Only keys that the adapter needs, since older releases of PEFT refuse those that they do not know."""
    rank, ranks = _with_exceptions({module: len(pair.a) for module, pair in pairs.items()})
    alphas = {module: float(pair.scale) * len(pair.a) for module, pair in pairs.items()}
    alpha, alphas = _with_exceptions({module: int(n) if n.is_integer() else n for module, n in alphas.items()})
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        **({"trainable_token_indices": tokens} if tokens else {}),
        # In full, so that towers stay as they are and a model of another class is an error instead of a warning.
        "target_modules": list(pairs),
    }


def _with_exceptions(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    usual = mode(values.values())
    return usual, {module: value for module, value in values.items() if value != usual}


def _entry(name: str, values: NDArray[np.float32]) -> Entry:
    if not np.isfinite(values).all():
        raise NumericalError(f"The adapter has NaN or infinity in {name}, so it was not written.")
    return WRAPPER + name, "F32", values.shape, lambda: [np.asarray(values, "<f4").tobytes()]


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
