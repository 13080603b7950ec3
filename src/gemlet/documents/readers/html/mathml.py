"""MathML on one line: 1/3, 10^6, x_1, √2."""

import re
from itertools import pairwise

from selectolax.lexbor import LexborNode

_SILENT = {"annotation", "annotation-xml", "mphantom", "-comment"}
_INVISIBLE = dict.fromkeys(range(0x2061, 0x2065))  # the operators that are implied
_FORMS = {
    "mfrac": "{}/{}",
    "msup": "{}^{}",
    "msub": "{}_{}",
    "msubsup": "{}_{}^{}",
    "munder": "{}_{}",
    "munderover": "{}_{}^{}",
    "mroot": "{}^(1/{})",
}
_SEPARATORS = {"mtable": "; ", "mtr": ", ", "mfenced": ", "}


def formula(math: LexborNode) -> str:
    texts: dict[int, str] = {}
    for node in reversed(list(math.traverse(include_text=True))):  # children before their parents
        tag = (node.tag or "").rpartition(":")[2]
        parts = [text for child in node.iter(include_text=True) if (text := texts.pop(child.mem_id, ""))]
        if node.is_text_node:
            text = " ".join((node.text_content or "").translate(_INVISIBLE).split())
        elif tag in _SILENT:
            text = ""
        elif tag in _FORMS and _FORMS[tag].count("{}") == len(parts):
            text = _FORMS[tag].format(*map(_grouped, parts))
        else:
            text = _SEPARATORS[tag].join(parts) if tag in _SEPARATORS else _row(parts)
            text = {"msqrt": f"√{_grouped(text)}", "mfenced": f"({text})", "mtable": f"[{text}]"}.get(tag, text)
        texts[node.mem_id] = text
    return texts[math.mem_id]


def _row(parts: list[str]) -> str:
    """A space keeps 2 and 1/3 from becoming 21/3, x^2 and y from becoming x^2y, and words apart."""
    joined = parts[:1]
    for before, part in pairwise(parts):
        touch = before[-1].isalnum() and part[0].isalnum()
        is_open = re.search(r"[/^_√]\w+$|[a-z]{2}$", before[-40:]) or re.match(r"\w+/|[a-z]{2}", part)
        joined.append(f" {part}" if touch and is_open else part)
    return "".join(joined)


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"[-−]?(?:[\d.]+|[^\W\d]+)|.|\([^()]*\)", text) else f"({text})"
