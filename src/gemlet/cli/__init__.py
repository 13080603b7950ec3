"""The `gemlet` command: finds the module of a subcommand and turns failures into one sentence and an exit status."""

import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from gemlet.cli.help import COMMAND_GROUPS, Command, Commands
from gemlet.cli.terminal import describe, notice, prepare_streams
from gemlet.errors import GemletError

COMMANDS = {name: summary for group in COMMAND_GROUPS.values() for name, summary in group.items()}

# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141

_TYPE_NAMES = {"int": "a whole number", "float": "a number"}
_EXTRA_ARGUMENT = {
    "run": "Put the prompt in quotes, and name a model with -m.",
    "chat": "Name a model with -m.",
    "serve": "Name a model with -m.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    prepare_streams()
    # `list` cannot be called in this module: importing the command of that name rebinds it.
    words = [*(sys.argv[1:] if arguments is None else arguments)] or ["help"]
    if words[0] == "help":
        words = [*words[1:], "--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: notice(f"Warning: {message}")
            status = _dispatch(words.copy())  # a copy, since the parser consumes its list
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except typer.TyperException as error:
        notice(f"Error: {_explain(error.format_message(), words)}")
        return error.exit_code
    except (GemletError, OSError, MemoryError) as error:
        notice(f"Error: {describe(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    return status


def command_group(chosen: str) -> typer.core.TyperGroup:
    """The parser of the command line. Only the command that is `chosen` is imported and has its options."""
    app = typer.Typer(cls=Commands, add_completion=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    for name, summary in COMMANDS.items():
        function = importlib.import_module(f"{__name__}.{name}").command if name == chosen else _not_chosen
        if isinstance(function, typer.Typer):  # it has commands of its own
            for inner in function.registered_commands:
                inner.cls = Command
            app.add_typer(function, name=name, short_help=summary)
        else:
            app.command(name, cls=Command, short_help=summary)(function)
    return typer.main.get_group(app)


def _dispatch(arguments: list[str]) -> int:
    group = command_group(arguments[0])
    try:
        with group.make_context("gemlet", arguments) as context:
            group.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    return 0


def _not_chosen() -> None:
    raise GemletError("The command must come first, as in `gemlet run PROMPT`.")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"gemlet {version('gemlet')}")
        except PackageNotFoundError:
            print("gemlet (a source tree that is not installed)")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run Google's Gemma models on your own computer, and ask them about your documents."""


def _discard_output() -> None:
    """Keeps Python from failing again when it flushes stdout on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(message: str, arguments: Sequence[str]) -> str:
    """The parser's `message` on one line, with advice where its own words would leave a new user guessing."""
    message = " ".join(message.split())
    if arguments[0].startswith("-") and (command := next((word for word in arguments if word in COMMANDS), None)):
        return f"The command must come first, as in `gemlet {command} ...`."
    if message.startswith("Got unexpected extra argument"):
        return f"{message}. {_EXTRA_ARGUMENT.get(arguments[0], f'See `gemlet {arguments[0]} --help`.')}"
    return re.sub(r"a valid (int|float)(?: range)?\.$", lambda found: f"{_TYPE_NAMES[found[1]]}.", message)
