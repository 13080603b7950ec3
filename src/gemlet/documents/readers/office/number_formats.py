"""A cell's value as its number format shows it (ECMA-376 part 1, 18.8.31), with English separators and names."""

import math
import operator
import re
from collections.abc import Callable
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

# The formats that a file names by number alone. Those from 27 to 36 and from 50 on are East Asian dates and times.
BUILT_IN = {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 12: "# ?/?"}
BUILT_IN |= {5: "$#,##0;($#,##0)", 6: "$#,##0;($#,##0)", 7: "$#,##0.00;($#,##0.00)", 8: "$#,##0.00;($#,##0.00)"}
BUILT_IN |= {13: "# ??/??", 15: "d-mmm-yy", 16: "d-mmm", 17: "mmm-yy", 18: "h:mm AM/PM", 19: "h:mm:ss AM/PM"}
BUILT_IN |= dict.fromkeys([14, *range(27, 32), 36, *range(50, 55), 57, 58], "yyyy-mm-dd")
BUILT_IN |= dict.fromkeys([20, 32, 34, 55], "h:mm") | dict.fromkeys([21, 33, 35, 56], "h:mm:ss")
BUILT_IN |= dict.fromkeys([37, 38], "#,##0;(#,##0)") | dict.fromkeys([39, 40], "#,##0.00;(#,##0.00)")
BUILT_IN |= {41: "#,##0;(#,##0);-", 42: "$#,##0;$(#,##0);$-", 43: "#,##0.00;(#,##0.00);-", 22: "yyyy-mm-dd h:mm"}
BUILT_IN |= {44: "$#,##0.00;$(#,##0.00);$-", 45: "mm:ss", 46: "[h]:mm:ss", 47: "mm:ss.0", 48: "##0.0E+0"}

_LONGEST = 255  # Excel takes no longer format
_TOKEN = re.compile(
    r'"[^"]*"?|[\\!_*].|\[[^\]]*\]|general|g/通用格式|g/標準|am/pm|a/p|上午/下午|e[+-]|y+|m+|d+|h+|s+|e+|g+|b+|a{3,}|.',
    re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d*\.?\d+(?:e[+-]?\d+)?)\]")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
_PADDING = {"0": "0", "#": "", "?": " "}  # what each place of a digit shows when it has none
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_EXACT = Context(prec=1200, rounding=ROUND_HALF_UP)  # more digits than a float and a format have between them


class _Section(NamedTuple):
    tokens: list[str]  # a literal starts with a quotation mark; all others are in lower case
    test: Callable[[float], bool] | None
    is_time: bool


def shown_text(text: str, code: str) -> str:
    sections = _sections(code)
    if len(sections) < 4 and "@" not in sections[-1].tokens:
        return text
    if sections[-1].tokens == ["general"] or sections[-1].tokens.count("@") > 1:
        return text
    return "".join(text if token == "@" else _literal(token) for token in sections[-1].tokens)


def shown_number(value: float, code: str, from_1904: bool = False) -> str:
    """Where Excel would show only "####", the number is given plainly."""
    sections = [section for section in _sections(code)[:3] if "@" not in section.tokens]
    if not math.isfinite(value) or (choice := _choose(sections, value)) is None:
        return _general(value)
    section, signed = choice
    if "general" in section.tokens:
        text = "".join(_general(abs(value)) if token == "general" else _literal(token) for token in section.tokens)
    elif section.is_time:
        if not 0 <= abs(value) < 2_957_000:  # the year 9999
            return _general(value)
        text = _time(section.tokens, abs(value), from_1904)
    else:
        # Spreadsheets keep 15 digits; the rest is the noise of binary fractions.
        text, is_zero = _number(section.tokens, Decimal(f"{abs(value):.15g}"))
        signed = signed and not is_zero
    text = " ".join(text.split())
    return f"-{text}" if signed and value < 0 and text else text


def _general(value: float) -> str:
    text = f"{value:.15g}"
    return f"{Decimal(text):f}" if 1e-9 <= abs(value) < 1 else text.upper()


def _literal(token: str) -> str:
    return token.removeprefix('"')


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[_Section]:
    groups: list[list[str]] = [[]]
    for token in _TOKEN.findall(code if 0 < len(code) <= _LONGEST else "General"):
        if token == ";":
            groups.append([])
        else:
            groups[-1].append(token)
    # With no decimal point, currency or unit beside it, "12,553" is twelve and a half in much of the world.
    is_bare = all(re.fullmatch(r'[#0?,@]|[_*].|\[[^$].*|[\\"]?[-–—() ]*"?', t) for group in groups for t in group)
    return [_section(group, is_bare) for group in groups]


