"""The grammar of tool calls, in a model's own syntax or in the prompted one."""

from collections.abc import Sequence
from typing import Any

from gemlet.chat.tools import CLOSING, TRIGGER, Markers, Tool
from gemlet.grammar.schemas import lenient_schema, literal
from gemlet.grammar.values import GemmaNotation, Rules, json_value, only_lists_members


def call_grammar(
    tools: Sequence[Tool], markers: Markers | None, *, parallel: bool, triggered: bool, otherwise: str | None = None
) -> str:
    """If `triggered`, it begins after the first call's opening. `otherwise` is a rule for a reply without calls."""
    rules = Rules("r")
    if markers:
        opening, closing, head = f"<[{markers.opening}]>", f"<[{markers.closing}]>", "\n"
    else:
        opening, closing, head = literal(TRIGGER), literal(CLOSING), ">\n"
    if markers and markers.quote is not None:
        between, calls = "", []
        for tool in tools:
            arguments = GemmaNotation(rules, _object(tool), tool.strict, markers.quote).root()
            calls.append(f"{literal('call:' + tool.name)} {arguments}")
    else:
        between, calls = literal("\n"), []
        closing = literal("}\n") + " " + closing
        for tool in tools:
            arguments = json_value(rules, _object(tool), strict=tool.strict)
            calls.append(literal(f'{head}{{"name": "{tool.name}", "arguments": ') + " " + arguments)
    call = rules.add(f"({' | '.join(calls)}) {closing}")
    start = call if triggered else f"{opening} {call}"
    if parallel:
        start += f" ({between} {opening} {call})*"
    if otherwise:
        start += f" | {rules.add(otherwise)}"
    return f"start: {start}\n{rules}"


def _object(tool: Tool) -> dict[str, Any]:
    """The schema of the arguments. A tool gets only those that it lists, unless it says that it takes others."""
    schema = {"type": "object"} | (tool.parameters if tool.strict else lenient_schema(tool.parameters))
    if only_lists_members(schema):
        schema["additionalProperties"] = False
    return schema
