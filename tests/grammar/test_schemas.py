"""Replies under a schema, a pattern or choices."""

import json
import random
import re
from dataclasses import replace
from itertools import permutations, product

import jsonschema
import numpy as np
import pydantic
import pytest

from gemlet import GemletError
from gemlet.grammar.matcher import LOOP_TOKENS
from gemlet.grammar.schemas import json_rule
from tests.draft_costs import KnownGuesses
from tests.grammar.wishful import HELLO

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


class City(pydantic.BaseModel, extra="forbid"):
    name_of_the_city: str = pydantic.Field(max_length=12)
    is_a_capital: bool


def test_a_real_model_fills_a_class_a_pattern_and_choices(smol):
    reply = smol.chat(HELLO, schema=City, seed=0, max_tokens=60)
    jsonschema.validate(json.loads(reply.text), City.model_json_schema())
    assert (reply.parsed, reply.finish_reason) == (City(**json.loads(reply.text)), "stop")
    assert re.fullmatch(r"[0-9]{2}/é", smol.generate("Code:", regex=r"[0-9]{2}/é", seed=0, top_k=0).text)
    assert smol.generate("The capital of France is", choices=[" Rome", " Paris", ""], temperature=0).parsed == " Paris"


@pytest.mark.parametrize("thinking", [True, False, None])
def test_the_schema_holds_after_any_thought(four, thinking):
    thought = ("<|channel>", "thought\nnot {json", "<channel|>") if thinking else ()
    with four.says(*thought, '{"n": 42}').chat_stream(HELLO, schema=COUNT, thinking=thinking) as stream:
        streamed = "".join(chunk.text for chunk in stream)
    assert (streamed, stream.reply.parsed) == ('{"n": 42}', {"n": 42})
    assert stream.reply.reasoning == ("not {json" if thinking else "")
    fenced = four.says(*thought, "```json").chat(HELLO, schema=COUNT, thinking=thinking, temperature=0, max_tokens=12)
    assert fenced.text.startswith('{"n":')


def test_a_prompt_that_ends_in_a_thought_keeps_the_budget_and_then_the_schema(four, monkeypatch):
    opened = [2, 100, *four.tokenizer.encode("thought\n")]
    reply = four.says("plan", "<channel|>", '{"n": 7}').generate(opened, schema=COUNT)
    assert (reply.reasoning, reply.parsed) == ("plan", {"n": 7})
    monkeypatch.setattr(four.model.chat_format, "render", lambda *messages, **options: opened)
    reply = four.says("one two three four").chat(HELLO, choices=["yes"], thinking_budget=2)
    assert (reply.reasoning, reply.text) == ("one two", "yes")


def test_forced_tokens_take_no_step(four):
    text = '{"name_of_the_city": "Oslo", "is_a_capital": true}'
    reply = four.says(text).chat(HELLO, schema=City)
    assert reply.text == text
    assert four.steps <= len(reply.token_ids) - 10
    scored = four.says(text).chat(HELLO, schema=City, max_tokens=len(reply.token_ids))
    assert scored.finish_reason == "stop"


def test_a_cut_reply_says_so(four):
    reply = four.says('{"n": 12345678}').chat(HELLO, schema=COUNT, max_tokens=6)
    assert (reply.finish_reason, reply.parsed, len(reply.token_ids)) == ("length", None, 6)


def test_whitespace_is_bounded_and_a_loop_is_cut(prompted):
    spaces = prompted.says('{"n":' + " " * 300).chat(HELLO, schema=COUNT, max_tokens=64, temperature=0)
    assert spaces.text.count(" ") == 1
    digits = prompted.says('"' + "12" * 1000).chat(HELLO, schema={"type": "string"}, max_tokens=400)
    assert (digits.finish_reason, digits.parsed) == ("length", None)
    assert LOOP_TOKENS <= len(digits.token_ids) <= LOOP_TOKENS + 8


@pytest.mark.parametrize(("word", "shortest"), [(" again", False), (" ", True)])
def test_one_word_over_and_over_is_cut_within_64_tokens(prompted, word, shortest):
    model = prompted.says('"' + word * 1000, shortest=shortest)
    reply = model.chat(HELLO, schema={"type": "string"}, max_tokens=64, temperature=0)
    assert (reply.finish_reason, reply.parsed) == ("length", None)
    assert 48 <= len(reply.token_ids) < 64


@pytest.mark.parametrize(
    ("value", "schema"), [([True] * 35, {}), (" x" * 60, {}), (" again" * 60, {"type": "string", "maxLength": 400})]
)
def test_repeated_data_and_a_bounded_run_are_not_cut(prompted, value, schema):
    assert prompted.says(json.dumps(value), "<|im_end|>").chat(HELLO, schema=schema, temperature=0).parsed == value


def test_control_tokens_never_satisfy_a_grammar(four):
    for name in ("<|turn>", "<|channel>", "<turn|>"):
        reply = four.says('"a', name).chat(HELLO, schema={"type": "string"}, max_tokens=4, temperature=0)
        assert reply.finish_reason == "length" or reply.parsed
        assert all(map(four.tokenizer.piece, reply.token_ids))
    assert all(map(four.tokenizer.piece, four.says("<turn|>").chat(HELLO, choices=["<turn|>"]).token_ids))


