import math
import random

import pytest

from gemlet.documents.retrieval.bm25 import Ranking
from gemlet.documents.retrieval.terms import fold, offsets

TEXTS = [
    "甲方应按时交付货物",
    "乙方应在30日内支付违约金",
    "押金在合同终止后退还",
    "GPU显存不足时请减小批量",
    "The GPU is idle",
    "内存不足",
    "⻘岛的⽐赛",
    "Ｍｏｄｅｌ　Ｘ９ costs 1,200 at the Café",
    "Payments are NOT refunded",
    "保险\n责任",
    "责任保障险种",
]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("违约金何时支付", 1),
        ("GPU显存不足", 3),
        ("青", 6),
        ("比", 6),
        ("x9", 7),
        ("1200", 7),
        ("cafe", 7),
        ("refund payment", 8),
        ('NOT "refunded* OR (', 8),
        ("保险责任", 9),
    ],
)
def test_the_right_text_comes_first(query, best):
    assert Ranking(TEXTS).best(query, 1)[0][0] == best


def test_a_mixed_query_matches_on_both_scripts():
    assert {at for at, _ in Ranking(TEXTS).best("GPU显存不足", 10)} == {3, 4, 5}


def test_no_match_gives_nothing():
    assert Ranking(TEXTS).best("zebra", 5) == Ranking([]).best("a", 5) == Ranking(["!"]).best("?", 5) == []


def test_folding_maps_back_to_the_source():
    assert fold("Ａß\u00ad⽅⻘") == "ass方青"
    assert offsets("Ａß\u00ad⽅⻘") == [0, 1, 1, 3, 4, 5]


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_bm25(seed):
    chance, words = random.Random(seed), [f"w{n}" for n in range(30)]
    texts = [chance.choices(words, k=chance.randrange(20)) for _ in range(25)]
    query, mean = chance.sample(words, 4), sum(map(len, texts)) / len(texts)
    expected = {}
    for at, text in enumerate(texts):
        for word in set(query) & set(text):
            holders, count = sum(word in other for other in texts), text.count(word)
            weight = count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(text) / mean))
            expected[at] = expected.get(at, 0) + weight * math.log(1 + (25 - holders + 0.5) / (holders + 0.5))
    found = Ranking(map(" ".join, texts)).best(" ".join(query), 25)
    assert dict(found) == pytest.approx(expected)
    assert [score for _, score in found] == sorted(dict(found).values(), reverse=True)
