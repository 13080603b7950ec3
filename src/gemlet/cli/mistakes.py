"""What to say about a malformed command line, where the parser's own words would leave a new user guessing."""

import os
import re
from collections.abc import Collection, Sequence

from gemlet.errors import GemletError

_WORDS = {"int": "a whole number", "float": "a number"}
_EXTRA_ARGUMENT = {
    "run": "Put the prompt in quotes, and name a model with -m.",
    "chat": "Name a model with -m.",
    "serve": "Name a model with -m.",
}


def explain(message: str, arguments: Sequence[str], commands: Collection[str]) -> str:
    """The parser's `message` about `arguments`, on one line."""
    message = " ".join(message.split())
    if arguments[0].startswith("-") and (command := next((word for word in arguments if word in commands), None)):
        return f"The command must come first, as in `gemlet {command} ...`."
    if message.startswith("Got unexpected extra argument"):
        return f"{message}. {_EXTRA_ARGUMENT.get(arguments[0], f'See `gemlet {arguments[0]} --help`.')}"
    return re.sub(r"a valid (int|float)(?: range)?\.$", lambda found: f"{_WORDS[found[1]]}.", message)


def check_order(arguments: Sequence[str], words: str) -> None:
    """For commands that take some `words` and then paths: a path first and none last is the wrong way round."""
    if os.path.lexists(arguments[0]) and not os.path.lexists(arguments[-1]):
        raise GemletError(f"There is no file or folder at {arguments[-1]!r:.200}; {words} goes before the files.")