@pytest.mark.parametrize(
    "branches",
    [
        [{"required": ["a"]}, {"required": ["b"]}],
        [{"properties": {"a": {"type": "null"}}}, {"properties": {"a": {"type": "integer"}}}],
        [{"required": ["a"]}, {"required": ["b"]}, {"required": ["c"], "properties": {"a": {"const": 1}}}],
    ],
)
def test_overlapping_branches_admit_only_what_fits_exactly_one(prompted, branches):
    schema = {"type": "object", "oneOf": branches}
    matcher = prompted.model._grammars.compile(f"start: {json_rule(schema)}", "")
    admitted = []
    for keys, values in product(permutations("abc"), product([..., None, 1], repeat=3)):
        value = {key: item for key, item in zip(keys, values, strict=True) if item is not ...}
        ids, own = prompted.tokenizer.encode(json.dumps(value)), matcher.deep_copy()
        if own.try_consume_tokens(ids) == len(ids) and own.is_accepting():
            jsonschema.validate(value, schema)
            admitted.append(value)
    for branch in branches:
        assert any(jsonschema.Draft202012Validator(branch).is_valid(value) for value in admitted)


class Guesser(KnownGuesses):
    """Drafts the right tokens, with a wrong one now and then."""

    def __init__(self, prompt_tokens, ids):
        self.start, self.ids, self.random, self.calls = prompt_tokens, ids, random.Random(0), 0

    def guesses(self, sequence, hidden, pick):
        self.calls += 1
        ahead = self.ids[sequence.length - self.start :]
        return (token if self.random.random() < 0.8 else self.random.randrange(300) for token in ahead)


def test_drafts_scores_and_batches_change_nothing(smol, monkeypatch):
    options = {"schema": City, "seed": 3, "max_tokens": 40, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(smol.engine, "config", replace(smol.engine.config, drafting=False))
        plain = smol.chat(HELLO, **options)
    guesser = Guesser(plain.usage.prompt_tokens, plain.token_ids)
    monkeypatch.setattr(smol.engine, "config", replace(smol.engine.config, draft_model=guesser))
    assert smol.chat(HELLO, **options).token_ids == plain.token_ids
    assert guesser.calls
    other = smol.chat_stream(HELLO, choices=["a b c d e f", "g"])
    scored = smol.chat(HELLO, logprobs=0, **options)
    other.close()
    assert [entry.token_id for entry in scored.logprobs] == plain.token_ids


def test_a_quote_from_a_long_source(smol):
    generator = random.Random(0)
    chunks = [" " + "".join(generator.choices("etaoinshr", k=4)) for _ in range(40_000)]
    grammar = f"start: QUOTE\nQUOTE: %regex {json.dumps({'substring_chunks': chunks})}"
    reply = smol.generate("Quote:", _grammar=grammar, max_tokens=8, temperature=0, logit_bias={0: -100, 2: -100})
    assert reply.text
    assert reply.text in "".join(chunks)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"schema": {"type": "string", "format": "shoe"}}, "shoe"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"$ref": "#/missing"}}, "missing"),
        ({"schema": {"const": float("nan")}}, "JSON cannot express"),
        ({"schema": "{}"}, "must be a JSON Schema"),
        ({"regex": "a("}, "regex cannot be enforced"),
        ({"choices": []}, "at least one"),
        ({"choices": ["a"], "regex": "a"}, "not both"),
        ({"logit_bias": {10**7: 1}}, "token id"),
        ({"continue_last": True}, "from the assistant"),
    ],
)
def test_refusals_name_their_cause(prompted, options, words):
    with pytest.raises(GemletError, match=words) as caught:
        prompted.says().chat(HELLO, max_tokens=1, **options)
    assert "\n" not in str(caught.value)


def test_a_validator_of_the_class_is_reported(prompted):
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        def even(cls, n):
            raise ValueError("it is odd")

    with pytest.raises(GemletError, match="it is odd"):
        prompted.says('{"n": 3}').chat(HELLO, schema=Even)


def test_a_bias_and_a_continued_message(smol):
    assert smol.generate("One", logit_bias={1234: 100}, max_tokens=2).token_ids == [1234, 1234]
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one, two, three,"}]
    reply = smol.chat(messages, continue_last=True, max_tokens=1, temperature=0)
    assert reply.text == " four"
    assert reply.usage.prompt_tokens == smol.count_tokens(messages, continue_last=True)


def test_prompt_logprobs_equal_those_from_all_logits(smol):
    ids = smol.tokenize("It was the best of times, it was the worst of times. " * 3)
    logits = smol.logits(ids).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    found = smol.prompt_logprobs(ids, 1)
    assert [entry.logprob for entry in found] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=1e-4)
    assert [entry.alternatives[0].token_id for entry in found] == logits[:-1].argmax(axis=1).tolist()
    assert len(smol.prompt_logprobs(ids, 0, lambda: True)) == 1
