"""Which of a record's fields hold what."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from gemlet.datasets.rows import Columns
from gemlet.errors import GemletError

# In order of preference, and as `_plain` spells them.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input", "inputs", "问题")
_RESPONSES = (
    *("output", "response", "completion", "answer", "reply", "solution", "assistant"),
    *("target", "targets", "outputs", "回答", "答案"),
)
_INPUTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "system_message")
# Beside any other column, such as a label, `text` may as well be a prompt.
_ABOUT_TEXT = {"id", "url", "title", "source", "meta", "metadata", "date", "timestamp", "language", "lang"}
_MOST_LISTED = 12


class Layout(NamedTuple):
    """The names of fields: either `text`, or `messages`, or `prompt` and `response`."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    inputs: tuple[str, ...] = ()  # each follows the prompt, after a blank line
    response: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    images: str | None = None


def check_columns(columns: Columns) -> None:
    if columns.text and (columns.prompt or columns.response or columns.system):
        raise GemletError("--text-column is for plain text, so it cannot go with the other column flags.")
    named = [_plain(name) for name in asdict(columns).values() if name]
    if len(set(named)) < len(named):
        raise GemletError("--prompt-column, --response-column and --system-column must name different columns.")


def find_layout(names: Sequence[str], columns: Columns) -> Layout:
    given = {role: _named(names, name, role) for role, name in asdict(columns).items() if name}
    if "text" in given:
        return Layout(text=given["text"])
    free = {_plain(name): name for name in reversed(names) if name not in given.values()}

    def take(*choices: str) -> str | None:
        return next((free.pop(choice) for choice in choices if choice in free), None)

    if not given and free.keys() - _ABOUT_TEXT in ({"text"}, {"content"}):
        return Layout(text=take("text", "content"))
    layout = Layout(
        system=given.get("system") or take(*_SYSTEMS), tools=take("tools", "functions"), images=take("images", "image")
    )
    if not given.keys() & {"prompt", "response"} and (messages := take(*_MESSAGES)):
        return layout._replace(messages=messages)
    response = given.get("response") or take(*_RESPONSES)
    prompt = given.get("prompt") or take(*_PROMPTS) or (take("text") if "response" in given else None)
    if not prompt or not response:
        raise GemletError(
            f"The columns are {_listed(names)}; say which to use with --prompt-column and --response-column "
            "(and --system-column), or with --text-column for plain text."
        )
    inputs = () if "prompt" in given else tuple(filter(None, map(take, _INPUTS)))
    return layout._replace(prompt=prompt, inputs=inputs, response=response, history=take("history"))


def _named(names: Sequence[str], wanted: str, role: str) -> str:
    for name in sorted(names, key=lambda name: name != wanted):
        if _plain(name) == _plain(wanted):
            return name
    raise GemletError(f"--{role}-column names {wanted!r:.40}, but the columns are {_listed(names)}.")


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return (", ".join(repr(name[:40]) for name in names[:_MOST_LISTED]) or "none") + more
