"""OpenAI-shaped messages, checked and put in the order that chat templates expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from gemlet.errors import GemletError
from gemlet.text.tokenizer import check_text

Message = Mapping[str, Any]
Part = str | Mapping[str, Any]  # text, or an image part as the caller gave it

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Turn:
    role: str  # system, user or assistant
    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    as_string: bool = True  # the content was not a list of parts; some templates space the two forms differently


def image_parts(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    """Every image part, in the order in which the prompt holds them."""
    return [part for turn in read_turns(messages) for part in turn.parts if not isinstance(part, str)]


def read_turns(messages: Sequence[Message]) -> list[Turn]:
    """At most one system turn, first, and then at least one turn of user and assistant, alternating."""
    if not _is_list(messages) or not messages:
        raise GemletError("Messages must be a list of at least one message, each with a role and a content.")
    turns = [_read_turn(message, f"Message {number}") for number, message in enumerate(messages, 1)]
    # Gemma knows a system turn only at the start, ahead of a conversation. Any other is something the user says.
    opening = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
    roles = ["user" if turn.role == "system" and index >= opening else turn.role for index, turn in enumerate(turns)]
    runs = groupby(zip(roles, turns, strict=True), key=lambda pair: pair[0])
    return [join_turns(role, [turn for _, turn in run]) for role, run in runs]


def join_turns(role: str, turns: Sequence[Turn]) -> Turn:
    """One turn, with a blank line between the texts. It goes inside a part, since templates trim each part."""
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
    return Turn(role, parts, reasoning, all(turn.as_string for turn in turns))


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _read_turn(message: object, where: str) -> Turn:
    if not isinstance(message, Mapping):
        raise GemletError(f"{where} must be a mapping with a role and a content, not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function") or any(map(message.get, ("tool_calls", "function_call", "tool_responses"))):
        raise GemletError(f"{where} is a tool call or a tool's result, and gemlet does not support tools yet.")
    if not isinstance(role, str) or role not in _ROLES:
        raise GemletError(f"{where} has the role {role!r:.40}; the roles are system, developer, user and assistant.")
    role, reasoning = _ROLES[role], ""
    if role == "assistant":
        content = "" if content is None else content
        reasoning = _text(message.get("reasoning") or message.get("reasoning_content") or "", where, "reasoning")
    if isinstance(content, str):
        return Turn(role, (check_text(content),), reasoning)
    if content is None or not _is_list(content):
        raise GemletError(f"{where} needs a content that is a string or a list of parts.")
    return Turn(role, tuple(_read_part(part, role, where) for part in content), reasoning, as_string=False)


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
