"""The first ids of a prompt whose text is still arriving."""

from collections.abc import Callable
from itertools import accumulate

from gemlet.tokenizer.tokenizer import Tokenizer, check_text

_HELD = 16  # tokens at the end, which later text could join in another way
_OVERLAP = 8  # tokens already given out that are tokenised again, so that a pre-tokenizer has its left context
_STEP = 32  # characters that are worth another look


class IncrementalPrompt:
    """`render(text)` gives the ids of the whole prompt for a text, raw or through a chat template.

    Only the opening goes through `render`. After it, the text is tokenised in a short window that starts at a token
    boundary: no merge crosses one, so BPE splits what follows as it does in the whole text.
    """

    def __init__(self, render: Callable[[str], list[int]], tokenizer: Tokenizer) -> None:
        self._render = render
        self._tokenizer = tokenizer
        self._pieces: list[str] = []
        self._overlap: str | None = None  # the end of the text whose ids were given out; None before the first
        self._pending: list[str] = []  # the text after it
        self._due = _STEP  # characters until the next look

    def feed(self, piece: str) -> list[int]:
        """Further ids that very probably begin the final prompt."""
        self._pieces.append(check_text(piece))
        self._pending.append(piece)
        self._due -= len(piece)
        if self._due > 0:
            return []
        pending = "".join(self._pending)
        # Templates trim a message, so blanks count only once something follows them.
        text = pending.rstrip()
        ids, spelled = self._opening(text) if self._overlap is None else self._continuation(self._overlap, text)
        given: list[int] = []
        if split := self._split(ids, spelled):
            count, self._overlap, held = split
            given, pending = ids[:count], pending[len(spelled) - len(held) :]
        self._pending = [pending]
        # Waiting in proportion keeps the time linear when nothing can be given out, as in a long run of blanks.
        self._due = max(_STEP, len(pending) // 8)
        return given

    def finish(self) -> list[int]:
        """The ids of the whole prompt, those already given out included."""
        return self._render("".join(self._pieces))

    def _opening(self, text: str) -> tuple[list[int], str]:
        """The prompt without the template's closing, and the text that those ids end with.

        Two prompts that differ only in a last digit part there, and no token joins a newline to a digit.
        """
        one, other = (self._render(f"{text}\n{digit}") for digit in "01")
        shared = next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        return one[:shared], text + "\n"

    def _continuation(self, overlap: str, text: str) -> tuple[list[int], str]:
        encode, piece = self._tokenizer.encode, self._tokenizer.piece
        # Measured through its tokens, since a vocabulary may add a space or drop characters that it cannot spell.
        size = sum(len(piece(token)) for token in encode(overlap))
        ids = encode(overlap + text)
        for index, end in enumerate(accumulate(len(piece(token)) for token in ids)):
            if end >= size:
                return ids[index + 1 :] if end == size else [], text
        return [], text

    def _split(self, ids: list[int], spelled: str) -> tuple[int, str, str] | None:
        """How many ids to give out, the text of the last few of them, and the end of `spelled` that is left."""
        count = self._character_start(ids, len(ids) - _HELD)
        if count <= 0:
            return None
        start = self._character_start(ids, count - _OVERLAP)
        pieces = [self._tokenizer.piece(token) for token in ids[start:]]
        overlap, held = (
            b"".join(part).decode(errors="replace") for part in (pieces[: count - start], pieces[count - start :])
        )
        # Either fails while the end of the ids still reaches back into the template.
        return (count, overlap, held) if all(pieces) and spelled.endswith(overlap + held) else None

    def _character_start(self, ids: list[int], index: int) -> int:
        """`index`, moved back past tokens that begin with a continuation byte of UTF-8."""
        while index > 0 and b"\x80" <= self._tokenizer.piece(ids[index]) < b"\xc0":
            index -= 1
        return max(index, 0)
