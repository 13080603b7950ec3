"""The user's lines in a chat: edited on a terminal, or read from a pipe."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gemlet.cli.piped import Decoder, blocks, lines
from gemlet.cli.terminal import describe, notice
from gemlet.storage import home, private_folder


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def piped_lines() -> Iterator[str]:
    return lines(map(Decoder().decode, blocks(sys.stdin.fileno()))) if sys.stdin else iter(())


def typed_lines(commands: Sequence[str], *, keep_history: bool) -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears the line, and a paste of several lines is one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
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

    failures: list[Exception] = []
    path = _history_file() if keep_history else None
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ",
        history=History(path) if path else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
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
    path = home() / "chat-history"
    try:
        _create_private(path)
    except OSError as error:
        notice(f"The history will not be kept. {describe(error)}")
        return None
    return path


def _create_private(path: Path) -> None:
    """prompt_toolkit would create it readable by everyone."""
    private_folder(path.parent)
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
