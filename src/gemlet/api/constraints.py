"""From the options that shape a reply (a schema, a pattern, choices, tools) to what enforces and reads it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gemlet.chat.json_values import plain_json
from gemlet.chat.reply_parser import opens_with_space
from gemlet.chat.thoughts import in_thought, may_think
from gemlet.chat.tools import TRIGGER, Markers, find_markers, read_choice, read_tools, unprompted_opening
from gemlet.errors import GemletError
from gemlet.grammar.gbnf import gbnf_rule
from gemlet.grammar.matcher import Grammars, Matcher, Trigger
from gemlet.grammar.schemas import after_space, choices_rule, regex_rule
from gemlet.grammar.tool_calls import call_grammar
from gemlet.grammar.values import schema_rule

FORMS = ("schema", "regex", "choices", "grammar", "_grammar")


class OutputFormat(NamedTuple):
    matcher: Matcher | None = None
    parse: Callable[[str], Any] | None = None  # gives `Reply.parsed`
    calls: Markers | Literal["prompted"] | None = None  # the syntax of the tool calls that may come
    banned: int | None = None  # a token


def output_format(
    options: Mapping[str, Any], grammars: Grammars, prompt_ids: Sequence[int], chat: bool
) -> OutputFormat:
    tokenizer = grammars.tokenizer
    declared = read_tools(options.get("tools"))
    tools, required = read_choice(options.get("tool_choice"), declared)
    markers = find_markers(tokenizer)
    given = [name for name in FORMS if options.get(name) is not None]
    if len(given) > 1:
        raise GemletError(f"Give either {given[0]} or {given[1]}, not both.")
    if options.get("continue_last") and (given or required):
        raise GemletError(f"continue_last cannot go with {given[0] if given else 'a required tool call'}.")
    if tools and given not in ([], ["schema"]):
        raise GemletError(f"tools can go with a schema, but not with {given[0]}.")
    if not given and not tools:
        return OutputFormat(banned=markers.opening if markers and declared else None)

    rule, parse = _form(given[0], options[given[0]]) if given else (None, None)
    trigger: Trigger | None = None
    if tools:
        if not required and not rule:
            trigger = markers.opening if markers else TRIGGER.encode()
        # A choice that names a function asks for one call of it.
        parallel = options.get("parallel_tool_calls") in (None, True) and not isinstance(
            options.get("tool_choice"), Mapping
        )
        lark = call_grammar(
            tools, markers, parallel=parallel, triggered=trigger is not None, otherwise=None if required else rule
        )
        subject = "A tool's schema or the reply's" if rule else "A tool's schema"
    else:
        lark = options["_grammar"] if rule is None else f"start: {rule}"
        subject = f"The {given[0].lstrip('_')}"

    thought: Literal["open", "possible"] | None = None
    if in_thought(tokenizer, prompt_ids):
        thought = "open"
    elif chat and may_think(tokenizer, prompt_ids):
        thought = "possible"
    if trigger is None and opens_with_space(tokenizer, prompt_ids):
        lark = after_space(lark)
    matcher = Matcher(grammars, grammars.compile(lark, subject), trigger, thought)
    if tools and not markers:
        return OutputFormat(matcher, parse, "prompted", unprompted_opening(tokenizer))
    return OutputFormat(matcher, parse, markers if tools else None)


def _form(name: str, value: Any) -> tuple[str | None, Callable[[str], Any]]:
    if name == "_grammar":
        return None, str
    if name != "schema":
        return {"regex": regex_rule, "choices": choices_rule, "grammar": gbnf_rule}[name](value), str
    parse: Callable[[str], Any] = json.loads
    if isinstance(value, type) and hasattr(value, "model_json_schema") and hasattr(value, "model_validate_json"):
        value, parse = value.model_json_schema(), value.model_validate_json
    if not isinstance(value, Mapping):
        raise GemletError(f"schema must be a JSON Schema as a dict, or a Pydantic class, not {value!r:.40}.")
    return schema_rule(plain_json(value, "The schema")), parse
