"""A conversation to the token ids of its prompt.

The template sees the messages' text with the first character of every control token's name ("<", in Gemma) swapped
for a lone surrogate, which valid text never holds. So any name in its output is the template's own, however the
parts were trimmed and joined. The swap is undone before the text between the names is tokenised.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gemlet.errors import CheckpointError, GemletError
from gemlet.model.spec import Family
from gemlet.text.declarations import MARK, declaration
from gemlet.text.messages import Message, Part, Turn, join_runs, join_turns, read_turns
from gemlet.text.reply import thought_markers
from gemlet.text.tokenizer import Tokenizer
from gemlet.text.tools import Tool, call_text, find_markers, instructions, result_text

if TYPE_CHECKING:
    from gemlet.text.template import Template

Image = Sequence[int | str]  # ids, and text to be tokenised together with its neighbours

_IMAGE = "\udfff"  # holds an image's place in templates that have no marker for one
_IMAGE_MARKERS = ("<start_of_image>", "<image_soft_token>", "<|image|>")  # what the templates of 3, 3n and 4 write


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, family: Family) -> None:
        self._tokenizer = tokenizer
        self._family = family
        names = {*tokenizer.controls, *_IMAGE_MARKERS, _IMAGE}
        initials = sorted({name[0] for name in names} - {_IMAGE})
        self._swaps = list(zip(initials, map(chr, range(0xD800, ord(MARK))), strict=False))
        # Looking names up by length avoids compiling a pattern with thousands of alternatives.
        self._names = names
        self._lengths = sorted({len(name) for name in names}, reverse=True)
        self._initial = re.compile(f"[{re.escape(''.join(initials))}{_IMAGE}]")
        self._probed: dict[str, str] = {}

    def render(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool = False,
        images: Sequence[Image] = (),
        tools: Sequence[Tool] = (),
        continue_last: bool = False,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `images[n]` takes the place of the n-th image part."""
        turns = read_turns(messages)
        wanted = sum(not isinstance(part, str) for turn in turns for part in turn.parts)
        if wanted != len(images):
            raise GemletError(f"The messages have {wanted} image parts, but {len(images)} images were given.")
        if thinking and not self.can_think:
            raise GemletError("This model has no thinking mode; among Gemma models, only Gemma 4 has one.")
        begun = turns.pop() if continue_last else None
        if begun and (begun.role != "assistant" or begun.calls or not turns):
            raise GemletError("continue_last needs a last message from the assistant, after another and without calls.")
        text = self._text(turns, thinking, tools)
        if begun:
            text += "<channel|>" * text.endswith("<|channel>thought\n") + "".join(map(self._hide, begun.parts))
        ids: list[int] = []
        for is_text, run in groupby(self._split(text, images), key=lambda item: isinstance(item, str)):
            items: list[Any] = list(run)
            ids += self._tokenizer.encode("".join(items)) if is_text else items
        bos = self._tokenizer.bos_id
        if self._family == "llama" or bos is None:
            return ids
        return [self._tokenizer.embedded(bos), *(token for token in ids if token != bos)]

    def _text(self, turns: list[Turn], thinking: bool, tools: Sequence[Tool]) -> str:
        declared = None
        if find_markers(self._tokenizer):
            turns = [part for pair in zip(turns, [*turns[1:], None], strict=True) for part in self._fit_calls(*pair)]
            declared = [self._hide_all(declaration(tool)) for tool in tools] or None
        else:
            turns = [_as_text(turn) for turn in turns]
            if tools:
                turns.insert(int(turns[0].role == "system"), Turn("system", (instructions(tools),)))
            turns = join_runs(turns)
        messages = [self._message(turn) for turn in self._fit(turns)]
        if self._nests_results:
            messages = _nest_results(messages)
        text = self._template.render(messages, thinking=thinking, tools=declared)
        # Gemma 4's templates close a turn that has both text and results, and then open none.
        return text + "<|turn>model\n" * (turns[-1].role == "tool" and text.endswith("<turn|>\n"))

    def _fit_calls(self, turn: Turn, following: Turn | None) -> list[Turn]:
        gemma4 = self._family == "gemma4"
        # The template would put the text after the results. It stays before them if it can be a message of its own.
        mixed = gemma4 and turn.role == "assistant" and turn.calls and turn.parts
        if mixed and (
            self._nests_results or "①②" in self._probe(("user", "?"), ("assistant", "①"), ("assistant", "②"))
        ):
            return [replace(turn, calls=()), Turn("assistant", calls=turn.calls)]
        if not gemma4 and turn.role == "tool" and following and following.role == "user":
            return [turn, Turn("assistant")]  # or FunctionGemma's template leaves the user inside the model's turn
        return [turn]

    @cached_property
    def _nests_results(self) -> bool:
        """Gemma 4's first template takes results only inside the message that made the calls."""
        return "tool_responses" in self._source and "tool_call_id" not in self._source

    @property
    def can_think(self) -> bool:
        return thought_markers(self._tokenizer) is not None and "enable_thinking" in self._source

    @cached_property
    def _source(self) -> str:
        return self._tokenizer.template or _own_template(self._tokenizer, self._family)

    @cached_property
    def _template(self) -> Template:
        from gemlet.text.template import Template

        tokenizer = self._tokenizer
        special = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        names = {key: tokenizer.name(token) for key, token in special.items() if token is not None}
        return Template(self._source, **names)

    def _probe(self, *messages: tuple[str, object]) -> str:
        """What the template makes of a sample conversation, "" if it fails. Templates declare nothing."""
        template, key = self._template, repr(messages)
        if key not in self._probed:
            try:
                self._probed[key] = template.render([{"role": role, "content": content} for role, content in messages])
            except CheckpointError:
                self._probed[key] = ""
        return self._probed[key]

    def _probe_content(self, role: str, content: object) -> str:
        before = [("user", "?")] if role == "assistant" else []
        after = [] if role == "user" else [("user", "?")]
        return self._probe(*before, (role, content), *after)

    def _takes_parts(self, role: str) -> bool:
        parts = [{"type": "text", "text": text} for text in ("①", "②")]
        return re.search(r"①\s*②", self._probe_content(role, parts)) is not None

    def _marks_images(self, role: str) -> bool:
        text = self._probe_content(role, [{"type": "image"}])
        return sum(text.count(marker) for marker in _IMAGE_MARKERS) == 1

    def _fit(self, turns: list[Turn]) -> list[Turn]:
        """Rearranges what this template would refuse or drop."""
        first = int(turns[0].role == "system")
        if first == len(turns):
            turns.append(Turn("user"))
        if turns[first].role == "assistant" and "①" not in self._probe(("assistant", "①"), ("user", "?")):
            turns.insert(first, Turn("user"))
        if first and "①" not in self._probe_content("system", "①"):
            opening = 2 if turns[1].role == "user" else 1
            system = Turn("system", ("\n\n".join(map(str, turns[0].parts)),))
            turns[:opening] = [join_turns("user", [system, *turns[1:opening]])]
        return turns

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role}
        if turn.as_string or not turn.parts or not self._takes_parts(turn.role):
            separator = "\n\n" if turn.role == "system" else ""
            message["content"] = separator.join(map(self._hide, turn.parts))
        else:
            message["content"] = [
                {"type": "text", "text": self._hide(part)}
                if isinstance(part, str) or not self._marks_images(turn.role)
                else {"type": "image"}
                for part in turn.parts
            ]
        if turn.reasoning:
            message["reasoning"] = message["reasoning_content"] = self._hide(turn.reasoning)
        if turn.role == "tool":
            message |= {"tool_call_id": turn.calls[0].id, "name": turn.calls[0].name}
            if not message["content"] and self._family != "gemma4":
                message["content"] = {"value": ""}  # FunctionGemma's template leaves out an empty string
        elif turn.calls:
            message["tool_calls"] = [
                {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": self._hide_all(x.arguments)}}
                for x in turn.calls
            ]
        return message

    def _hide_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide_all(item) for item in value]
        return self._hide(value) if isinstance(value, str) else value

    def _hide(self, part: Part) -> str:
        if not isinstance(part, str):
            return _IMAGE
        for initial, surrogate in self._swaps:
            part = part.replace(initial, surrogate)
        return part

    def _reveal(self, text: str) -> str:
        for initial, surrogate in self._swaps:
            text = text.replace(surrogate, initial)
        return text.replace(MARK, "")

    def _split(self, text: str, images: Sequence[Image]) -> Iterator[int | str]:
        """The template's output as text, control ids and the items of each image."""
        done = placed = 0
        for start, name in self._find_names(text):
            yield self._reveal(text[done:start])
            done = start + len(name)
            if name != _IMAGE and name not in _IMAGE_MARKERS:
                yield self._tokenizer.embedded(self._tokenizer.controls[name])
                continue
            if placed < len(images):
                yield from images[placed]
            placed += 1
        if placed != len(images):
            raise CheckpointError(f"The model's chat template made room for {placed} images instead of {len(images)}.")
        yield self._reveal(text[done:])

    def _find_names(self, text: str) -> Iterator[tuple[int, str]]:
        at = 0
        while found := self._initial.search(text, at):
            start = found.start()
            name = next((name for size in self._lengths if (name := text[start : start + size]) in self._names), "")
            if name:
                yield start, name
            at = start + (len(name) or 1)


