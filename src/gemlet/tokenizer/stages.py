"""What happens to text before BPE, written as the stages of a tokenizer.json."""

from typing import Any, NamedTuple

Json = dict[str, Any]

SPACE = "▁"  # U+2581, a space in the names of every vocabulary that is not byte-level
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREFIX_AND_MARK_SPACES = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, MARK_SPACES]}

_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


class PreTokenizer(NamedTuple):
    """How a byte-level vocabulary divides text into the words that BPE then splits."""

    gguf_names: tuple[str, ...]  # its values of `tokenizer.ggml.pre`; the first is written
    stages: list[Json]
    normalizer: Json | None = None
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # where a GGUF file does not say


def _split_by(*patterns: str) -> list[Json]:
    split = {"type": "Split", "pattern": {"Regex": "|".join(patterns)}, "behavior": "Isolated", "invert": False}
    return [split, _TO_BYTES | {"use_regex": False}]


PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2",), [_TO_BYTES]),
    PreTokenizer(("smollm",), [{"type": "Digits", "individual_digits": True}, _TO_BYTES]),
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "pixtral"),
        _split_by(_WORDS, r"\p{N}{1,3}", _PUNCTUATION + r"[\r\n]*", _BLANKS),
        ignore_merges=True,
        add_bos=True,
    ),
    PreTokenizer(
        ("qwen2", "deepseek-r1-qwen"),
        _split_by(_WORDS, r"\p{N}", _PUNCTUATION + r"[\r\n]*", _BLANKS),
        normalizer={"type": "NFC"},  # as in Qwen's own files; llama.cpp leaves it out
    ),
    PreTokenizer(
        ("tekken",),
        _split_by(_CASED_WORDS, r"\p{N}", _PUNCTUATION + r"[\r\n/]*", _BLANKS),
        ignore_merges=True,
        add_bos=True,
    ),
)


def text_stages(pre_tokenizer: PreTokenizer | None, space_prefix: bool = False) -> Json:
    """The normalizer, pre-tokenizer and decoder. Without `pre_tokenizer`, they do what sentencepiece does."""
    if pre_tokenizer:
        split = {"type": "Sequence", "pretokenizers": pre_tokenizer.stages}
        return {"normalizer": pre_tokenizer.normalizer, "pre_tokenizer": split, "decoder": _TO_BYTES}
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if space_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": PREFIX_AND_MARK_SPACES if space_prefix else MARK_SPACES,
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def find_pre_tokenizer(pipeline: Json) -> PreTokenizer | None:
    """The one that a byte-level tokenizer.json describes, if GGUF has a name for it."""

    def comparable(stages: list[Json]) -> list[Json]:
        return [stage | {"trim_offsets": True} for stage in stages]  # offsets play no part in the ids

    split = pipeline["pre_tokenizer"] or {}
    given = comparable(split.get("pretokenizers", [split])), pipeline["normalizer"], pipeline["model"]["ignore_merges"]
    return next((x for x in PRE_TOKENIZERS if given == (comparable(x.stages), x.normalizer, x.ignore_merges)), None)
