"""Private: from a conversation to its prompt, and from a reply's tokens to its text, thoughts and tool calls."""

from gemlet.chat.format import ChatFormat
from gemlet.chat.messages import image_parts
from gemlet.chat.reply_parser import Delta, ReplyParser
from gemlet.chat.thoughts import in_thought, thought_markers

__all__ = ["ChatFormat", "Delta", "ReplyParser", "image_parts", "in_thought", "thought_markers"]
