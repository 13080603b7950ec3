from dataclasses import replace

import pytest

import gemlet
from gemlet.formats import open_checkpoint
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.loader import read_vocabulary
from tests.grammar.wishful import Wishful
from tests.tokenizer.conftest import samples
from tests.tokenizer.vocabularies import from_gguf

__all__ = ["samples"]

# As much of FunctionGemma's template as shows its syntax. Like the original, it skips parameters named as keywords.
FUNCTION_TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}{% for key in tool.function.parameters.properties -%}
{% if key not in ["description", "type", "required"] %}[{{ key }}]{% endif %}{% endfor %}{% endfor -%}
{% for message in messages %}<start_of_turn>{{ message.content }}
{%- if message.tool_calls %}<start_function_call>{% endif %}<end_of_turn>{% endfor %}<start_of_turn>model
"""


@pytest.fixture(scope="package")
def four(tiny, gemma4_vocab):
    return Wishful(tiny, "gemma4-dense", from_gguf(gemma4_vocab))


@pytest.fixture(scope="package")
def function(tiny, gemma_270m):
    """FunctionGemma's vocabulary is Gemma 3's with names for some unused tokens."""
    vocabulary = read_vocabulary(open_checkpoint(gemma_270m))
    names = {"<start_function_call>": 48, "<end_function_call>": 49, "<start_function_response>": 50, "<escape>": 52}
    vocabulary = replace(vocabulary, controls=vocabulary.controls | names, template=FUNCTION_TEMPLATE)
    return Wishful(tiny, "gemma3", Tokenizer(vocabulary))


@pytest.fixture(scope="package")
def prompted(tiny, smollm):
    return Wishful(tiny, "llama", Tokenizer(read_vocabulary(open_checkpoint(smollm))))


@pytest.fixture(scope="package")
def smol(smollm):
    return gemlet.load(smollm, device="cpu", cache="memory", threads=1)


@pytest.fixture(scope="package")
def gemma(gemma_270m):
    return gemlet.load(gemma_270m, device="cpu", cache="memory", threads=1)
