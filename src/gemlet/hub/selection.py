"""Which of a repository's files make up one model. Names are irregular, so they are picked and never guessed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from gemlet.errors import CheckpointError, join_some
from gemlet.formats import file_names
from gemlet.formats.files import quoted

_QUANT = re.compile(r"(?<![A-Z0-9])([IT]?Q\d(?:_(?:\d|K|NL|XXS|XS|XL|S|M|L))*|BF16|FP?16|FP?32)(?![A-Z0-9])")
_PLAIN_NAME = re.compile(r"\w[\w.+()\[\] ,=@-]{0,199}")
_MODEL_QUANTS = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q4_K_XL", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32")
_PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")

Role = Literal["model", "draft", "embedder", "any"]  # what a download is for; the last is a model or an embedder


@dataclass(frozen=True)
class Choice:
    gguf: str  # the file, or its first part; empty for safetensors
    files: tuple[str, ...]
    projector: str  # fetched apart from `files`; empty for none
    default: bool  # it is what the repository's bare name stands for


def is_plain_name(name: object) -> bool:
    """Whether a name from a listing stays inside its folder, hides nothing and is safe to print."""
    return isinstance(name, str) and all(_PLAIN_NAME.fullmatch(part) for part in name.split("/"))


def choose(names: Sequence[str], quant: str, repository: str) -> Choice:
    models, default = file_names.gguf_models(names), _default(names, repository)
    if quant:
        found = matching(models, quant)
        if not found:
            offered = f"it has {join_some(labels(models).values())}" if models else "it has no GGUF model at all"
            raise CheckpointError(f"{repository} has no {quoted(quant)} file; {offered}.")
    else:
        found = default
        if not found:
            raise CheckpointError(
                f"{repository} holds no model: no GGUF file of one, and no safetensors with a config."
            )
    if len(found) > 1:
        raise CheckpointError(f"{repository} holds several models, so add a colon and one of: {join_some(found)}.")
    if not (gguf := found[0]):
        settings = [name for name in file_names.SETTINGS if name in names]
        return Choice("", (*settings, *file_names.embedder_files(names), *_safetensors(names)), "", True)
    parts = file_names.split_parts(gguf)
    if missing := [part for part in parts if part not in names]:
        raise CheckpointError(f"{repository} lacks {missing[0]}, which is a part of its model.")
    projector = next(iter(_preferred(_projectors_of(gguf, names), _PROJECTOR_QUANTS)), "")
    return Choice(gguf, tuple(parts), projector, default == [gguf])


def matching(models: Sequence[str], quant: str) -> list[str]:
    """The GGUF models that `:quant` may mean: by file name, or else by type."""
    named = [model for model in models if quant.lower() in (model.lower(), model.lower().rpartition("/")[2])]
    return named or [model for model in models if quant_of(model) == quant.upper().removeprefix("UD-") != ""]


def quant_of(name: str) -> str:
    """The type that a file's name claims, such as Q4_K_M; empty if it claims none."""
    found: list[str] = _QUANT.findall(name.upper())
    return found[-1].replace("FP", "F") if found else ""


def labels(models: Sequence[str]) -> dict[str, str]:
    """For each GGUF model, the shortest thing after a colon that means it alone."""
    return {model: quant_of(model) if matching(models, quant_of(model)) == [model] else model for model in models}


def projector_beside(model: str, names: Sequence[str], folder: str) -> str | None:
    found = _preferred(_projectors_of(model, names), _PROJECTOR_QUANTS)
    if (own := file_names.projector_name(model)) in found:  # each type that was converted to has a copy
        return own
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} has several image projectors that may belong to {model} ({join_some(found)}); "
            "move the model and its own to a folder of their own."
        )
    return found[0] if found else None


def _default(names: Sequence[str], repository: str) -> list[str]:
    """The models that the bare name may mean, with "" for the safetensors."""
    if "config.json" in names and _safetensors(names):
        return [""]
    # Weights trained for Q4_0 lose least in that type.
    order = ("Q4_0", *_MODEL_QUANTS) if "qat" in repository.lower() else _MODEL_QUANTS
    return _preferred(file_names.gguf_models(names), order)


def _safetensors(names: Sequence[str]) -> list[str]:
    if file_names.SINGLE_SAFETENSORS in names:
        return [file_names.SINGLE_SAFETENSORS]
    files = file_names.safetensors_files(names)
    return [file_names.SAFETENSORS_INDEX, *files] if files and file_names.SAFETENSORS_INDEX in names else files


def _preferred(names: list[str], order: Iterable[str]) -> list[str]:
    """Those of the first type in `order` that any has, or all of them."""
    return next((found for quant in order if (found := [name for name in names if quant_of(name) == quant])), names)


def _projectors_of(model: str, names: Sequence[str]) -> list[str]:
    """Those whose names say most about the model and nothing against it; `mmproj-F16.gguf` says neither.

    A model that was renamed says nothing about itself, so beside a lone model any projector will do.
    """
    projectors, words = file_names.projectors(names), _words(model)
    scores = {name: len(_words(name)) for name in projectors if _words(name) <= words}
    if scores:
        return [name for name, score in scores.items() if score == max(scores.values())]
    return projectors if all(_words(other) == words for other in file_names.gguf_models(names)) else []


def _words(name: str) -> set[str]:
    stem = re.sub(r"(-\d{5}-OF-\d{5})?\.GGUF$", "", name.upper().rpartition("/")[2])
    return set(re.findall(r"[A-Z0-9]+", _QUANT.sub("", stem))) - {"MMPROJ", "MODEL", "UD", "IT", "QAT", "GOOGLE"}
