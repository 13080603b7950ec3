"""The options of a request, checked and completed with the model's defaults."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Generic, TypedDict

from gemlet.api.reply import Parsed
from gemlet.engine import Sampling
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.tokenizer.tokenizer import check_text

MOST_THREADS = 1024
MOST_LOGPROBS = 1024
MOST_STOPS = 256
MOST_BIAS = 100

# What the Gemma team recommends. Other layouts get the same, unless their files say otherwise.
_DEFAULTS = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}
_LEAST_TOP_P = 1e-9  # leaves the likeliest token, where 0 would leave none

# Name -> (whole numbers only, least, most).
_RANGES: dict[str, tuple[bool, float, float]] = {
    "temperature": (False, 0, 100),
    "top_k": (True, 0, math.inf),
    "top_p": (False, 0, 1),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 0.01, 100),
    "presence_penalty": (False, -100, 100),
    "frequency_penalty": (False, -100, 100),
    "seed": (True, -math.inf, math.inf),
    "logprobs": (True, 0, MOST_LOGPROBS),
}


class Options(TypedDict, Generic[Parsed], total=False):
    """`None` is the same as leaving an option out. docs/reference/python.md describes them."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    schema: Mapping[str, Any] | type[Parsed] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None  # GBNF
    _grammar: str | None  # private: Lark, in llguidance's dialect
    on_progress: Callable[[str, int, int | None], None] | None


class GenerateOptions(Options[Parsed], total=False):
    suffix: str | None
    other_files: Sequence[tuple[str, str]] | None
    control_tokens: bool | None


class ChatOptions(Options[Parsed], total=False):
    thinking: bool | None
    thinking_budget: int | None
    image_tokens: int | None
    pan_and_scan: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_last: bool | None


def check_names(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := sorted(options.keys() - known):
        public = sorted(name for name in known if not name.startswith("_"))
        raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(public)}.")


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int | None:
    return None if value is None else int(_number(name, value, True, least, most))


def sampling_from(options: Mapping[str, Any], checkpoint: Checkpoint, banned: int | None = None) -> Sampling:
    given = {name: _number(name, options[name], *_RANGES[name]) for name in _RANGES if options.get(name) is not None}
    if "top_p" in given:
        given["top_p"] = max(given["top_p"], _LEAST_TOP_P)
    biases = _biases(options.get("logit_bias"), checkpoint.spec.vocab_size)
    suppressed = checkpoint.suppressed_ids if banned is None else (*checkpoint.suppressed_ids, banned)
    return Sampling(**(_DEFAULTS | checkpoint.sampling | given), logit_bias=biases, suppressed=suppressed)  # type: ignore[arg-type]


def _biases(biases: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(biases, Mapping | None):
        raise GemletError("logit_bias must be a mapping from token ids to numbers.")
    ids = [int(_number("A token id in logit_bias", token, True, 0, vocab_size - 1)) for token in biases or {}]
    values = [_number("A logit_bias", bias, False, -MOST_BIAS, MOST_BIAS) for bias in (biases or {}).values()]
    return dict(zip(ids, values, strict=True))


def stop_strings(stop: object) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or len(stops) > MOST_STOPS:
        raise GemletError(f"stop must be a string or a list of at most {MOST_STOPS} strings.")
    return [check_text(text) for text in stops]


def _number(name: str, value: Any, whole: bool, least: float, most: float) -> float:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        if most < math.inf:
            kind += f" from {least:g} to {most:g}"
        elif least > -math.inf:
            kind += f" of at least {least:g}"
        raise GemletError(f"{name} must be {kind}, not {value!r:.40}.")
    return int(value) if whole else float(value)