def _nest_results(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    nested: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            nested[-1].setdefault("tool_responses", []).append(
                {"name": message["name"], "response": message["content"]}
            )
        else:
            nested.append(message)
    return nested


def _as_text(turn: Turn) -> Turn:
    """Calls and results in the prompted form."""
    if turn.role == "tool":
        return Turn("user", (result_text(turn.calls[0].name, str(turn.parts[0])),))
    calls = "\n".join(call_text(call.name, call.arguments) for call in turn.calls)
    return join_turns(turn.role, [replace(turn, calls=()), Turn(turn.role, (calls,))]) if calls else turn


def _own_template(tokenizer: Tokenizer, family: Family) -> str:
    """For checkpoints without one. Whatever it leaves out (parts, system turns before Gemma 4) `ChatFormat` adapts."""
    if family == "llama":
        if tokenizer.control_id("<|im_start|>") is None:
            raise GemletError("This model has no chat template, so it can only continue raw text.")
        opening, closing, assistant = "<|im_start|>", "<|im_end|>", "assistant"
    elif family == "gemma4":
        opening, closing, assistant = "<|turn>", "<turn|>", "model"
    else:
        opening, closing, assistant = "<start_of_turn>", "<end_of_turn>", "model"
    has_system = family in ("llama", "gemma4")
    return (
        f"{{% set opening, closing, assistant, has_system = {(opening, closing, assistant, has_system)} %}}"
        + (_THINKING_SYSTEM_TURN if family == "gemma4" else "")
        + _TURNS
    )


_THINKING_SYSTEM_TURN = r"""
{%- if enable_thinking -%}
    {%- set system = messages[0].content if messages[0].role == "system" else "" -%}
    {{- opening ~ "system\n<|think|>\n" ~ system | trim ~ closing ~ "\n" -}}
    {%- set has_system = false -%}
{%- endif -%}
"""
_TURNS = r"""
{%- for message in messages if has_system or message.role != "system" -%}
    {{- opening ~ (assistant if message.role == "assistant" else message.role) ~ "\n" -}}
    {{- message.content | trim ~ closing ~ "\n" -}}
{%- endfor -%}
{{- opening ~ assistant ~ "\n" -}}
"""
