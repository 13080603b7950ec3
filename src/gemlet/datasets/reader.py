"""A file to checked rows. This needs no model, so a mistake in the data shows before one is loaded."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.chat.messages import Message, read_turns
from gemlet.chat.tools import read_tools
from gemlet.datasets.conversations import as_list, as_text, openai_messages, openai_tools, reply_weights
from gemlet.datasets.records import read_records
from gemlet.datasets.rows import Columns, Row
from gemlet.errors import GemletError, join_some
from gemlet.tokenizer.tokenizer import check_text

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


class _Layout(NamedTuple):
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


def read_rows(path: Path, columns: Columns = Columns()) -> list[Row]:  # noqa: B008 (it is frozen)
    """Every row of the file. Each conversation has a reply that follows a prompt and has a weight."""
    _check_columns(columns)
    layout_for = cache(lambda names: _find_layout(names, columns))
    rows: list[Row] = []
    for place, fields in read_records(path):
        try:
            if not isinstance(fields, dict):
                raise GemletError(f"A row must be a JSON object, not {as_text(fields)!r:.40}.")
            rows.append(_row(place, fields, layout_for(tuple(fields)), path.parent))
        except GemletError as error:
            raise GemletError(f"{place}: {error}") from None
        except RecursionError:
            raise GemletError(f"{place}: The JSON is nested too deeply.") from None
    if not rows:
        raise GemletError(f"{path} has no rows.")
    return rows


def _row(place: str, fields: dict[str | None, Any], layout: _Layout, folder: Path) -> Row:
    if layout.text:
        if not isinstance(text := fields[layout.text], str) or not text.strip():
            raise GemletError(f"There is no text in {layout.text!r}.")
        return Row(place, text=check_text(text))
    listed = as_list(fields[layout.messages], "messages") if layout.messages else _pair(fields, layout)
    messages = openai_messages(listed)
    system = as_text(fields.get(layout.system))
    if system.strip() and messages[:1] != [opening := {"role": "system", "content": system}]:
        messages.insert(0, opening)
    place_images(messages, fields.get(layout.images), folder)
    tools = openai_tools(as_list(fields.get(layout.tools), "tools"))
    read_tools(tools or None)
    _check_replies(messages)
    return Row(place, messages, tools)


def _pair(fields: dict[str | None, Any], layout: _Layout) -> list[Any]:
    """Either side may be text or, as TRL has it, messages."""
    messages: list[Any] = []
    for pair in as_list(fields.get(layout.history), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise GemletError("The history must be a list of [prompt, response] pairs.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    prompt, response = fields[layout.prompt], fields[layout.response]
    if _is_messages(prompt):
        messages += [x | {"weight": 0} if x["role"] == "assistant" else x for x in prompt]
    elif texts := [text for name in (layout.prompt, *layout.inputs) if (text := as_text(fields[name])).strip()]:
        messages.append({"role": "user", "content": "\n\n".join(texts)})
    else:
        raise GemletError(f"There is no prompt in {layout.prompt!r}.")
    if _is_messages(response):
        return [*messages, *response]
    if not (text := as_text(response)).strip():
        raise GemletError(f"There is no response in {layout.response!r}.")
    return [*messages, {"role": "assistant", "content": text}]


def _is_messages(value: object) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)


def place_images(messages: list[dict[str, Any]], images: object, folder: Path) -> None:
    """A row's own images open the first user message. Paths count from the data's folder."""
    listed = images if isinstance(images, list) else [images]
    if images != [] and as_text(images).strip():
        first = next((x for x in messages if x["role"] == "user" and isinstance(x["content"], str)), None)
        if first is None or not all(isinstance(image, str) for image in listed):
            raise GemletError("The images must be paths, and need a user's message whose content is a string.")
        parts = [{"type": "image", "image": image} for image in listed]
        first["content"] = [*parts, {"type": "text", "text": first["content"]}]
    for part in (part for x in messages if isinstance(x["content"], list) for part in x["content"]):
        image = part.get("image") if isinstance(part, dict) else None
        if isinstance(image, str) and not image.startswith(("data:", "~/")) and "://" not in image:
            part["image"] = str(folder / image)


def _check_replies(messages: Sequence[Message]) -> None:
    replies = [(index, turn) for index, turn in enumerate(read_turns(messages)) if turn.role == "assistant"]
    weighed = [turn for (index, turn), weight in zip(replies, reply_weights(messages), strict=True) if index and weight]
    if not weighed:
        raise GemletError("The conversation has no reply from the assistant that follows a message and has a weight.")
    if any(not turn.calls and not any(str(part).strip() for part in turn.parts) for turn in weighed):
        raise GemletError("One of the assistant's replies is empty.")


def _check_columns(columns: Columns) -> None:
    if columns.text and (columns.prompt or columns.response or columns.system):
        raise GemletError("--text-column is for plain text, so it cannot go with the other column flags.")
    named = [_plain(name) for name in asdict(columns).values() if name]
    if len(set(named)) < len(named):
        raise GemletError("--prompt-column, --response-column and --system-column must name different columns.")


def _find_layout(names: Sequence[str], columns: Columns) -> _Layout:
    """Decides which of a record's fields hold what."""
    given = {role: _named(names, name, role) for role, name in asdict(columns).items() if name}
    if "text" in given:
        return _Layout(text=given["text"])
    free = {_plain(name): name for name in reversed(names) if name not in given.values()}

    def take(*choices: str) -> str | None:
        return next((free.pop(choice) for choice in choices if choice in free), None)

    if not given and free.keys() - _ABOUT_TEXT in ({"text"}, {"content"}):
        return _Layout(text=take("text", "content"))
    layout = _Layout(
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
    return join_some(repr(name[:40]) for name in names) or "none"
