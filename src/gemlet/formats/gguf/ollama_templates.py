"""Chat templates for Ollama's Gemma files, which have none: Ollama builds their prompts in Go.

They give the prompts that Google's templates give. `gemlet convert` stores them, so they use only plain Jinja.
"""

from string import Template

_TEXT = r"""
{%- macro text(content, after='') -%}
    {%- if content is string -%}
        {{- content | trim -}}
    {%- else -%}
        {%- for part in content or [] -%}
            {{- '$image' if part['type'] == 'image' else (part['text'] | trim) + after -}}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}"""

_PLAIN_TURNS = r"""
{{- bos_token -}}
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else none -%}
{%- for message in (messages if system is none else messages[1:]) -%}
    {{- '<start_of_turn>' + ('model' if message['role'] == 'assistant' else message['role']) + '\n' -}}
    {%- if loop.first and system is not none -%}
        {{- (system if system is string else system[0]['text']) + '\n\n' -}}
    {%- endif -%}
    {{- text(message['content']) + '<end_of_turn>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<start_of_turn>model\n' -}}
{%- endif -%}"""

# Gemma's notation: keys are bare and sorted, and strings stand between two `$quote` tokens. In `properties`, each
# field but the last, `type`, ends with a comma.
_NOTATION = r"""
{%- macro value(item, quote='') -%}
    {%- if item is string -%}
        {{- '$quote' + item + '$quote' -}}
    {%- elif item is mapping -%}
        {{- '{' -}}
        {%- for key, member in item | dictsort -%}
            {{- quote + key + quote + ':' + value(member, quote) + ('' if loop.last else ',') -}}
        {%- endfor -%}
        {{- '}' -}}
    {%- elif item is iterable -%}
        {{- '[' -}}
        {%- for member in item -%}
            {{- value(member, quote) + ('' if loop.last else ',') -}}
        {%- endfor -%}
        {{- ']' -}}
    {%- else -%}
        {{- item | tojson -}}
    {%- endif -%}
{%- endmacro -%}
{%- macro items(schema) -%}
    {%- set ns = namespace(comma='') -%}
    {%- for key, member in schema | dictsort -%}
        {%- if member is not none -%}
            {%- set shown = member | upper if key == 'type' else member -%}
            {{- ns.comma + key + ':' + (properties(shown) if key == 'properties' else value(shown, '$quote')) -}}
            {%- set ns.comma = ',' -%}
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}
{%- macro properties(named) -%}
    {{- '{' -}}
    {%- for name, schema in named | dictsort -%}
        {%- set kind = schema['type'] | upper -%}
        {{- name + ':{' -}}
        {%- if schema['description'] or $always_described -%}
            {{- 'description:' + value(schema['description'] or '') + ',' -}}
        {%- endif -%}
        {%- if kind == 'STRING' and schema['enum'] -%}
            {{- 'enum:' + value(schema['enum'], '$quote') + ',' -}}
        {%- elif kind == 'ARRAY' and schema['items'] is mapping and schema['items'] -%}
            {{- 'items:{' + items(schema['items']) + '},' -}}
        {%- endif -%}
        {%- if schema['nullable'] -%}
            {{- 'nullable:true,' -}}
        {%- endif -%}
        {%- if kind == 'OBJECT' -%}
            {{- 'properties:' + properties(schema['properties'] or {}) + ',' + required(schema) -}}
        {%- endif -%}
        {{- 'type:' + value(kind) + ('}' if loop.last else '},') -}}
    {%- endfor -%}
    {{- '}' -}}
{%- endmacro -%}
{%- macro required(schema) -%}
    {{- 'required:' + value(schema['required']) + ',' if schema['required'] else '' -}}
{%- endmacro -%}
{%- macro declaration(function) -%}
    {%- set schema = function['parameters'] -%}
    {{- 'declaration:' + function['name'] + '{description:' + value(function['description'] or '') -}}
    {%- if schema -%}
        {{- ',parameters:{' -}}
        {{- 'properties:' + properties(schema['properties']) + ',' if schema['properties'] else '' -}}
        {{- required(schema) + 'type:' + value(schema['type'] | upper) + '}' -}}
    {%- endif -%}
    {{- '}' -}}
{%- endmacro -%}"""