def _section(written: list[str], is_bare: bool) -> _Section:
    tokens, test, is_english = [], None, True
    for token in written:
        lower = token.lower()
        if token[0] == '"':
            tokens.append('"' + token.strip('"'))
        elif token[0] in "\\!_*" and len(token) == 2:
            tokens.append('"' + {"_": " ", "*": ""}.get(token[0], token[1]))
        elif condition := _CONDITION.fullmatch(lower):
            test = _test(condition[1], float(condition[2]))
        elif token.startswith("[$"):
            currency, _, locale = token[2:-1].partition("-")
            is_english = not locale or locale.lower().endswith(("09", "f800", "f400")) or locale.startswith("en")
            tokens.append('"' + currency)
        elif lower.startswith("g/"):
            tokens.append("general")
        elif re.fullmatch(r"[0#?.,%/@]|general|e[+-]|\[(h+|m+|s+)\]|[ymdhsegb]+|a{3,}|am?/pm?|上午/下午", lower):
            tokens.append(lower)
        elif token[0] != "[":  # which is a colour, or another script's numerals
            tokens.append('"' + token)
    fields = [at for at, token in enumerate(tokens) if re.fullmatch(r"\[?[ymdhsegb]+\]?|a{3,}", token)]
    if re.search("[0#?]", re.sub(r"s\]?\.0+", "", "".join(token for token in tokens if token[0] != '"'))):
        for at in fields:  # a unit that was typed without quotation marks
            tokens[at] = '"' + tokens[at]
        fields = []
    if fields:
        tokens = _unambiguous(tokens, fields, is_english)
    elif is_bare:
        last = max((at for at, token in enumerate(tokens) if token in _PADDING), default=0)
        tokens = [token for at, token in enumerate(tokens) if token != "," or at > last]
    return _Section(tokens, test, bool(fields))


def _test(sign: str, bound: float) -> Callable[[float], bool]:
    return lambda value: bool(_TESTS[sign](value, bound))


def _choose(sections: list[_Section], value: float) -> tuple[_Section, bool] | None:
    """The section for a value, and whether a minus is to be added. One that only negatives reach has its own."""
    usual = [_test(">=" if len(sections) == 2 else ">", 0), _test("<", 0)]
    for at, section in enumerate(sections):
        is_last = at == len(sections) - 1
        test = section.test or (None if is_last else usual[at])
        if test is None:
            before = sections[0].test or usual[0]
            return section, not (at == 1 and before(0) and before(math.inf))
        if test(value):
            return section, test(0) or test(math.inf)
    return None


def _number(tokens: list[str], value: Decimal) -> tuple[str, bool]:
    """The text, and whether it has rounded to zero."""
    places = [at for at, token in enumerate(tokens) if token in _PADDING]
    if not places:
        return "".join(map(_literal, tokens)), False
    kept: list[str] = []
    grouped, power = False, 2 * tokens.count("%")
    point = next((at for at, token in enumerate(tokens) if token in (".", "e+", "e-")), len(tokens))
    for at, token in enumerate(tokens):
        if token != "," or not kept or kept[-1] not in (*_PADDING, "."):
            kept.append(token)
        elif any(at < place < point for place in places):
            grouped = True
        elif at < point or at > places[-1]:
            power -= 3
    value = value.scaleb(power)
    if "/" in kept[1:-1] and kept[kept.index("/") - 1] in _PADDING:
        text = _fraction(kept, value, grouped)
        return text, not re.search("[1-9]", text.partition("/")[0])
    mark = next((at for at, token in enumerate(kept) if token in ("e+", "e-")), len(kept))
    point = kept.index(".") if "." in kept[:mark] else mark
    whole, decimals = kept[:point], kept[point + 1 : mark]
    count = sum(token in _PADDING for token in decimals)
    unit, suffix = Decimal(1).scaleb(-count), ""
    if mark < len(kept):
        step = max(1, sum(token in _PADDING for token in whole))
        rounded = Context(prec=step + count, rounding=ROUND_HALF_UP).plus(value)
        exponent = rounded.adjusted() // step * step if value else 0
        value = value.scaleb(-exponent)
        sign = "-" if exponent < 0 else kept[mark][1].strip("-")
        suffix = f"E{sign}{_whole(kept[mark + 1 :], str(abs(exponent)), False)}"
    value = value.quantize(unit, context=_EXACT)
    before, _, after = f"{value:f}".partition(".")
    digits = iter(after.rstrip("0"))
    tail = "".join(next(digits, _PADDING[token]) if token in _PADDING else _literal(token) for token in decimals)
    return _whole(whole, before.lstrip("0"), grouped) + ("." if point < mark else "") + tail + suffix, not value


