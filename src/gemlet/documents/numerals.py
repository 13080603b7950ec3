"""Whole numbers that are spelled in Chinese numerals or English words."""

import re

DIGITS = {
    character: value
    for value, spellings in enumerate(
        ("零〇○", "一壹", "二两兩贰", "三叁", "四肆", "五伍", "六陆", "七柒", "八捌", "九玖")
    )
    for character in spellings
}
_UNITS = {"十": 10, "拾": 10, "百": 100, "佰": 100, "千": 1000, "仟": 1000}
SCALES = {"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = {word: value for value, word in enumerate(_SMALL.split())}
WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}

HAN = f"[{''.join(DIGITS)}十拾][{''.join([*DIGITS, *_UNITS])}万萬亿億]{{0,24}}"


def count(text: str) -> int:
    """Digits, English words below a hundred, or Chinese numerals (by place, or digit by digit as in a year)."""
    if text.isdecimal():
        return int(text)
    if text[0] not in DIGITS and text[0] not in _UNITS:
        return sum(WORDS.get(word, 0) for word in re.split("[- ]", text.casefold()))
    total = group = digits = 0
    for character in text:
        if character in DIGITS:
            digits = 10 * digits + DIGITS[character]
        elif character in _UNITS:
            group, digits = group + (digits or 1) * _UNITS[character], 0
        else:
            scale = SCALES[character]
            total = (total + group + digits) * scale if total < scale else total + (group + digits) * scale
            group = digits = 0
    return total + group + digits
