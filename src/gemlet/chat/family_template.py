"""The chat template for checkpoints without one. Tuning stores it with the model, for any engine to render."""

from string import Template

from gemlet.chat.tools import instructions
from gemlet.errors import GemletError
from gemlet.model.family import Family
from gemlet.tokenizer.tokenizer import Tokenizer

# Stored models are recognised by this comment, so it can never change.
_SIGNATURE = "{#- gemlet: the template of a base model, whose replies end with its end-of-text token. -#}"

# What `read_turns` and `ChatFormat` do to messages is done again here, for the engines that pass them as they come:
# neighbours of one role are joined, and tools are put into words. Only plain Jinja, since llama.cpp has its own.
_BODY = Template(r"""
{%- macro text(content, separator) -%}
    {%- for part in content or [] -%}
        {{- (separator if not loop.first else '') + part['text'] -}}
    {%- endfor -%}
{%- endmacro -%}
{%- set ns = namespace(role='', text='', first=0, calls=[], name='', mode='') -%}
{%- for message in messages -%}
    {%- if message['role'] not in ['system', 'developer'] -%}
        {%- set ns.first = loop.index0 -%}
        {%- break -%}
    {%- endif -%}
{%- endfor -%}
{%- for message in messages[:ns.first] -%}
    {%- set said = message['content'] if message['content'] is string else text(message['content'], '\n\n') -%}
    {%- set ns.role = '$system' -%}
    {%- set ns.text = ns.text + ('\n\n' if ns.text and said else '') + said -%}
{%- endfor -%}
{%- if tools -%}
    {%- set ns.role = '$system' -%}
    {%- set ns.text = ns.text + ('\n\n' if ns.text else '') + $before_tools -%}
    {%- for tool in tools -%}
        {%- set ns.text = ns.text + '{"name": ' + (tool['function']['name'] | tojson)
            + ', "description": ' + ((tool['function']['description'] or '') | tojson)
            + ', "parameters": ' + ((tool['function']['parameters'] or {}) | tojson) + '}\n' -%}
    {%- endfor -%}
    {%- set ns.text = ns.text + $after_tools -%}
{%- endif -%}
$start
{%- for message in messages[ns.first:] -%}
    {%- set role = '$assistant' if message['role'] == 'assistant' else 'user' -%}
    {%- set said = message['content'] if message['content'] is string else text(message['content'], '') -%}
    {%- if ns.role and ns.role != role -%}
        {{- '$opening' + ns.role + '\n' + ns.mode + (ns.text | trim) + '$closing\n' -}}
        {%- set ns.text = '' -%}
        {%- set ns.mode = '' -%}
    {%- endif -%}
    {%- set ns.role = role -%}
    {%- if message['role'] == 'tool' -%}
        {%- set ns.name = message['name'] or '' -%}
        {%- for call in ns.calls -%}
            {%- if call['id'] == message['tool_call_id'] -%}
                {%- set ns.name = call['function']['name'] -%}
            {%- endif -%}
        {%- endfor -%}
        {%- set ns.text = ns.text + ('\n\n' if ns.text else '') + '<tool_response>\n{"name": ' + (ns.name | tojson)
            + ', "content": ' + (said | tojson | replace('</tool_', '<\\/tool_')) + '}\n</tool_response>' -%}
    {%- else -%}
        {%- set ns.text = ns.text + ('\n\n' if ns.text and said else '') + said -%}
    {%- endif -%}
    {%- if 'tool_calls' in message and message['tool_calls'] -%}
        {%- set ns.calls = message['tool_calls'] -%}
        {%- for call in ns.calls -%}
            {%- set arguments = call['function']['arguments'] or {} -%}
            {%- set ns.text = ns.text + ('\n' if not loop.first else '\n\n' if ns.text else '')
                + '<tool_call>\n{"name": ' + (call['function']['name'] | tojson) + ', "arguments": '
                + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' -%}
        {%- endfor -%}
    {%- endif -%}
{%- endfor -%}
{{- '$opening' + ns.role + '\n' + (ns.text | trim) + '$closing\n' -}}
{%- if add_generation_prompt -%}
    {{- '$opening$assistant\n' -}}
{%- endif -%}
""")
_BOS = "{{- bos_token -}}"
_THINKING = r"""
{%- if enable_thinking -%}
    {%- set ns.role = 'system' -%}
    {%- set ns.mode = '$token\n' -%}
{%- endif -%}"""


def family_template(tokenizer: Tokenizer, family: Family) -> str:
    if not _has_markers(tokenizer, family):
        raise GemletError("This model has no chat template, so it can only continue raw text.")
    opening, closing = family.chat.turn_markers
    start = _BOS if family.vocabulary.is_gemma else ""
    if family.chat.thinking_token:
        start += Template(_THINKING).substitute(token=family.chat.thinking_token)
    first_line, _, rest = instructions([]).partition("\n")
    return _SIGNATURE + _BODY.substitute(
        opening=opening,
        closing=closing,
        assistant=family.chat.assistant_role,
        system=family.chat.system_role,
        start=start,
        before_tools=repr(first_line + "\n"),
        after_tools=repr(rest),
    )


def is_base(tokenizer: Tokenizer) -> bool:
    """Whether the model came without a template, even if tuning has given it the family's since."""
    return not tokenizer.template or _SIGNATURE in tokenizer.template


def tuning_template(tokenizer: Tokenizer, family: Family) -> str | None:
    """The template to store with a tuned base model. None for a model that has its own, or can have none."""
    if not is_base(tokenizer) or not _has_markers(tokenizer, family):
        return None
    return tokenizer.template or family_template(tokenizer, family)


def _has_markers(tokenizer: Tokenizer, family: Family) -> bool:
    return not family.chat.markers_optional or family.chat.turn_markers[0] in tokenizer.controls
