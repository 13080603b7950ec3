"""What file names say about a model's files, in a folder or in a repository's listing."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_HELPER = re.compile(
    r"mmproj|^(mtp|dflash|eagle3|dspark)[-_./]|[-_.]mtp\.gguf$|(^|/)mtp/|(^|/)imatrix[^/]*$|\.imatrix\.gguf$"
)
_EMBEDDER_FILE = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json|\d+_\w+/(config\.json|model\.safetensors)"
)

MODULES = "modules.json"
SINGLE_SAFETENSORS = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("chat_template.jinja", "chat_template.json", "tokenizer.json", "tokenizer.model"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
OTHER_SETTINGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
SETTINGS = tuple(sorted(("config.json", *TOKENIZER_FILES, *OTHER_SETTINGS)))  # all that goes with a model's safetensors


def split_parts(name: str) -> list[str]:
    """All files of the split GGUF that `name` belongs to, in order; `[name]` if it is not named as a part."""
    match = _SPLIT.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}{match[4]}" for part in range(1, int(match[3]) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name for each model, its first part if it is split. Projectors, drafts and importance data are left out."""
    found = set()
    for name in _visible(names, ".gguf"):
        if not _HELPER.search(name.lower()) and not _HELPER.search(PurePosixPath(name).name.lower()):
            match = _SPLIT.fullmatch(name)
            found.add(f"{match[1]}-00001-of-{match[3]}{match[4]}" if match else name)
    return sorted(found)


def embedder_files(names: Iterable[str]) -> list[str]:
    """What sentence-transformers keeps beside a model: its prompts, its pooling and any dense layers."""
    return sorted(name for name in names if _EMBEDDER_FILE.fullmatch(name))


def projectors(names: Iterable[str]) -> list[str]:
    return [name for name in _visible(names, ".gguf") if "mmproj" in PurePosixPath(name).name.lower()]


def projector_name(model: str) -> str:
    """Of the projector that `gemlet convert` writes beside a model."""
    return f"mmproj-{model}"


def safetensors_files(names: Iterable[str]) -> list[str]:
    """The weights at the top of a folder or repository, without adapters and copies in Mistral's layout."""
    found = [name for name in _visible(names, ".safetensors") if "/" not in name]
    return [name for name in found if not name.startswith(("adapter_", "consolidated"))]


def _visible(names: Iterable[str], suffix: str) -> list[str]:
    # On some drives macOS leaves a "._name" file of attributes beside each real one.
    return sorted(n for n in names if n.lower().endswith(suffix) and not PurePosixPath(n).name.startswith("."))
