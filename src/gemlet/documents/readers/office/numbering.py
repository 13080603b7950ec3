"""The clause numbers that Word computes for display, and does not store in the text."""

import re
from xml.etree.ElementTree import Element

from gemlet.documents.readers.office.archive import value
from gemlet.documents.readers.symbols import as_drawn

LONGEST_LABEL = 255  # more than word processors allow; a label repeats in every item of its list
_DIGITS = "零一二三四五六七八九"
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_SERIES = {"decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳", "ideographTraditional": "甲乙丙丁戊己庚辛壬癸"}
_SERIES["decimalEnclosedCircleChinese"] = _SERIES["decimalEnclosedCircle"]
_SERIES |= {
    "chineseLegalSimplified": "壹贰叁肆伍陆柒捌玖",
    "ideographLegalTraditional": "壹貳參肆伍陸柒捌玖",
    "ideographDigital": _DIGITS[1:],
    "ideographZodiac": "子丑寅卯辰巳午未申酉戌亥",
    "decimalEnclosedParen": "".join(map(chr, range(ord("⑴"), ord("⒇") + 1))),
    **dict.fromkeys(("aiueo", "aiueoFullWidth"), "アイウエオカキクケコサシスセソタチツテトナニヌネノ"),
    **dict.fromkeys(("iroha", "irohaFullWidth"), "イロハニホヘトチリヌルヲワカヨタレソツネナラム"),
    "ganada": "가나다라마바사아자차카타파하",
    "russianLower": "абвгдежзиклмнопрстуфхцчшщ",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩ",
    "chicago": "*†‡§",
}


class Numbering:
    def __init__(self, definitions: Element) -> None:
        self._shapes = {shape.get("abstractNumId"): shape for shape in definitions.findall("abstractNum")}
        # A shape may only name a list style, which another defines.
        styled = {value(shape, "styleLink"): shape for shape in self._shapes.values() if value(shape, "styleLink")}
        self._shapes = {key: styled.get(value(shape, "numStyleLink"), shape) for key, shape in self._shapes.items()}
        self._lists = {item.get("numId"): item for item in definitions.findall("num")}
        self._counts: dict[str, dict[int, int]] = {}  # lists of one shape go on from each other
        self._begun: set[tuple[str, int]] = set()

    def next(self, name: str, level: int) -> str:
        """The label of the next paragraph of a list."""
        if (item := self._lists.get(name)) is None or (own := self._level(item, level)) is None:
            return ""
        counts = self._counts.setdefault(value(item, "abstractNumId"), {})
        counts[level] = counts[level] + 1 if level in counts else int(value(own, "start") or 0)
        restart = value(item, f"lvlOverride[@ilvl='{level}']/startOverride")
        if restart and (name, level) not in self._begun:
            counts[level] = int(restart)
        self._begun.add((name, level))
        for deeper in [other for other in counts if other > level]:
            del counts[deeper]
        if value(own, "numFmt") == "bullet":
            font = own.find("rPr/rFonts")
            return bullet(value(own, "lvlText"), "" if font is None else font.get("ascii", ""))

        def part(match: re.Match[str]) -> str:
            shown = self._level(item, at := int(match[1]) - 1)
            count = counts.setdefault(at, int(value(shown, "start") or 1))
            return spell(count, value(shown, "numFmt") if own.find("isLgl") is None else "decimal")

        return re.sub(r"%([1-9])", part, value(own, "lvlText")[:LONGEST_LABEL])

    def _level(self, item: Element, level: int) -> Element | None:
        if (own := item.find(f"lvlOverride[@ilvl='{level}']/lvl")) is not None:
            return own
        shape = self._shapes.get(value(item, "abstractNumId"))
        return None if shape is None else shape.find(f"lvl[@ilvl='{level}']")


def note_mark(kind: str, number: int, form: str = "") -> str:
    """It stands both in the text and before its note. `kind` is "footnote" or "endnote"."""
    return "^" + spell(number, form or ("lowerRoman" if kind == "endnote" else "decimal"))


def bullet(sign: str, font: str) -> str:
    """Boxes and ticks say something. Other bullets are all alike."""
    sign = as_drawn(sign, font).strip()
    return sign if sign in ("☐", "☑", "☒", "✓", "✗") else "•"


def spell(number: int, form: str) -> str:
    if form == "none":
        return ""
    if not 0 < number < 1000:
        return str(number)
    text = f"{number:02}" if form == "decimalZero" else str(number)
    if number <= len(_SERIES.get(form, "")):
        text = _SERIES[form][number - 1]
    elif form.endswith("Letter"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman"):
        text = ""
        for letters, worth in _ROMAN.items():
            text, number = text + letters * (number // worth), number % worth
    elif "Counting" in form:
        places = zip(f"{number:03}", ("百", "十", ""), strict=True)
        text = "".join("零" if digit == "0" else _DIGITS[int(digit)] + unit for digit, unit in places).strip("零")
        text = text.removeprefix("一") if 10 <= number < 20 else text
    return text.upper() if form.startswith("upper") else text