def _whole(tokens: list[str], digits: str, grouped: bool) -> str:
    """Places fill from the right, and the first takes all the digits that are left."""
    if not any(token in _PADDING for token in tokens):
        tokens = [*tokens, "#"]
    first = next(at for at, token in enumerate(tokens) if token in _PADDING)
    backwards, count = [], 0
    for at in reversed(range(len(tokens))):
        if tokens[at] not in _PADDING:
            backwards.append(_literal(tokens[at]))
            continue
        taken, digits = (digits, "") if at == first else (digits[-1:], digits[:-1])
        for digit in reversed(taken or _PADDING[tokens[at]]):
            backwards.append(digit + "," if grouped and count and count % 3 == 0 and digit != " " else digit)
            count += 1
    return "".join(reversed(backwards))


def _fraction(tokens: list[str], value: Decimal, grouped: bool) -> str:
    start = bar = tokens.index("/")
    while start and tokens[start - 1] in _PADDING:
        start -= 1
    end = bar + 1
    while end < len(tokens) and re.fullmatch(r'[0#?]|"[1-9]', tokens[end]):
        end += 1
    below, suffix = "".join(map(_literal, tokens[bar + 1 : end])), "".join(map(_literal, tokens[end:]))
    if below.isdecimal() and int(below):
        denominator = int(below)
        numerator = math.floor(Fraction(value) * denominator + Fraction(1, 2))
    else:
        numerator, denominator = Fraction(value).limit_denominator(10 ** max(1, len(below)) - 1).as_integer_ratio()
    if not any(token in _PADDING for token in tokens[:start]):
        return f"{''.join(map(_literal, tokens[:start]))}{numerator}/{denominator}{suffix}"
    whole, numerator = divmod(numerator, denominator)
    text = _whole(tokens[:start], str(whole) if whole or not numerator else "", grouped)
    return text + (f"{numerator}/{denominator}" if numerator else "") + suffix


def _unambiguous(tokens: list[str], fields: list[int], is_english: bool) -> list[str]:
    """Calls minutes "n", and rewrites a date such as 3/1/24, which countries read differently, as 2024-03-01."""
    kinds = ["", *(tokens[at].strip("[")[0] for at in fields), ""]
    for index, at in enumerate(fields, 1):
        if tokens[at] in ("m", "mm") and (kinds[index - 1] == "h" or kinds[index + 1] == "s"):
            tokens[at] = "n" * len(tokens[at])
    dated = [at for at in fields if tokens[at][0] in "ymdegb"]
    parts = [tokens[at] for at in dated]
    named = any(part.startswith("mmm") for part in parts)
    in_figures = not named and any(part in ("m", "mm") for part in parts) and len(parts) > 1
    is_clear = parts[:1] == ["yyyy"] or any("月" in token for token in tokens)
    if (named and not is_english) or (in_figures and not is_clear) or any(part[0] in "egb" for part in parts):
        day = ['"-', "dd"] if "d" in parts or "dd" in parts else []
        end = dated[-1] + 1
        end += tokens[end : end + 1] in (['"日'], ['"月'], ['"年'])
        times = [token for at in fields if dated[0] < at < end and at not in dated for token in ('" ', tokens[at])]
        tokens[dated[0] : end] = ["yyyy", '"-', "mm", *day, *times]
    return tokens


def _time(tokens: list[str], value: float, from_1904: bool) -> str:
    decimals = min(tokens.count("0"), 3)
    seconds, rest = divmod(math.floor(value * 86400 * 10**decimals + 0.5), 10**decimals)
    days = seconds // 86400
    # Excel counts a 29 February 1900, which never was.
    day = (date(1904, 1, 1) if from_1904 else date(1899, 12, 30 + (days < 60))) + timedelta(days)
    hour, digits = seconds // 3600 % 24, iter(f"{rest:0{decimals}}")
    twelve = any(token in ("am/pm", "a/p", "上午/下午") for token in tokens)
    figures = {"m": day.month, "d": day.day, "h": (hour - 1) % 12 + 1 if twelve else hour}
    figures |= {"n": seconds // 60 % 60, "s": seconds % 60}
    texts = []
    for token in tokens:
        kind, size = token[0], len(token)
        if kind == "[":
            texts.append(f"{seconds // _SECONDS[token[1]]:0{size - 2}}")
        elif "/" in token[1:] and kind != '"':
            texts.append(token.upper().split("/")[hour >= 12])
        elif kind == "y":
            texts.append(str(day.year) if size > 2 else f"{day.year % 100:02}")
        elif kind in "mda" and size > 2:
            name = _MONTHS.split()[day.month - 1] if kind == "m" else _DAYS.split()[day.weekday()]
            texts.append(name[:3] if size == 3 else name)
        elif kind in figures:
            texts.append(f"{figures[kind]:0{min(size, 2)}}")
        else:
            texts.append(next(digits, "0") if token == "0" else _literal(token))
    return "".join(texts)
