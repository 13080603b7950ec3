"""GBNF grammars, against Python's regular expressions and a parser written for the purpose."""

import re
from itertools import product

import pytest

from gemlet import GemletError
from gemlet.grammar.gbnf import gbnf_rule
from tests.grammar.accepting import acceptor
from tests.grammar.wishful import HELLO


def texts(letters, longest):
    return ("".join(text) for length in range(longest + 1) for text in product(letters, repeat=length))


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "(" unused ")" | ""'])
@pytest.mark.parametrize(
    ("grammar", "pattern", "letters"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "[a-z]+s", "as1"),
        ('root ::= ("a" | "ab") "bc"', "(a|ab)bc", "abc"),
        (
            '# note\nroot ::=\n  (a-b | a_b |)  # "x"\n  aB{2,} "#"{0,1}\na-b::="1"\na_b::="2"\naB::="3"',
            "[12]?3{2,}#?",
            "123#",
        ),
        (r'root ::= "\u00e9\x41"? . "\[" ', r"(éA)?[\s\S]\[", "éA\n["),
        (r"root ::= [a&&b~-] [^\]\\/]*", r"[ab&~-][^\]\\/]*", "a&-]/c"),
        (r'root ::= [\u4e00-\U00020000]{1,2} "ab"*', "[一-𠀀]{1,2}(ab)*", "中𠀀ab"),
    ],
)
def test_a_grammar_accepts_exactly_its_language(grammar, pattern, letters, recursion):
    accepts = acceptor(gbnf_rule(grammar + recursion))
    assert [text for text in texts(letters, 4) if accepts(text)] == [
        text for text in texts(letters, 4) if re.fullmatch(pattern, text)
    ]


def test_recursion():
    def balanced(text):
        return balanced(text.replace("()", "")) if "()" in text else not text

    accepts = acceptor(gbnf_rule('root ::= ("(" root ")")*'))
    assert all(accepts(text) == balanced(text) for text in texts("()", 8))


def test_a_model_is_held_to_it(prompted):
    grammar = 'root ::= sum "."\nsum ::= [0-9]+ | "(" sum "+" sum ")"'
    reply = prompted.says("((1+23)+4). And more").chat(HELLO, grammar=grammar)
    assert (reply.parsed, reply.finish_reason) == ("((1+23)+4).", "stop")
    assert prompted.says("Maybe").chat(HELLO, grammar='root ::= "yes" | "no"').text in ("yes", "no")


def chain(count, body):
    rules = "".join(f"r{n} ::= {body.replace('NEXT', f'r{n + 1}')}\n" for n in range(count))
    return f'root ::= r0\n{rules}r{count} ::= "b"'


def test_rules_that_double_are_not_written_out(prompted):
    assert set(prompted.says("bbbb").chat(HELLO, grammar=chain(60, "NEXT NEXT"), max_tokens=3).text) == {"b"}


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start ::= "a"', "no rule named 'root'"),
        ("root ::= other", "no rule named 'other'"),
        ('root ::= "a"\nb ::= "open', "line 2"),
        ("root ::= <[100]>", "line 1"),
        ('"a"', "line 1"),
        (r'root ::= "\q"', "escape"),
        (r'root ::= "\ud800"', "escape"),
        ('root ::= ("a"', "cannot be enforced"),
        (chain(2000, '"a" NEXT?'), "500 rules"),
        ("#" * 100_001, "100,000"),
        ("root ::= " + "[a-z]? " * 2001, "2,000"),
        ("a ::= [a-z]?\nroot ::= " + "a " * 2000, "2,000"),
        ("root ::= " + "(|[a-z])" * 2001, "2,000"),
    ],
    ids=range(13),
)
def test_refusals_name_their_cause(prompted, grammar, words):
    with pytest.raises(GemletError, match=words):
        prompted.says().chat(HELLO, grammar=grammar, max_tokens=1)
