"""--help in groups: the commands by what they are for, and a command's options by what they change."""

import re
from typing import TYPE_CHECKING

from typer.core import TyperCommand, TyperGroup

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

# Each is the function `command` of the module of that name. The summaries are here so that --help imports none.
COMMAND_GROUPS = {
    "Talk to a model": {
        "chat": "Hold a conversation.",
        "run": "Answer one prompt.",
    },
    "Work with your documents": {
        "ask": "Answer from documents, with quotes.",
        "search": "Find passages in documents.",
        "read": "Print the text of documents.",
        "extract": "Fill in the same fields from each document.",
        "scan": "Find every clause of a kind, or go through a checklist.",
        "verify": "Check the articles that a text cites.",
    },
    "Connect other programs": {
        "serve": "Serve a chat page and the OpenAI, Anthropic and Ollama APIs.",
        "ps": "Show the models that a server has loaded.",
        "mcp": "Let a coding agent search, read and ask your documents.",
        "embed": "Turn texts into vectors, for your own search.",
    },
    "Manage models": {
        "models": "List the models that can be downloaded by a short name.",
        "pull": "Download a model.",
        "list": "List the models on disk.",
        "rm": "Delete a downloaded model.",
        "default": "Show or set the default model.",
        "plan": "Work out whether a model fits in memory.",
    },
    "Tune and measure": {
        "train": "Teach a model from your own examples.",
        "convert": "Write a model, tuned or not, as GGUF or safetensors.",
        "eval": "Score models on a text, questions or a task.",
        "bench": "Measure a model's speed.",
    },
    "Set up": {
        "cache": "List or clear what is stored of prompts and documents.",
        "completion": "Let the Tab key complete gemlet's commands in your shell.",
    },
}

# An option that is not named here comes first, under "Options". So does one that would be alone in its group.
_OPTION_GROUPS = {
    "Images": "image image-tokens no-pan-and-scan",
    "Thinking before the answer": "think think-budget",
    "Reading the documents": "budget whole embedder password encoding",
    "Completing text and code": "raw suffix control-tokens",
    "How words are chosen": "temperature top-k top-p min-p repetition-penalty presence-penalty frequency-penalty seed",
    "Where a reply ends": "max-tokens stop ignore-eos",
    "Who may connect, and what they may do": "host port api-key no-key allow-host allow-origin allow-pull allow-delete",
    "Limits on requests": "max-requests max-body max-images",
    "Several copies of the model": "replicas ray-address no-prefix-routing",
    "The examples": "prompt-column response-column system-column text-column validation holdout max-length long-rows",
    "What is trained": "full rank alpha terms teacher",
    "How it learns": "learning-rate schedule warmup clip weight-decay epochs batch-size pack accumulate digit-weight",
    "Checking and saving on the way": "validate-every save-every resume overwrite",
    "Speed and memory": (
        "threads device dtype context kv-type no-cache exact-head draft no-draft base-weights checkpointing stages"
    ),
}
_GROUP_OF = {f"--{name}": title for title, names in _OPTION_GROUPS.items() for name in names.split()}
_FEW_OPTIONS = 9  # are easier to read in one list
_FIRST_STEPS = """\
To begin:
  gemlet chat
  gemlet ask "Who pays for repairs?" lease.pdf
  gemlet COMMAND --help
"""

Rows = list[tuple[str, str]]


class Commands(TyperGroup):
    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        longest = max(map(len, self.commands))
        for title, summaries in COMMAND_GROUPS.items():
            _write(formatter, title, [(name.ljust(longest), summary) for name, summary in summaries.items()])
        _write(formatter, "Options", [row for one in self.get_params(ctx) if (row := one.get_help_record(ctx))])
        formatter.write(f"\n{_FIRST_STEPS}")


class Command(TyperCommand):
    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        shown = [(one, row) for one in self.get_params(ctx) if (row := one.get_help_record(ctx))]
        titles = [_GROUP_OF.get(one.opts[0], "Options") for one, _ in shown]
        groups: dict[str, Rows] = {title: [] for title in ("Arguments", "Options", *_OPTION_GROUPS)}
        for (one, (name, text)), title in zip(shown, titles, strict=True):
            if one.param_type_name == "argument":
                title = "Arguments"
            elif len(shown) <= _FEW_OPTIONS or titles.count(title) == 1:
                title = "Options"
            groups[title].append((name, _plain_bounds(text)))
        for title, rows in groups.items():
            _write(formatter, title, rows)


def _write(formatter: "HelpFormatter", title: str, rows: Rows) -> None:
    if rows:
        with formatter.section(title):
            formatter.write_dl(rows, col_max=24)


def _plain_bounds(text: str) -> str:
    """The parser writes `[x>=1]`, which goes without saying, and `[0<=x<=1]`."""
    text = re.sub(r"  \[x>=[01](?:\.0)?\]|; x>=[01](?:\.0)?(?=\])", "", text)
    text = re.sub(r"([\d.]+)<=x<=([\d.]+)(?=\])", r"from \1 to \2", text)
    return re.sub(r"x>=([\d.]+)(?=\])", r"at least \1", text)
