"""Whether a grammar accepts a text, without a model."""

from llguidance import LLMatcher, LLTokenizer

BYTES = LLTokenizer("byte")


def acceptor(rule):
    matcher = LLMatcher(BYTES, f"start: {rule}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(text):
        own, ids = matcher.deep_copy(), list(text.encode())
        return own.try_consume_tokens(ids) == len(ids) and own.is_accepting()

    return accepts
