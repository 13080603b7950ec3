"""What a model's name means, by its spelling alone. Nothing here looks at the disk."""

import re
from dataclasses import dataclass

from gemlet.hub.selection import quant_of

DEFAULT_MODEL = "gemma-4-e2b"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_EMBEDDER = "embeddinggemma-2"
FALLBACK_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# All but the embedders and codegemma-2b are instruction-tuned. Where Google's own repository is gated, a copy that is
# not is named if there is a well-known one.
ALIASES = {
    "gemma-4-e2b": "google/gemma-4-E2B-it-qat-q4_0-gguf",
    "gemma-4-e4b": "google/gemma-4-E4B-it-qat-q4_0-gguf",
    "gemma-4-12b": "google/gemma-4-12B-it-qat-q4_0-gguf",
    "gemma-4-26b-a4b": "google/gemma-4-26B-A4B-it-qat-q4_0-gguf",
    "gemma-4-31b": "google/gemma-4-31B-it-qat-q4_0-gguf",
    "gemma-3n-e2b": "ggml-org/gemma-3n-E2B-it-GGUF",
    "gemma-3n-e4b": "ggml-org/gemma-3n-E4B-it-GGUF",
    "gemma-3-270m": "ggml-org/gemma-3-270m-it-GGUF",
    "gemma-3-1b": "ggml-org/gemma-3-1b-it-GGUF",
    "gemma-3-4b": "ggml-org/gemma-3-4b-it-qat-GGUF",
    "gemma-3-12b": "ggml-org/gemma-3-12b-it-qat-GGUF",
    "gemma-3-27b": "ggml-org/gemma-3-27b-it-GGUF",
    "functiongemma-270m": "google/functiongemma-270m-it",
    "gemma-2-2b": "google/gemma-2-2b-it",
    "gemma-2-9b": "google/gemma-2-9b-it",
    "gemma-2-27b": "google/gemma-2-27b-it",
    "gemma-1-2b": "google/gemma-2b-it",
    "gemma-1-7b": "google/gemma-7b-it",
    "codegemma-2b": "bartowski/codegemma-2b-GGUF",
    "codegemma-7b": "bartowski/codegemma-1.1-7b-it-GGUF",
    "smollm2-135m": FALLBACK_MODEL,
    DEFAULT_EMBEDDER: "google/embeddinggemma-2",
    "embeddinggemma-300m": "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF",
    "multilingual-minilm": FALLBACK_EMBEDDER,
}

# Ollama's name for a family -> how its aliases begin, and the size that `latest` stands for.
_OLLAMA_FAMILIES = {
    "gemma4": ("gemma-4", "e4b"),
    "gemma3n": ("gemma-3n", "e4b"),
    "gemma3": ("gemma-3", "4b"),
    "gemma2": ("gemma-2", "9b"),
    "gemma": ("gemma-1", "7b"),
    "functiongemma": ("functiongemma", "270m"),
    "codegemma": ("codegemma", "7b"),
    "embeddinggemma": ("embeddinggemma", "300m"),
}
_OLLAMA_TAG = re.compile(r"(?P<size>latest|e?\d+[bm])(-a4b)?(-it|-instruct)?(?P<qat>-qat)?(-(?P<type>\w+))?", re.ASCII)

SITE = re.compile(r"(https://)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_ALIAS_OF = {repository.lower(): alias for alias, repository in ALIASES.items()}
_SUGGESTED = 6  # a name that fits more aliases than this says too little


@dataclass(frozen=True)
class HubName:
    repository: str
    quant: str = ""  # or the name of a GGUF file; empty for the repository's default
    by_alias: bool = False

    def __str__(self) -> str:
        return f"{self.repository}:{self.quant}".removesuffix(":")

    @property
    def alias(self) -> str | None:
        return _ALIAS_OF.get(self.repository.lower())


def hub_name(text: str) -> HubName | None:
    """For an alias, in our spelling or Ollama's, or for what could be a repository."""
    site = SITE.match(text)
    repository, _, quant = text[site.end() if site else 0 :].partition(":")
    if not quant.isprintable():
        return None
    if quant.lower() == "latest":  # Ollama's clients add it to any name
        quant = ""
    if aliased := ALIASES.get(repository.lower()):
        return HubName(aliased, quant, by_alias=True)
    if _REPOSITORY.fullmatch(repository):
        return HubName(repository, quant)
    return _from_ollama(repository.lower(), quant.lower()) if is_ollama_gemma(text) else None


def is_ollama_gemma(text: str) -> bool:
    """Whether it names one of Ollama's Gemma families, with any tag. "gemma" alone names none: it could mean any."""
    return text.lower().partition(":")[0] in _OLLAMA_FAMILIES and text.lower() != "gemma"


def assistant_repository(repository: str) -> str | None:
    """Google trained these for the quantisation-aware weights that the Gemma 4 aliases name."""
    alias = HubName(repository).alias or ""
    return ALIASES[alias].removesuffix("-gguf") + "-unquantized-assistant" if alias.startswith("gemma-4-") else None


def _from_ollama(family: str, tag: str) -> HubName | None:
    """None for a tag that stands for other weights than the alias does, such as `2b-text-q4_0` or `31b-cloud`."""
    if not (parts := _OLLAMA_TAG.fullmatch(tag or "latest")):
        return None
    start, latest = _OLLAMA_FAMILIES[family]
    size = {"latest": latest, "26b": "26b-a4b"}.get(parts["size"], parts["size"])
    repository, quant = ALIASES.get(f"{start}-{size}"), quant_of(parts["type"] or "")
    if not repository or (parts["type"] and not quant) or (parts["qat"] and "qat" not in repository):
        return None
    return HubName(repository, quant, by_alias=True)


def aliases_like(text: str) -> list[str]:
    """Punctuation does not count, and a family's name gives all its sizes."""
    from difflib import get_close_matches

    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    wanted, aliases = bare(text), {bare(alias): alias for alias in ALIASES}
    begun = [name for name in aliases if name.startswith(wanted) or wanted.startswith(name)]
    names = begun or get_close_matches(wanted, aliases, n=1, cutoff=0.8)
    return [aliases[name] for name in names] if len(names) <= _SUGGESTED else []
