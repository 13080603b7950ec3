"""Standard input: text from a pipe or a redirected file, and lines that are edited on a terminal."""

import codecs
import io
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from gemlet.cli.terminal import describe, notice
from gemlet.errors import GemletError

_BLOCK = 1 << 16
_PAUSE = 0.02  # seconds of silence, after which the writer counts as slow
_NOTICE_AFTER = 5.0  # seconds without a first byte, after which the user is told what is being waited for
_MOST_GATHERED = 1 << 22  # bytes; more than any context holds, and a bound for a writer that never ends

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

_QUOTES = '"""'
_OPENING = re.compile(rf"\s*(?:/[A-Za-z]+\s+)?{_QUOTES}")  # a command's argument can be a block too


class Piped:
    """Reads a descriptor in the background, so that its writer works on while the model loads."""

    def __init__(self, descriptor: int) -> None:
        self._blocks: queue.Queue[bytes | OSError] = queue.Queue(maxsize=64)
        self._decoder = Decoder()
        self._gathered: list[str] = []
        self._size = 0
        self._ended = False
        threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()

    def whole(self) -> str | None:
        """All of the text, or None if the writer is still at work."""
        try:
            while not self._ended and self._size < _MOST_GATHERED:
                self._gathered.append(self._next(_PAUSE))
        except queue.Empty:
            pass
        return "".join(self._gathered) if self._ended else None

    def __iter__(self) -> Iterator[str]:
        yield from self._gathered
        if not (self._size or self._ended):
            try:
                yield self._next(_NOTICE_AFTER)
            except queue.Empty:
                notice("Waiting for text on standard input. If none is coming, run with </dev/null.")
        while not self._ended:
            yield self._next(None)

    def _next(self, timeout: float | None) -> str:
        block = self._blocks.get(timeout=timeout)
        if isinstance(block, OSError):
            raise GemletError(f"Standard input cannot be read ({block.strerror}).")
        self._size += len(block)
        self._ended = not block
        return self._decoder.decode(block)

    def _read(self, descriptor: int) -> None:
        try:
            for block in blocks(descriptor):
                self._blocks.put(block)
        except OSError as error:
            self._blocks.put(error)


def blocks(descriptor: int) -> Iterator[bytes]:
    """Bytes as soon as they are there, and an empty block at the end."""
    while True:
        try:
            block = os.read(descriptor, _BLOCK)
        except BlockingIOError:  # The parent process left the pipe non-blocking.
            import select

            select.select([descriptor], [], [])
            continue
        yield block
        if not block:
            return


def lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each line, without its end, as soon as it is complete."""
    started: list[str] = []
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*started, end])
            started = []
        started.append(rest)
    if last := "".join(started):
        yield last


class Decoder:
    """UTF-8, or what a byte order mark says. Windows line ends become newlines."""

    def __init__(self) -> None:
        self._start = b""
        self._encoding = "utf-8"
        self._decoder: io.IncrementalNewlineDecoder | None = None

    def decode(self, block: bytes) -> str:
        """An empty block is the end."""
        final = not block
        if self._decoder is None:
            block = self._start = self._start + block
            if not final and len(block) < 4 and block[0] in b"\x00\xfe\xff":
                return ""
            self._encoding = next((name for name, marks in _MARKS.items() if block.startswith(marks)), "utf-8")
            characters = codecs.getincrementaldecoder(self._encoding.replace("utf-8", "utf-8-sig"))()
            self._decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        try:
            text = self._decoder.decode(block, final)
        except UnicodeDecodeError as error:
            if self._encoding == "utf-8" and (b"\0" in block or self._start.startswith(b"%PDF-")):
                raise _binary() from None
            if error.reason in ("unexpected end of data", "truncated data"):
                raise GemletError("Standard input ends in the middle of a character.") from None
            raise GemletError(
                f"Standard input is not valid {self._encoding.upper()}; "
                "convert it first, for Chinese GBK files with `iconv -f gb18030 -t utf-8`."
            ) from None
        if "\0" in text:
            raise _binary()
        return text


def _binary() -> GemletError:
    return GemletError(
        "Standard input is binary data (or UTF-16 without a byte order mark); `gemlet read FILE` reads documents."
    )


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def piped_lines() -> Iterator[str]:
    return lines(map(Decoder().decode, blocks(sys.stdin.fileno()))) if sys.stdin else iter(())


def joined_blocks(lines: Iterable[str]) -> Iterator[str]:
    """The lines, with those of each block in triple quotes joined. The end of the input closes a block too."""
    block: list[str] = []
    for line in lines:
        block.append(line)
        if not _is_open(block):
            yield "\n".join(block)
            block = []
    if block:
        yield "\n".join([*block, _QUOTES])


def _is_open(lines: Sequence[str]) -> bool:
    """An indented line does not close a block, since it is more likely the end of a docstring in pasted code."""
    if not _OPENING.match(lines[0]) or lines[0].count(_QUOTES) > 1:
        return False
    return len(lines) == 1 or lines[-1][:1].isspace() or not lines[-1].rstrip().endswith(_QUOTES)


def unquoted(text: str) -> str:
    """What is inside a block in triple quotes, or any other text as it is."""
    found = re.fullmatch(rf"\s*{_QUOTES}\n?(.*?)\n?{_QUOTES}\s*", text, re.DOTALL)
    return found[1] if found else text


def typed_lines(
    commands: Sequence[str],
    *,
    keep_history: bool,
    arguments: Callable[[str, str], Iterable[str]] = lambda command, typed: (),
) -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears the line. A paste of several lines is one, and so is a block in triple quotes.

    Tab completes the `commands`, and after one of them offers its `arguments`, given what is typed of one.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import CompleteEvent, Completer, Completion
    from prompt_toolkit.document import Document
    from prompt_toolkit.filters import Condition
    from prompt_toolkit.history import FileHistory, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    class History(FileHistory):
        def store_string(self, string: str) -> None:
            try:
                _create_private(Path(os.fsdecode(self.filename)))
                super().store_string(string)
            except (OSError, UnicodeError) as error:
                failures.append(error)

    class Commands(Completer):
        def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
            command, space, rest = document.text_before_cursor.partition(" ")
            typed, words = (rest, arguments(command, rest)) if space else (command, commands)
            return (Completion(word, -len(typed)) for word in words if word.startswith(typed) and word.isprintable())

    failures: list[Exception] = []
    path = _history_file() if keep_history else None
    keys = KeyBindings()
    in_block = Condition(lambda: _is_open(session.app.current_buffer.document.lines))
    keys.add("enter", filter=in_block)(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ",
        prompt_continuation=lambda width, line, wraps: "" if wraps else "... ",
        history=History(path) if path else InMemoryHistory(),
        completer=Commands(),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            line = session.prompt()
        except KeyboardInterrupt:
            notice("Ctrl-D or /exit leaves the chat.")
            continue
        except EOFError:
            return
        if failures:
            notice(f"This line is not in the history. {describe(failures.pop())}")
        yield line


def _history_file() -> Path | None:
    from gemlet.storage import home

    path = home() / "chat-history"
    try:
        _create_private(path)
    except OSError as error:
        notice(f"The history will not be kept. {describe(error)}")
        return None
    return path


def _create_private(path: Path) -> None:
    """prompt_toolkit would create it readable by everyone."""
    from gemlet.storage import private_folder

    private_folder(path.parent)
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