# Calls and their results stay inside the model's turn. `ns.last` is what was written last: the role of a message,
# 'calls' that await their results, or '' for the end of a turn.
_TURNS_WITH_TOOLS = r"""
{{- bos_token -}}
{%- set system = messages[0] if messages[0]['role'] in ['system', 'developer'] else none -%}
{%- set rest = messages[1:] if system else messages -%}
{%- if system or tools or $thinking -%}
    {{- '$opening$system\n' + ($thinking_mark if $thinking else '') -}}
    {{- text(system['content'], '$system_gap') if system else '' -}}
    {%- for tool in tools or [] -%}
        {{- '$tool_start' + declaration(tool['function']) + '$tool_end' -}}
    {%- endfor -%}
    {{- '$closing\n' -}}
{%- endif -%}
{%- set ns = namespace(last='', last_user=-1, calls=[], name='') -%}
{%- for message in rest -%}
    {%- set ns.last_user = loop.index0 if message['role'] == 'user' else ns.last_user -%}
{%- endfor -%}
{%- for message in rest -%}
    {%- set role = 'model' if message['role'] == 'assistant' else message['role'] -%}
    {%- if role == 'tool' -%}
        {%- set ns.name = message['name'] or 'unknown' -%}
        {%- for call in ns.calls -%}
            {%- set ns.name = call['function']['name'] if call['id'] == message['tool_call_id'] else ns.name -%}
        {%- endfor -%}
        {%- set result = message['content'] or '' -%}
        {%- if result is not mapping -%}
            {%- set result = {'value': result if result is string else result | map(attribute='text') | join} -%}
        {%- endif -%}
        {{- ('' if ns.last == 'calls' else '$result_start') + 'response:' + ns.name + value(result) + '$result_end' -}}
        {%- set ns.last = 'tool' -%}
    {%- else -%}
        {%- if role != 'model' or not ns.last -%}
            {{- ('$closing\n' if ns.last in ['model', 'tool'] else '') + '$opening' + role + '\n' -}}
        {%- endif -%}
        $thought
        {{- text(message['content']) -}}
        {%- set ns.calls = message['tool_calls'] or [] -%}
        {%- for call in ns.calls -%}
            {{- '${call_start}call:' + call['function']['name'] + value(call['function']['arguments'] or {}) -}}
            {{- '$call_end' + ('$result_start' if loop.last else '') -}}
        {%- endfor -%}
        {%- set ns.last = 'calls' if ns.calls else 'model' if role == 'model' else '' -%}
        {{- '' if ns.last else '$closing\n' -}}
    {%- endif -%}
{%- endfor -%}
{{- '$closing\n' if ns.last == 'model' else '' -}}
{%- if add_generation_prompt and ns.last in ['', 'model'] -%}
    {{- '${opening}model\n' + ('' if $thinking else '$no_thought') -}}
{%- elif add_generation_prompt and ns.last == 'tool' and $thinking -%}
    {{- $thought_start -}}
{%- endif -%}"""

_WITH_TOOLS = Template(_TEXT + _NOTATION + _TURNS_WITH_TOOLS)
_GEMMA4 = {
    "opening": "<|turn>",
    "closing": "<turn|>",
    "system": "system",
    "system_gap": " ",
    "image": "<|image|>",
    "quote": '<|"|>',
    "always_described": "false",
    "tool_start": "<|tool>",
    "tool_end": "<tool|>",
    "call_start": "<|tool_call>",
    "call_end": "<tool_call|>",
    "result_start": "<|tool_response>",
    "result_end": "<tool_response|>",
    "thinking": "enable_thinking",
    "thinking_mark": r"'<|think|>\n'",
    "thought_start": r"'<|channel>thought\n'",
    "thought": r"""{%- set thought = message['reasoning'] or message['reasoning_content'] -%}
        {{- '<|channel>thought\n' + thought + '\n<channel|>' if thought and loop.index0 > ns.last_user else '' -}}""",
}

GEMMA3 = Template(_TEXT + _PLAIN_TURNS).substitute(image="<start_of_image>")
GEMMA4 = _WITH_TOOLS.substitute(_GEMMA4, no_thought="")
GEMMA4_LARGE = _WITH_TOOLS.substitute(_GEMMA4, no_thought=r"<|channel>thought\n<channel|>")  # from 12B up
FUNCTION_GEMMA = _WITH_TOOLS.substitute(
    opening="<start_of_turn>",
    closing="<end_of_turn>",
    system="developer",
    system_gap="",
    image="<start_of_image>",
    quote="<escape>",
    always_described="true",
    tool_start="<start_function_declaration>",
    tool_end="<end_function_declaration>",
    call_start="<start_function_call>",
    call_end="<end_function_call>",
    result_start="<start_function_response>",
    result_end="<end_function_response>",
    thinking="false",
    thinking_mark="''",
    thought_start="''",
    thought="",
    no_thought="",
)
