"""Messages and tools as data sets spell them, to the OpenAI shapes that the rest of gemlet takes."""

import json
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gemlet.chat.messages import Message
from gemlet.errors import GemletError

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_MOST_WEIGHT = 1000


def is_missing(value: object) -> bool:
    """NaN is how pandas writes an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    """A number, an object or a list stands for its JSON."""
    if isinstance(value, str):
        return value
    return "" if is_missing(value) else json.dumps(value, ensure_ascii=False)


def as_list(value: object, what: str) -> list[Any]:
    """Tables, and some JSON files, hold a list as its JSON."""
    value = _parsed(value) if isinstance(value, str) else value
    if not isinstance(value, list) and not is_missing(value):
        raise GemletError(f"The {what} must be a JSON list.")
    return value if isinstance(value, list) else []


def openai_tools(listed: Sequence[Any]) -> list[Any]:
    """ShareGPT and OpenAI's older form list bare functions."""
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
        for tool in listed
    ]


def openai_messages(listed: Sequence[Any]) -> list[dict[str, Any]]:
    """Only changes spellings, and gives ids to calls and results that have none. `read_turns` does the checking."""
    messages: list[dict[str, Any]] = []
    unanswered: list[Any] = []  # ids
    for number, given in enumerate(listed, 1):
        if not isinstance(given, dict):
            raise GemletError(f"Message {number} must be an object with a role and a content.")
        message = _normalized(given, number)
        if message["role"] == "assistant":
            if not messages or messages[-1]["role"] != "assistant":
                unanswered = []
            unanswered += [call["id"] for call in message.get("tool_calls", ())]
        messages += _results(message, unanswered, number) if message["role"] == "tool" else [message]
    return messages


def reply_weights(messages: Sequence[Message]) -> list[float]:
    """One for each of the assistant's turns, which is a run of its messages."""
    weights = []
    for is_reply, run in groupby(enumerate(messages, 1), key=lambda item: item[1]["role"] == "assistant"):
        if is_reply:
            found = {_weight(message, number) for number, message in run}
            if len(found) > 1:
                raise GemletError("Neighbouring messages from the assistant form one reply, so they need one weight.")
            weights.append(found.pop())
    return weights


def _weight(message: Message, number: int) -> float:
    weight = message.get("weight", 1)
    if not isinstance(weight, int | float) or not 0 <= weight <= _MOST_WEIGHT:
        raise GemletError(f"Message {number} needs a weight from 0 to {_MOST_WEIGHT}, not {weight!r:.40}.")
    return float(weight)


def _normalized(given: dict[str, Any], number: int) -> dict[str, Any]:
    # Tools that go through Arrow give every message every key, with null where it had none.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    role = role.strip().lower() if isinstance(role, str) else repr(role)
    content = next((message.pop(key) for key in ("content", "value", "text") if key in message), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call"):
        calls, content = content or [None], None
    if thinking := message.pop("thinking", None):
        message.setdefault("reasoning", thinking)
    if calls:
        calls = _parsed(calls) if isinstance(calls, str) else calls
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, number, index) for index, call in enumerate(listed)]
    if isinstance(content, dict | int | float):
        content = as_text(content)
    return {"role": _ROLES.get(role, role), "content": content, **message}


def _call(call: object, number: int, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict):
        raise GemletError(f"Message {number} has a tool call that is not a JSON object with a name and arguments.")
    arguments = function.get("arguments", function.get("parameters"))
    return {
        "id": call.get("id") or f"call_{number}_{index}",
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def _results(message: dict[str, Any], unanswered: list[Any], number: int) -> list[dict[str, Any]]:
    """A result without an id answers the oldest open call, or all of them if it is a list with an item for each."""
    content = message["content"]
    if isinstance(content, list) and not all(map(_is_part, content)):
        content = as_text(content)
    if "tool_call_id" in message:
        unanswered[:] = [call for call in unanswered if call != message["tool_call_id"]]
        return [message | {"content": content}]
    if not unanswered:
        raise GemletError(f"Message {number} is a tool's result, but no call is waiting for one.")
    items = _parsed(content) if len(unanswered) > 1 and isinstance(content, str) else None
    contents = list(map(as_text, items)) if isinstance(items, list) and len(items) == len(unanswered) else [content]
    return [message | {"content": content, "tool_call_id": unanswered.pop(0)} for content in contents]


def _is_part(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image", "image_url")


def _parsed(text: str) -> Any:
    """None for blank text, and the text itself if it is not JSON."""
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError):
        return text
