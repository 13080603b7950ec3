"""Scripted token streams."""

import random

import pytest

from gemlet.chat import ChatFormat, Delta, ReplyParser, in_thought, thought_markers
from gemlet.model.family import FAMILIES

OPEN, CLOSE, TURN, END = 100, 101, 105, 106
FIRST_BYTE = 238  # the id of <0x00>


def ids_of(tokenizer, *script):
    """Text is tokenised, bytes become byte tokens, ids stay."""
    ids = []
    for item in script:
        if isinstance(item, bytes):
            ids += [FIRST_BYTE + byte for byte in item]
        else:
            ids += tokenizer.encode(item) if isinstance(item, str) else [item]
    return ids


def parse(tokenizer, *script, prompt=(), stop=()):
    parser = ReplyParser(tokenizer, ids_of(tokenizer, *prompt), stop)
    deltas = [*map(parser.feed, ids_of(tokenizer, *script)), parser.finish()]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), parser.stopped


def test_a_character_in_bytes_arrives_whole(gemma4):
    parser = ReplyParser(gemma4, [2])
    assert [parser.feed(token).text for token in ids_of(gemma4, b"\xf0\xa0\xae\xb7")] == ["", "", "", "𠮷"]
    assert parser.finish() == Delta()


def test_a_cut_character_is_dropped_and_a_wrong_one_is_marked(gemma4):
    assert parse(gemma4, "a", b"\xf0\xa0") == ("", "a", False)
    assert parse(gemma4, b"\xf0\xa0", "a") == ("", "\ufffda", False)


def test_byte_level_tokens_never_split_a_character(smol):
    assert parse(smol, "한국어 𠮷🙂") == ("", "한국어 𠮷🙂", False)


def test_each_generation_stops_on_its_own_tokens(gemma3, gemma4):
    stream = ids_of(gemma3, "a", 107, "b", END)
    assert [token in gemma3.stop_ids for token in stream] == [False, False, False, True]
    assert parse(gemma3, *stream)[1] == "a\nb"
    assert gemma4.stop_ids.isdisjoint(gemma4.encode("<end_of_turn></s>"))


def test_a_possible_stop_string_is_held_back(gemma3):
    parser = ReplyParser(gemma3, [2], ["END!"])
    assert [parser.feed(token).text for token in ids_of(gemma3, b"aENxEND")] == ["a", "", "", "ENx", "", "", ""]
    assert (parser.finish().text, parser.stopped) == ("END", False)


def test_nothing_follows_a_stop_string(gemma3):
    assert parse(gemma3, "one two three", stop=["", "wo t"]) == ("", "one t", True)
    assert parse(gemma3, "a𠮷b".encode(), stop=["𠮷"]) == ("", "a", True)


def test_stop_strings_do_not_depend_on_token_boundaries(gemma3):
    rng = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("ab好 ", k=size)) for size in (20, rng.randint(2, 5), rng.randint(2, 5)))
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        expected = text if end is None else min((text[:end].removesuffix(stop) for stop in stops), key=len)
        for form in (text, text.encode()):
            assert parse(gemma3, form, stop=stops) == ("", expected, end is not None)


@pytest.mark.parametrize("heading", ["thought\n", b"thought\n", ""])
def test_a_thought_is_kept_apart(gemma4, heading):
    assert parse(gemma4, OPEN, heading, "though odd\n", CLOSE, "42") == ("though odd\n", "42", False)


@pytest.mark.parametrize(
    ("prompt", "rest"), [([OPEN], "thought\n"), ([OPEN, "thought"], "\n"), ([OPEN, "thought\n"], ""), ([OPEN, "x"], "")]
)
def test_the_prompt_ends_inside_a_thought(gemma4, prompt, rest):
    prompt = [2, TURN, "model\n", *prompt]
    assert in_thought(gemma4, ids_of(gemma4, *prompt))
    assert parse(gemma4, rest, "plan", CLOSE, "42", prompt=prompt) == ("plan", "42", False)


def test_closed_thoughts_in_the_prompt(gemma4):
    for prompt in ([], [OPEN, "thought\n", CLOSE], [OPEN, "cut", END, TURN, "model\n"]):
        assert not in_thought(gemma4, ids_of(gemma4, *prompt))
        assert parse(gemma4, "42", prompt=prompt) == ("", "42", False)
    assert not in_thought(
        gemma4, ChatFormat(gemma4, FAMILIES["gemma4"]).render([{"role": "user", "content": "<|channel>"}])
    )


def test_a_thought_cut_by_a_budget_or_a_limit(gemma4):
    assert parse(gemma4, OPEN, "thought\n", "a", b"\xf0\xa0", CLOSE, "42") == ("a", "42", False)
    assert parse(gemma4, OPEN, "thought", CLOSE, "42") == ("", "42", False)
    assert parse(gemma4, OPEN, "thought\n", "unfinished") == ("unfinished", "", False)


def test_stop_strings_apply_to_the_answer_only(gemma4):
    assert parse(gemma4, OPEN, "thought\n", "a. b", CLOSE, "c. d", stop=["."]) == ("a. b", "c", True)


def test_only_gemma_4_has_thoughts(gemma3, gemma4):
    assert thought_markers(gemma4) == (OPEN, CLOSE)
    assert thought_markers(gemma3) is None
    assert not in_thought(gemma3, [OPEN])
    assert parse(gemma3, OPEN, "a", CLOSE, "b") == ("", "ab", False)
