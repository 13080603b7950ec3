"""How models mark their thoughts, and whether a prompt ends inside one."""

from collections.abc import Sequence
from typing import NamedTuple

from gemlet.tokenizer.tokenizer import Tokenizer


class ThoughtSyntax(NamedTuple):
    """A thought is `opening`, `heading`, the reasoning, `closing` and `gap`. The two markers are control tokens."""

    opening: str
    heading: str
    closing: str
    gap: str = ""

    @property
    def start(self) -> str:
        return self.opening + self.heading

    def rest(self, reasoning: str) -> str:
        """What follows `start`, up to the answer."""
        if self.gap:
            return reasoning.strip("\n") + "\n" + self.closing + self.gap
        return f"{reasoning}\n{self.closing}" if reasoning else self.closing


_SYNTAXES = (
    ThoughtSyntax("<|channel>", "thought\n", "<channel|>"),  # Gemma 4
    ThoughtSyntax("<think>", "\n", "</think>", "\n\n"),  # Qwen3
    ThoughtSyntax("[THINK]", "", "[/THINK]"),  # Mistral
)


def thought_syntax(tokenizer: Tokenizer) -> ThoughtSyntax | None:
    controls = tokenizer.controls
    return next((syntax for syntax in _SYNTAXES if syntax.opening in controls and syntax.closing in controls), None)


def thought_markers(tokenizer: Tokenizer) -> tuple[int, int] | None:
    """The ids that open and close a thought, if the model has them."""
    syntax = thought_syntax(tokenizer)
    return (tokenizer.controls[syntax.opening], tokenizer.controls[syntax.closing]) if syntax else None


def in_thought(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the prompt ends inside a thought."""
    return open_thought(tokenizer, prompt_ids) is not None


def open_thought(tokenizer: Tokenizer, ids: Sequence[int]) -> int | None:
    """The index of the opening marker of a thought that neither its closing marker nor a turn's has ended."""
    markers = thought_markers(tokenizer)
    if markers is None:
        return None
    bounds = {*markers, *tokenizer.turn_end_ids, tokenizer.control_id("<|turn>")}
    last = next((index for index in reversed(range(len(ids))) if ids[index] in bounds), None)
    return last if last is not None and ids[last] == markers[0] else None


def may_think(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the reply may open a thought. A prompt turns thinking off by ending with a closed one."""
    markers = thought_markers(tokenizer)
    last = next((token for token in reversed(prompt_ids) if not tokenizer.piece(token).isspace()), None)
    return markers is not None and last != markers[1]
