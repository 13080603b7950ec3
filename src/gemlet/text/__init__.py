"""Between text and tokens: the tokenizer, chat templates and the parsing of replies."""

from gemlet.text.chat import ChatFormat
from gemlet.text.growing import GrowingPrompt
from gemlet.text.messages import image_parts
from gemlet.text.reply import Delta, ReplyParser, in_thought, thought_markers
from gemlet.text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "ChatFormat",
    "Delta",
    "GrowingPrompt",
    "ReplyParser",
    "Tokenizer",
    "image_parts",
    "in_thought",
    "load_tokenizer",
    "thought_markers",
]
