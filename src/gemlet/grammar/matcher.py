"""Which tokens may come next in a constrained reply. llguidance does the matching, and is imported on first use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from gemlet.chat.thoughts import thought_markers, thought_syntax
from gemlet.errors import GemletError
from gemlet.formats.files import one_line
from gemlet.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]
Trigger = int | bytes  # a control token, or text that ends where a token ends

LOOP_TOKENS = 256  # a constrained reply is cut once so many tokens repeat one short cycle
_LONGEST_CYCLE = 16
STUTTER_TOKENS = 48  # or once so many repeat one word, or spaces

_SPECIAL = b"\xff"  # never in UTF-8: llguidance keeps tokens that begin with it out of all text
# llguidance admits each of these classes of tokens at once inside a string, rather than trying them one by one.
_SLICES = [r'[^"\\\x00-\x1F\x7F]' + count for count in ("{1,10}", "{1,30}", "+")]


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self.tokenizer, self.rows = tokenizer, rows
        self.stop_ids = sorted(token for token in tokenizer.stop_ids if token < rows)
        self._lock = threading.Lock()

    def compile(self, lark: str, subject: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            vocabulary = self._vocabulary
        # Quoting from a long source takes an automaton in proportion to it.
        limits = LLParserLimits(
            initial_lexer_fuel=max(1_000_000, 200 * len(lark)),
            step_lexer_fuel=max(2_000_000, 100 * len(lark)),
            max_lexer_states=max(250_000, 4 * len(lark)),
            step_max_items=2_000_000,  # a recursive GBNF grammar is parsed a character at a time
            verbose_errors=False,
        )
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=limits)
        _check(matcher, subject)
        return matcher

    @cached_property
    def gap_ids(self) -> list[int]:
        """What the model writes between a thought and its answer, without any space that the tokenizer adds."""
        syntax = thought_syntax(self.tokenizer)
        ids = self.tokenizer.encode(syntax.gap) if syntax else []
        return [token for token in ids if self.tokenizer.piece(token) != b" "]

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self.stop_ids:
            raise GemletError("This model has no end-of-text token, so its output cannot be constrained.")
        wrapper = TokenizerWrapper(_TokenizerAdapter(self.tokenizer, self.rows, self.stop_ids[0]))
        return LLTokenizer(wrapper, eos_token=self.stop_ids, slices=_SLICES)


class _TokenizerAdapter:
    """The tokenizer in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, rows: int, eos_token_id: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_token_id
        pieces = tokenizer.pieces()[:rows]
        pieces += [b""] * (rows - len(pieces))
        self.tokens = [x if x and x[0] != _SPECIAL[0] else b"%b<[%d]>" % (_SPECIAL, n) for n, x in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, which rules out the space that some tokenizers put before it."""
        for lead in (b"", b"\n"):
            ids = self._tokenizer.encode((lead + text).decode())
            for start in range(3):
                if b"".join(self.tokens[token] for token in ids[start:]) == text:
                    return ids[start:]
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}


class Matcher:
    """Follows one reply through a grammar. It applies from the start or from a trigger on, but never in a thought."""

    def __init__(
        self,
        grammars: Grammars,
        matcher: LLMatcher,
        trigger: Trigger | None = None,
        thought: Literal["open", "possible"] | None = None,
    ) -> None:
        self.looping = False
        self._grammars, self._matcher = grammars, matcher
        self._trigger = trigger  # None once the grammar applies
        self._markers: Sequence[int] = thought_markers(grammars.tokenizer) or ()
        self._thinking = thought == "open"
        self._may_think = thought == "possible" and bool(self._markers)  # as the very next token
        self._gap: list[int] = []  # the line breaks that are still to come between a thought and the answer
        self._tail = b""  # the last bytes of the text before the trigger
        self._taken: list[int] = []

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """For the next token, and for the one after each draft, as far as the drafts stay valid and in one phase."""
        drafts = drafts[: next((n for n, token in enumerate(drafts) if self._is_marker(token)), len(drafts))]
        if self._thinking:
            return [self._thought_mask] * (1 + len(drafts))
        if self._gap:
            return [np.arange(self._grammars.rows) == self._gap[0]]
        if self._trigger is not None:
            tail, count = self._tail, 0
            while count < len(drafts) and (tail := self._extend(tail, drafts[count])) != self._trigger:
                count += 1
            return [None] * (1 + count)
        masks: list[Mask | None] = [self._mask(self._may_think)]
        taken = 0
        try:
            for token in drafts:
                if (mask := masks[-1]) is None or not mask[token]:
                    break
                taken += self._matcher.consume_token(token)
                masks.append(self._mask(False))
        finally:
            if taken:
                self._matcher.rollback(taken)
        return masks

    def take(self, token: int) -> None:
        self._may_think = False
        if token in self._markers:
            self._thinking, self._tail = token == self._markers[0], b""
            if not self._thinking and self._trigger is None:
                self._gap = self._grammars.gap_ids
        elif self._thinking:
            pass
        elif self._gap:
            self._gap = self._gap[1:]
        elif self._trigger is None:
            self._matcher.consume_token(token)
            _check(self._matcher)
            self._taken.append(token)
            if len(self._taken) % 8 == 0:
                self.looping = bool(_cycle(self._taken, LOOP_TOKENS, _LONGEST_CYCLE)) or self._stutters()
        else:
            self._tail = self._extend(self._tail, token)
            if self._trigger in (token, self._tail):
                self._trigger = None

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens() if self._applies else []

    @property
    def complete(self) -> bool:
        """Whether nothing but a stop token can follow."""
        return self._applies and self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def _applies(self) -> bool:
        return self._trigger is None and not (self._thinking or self._may_think or self._gap)

    def _stutters(self) -> bool:
        """Runs of numbers, punctuation, lines or single letters may well be data, and get the longer limit."""
        cycle = _cycle(self._taken, STUTTER_TOKENS, 2)
        text = b"".join(map(self._grammars.tokenizer.piece, cycle)).decode(errors="replace")
        word = text.replace(" ", "")
        if word == text or (word and not (word.isalpha() and len(word) > 1)):
            return False
        # A run that the grammar will soon end, as `maxLength` or `const` does, still gives a valid reply.
        more = cycle * ((LOOP_TOKENS - STUTTER_TOKENS) // len(cycle))
        return self._matcher.validate_tokens(more) == len(more)

    def _is_marker(self, token: int) -> bool:
        return token in self._markers or token == self._trigger or token in self._grammars.stop_ids

    def _extend(self, tail: bytes, token: int) -> bytes:
        if not isinstance(self._trigger, bytes):
            return b""
        return (tail + self._grammars.tokenizer.piece(token))[-len(self._trigger) :]

    def _mask(self, may_think: bool) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        mask = np.unpackbits(bits, count=self._grammars.rows, bitorder="little").view(np.bool_)
        if may_think:
            mask[self._markers[0]] = True
        return mask

    @cached_property
    def _thought_mask(self) -> Mask:
        """A thought must be closed before the reply ends or makes a call."""
        mask = np.ones(self._grammars.rows, np.bool_)
        mask[self._grammars.stop_ids] = False
        if isinstance(self._trigger, int):
            mask[self._trigger] = False
        return mask


def _cycle(tokens: list[int], span: int, longest: int) -> list[int]:
    """The last turn of the shortest cycle that the last `span` tokens repeat, or nothing."""
    last = tokens[-span:]
    return next((last[-n:] for n in range(1, longest + 1) if len(last) == span and last[n:] == last[:-n]), [])


def _check(matcher: LLMatcher, subject: str = "The reply's grammar") -> None:
    if matcher.is_error():
        lines = [line.strip() for line in matcher.get_error().splitlines()]
        # llguidance follows the cause with an excerpt of the grammar, which the user did not write.
        cause = next((line for line in lines if line.startswith("error: ")), lines[0])
        for noise in ("failed to compile JSON schema: ", "error: "):
            cause = cause.rpartition(noise)[2]
        raise GemletError(f"{subject} cannot be enforced ({one_line(cause)}).")
