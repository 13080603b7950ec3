"""The text on which a sketch is fitted, and the other text on which it is checked.

In each file, lines of "%%" part the passages. A passage's first line is a request, and the rest is its answer.
"""

from importlib import resources
from typing import Literal

import numpy as np

from gemlet.chat import ChatFormat
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.tokenizer import Tokenizer

LONGEST = 512  # tokens of one passage

Purpose = Literal["fit", "check"]


def prompts(checkpoint: Checkpoint, tokenizer: Tokenizer | None, purpose: Purpose) -> list[list[int]]:
    """Token ids for each passage. A chat model reads two in three as a conversation, since that is its usual work."""
    passages = resources.files(__package__).joinpath(f"{purpose}.txt").read_text("utf-8").split("\n%%\n")
    spec = checkpoint.spec
    if tokenizer is None:
        random = np.random.default_rng(list(purpose.encode()))
        return [random.integers(spec.vocab_size, size=128).tolist() for _ in passages]
    chat = ChatFormat(tokenizer, spec.family) if tokenizer.template else None
    every = [_encode(passage, tokenizer, chat if index % 3 < 2 else None) for index, passage in enumerate(passages)]
    return [[token for token in ids if token < spec.vocab_size][:LONGEST] for ids in every]


def _encode(passage: str, tokenizer: Tokenizer, chat: ChatFormat | None) -> list[int]:
    if chat is None:
        return tokenizer.encode_prompt(passage)
    request, answer = passage.split("\n", 1)
    try:
        return chat.render([{"role": "user", "content": request}]) + tokenizer.encode(answer)
    except GemletError:  # a model whose template is broken can still continue text
        return tokenizer.encode_prompt(passage)
