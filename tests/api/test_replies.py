"""How replies end and what they hold, with real vocabularies and dictated tokens."""

import pytest

from gemlet.formats import open_checkpoint
from gemlet.tokenizer import load_tokenizer
from tests.api.scripted import Scripted
from tests.tokenizer.vocabularies import from_gguf

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def three(tiny, gemma_270m):
    return Scripted(tiny, "gemma3", load_tokenizer(open_checkpoint(gemma_270m)))


@pytest.fixture(scope="module")
def four(tiny, gemma4_vocab):
    return Scripted(tiny, "gemma4-dense", from_gguf(gemma4_vocab))


def test_gemma_3_goes_past_a_newline_and_stops_at_the_end_of_its_turn(three):
    text = three.tokenizer.encode
    reply = three.says(text("a"), 107, text("b"), 106).chat(HELLO)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("a\nb", "stop", 3)


@pytest.mark.parametrize("stop", [1, 106, 50])
def test_gemma_4_stops_at_its_own_tokens_only(four, stop):
    reply = four.says(four.tokenizer.encode("<end_of_turn> and <turn|>"), stop).chat(HELLO)
    assert (reply.text, reply.finish_reason) == ("<end_of_turn> and <turn|>", "stop")


def test_ignore_eos_goes_on_to_the_limit(three):
    reply = three.says(1, 106, 107).generate("a", max_tokens=3, ignore_eos=True)
    assert (reply.token_ids, reply.finish_reason) == ([1, 106, 107], "length")


def test_a_character_is_never_split(three):
    by_piece = {three.tokenizer.piece(token): token for token in range(238, 494)}
    ids = [by_piece[bytes([byte])] for byte in "𠮷".encode()]
    assert [chunk.text for chunk in three.says(ids, 1).generate_stream("a")] == ["", "", "", "𠮷"]
    assert three.says(ids, ids).generate("a", max_tokens=6).text == "𠮷"


def test_a_stop_string_may_span_tokens_and_is_never_shown(three):
    stream = three.says(three.tokenizer.encode("one two. three four five"), 1).generate_stream("a", stop=["ee fo", "x"])
    assert "".join(chunk.text for chunk in stream) == stream.reply.text == "one two. thr"
    assert (stream.reply.finish_reason, stream.reply.stop_string) == ("stop", "ee fo")


def test_thoughts_are_kept_apart_and_cut_at_their_budget(four):
    text = four.tokenizer.encode
    opening = ["<|channel>", text("thought\n")]
    reply = four.says(*opening, text("plan"), "<channel|>", text("42"), "<turn|>").chat(HELLO, thinking=True)
    assert (reply.reasoning, reply.text) == ("plan", "42")
    reply = four.says(*opening, text(" on") * 5, text("42"), "<turn|>").chat(HELLO, thinking_budget=6)
    assert (reply.reasoning.split(), reply.text) == (["on"] * 4, "42")


@pytest.mark.parametrize("thinking", [False, True])
def test_a_turn_computes_at_most_the_last_reply_and_the_new_message(four, thinking):
    text, messages, before = four.tokenizer.encode, [], None
    thought = ["<|channel>", text("thought\n" + " so" * 300), "<channel|>"] * thinking
    for turn in range(3):
        messages.append({"role": "user", "content": f"Question {thinking} {turn}: " + "why " * 100})
        reply = four.says(*thought, text("Because " * 20), "<turn|>").chat(messages, thinking=thinking)
        messages.append({"role": "assistant", "content": reply.text})
        if before:
            empty_thought = 4  # which some templates end the live prompt with, and leave out of the history
            assert reply.usage.cached_tokens >= before.usage.prompt_tokens - empty_thought
        before = reply
