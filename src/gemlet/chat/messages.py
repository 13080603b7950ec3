"""OpenAI-shaped messages, checked and put in the order that chat templates expect."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from gemlet.chat.json_values import plain_json, salvaged
from gemlet.chat.tools import check_name
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text

Message = Mapping[str, Any]
Part = str | Mapping[str, Any]  # text, or an image part as the caller gave it

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant or tool
    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    as_string: bool = True  # the content was not a list of parts; some templates space the two forms differently
    calls: tuple[Call, ...] = ()  # those that an assistant makes, or the one that a tool answers


def image_parts(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    """Every image part, in the order in which the prompt holds them."""
    return [part for turn in read_turns(messages, history=True) for part in turn.parts if not isinstance(part, str)]


def read_turns(messages: Sequence[Message], *, history: bool = False) -> list[Turn]:
    """At most one system turn, first, and then at least one turn of user and assistant, alternating.

    Tools' results may follow an assistant's turn, each as a turn that holds one text. In a `history`, unlike in an
    example to learn from, a call may have been cut off, since a client sends back whatever the model wrote.
    """
    if not _is_list(messages) or not messages:
        raise GemletError("Messages must be a list of at least one message, each with a role and a content.")
    turns = [_read_turn(message, f"Message {number}", history) for number, message in enumerate(messages, 1)]
    turns = list(_place_results(turns))
    # Gemma knows a system turn only at the start, ahead of a conversation. Any other is something the user says.
    opening = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
    roles = ["user" if turn.role == "system" and index >= opening else turn.role for index, turn in enumerate(turns)]
    return join_runs([replace(turn, role=role) for role, turn in zip(roles, turns, strict=True)])


def join_runs(turns: Sequence[Turn]) -> list[Turn]:
    """Neighbours of one role become one turn, except for tools' results."""
    runs = ((role, list(run)) for role, run in groupby(turns, key=lambda turn: turn.role))
    return [turn for role, run in runs for turn in (run if role == "tool" else [join_turns(role, run)])]


def _place_results(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each result goes straight after its call's turn, since templates drop any other. Its images become the user's."""
    calls: dict[str, Call] = {}
    waiting: list[Turn] = []
    previous = ""
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant":
            yield from waiting
            calls = (calls if previous == "assistant" else {}) | {call.id: call for call in turn.calls}
            waiting = []
            yield turn
        elif turn.role != "tool":
            waiting.append(turn)
        elif call := calls.get(turn.calls[0].id):
            yield Turn("tool", ("".join(part for part in turn.parts if isinstance(part, str)),), calls=(call,))
            if images := tuple(part for part in turn.parts if not isinstance(part, str)):
                waiting.append(Turn("user", images, as_string=False))
        else:
            raise GemletError(f"Message {number} has a tool_call_id that no call in the assistant's last turn has.")
        previous = turn.role
    yield from waiting


def join_turns(role: str, turns: Sequence[Turn]) -> Turn:
    """One turn, with a blank line between the texts. It goes inside a part, since templates trim each part."""
    if len(turns) == 1 and turns[0].role == role and "" not in turns[0].parts:
        return turns[0]
    runs: list[list[str] | Mapping[str, Any]] = []
    for turn in turns:
        for index, part in enumerate(part for part in turn.parts if part != ""):
            if not isinstance(part, str):
                runs.append(part)
            elif index == 0 and runs and isinstance(runs[-1], list):
                runs[-1].append(part)
            else:
                runs.append([part])
    parts = tuple("\n\n".join(run) if isinstance(run, list) else run for run in runs)
    reasoning = "\n\n".join(turn.reasoning for turn in turns if turn.reasoning)
    calls = tuple(call for turn in turns for call in turn.calls)
    return Turn(role, parts, reasoning, all(turn.as_string for turn in turns), calls)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _read_turn(message: object, where: str, history: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise GemletError(f"{where} must be a mapping with a role and a content, not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if role == "function" or any(map(message.get, ("function_call", "tool_responses"))):
        raise GemletError(f"{where} has an old form for tools; use tool_calls and messages with the role tool.")
    if not isinstance(role, str) or role not in _ROLES:
        raise GemletError(
            f"{where} has the role {role!r:.40}; the roles are system, developer, user, assistant and tool."
        )
    role, reasoning = _ROLES[role], ""
    calls: tuple[Call, ...] = ()
    if role == "tool":
        content = "" if content is None else content
        calls = (Call(_text(message.get("tool_call_id"), where, "tool_call_id"), "", {}),)
    if listed := message.get("tool_calls"):
        if role != "assistant" or not _is_list(listed):
            raise GemletError(f"{where} has tool_calls, which must be a list in an assistant's message.")
        calls = tuple(_read_call(call, where, history) for call in listed)
    if role == "assistant":
        content = "" if content is None else content
        reasoning = _text(message.get("reasoning") or message.get("reasoning_content") or "", where, "reasoning")
    if isinstance(content, str):
        return Turn(role, (check_text(content),), reasoning, calls=calls)
    if content is None or not _is_list(content):
        raise GemletError(f"{where} needs a content that is a string or a list of parts.")
    return Turn(role, tuple(_read_part(part, role, where) for part in content), reasoning, False, calls)


def _read_call(call: object, where: str, history: bool) -> Call:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise GemletError(f"{where} has a tool call without a function.")
    arguments = function.get("arguments") or {}
    if history and isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        arguments = salvaged(check_text(arguments))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise GemletError(f"{where} has a tool call whose arguments are not a JSON object.")
    name = check_name(function.get("name"), where)
    return Call(_text(call.get("id"), where, "tool call's id"), name, plain_json(arguments, f"{where}'s tool call"))


def _read_part(part: object, role: str, where: str) -> Part:
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise GemletError(f"{where} has a part that is not a mapping with a type.")
    if kind == "text":
        return _text(part.get("text"), where, "text part")
    if kind in ("image", "image_url"):
        if role == "system":
            raise GemletError(f"{where} is a system message with an image; put the image in a user message.")
        return part
    for medium in ("audio", "video"):
        if medium in kind:
            raise GemletError(f"{where} holds {medium}, and gemlet takes only text and images.")
    raise GemletError(f"{where} has a part of the unknown type {kind!r:.40}; the types are text, image_url and image.")


def _text(value: object, where: str, what: str) -> str:
    if not isinstance(value, str):
        raise GemletError(f"{where} needs a string in its {what}.")
    return check_text(value)
