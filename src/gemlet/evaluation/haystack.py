"""The words of the needle test, in each language: filler, and the sentences around a key."""

import random
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gemlet.evaluation.metrics import HAN

Language = Literal["en", "zh"]


class Wording(NamedTuple):
    opening: str
    needle: str  # with {key}
    question: str
    request: str  # follows the question in a chat
    lead: str  # follows it for a model that continues text
    sentence: str  # of filler, with a {} for each of `choices`
    choices: tuple[str, ...]  # each holds alternatives, with | between them


WORDINGS: dict[Language, Wording] = {
    "en": Wording(
        "A pass key is hidden in the text below. Remember it.\n\n",
        " The pass key is {key}. Remember it. The pass key is {key}.",
        "\n\nWhat is the pass key?",
        " Reply with the number only.",
        " The pass key is",
        " {}, {} {} {}.",
        (
            "At dawn|Before noon|After the rain|Late in autumn|On market day|Towards evening|In the spring|All winter",
            "the miller|a shepherd|the old teacher|a tired traveller|the ferryman|a young baker|the gardener|a painter",
            "walked slowly|waited|mended a basket|sang quietly|ate some bread|watched the clouds|read a letter|rested",
            "by the river|under the oak|near the bridge|behind the barn|on the hill|at the gate|in the orchard",
        ),
    ),
    "zh": Wording(
        "下面的文字里藏着一个密码，请记住它。\n\n",
        "密码是{key}。请记住，密码是{key}。",
        "\n\n密码是多少？",
        "只回答数字。",
        "密码是",
        "{}，{}在{}{}。",
        (
            "天刚亮|快到中午|雨停以后|深秋时节|赶集那天|傍晚时分|到了春天|整个冬天",
            "磨坊主|牧羊人|老先生|疲惫的旅人|船夫|年轻的厨师|园丁|画家",
            "河边|大树下|石桥旁|谷仓后面|山坡上|大门口|果园里",
            "慢慢散步|等候朋友|修补竹篮|轻声唱歌|吃着干粮|望着白云|读着家信|休息",
        ),
    ),
}

# Up to the end of a sentence or a line, or else of a word, or else of 200 characters. Leading space stays with a piece.
_PIECE = re.compile(r"(?s).{1,200}?(?:[.!?](?=\s)|[。！？]|(?<=\S)(?=\n)|\Z)|.{0,199}\S(?=\s)|.{1,200}")


def language_of(text: str) -> Language:
    """Chinese if Han characters outnumber the words in Latin letters."""
    return "zh" if len(re.findall(f"[{HAN}]", text)) > len(re.findall("[A-Za-z]+", text)) else "en"


def sentences(text: str) -> Iterator[str]:
    """Short pieces that join to give `text` again."""
    return (piece[0] for piece in _PIECE.finditer(text))


def filler(language: Language, seed: int) -> Iterator[str]:
    """Endless dull sentences without a digit in them."""
    wording, generator = WORDINGS[language], random.Random(seed)
    while True:
        yield wording.sentence.format(*(generator.choice(choices.split("|")) for choices in wording.choices))
