"""Fonts that draw signs in the places of letters: in Symbol, "m" looks like "μ"."""

import re

UNKNOWN = "\ufffd"


def _from(rows: dict[int, str]) -> dict[int, str]:
    return {0x20: " "} | {start + at: sign for start, signs in rows.items() for at, sign in enumerate(signs)}


_SYMBOL = _from(
    {
        0x21: "!∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪",
        0xF1: "⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭",
    }
)
# Of the picture fonts, only the signs that carry meaning in a document: boxes, ticks, arrows, bullets and numbers.
_WINGDINGS = _from(
    {0x21: "✏✂", 0x28: "☎✆✉✉", 0x41: "✌👌👍👎☜☞☝☟✋☺😐☹", 0x6C: "●❍■□□❑❒⬧⧫◆❖⬥☒"}
    | {0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿", 0x9E: "·•▪○○○◉◎○▪☐", 0xAA: "✦★✶", 0xD7: "⮘➢"}
    | {0xDF: "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⇔⇕", 0xFB: "✗✓☒☑"}
)
_FONTS = {
    "symbol": _SYMBOL,
    "symbolmt": _SYMBOL,
    "wingdings": _WINGDINGS,
    "wingdings2": _from({0x4F: "✗✓☒☑☒☒", 0x69: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿", 0x95: "••●●○○○◉◉", 0xA1: "■■☐☐☐☐"}),
    "wingdings3": _from({0x21: "←→↑↓↖↗↙↘", 0x66: "←→↑↓↖↗↙↘↔↕▲▼△▽◀▶◁▷"}),
    "webdings": _from({0x33: "◀▶▲▼", 0x61: "✓", 0x63: "☐", 0x67: "■", 0x6E: "●", 0x72: "✗"}),
    "zapfdingbats": _from({0x33: "✓✔✕✖✗✘", 0x48: "★", 0x6C: "●❍■❏❐❑❒▲▼◆❖"}),
}
_MOVED = re.compile("[\uf020-\uf0ff]")  # Windows keeps the signs of such fonts in this private range
_EITHER = re.compile("[ -\x9f\xa1-\xff\uf020-\uf0ff]")


def is_symbolic(font: str) -> bool:
    return _key(font) in _FONTS


def as_drawn(text: str, font: str) -> str:
    """What `text` looks like in `font`. A sign that has no known character becomes `UNKNOWN`."""
    if (signs := _FONTS.get(_key(font))) is None:
        return text if text.isascii() else _MOVED.sub(UNKNOWN, text)
    return _EITHER.sub(lambda match: signs.get(ord(match[0]) & 0xFF, UNKNOWN), text)


def in_fonts(text: str, font: str, sign_font: str) -> str:
    """For a run of a slide or a drawing, which has a second font for the signs of the private range."""
    if is_symbolic(font):
        return as_drawn(text, font)
    return "".join(as_drawn(sign, sign_font) if sign > "\uf000" else sign for sign in text)


def join_surrogates(text: str) -> str:
    """Formats that count in UTF-16 give the two halves of a character separately."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _key(font: str) -> str:
    return font.replace(" ", "").strip("'\"").lower()
