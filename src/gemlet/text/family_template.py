"""The chat template for checkpoints without one. Tuning stores it with the model, for any engine to render."""

from gemlet.errors import GemletError
from gemlet.model.spec import Family
from gemlet.text.tokenizer import Tokenizer

# Stored models are recognised by this comment, so it can never change.
_SIGNATURE = "{#- gemlet: the template of a base model, whose replies end with its end-of-text token. -#}"

# Only the plainest Jinja, since llama.cpp has an interpreter of its own. Tools are `ChatFormat`'s to put into words.
_BODY = r"""
{%- macro text(message) -%}
    {%- if message['content'] is string -%}
        {{- message['content'] -}}
    {%- elif message['content'] -%}
        {%- for part in message['content'] -%}
            {{- ('\n\n' if message['role'] in ['system', 'developer'] and not loop.first else '') + part['text'] -}}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
{%- set has_system = messages[0]['role'] in ['system', 'developer'] -%}
{%- set system = text(messages[0]) if has_system else '' -%}
{%- set turns = messages[1:] if has_system else messages -%}
SYSTEM
{%- for message in turns -%}
    {%- set content = (lead if loop.first else '') + text(message) -%}
    {{- 'OPENING' + ('ASSISTANT' if message['role'] == 'assistant' else 'user') + '\n' -}}
    {{- (content | trim) + 'CLOSING\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- 'OPENINGASSISTANT\n' -}}
{%- endif -%}
"""
_SYSTEM_AS_USER = r"""{{- bos_token -}}
{%- set joins = has_system and turns and turns[0]['role'] == 'user' -%}
{%- set lead = system + '\n\n' if joins else '' -%}
{%- if has_system and not joins -%}
    {{- 'OPENINGuser\n' + (system | trim) + 'CLOSING\n' -}}
{%- endif -%}"""
_SYSTEM_TURN = r"""{%- set lead = '' -%}
{%- if has_system -%}
    {{- 'OPENINGsystem\n' + (system | trim) + 'CLOSING\n' -}}
{%- endif -%}"""
_THINKING_SYSTEM_TURN = r"""{{- bos_token -}}
{%- set lead = '' -%}
{%- if has_system or enable_thinking -%}
    {{- 'OPENINGsystem\n' + ('<|think|>\n' if enable_thinking else '') + (system | trim) + 'CLOSING\n' -}}
{%- endif -%}"""


def turn_markers(family: Family) -> tuple[str, str]:
    if family == "llama":
        return "<|im_start|>", "<|im_end|>"
    return ("<|turn>", "<turn|>") if family == "gemma4" else ("<start_of_turn>", "<end_of_turn>")


def family_template(tokenizer: Tokenizer, family: Family) -> str:
    if not _has_markers(tokenizer, family):
        raise GemletError("This model has no chat template, so it can only continue raw text.")
    opening, closing = turn_markers(family)
    system = {"llama": _SYSTEM_TURN, "gemma4": _THINKING_SYSTEM_TURN}.get(family, _SYSTEM_AS_USER)
    body = _BODY.replace("SYSTEM", system).replace("ASSISTANT", "assistant" if family == "llama" else "model")
    return _SIGNATURE + body.replace("OPENING", opening).replace("CLOSING", closing)


def is_base(tokenizer: Tokenizer) -> bool:
    """Whether the model came without a template, even if tuning has given it the family's since."""
    return not tokenizer.template or _SIGNATURE in tokenizer.template


def tuning_template(tokenizer: Tokenizer, family: Family) -> str | None:
    """The template to store with a tuned base model. None for a model that has its own, or can have none."""
    if not is_base(tokenizer) or not _has_markers(tokenizer, family):
        return None
    return tokenizer.template or family_template(tokenizer, family)


def _has_markers(tokenizer: Tokenizer, family: Family) -> bool:
    return family != "llama" or turn_markers(family)[0] in tokenizer.controls
