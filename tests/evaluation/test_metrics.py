import random
import re
import string
from statistics import harmonic_mean

import pytest

from gemlet.evaluation.metrics import mean_and_error, score


@pytest.mark.parametrize(
    ("reply", "references", "exact", "f1"),
    [
        ("The Eiffel Tower.", ["eiffel tower"], True, 1),
        ("tower of London", ["Eiffel Tower", "London"], False, 2 * 1 / (3 + 1)),
        ("no no no", ["no yes"], False, 2 * 1 / (3 + 2)),
        ("北京大学", ["北京"], False, 2 * 2 / (4 + 2)),
        ("３０８ 分。", ["308分"], True, 1),
        ("《红楼梦》", ["红楼梦"], True, 1),
        ("用GPU训练", ["ＧＰＵ 显存"], False, 2 * 1 / (4 + 3)),
        ("卡万·肖特", ["卡万肖特"], True, 1),
        ("𠮷野家", ["𠮷"], False, 2 * 1 / (3 + 1)),
        ("card arrival", ["card_arrival"], False, 0),
        ("35", ["3.5"], False, 0),
        ("5", ["-5"], False, 0),
        ("约-5度", ["约5度"], False, 2 * 2 / (3 + 3)),
        ("1,000.", ["1000"], True, 1),
        ("", ["A"], False, 0),
        ("the", ["A"], False, 0),
        ("a.", ["A"], True, 1),
        ("", ["?"], False, 0),
        ("?", ["?"], True, 1),
    ],
)
def test_answers(reply, references, exact, f1):
    assert score(reply, references, strict=False) == (exact, pytest.approx(f1))


@pytest.mark.parametrize(
    ("reply", "reference", "exact", "f1"),
    [
        (" card_arrival\n", "card_arrival", True, 1),
        ("card arrival", "card_arrival", False, 0),
        ("card_linking", "card_arrival", False, 0),
        ("Card_arrival.", "card_arrival", False, 1),
        ("C", "C++", False, 1),
        ("x2", "x²", False, 1),
        ("是，ＯＫ", "是,OK", True, 1),
        ("class B", "class A", False, 0.5),
    ],
)
def test_tasks_match_strictly(reply, reference, exact, f1):
    assert score(reply, [reference], strict=True) == (exact, pytest.approx(f1))


def test_english_scores_are_those_of_squad():
    def squad_tokens(text: str) -> list[str]:
        """By the steps of SQuAD's scoring, in their order."""
        bare = text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
        return re.sub(r"\b(an?|the)\b", " ", bare).split()

    words = ["the", "A", "an", "Cat", "cat's", "(cat)", "U.S.", "well-known", "1,000", "$5", "50%", "2007-08", ",", "é"]
    generator = random.Random(0)
    for _ in range(1000):
        reply, gold = (" ".join(generator.choices(words, k=generator.randint(1, 4))) for _ in range(2))
        ours, theirs = squad_tokens(reply), squad_tokens(gold)
        if theirs:
            shared = sum(min(ours.count(word), theirs.count(word)) for word in set(ours))
            f1 = harmonic_mean([shared / len(ours), shared / len(theirs)]) if shared else 0
            assert score(reply, [gold], strict=False) == (ours == theirs, pytest.approx(f1)), (reply, gold)


def test_standard_error():
    assert mean_and_error([1, 0, 0, 1]) == (0.5, pytest.approx((0.25 / 3) ** 0.5))
    assert mean_and_error([3.0]) == (3, None)
