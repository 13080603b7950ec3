"""A file to checked rows. This needs no model, so a mistake in the data shows before one is loaded."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from gemlet.chat.messages import Message, read_turns
from gemlet.chat.tools import read_tools
from gemlet.datasets.conversations import as_list, as_text, openai_messages, openai_tools, reply_weights
from gemlet.datasets.layouts import Layout, check_columns, find_layout
from gemlet.datasets.records import read_records
from gemlet.datasets.rows import Columns, Row
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text


def read_rows(path: Path, columns: Columns = Columns()) -> list[Row]:  # noqa: B008 (it is frozen)
    """Every row of the file. Each conversation has a reply that follows a prompt and has a weight."""
    check_columns(columns)
    layout_for = cache(lambda names: find_layout(names, columns))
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


def _row(place: str, fields: dict[str | None, Any], layout: Layout, folder: Path) -> Row:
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


def _pair(fields: dict[str | None, Any], layout: Layout) -> list[Any]:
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
    listed = images if isinstance(images, list) else [images] * bool(as_text(images).strip())
    if listed:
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
