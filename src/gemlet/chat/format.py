"""A conversation to the token ids of its prompt.

The template sees the messages' text with the first character of every control token's name ("<" or "[") swapped
for a lone surrogate, which valid text never holds. So any name in its output is the template's own, however the
parts were trimmed and joined. The swap is undone before the text between the names is tokenised.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gemlet.chat.family_template import family_template
from gemlet.chat.messages import Message, Part, Turn, join_runs, join_turns, read_turns
from gemlet.chat.thoughts import thought_syntax
from gemlet.chat.tools import MARK, Tool, call_text, declaration, find_markers, instructions, result_text
from gemlet.errors import CheckpointError, GemletError
from gemlet.model.family import Family
from gemlet.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gemlet.chat.template import Template

Image = Sequence[int | str]  # ids, and text to be tokenised together with its neighbours

_IMAGE = "\udfff"  # holds an image's place in templates that have no marker for one
_IMAGE_MARKERS = ("<start_of_image>", "<image_soft_token>", "<|image|>")  # what the templates of 3, 3n and 4 write


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, family: Family) -> None:
        self._tokenizer = tokenizer
        self._family = family
        self._thought = thought_syntax(tokenizer)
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
        turns = read_turns(messages, history=True)
        wanted = sum(not isinstance(part, str) for turn in turns for part in turn.parts)
        if wanted != len(images):
            raise GemletError(f"The messages have {wanted} image parts, but {len(images)} images were given.")
        if thinking and not self.can_think:
            raise GemletError("This model has no thinking mode; Gemma 4 and Qwen3 have one.")
        begun = turns.pop() if continue_last else None
        if begun and (begun.role != "assistant" or begun.calls or not turns):
            raise GemletError("continue_last needs a last message from the assistant, after another and without calls.")
        text = self._text(turns, thinking, tools)
        if begun:
            text = self._close_thought(text)
            if said := "".join(map(self._hide, begun.parts)):
                text += self._reply_space + said
        return self._with_bos(self._ids(text, images, self._tokenizer.encode_between_controls))

    def exchange(self, turns: Sequence[Turn], thinking: bool, tools: Sequence[Tool]) -> tuple[list[int], list[int]]:
        """The prompt that `render` gives for all but the last turn, and what the model writes to give that one.

        The reply ends with its stop token, unless the vocabulary has no token for the end of a turn.
        """
        *before, last = turns
        if [turn.role for turn in before] == ["system"]:
            before = [replace(before[0], role="user")]  # as `read_turns` takes it when nothing follows
        text = self._text(before, thinking, tools)
        prompt = self._with_bos(self._ids(text, (), self._encode_repeated))
        written = ""
        if thinking and (thought := self._thought):
            if self._opens_thought(text):
                written = thought.rest(self._hide(last.reasoning))
            elif last.reasoning or thought.gap:  # Qwen3 writes an empty thought where Gemma writes none
                written = thought.start + thought.rest(self._hide(last.reasoning))
        if self._plain_reply and len(last.parts) == 1 and last.as_string and not last.calls:
            written += self._plain_reply(self._hide(last.parts[0]))
        else:
            written += self._written(replace(last, reasoning=""))
        # The reply is tokenised after the end of the prompt, so that it gains no leading space. If that would change
        # the prompt's own tokens, it is tokenised alone.
        tail = text[text.rfind(">") + 1 :]
        lead, both = (self._ids(part, (), self._encode_repeated) for part in (tail, tail + written))
        return prompt, both[len(lead) :] if both[: len(lead)] == lead else self._ids(written, (), self._encode_repeated)

    def _written(self, turn: Turn) -> str:
        """An assistant's turn as the template writes it when it is the latest, since templates rewrite earlier ones."""
        results: list[Turn] = []
        lead = ""
        if turn.calls and (markers := find_markers(self._tokenizer)) and markers.quote is not None:
            # Gemma writes its text before its calls, wherever the template puts it. The stop token comes with results.
            lead = "".join(map(self._hide, turn.parts)).strip()
            turn, results = replace(turn, parts=()), [Turn("tool", ("?",), calls=(call,)) for call in turn.calls]
        text, start = self._text([Turn("user", ("?",)), turn, *results], False, ()), len(self._before_reply)
        if not text.startswith(self._before_reply) or not (end := self._reply_end.search(text, start)):
            raise CheckpointError("The model's chat template does not close a reply with a token that stops the model.")
        return lead + text[start : end.end() if end[0] in self._tokenizer.controls else end.start()]

    @cached_property
    def _plain_reply(self) -> Callable[[str], str] | None:
        """`_written` without a render, for a template that wraps a reply's text and at most trims it."""
        before, _, after = self._written(Turn("assistant", ("①",))).partition("①")
        padded = self._written(Turn("assistant", (sample := "\n ①\n\n② \n",)))
        if padded == before + sample + after:
            return lambda text: before + text + after
        return (lambda text: before + text.strip() + after) if padded == before + sample.strip() + after else None

    @cached_property
    def _before_reply(self) -> str:
        prompt, answered = self._probe(("user", "?")), self._probe(("user", "?"), ("assistant", "①"))
        return prompt if answered.startswith(prompt) and not self._opens_thought(prompt) else answered.partition("①")[0]

    @cached_property
    def _reply_space(self) -> str:
        """The space that Mistral's templates put between the prompt and a reply."""
        prompt, answered = self._probe(("user", "?")), self._probe(("user", "?"), ("assistant", "①"))
        return " " if answered.startswith(prompt + " ①") else ""

    def _opens_thought(self, text: str) -> bool:
        return self._thought is not None and text.endswith((self._thought.start, self._thought.opening))

    def _close_thought(self, text: str) -> str:
        """Makes a prompt end where the answer begins, even if its template opens a thought for every reply."""
        if self._thought is None:
            return text
        if self._opens_thought(text):
            return text + self._thought.rest("")
        return text + self._thought.gap if text.endswith(self._thought.closing) else text

    @cached_property
    def _reply_end(self) -> re.Pattern[str]:
        stops = [name for name, token in self._tokenizer.controls.items() if token in self._tokenizer.stop_ids]
        return re.compile("|".join(map(re.escape, [*stops, self._family.chat.turn_markers[1]])))

    @cached_property
    def _encode_repeated(self) -> Callable[[str], list[int]]:
        """Each prompt of a conversation repeats the texts of the one before."""
        return lru_cache(maxsize=1 << 12)(self._tokenizer.encode_between_controls)

    def _ids(self, text: str, images: Sequence[Image], encode: Callable[[str], list[int]]) -> list[int]:
        ids: list[int] = []
        for is_text, run in groupby(self._split(text, images), key=lambda item: isinstance(item, str)):
            items: list[Any] = list(run)
            ids += encode("".join(items)) if is_text else items
        return ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self._tokenizer.bos_id
        if not self._family.vocabulary.is_gemma or bos is None:
            return ids
        return [self._tokenizer.embedded(bos), *(token for token in ids if token != bos)]

    def _text(self, turns: list[Turn], thinking: bool, tools: Sequence[Tool]) -> str:
        declared = None
        if markers := find_markers(self._tokenizer):
            turns = [part for pair in zip(turns, [*turns[1:], None], strict=True) for part in self._fit_calls(*pair)]
            declared = [self._hide_all(declaration(tool, markers)) for tool in tools] or None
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
        if turns[-1].role == "tool" and text.endswith("<turn|>\n"):
            text += "<|turn>model\n"
        return text if thinking else self._close_thought(text)

    def _fit_calls(self, turn: Turn, following: Turn | None) -> list[Turn]:
        dialect = self._family.chat.tool_dialect
        # The template would put the text after the results. It stays before them if it can be a message of its own.
        mixed = dialect == "gemma4" and turn.role == "assistant" and turn.calls and turn.parts
        if mixed and (
            self._nests_results or "①②" in self._probe(("user", "?"), ("assistant", "①"), ("assistant", "②"))
        ):
            return [replace(turn, calls=()), Turn("assistant", calls=turn.calls)]
        if dialect == "functiongemma" and turn.role == "tool" and following and following.role == "user":
            return [turn, Turn("assistant")]  # or FunctionGemma's template leaves the user inside the model's turn
        return [turn]

    @cached_property
    def _nests_results(self) -> bool:
        """Gemma 4's first template takes results only inside the message that made the calls."""
        return "tool_responses" in self.source and "tool_call_id" not in self.source

    @property
    def can_think(self) -> bool:
        """Whether the template has a switch for thinking, or opens a thought for every reply."""
        if self._thought is None:
            return False
        return "enable_thinking" in self.source or self._opens_thought(self._probe(("user", "?")))

    @cached_property
    def source(self) -> str:
        return self._tokenizer.template or family_template(self._tokenizer, self._family)

    @cached_property
    def _template(self) -> Template:
        from gemlet.chat.template import Template

        tokenizer = self._tokenizer
        special = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        names = {key: tokenizer.name(token) for key, token in special.items() if token is not None}
        return Template(self.source, **names)

    def _probe(self, *messages: tuple[str, object]) -> str:
        """The template's output for a sample conversation, or "" if it fails. Nothing else shows what it supports."""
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
        # Mistral's later templates write the system prompt only if the user has the last word.
        ending = [("assistant", "?")] if turns[-1].role == "assistant" else []
        if first and "①" not in self._probe(("system", "①"), ("user", "?"), *ending):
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
            message |= {"tool_call_id": self._hide(turn.calls[0].id), "name": turn.calls[0].name}
            if not message["content"] and self._family.chat.tool_dialect == "functiongemma":
                message["content"] = {"value": ""}  # FunctionGemma's template leaves out an empty string
        elif turn.calls:
            message["tool_calls"] = [
                self._hide_all({"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}})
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
