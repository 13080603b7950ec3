"""Thoughts, stop strings and tool calls. A case is what a model wishes to say; the grammar decides what it does say."""

import json
import random
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fuzz.cases import Case, Target, writing
from gemlet.api.constraints import output_format
from gemlet.api.options import stop_strings
from gemlet.chat import Delta, ReplyParser
from gemlet.chat.tools import TRIGGER
from gemlet.grammar.matcher import Grammars, Matcher
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.token_names import TokenNames
from gemlet.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, Scores, Vocabulary

THINK, THOUGHT, CALL, CALLED, Q = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'
CONTROLS = ["<eos>", THINK, THOUGHT, CALL, CALLED, Q]
# Tokens that straddle the places where the parser changes state.
WORDS = [
    "thought",
    "thought\n",
    "\n\n",
    "call:",
    '":',
    '",',
    '"}',
    "}}",
    "},{",
    '{"',
    '\\"',
    "好",
    TRIGGER,
    ">\n",
    ":{",
]
NAMES = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
MOST_TOKENS = 200


@cache
def _grammars(native: bool) -> Grammars:
    kinds = np.array([CONTROL] * len(CONTROLS) + [BYTE] * 256 + [NORMAL] * len(WORDS), np.uint8)
    names, scores = TokenNames.of(name.encode() for name in NAMES), Scores(np.zeros(len(NAMES), np.float32))
    controls = {name: token for token, name in enumerate(CONTROLS)}
    vocabulary = Vocabulary(Path("fuzz"), names, kinds, scores, template=CALL * native, controls=controls)
    return Grammars(Tokenizer(vocabulary), len(NAMES))


def _seeds(tiny: Any, files: Path) -> Iterator[Any]:
    properties = {
        "a": {"type": "string", "maxLength": 8},
        "b: c": {"type": "array", "items": {"type": ["number", "null"]}, "minItems": 1},
        "free": {},
        "id": {"type": "string", "pattern": '^[a-z}"]+$'},
        "more": {"anyOf": [{"$ref": "#"}, {"enum": ["x", 3]}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["a"]}
    native = [CALL, "call:f{a:", Q, '好"}\\', Q, ",", Q, "b: c", Q, ":[1.5,null],free:{k:[{},", Q, Q, "]},"]
    native += ['id:"a}\\"",more:{a:', Q, Q, "}}", CALLED, CALL, "call:g{}", CALLED]
    arguments = json.dumps({"a": '好"}\\', "b: c": [1.5, None], "free": {"k": [{}]}, "more": 3}, ensure_ascii=False)
    prompted = [TRIGGER, '>\n{"name": "f", "arguments": ', arguments, "}\n</tool_call>"]
    thought = [THINK, "thought\n", "Hm, 好", THOUGHT, "So <tool a"]
    for strict in (False, True):
        functions = [{"name": "f", "parameters": schema, "strict": strict}, {"name": "g"}]
        options = {"tools": [{"type": "function", "function": function} for function in functions]}
        for is_native, call in ((True, native), (False, prompted)):
            given = {"native": is_native, "prompt": ["a"], "stop": ["END", "好!"]}
            yield given | {"options": options, "wish": thought + call}
            yield given | {"options": options | {"tool_choice": "required"}, "wish": call}
    yield {"native": True, "prompt": [THINK, "thou"], "stop": ["aab", "b好"], "options": {}, "wish": ["ght", *thought]}


def _spelled(parts: Iterable[str]) -> bytes:
    """A control token is the byte 0xFF and its id."""
    return b"".join(
        bytes([255, CONTROLS.index(x)]) if x in CONTROLS else x.encode(errors="surrogatepass") for x in parts
    )


_PIECES = [*(_spelled([name]) for name in CONTROLS), *(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS)]
_IDS = {piece: token for token, piece in enumerate(_PIECES)}


def _say(wish: bytes, matcher: Matcher | None) -> tuple[list[int], bool]:
    """The tokens, and whether they came to an end by themselves. A forbidden wish gives way to a random token."""
    said, rng = [], random.Random(0)
    while len(said) < MOST_TOKENS:
        mask = matcher.masks([])[0] if matcher else None
        wished = [_IDS[wish[:size]] for size in range(10, 0, -1) if wish[:size] in _IDS] or [0]
        token = next((token for token in wished if mask is None or mask[token]), None)
        if token is None:
            closers = [token for token in (_IDS[b"}"], _IDS[b"]"], _IDS[b'"'], CONTROLS.index(Q)) if mask[token]]
            token = rng.choice(closers if closers and rng.random() < 0.5 else np.flatnonzero(mask).tolist())
            wish = wish[rng.randrange(2) :]
        else:
            wish = wish[len(_PIECES[token]) :]
        if token == 0:
            return said, True
        said.append(token)
        if matcher:
            matcher.take(token)
    return said, False


def _read(parser: ReplyParser, tokens: Iterable[int]) -> tuple[str, str, list[list[str]], str | None]:
    deltas: list[Delta] = [*map(parser.feed, tokens), parser.finish()]
    calls: list[list[str]] = []
    for name, arguments in (piece for delta in deltas for piece in delta.calls):
        calls += [[name, ""]] if name else []
        calls[-1][1] += arguments
    return "".join(x.reasoning for x in deltas), "".join(x.text for x in deltas), calls, parser.stop_string


def _run(case: Case, files: Path, scratch: Path) -> None:
    with writing():
        value = case.value
        grammars, options, stop = _grammars(bool(value["native"])), dict(value["options"]), value["stop"]
        wish, prompt = case.edited(_spelled(value["wish"])), [_IDS[b"a"], *_say(_spelled(value["prompt"]), None)[0]]
    options = {key: options.get(key) for key in ("tools", "tool_choice", "parallel_tool_calls", "schema")}
    stop, shape = stop_strings(stop), output_format(options, grammars, prompt, chat=True)
    said, ended = _say(wish, shape.matcher)
    whole = _read(ReplyParser(grammars.tokenizer, prompt, stop, shape.calls), said)

    pieces = [[x] if x < len(CONTROLS) else [len(CONTROLS) + byte for byte in _PIECES[x]] for x in said]
    bytewise = _read(ReplyParser(grammars.tokenizer, prompt, stop, shape.calls), (x for run in pieces for x in run))
    assert whole == bytewise, f"By tokens it is {whole}, but by bytes {bytewise}."

    _, text, calls, stopped_by = whole
    assert not any(string and string in text for string in stop), f"{text!r} holds a stop string."
    if ended and stopped_by is None:
        assert calls or options["tool_choice"] != "required", "A required call is missing."
        for name, arguments in calls:
            assert name in [tool["function"]["name"] for tool in options["tools"]], f"There is no tool {name!r}."
            assert isinstance(json.loads(arguments), dict), arguments


TARGETS = {"replies": Target(_seeds, _run, ("chat",))}
