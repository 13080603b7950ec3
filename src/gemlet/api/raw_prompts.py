"""Prompts without a chat template: plain text, text that names control tokens, and a gap to fill in the middle."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import Tokenizer, check_text

# The tokens that go before the prefix, before the suffix and before the middle.
_FIM_NAMES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # CodeGemma, Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)
_SEPARATOR_NAMES = ("<|file_separator|>", "<|file_sep|>", "<file_sep>")
_OTHER_STOP_NAMES = ("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>")


class FimTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    separator: int | None  # between files
    stop_ids: frozenset[int]


def find_fim(tokenizer: Tokenizer | None) -> FimTokens | None:
    controls = tokenizer.controls if tokenizer else {}
    for names in _FIM_NAMES:
        if all(name in controls for name in names):
            prefix, suffix, middle = (controls[name] for name in names)
            separator = next((controls[name] for name in _SEPARATOR_NAMES if name in controls), None)
            stops = [controls[name] for name in (*names, *_SEPARATOR_NAMES, *_OTHER_STOP_NAMES) if name in controls]
            return FimTokens(prefix, suffix, middle, separator, frozenset(stops))
    return None


def check_raw_options(prompt: object, options: Mapping[str, Any]) -> None:
    filling, controls = options.get("suffix") is not None, options.get("control_tokens")
    if controls not in (None, False, True):
        raise GemletError(f"control_tokens must be true or false, not {controls!r:.40}.")
    if filling and controls:
        raise GemletError("Give either suffix or control_tokens, not both.")
    if options.get("other_files") and not filling:
        raise GemletError("other_files needs a suffix, which may be empty.")
    if (filling or controls) and not isinstance(prompt, str):
        raise GemletError(f"With {'suffix' if filling else 'control_tokens'}, the prompt must be a string.")


def encode_raw(tokenizer: Tokenizer, text: str, options: Mapping[str, Any]) -> list[int]:
    if options.get("suffix") is not None:
        return _with_gap(tokenizer, text, options["suffix"], options.get("other_files") or ())
    if options.get("control_tokens"):
        return _with_controls(tokenizer, check_text(text))
    return tokenizer.encode_prompt(text)


def _with_gap(tokenizer: Tokenizer, prefix: str, suffix: str, other_files: object) -> list[int]:
    if not (fim := find_fim(tokenizer)):
        raise GemletError("This model has no fill-in-the-middle tokens, so it takes no suffix; codegemma-2b has them.")
    if not isinstance(other_files, Sequence) or not all(map(_is_pair, other_files)):
        raise GemletError("other_files must be a list of pairs, each a file's name and its text.")
    ids = tokenizer.encode_prompt("")
    for name, text in other_files:
        file = f"{check_text(name)}\n{check_text(text)}"
        ids += tokenizer.encode(file + "\n\n") if fim.separator is None else [*tokenizer.encode(file), fim.separator]
    ids += [fim.prefix, *tokenizer.encode(prefix), fim.suffix, *tokenizer.encode(suffix), fim.middle]
    tokenizer.embedded(max(ids))
    return ids


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _with_controls(tokenizer: Tokenizer, text: str) -> list[int]:
    ids = tokenizer.encode_prompt("")
    parts = _split_at_controls(tokenizer, text)
    for index, part in enumerate(parts):
        if index % 2 == 0:
            ids += tokenizer.encode_between_controls(part) if index else tokenizer.encode(part)
        elif (token := tokenizer.controls[part]) != tokenizer.bos_id or ids != [token]:  # BOS is never doubled
            ids.append(tokenizer.embedded(token))
    return ids


def _split_at_controls(tokenizer: Tokenizer, text: str) -> list[str]:
    """Texts, with a control token's name between each two."""
    # Only the names that occur go into the pattern, since Gemma has thousands.
    names = sorted((name for name in tokenizer.controls if name in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
