"""Equations on one line, as a person would type them: (a+b)/2, 10^6, √(x), ∑_(i=1)^n x_i."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from gemlet.documents.readers.symbols import UNKNOWN, as_drawn

_SIMPLE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]|[^\W\da-zA-Z_]+|[∞′″*+−-]|\([^()]*\)")


def from_office(element: Element, run_text: Callable[[Element], str]) -> str:
    """Office's own markup. `run_text` reads a run, which may be hidden or struck like any other."""

    def part(name: str) -> str:
        return "".join(from_office(child, run_text) for child in element.findall(name))

    def setting(name: str, default: str) -> str:
        found = element.find(f"{element.tag}Pr/{name}")
        return default if found is None else found.get("val", "")

    match element.tag:
        case "r":
            return run_text(element)
        case "f" if setting("type", "") == "noBar":
            return f"{part('num')}; {part('den')}"
        case "f":
            return _fraction(part("num"), part("den"))
        case "sSup" | "sSub" | "sSubSup":
            return _base(part("e")) + _scripts(part("sub"), part("sup"))
        case "sPre":
            return f"{_scripts(part('sub'), part('sup'))} {part('e')}"
        case "rad":
            return _root(part("e"), part("deg"))
        case "nary":
            return f"{setting('chr', '∫')}{_scripts(part('sub'), part('sup'))} {part('e')}"
        case "d":
            inside = setting("sepChr", "|").join(from_office(child, run_text) for child in element.findall("e"))
            return setting("begChr", "(") + inside + setting("endChr", ")")
        case "func":
            return f"{part('fName')} {part('e')}"
        case "limLow":
            return part("e") + _scripts(part("lim"), "")
        case "limUpp":
            return part("e") + _scripts("", part("lim"))
        case "acc" | "bar":
            return _grouped(part("e")) + setting("chr", "\u0302" if element.tag == "acc" else "\u0305")
        case "phant" if setting("show", "") in ("0", "off", "false"):
            return ""
    children = [child for child in element if not child.tag.endswith("Pr")]
    return _joined(element.tag, [from_office(child, run_text) for child in children])


def from_mathml(element: Element) -> str:
    if element.tag in ("annotation", "annotation-xml", "mphantom"):
        return ""
    parts = list(map(from_mathml, element))
    match element.tag, parts:
        case "mfrac", [above, below]:
            return _fraction(above, below)
        case "msup" | "mover", [base, high]:
            return _base(base) + _scripts("", high)
        case "msub" | "munder", [base, low]:
            return _base(base) + _scripts(low, "")
        case "msubsup" | "munderover", [base, low, high]:
            return _base(base) + _scripts(low, high)
        case "mroot", [inside, degree]:
            return _root(inside, degree)
        case "msqrt", _:
            return _root(_joined("", parts), "")
        case "mfenced", _:
            return element.get("open", "(") + ", ".join(parts) + element.get("close", ")")
    return (element.text or "").strip() + _joined(element.tag, parts)


def from_field(instruction: str) -> str:
    """What a field of Word's shows, if it is of a kind that stores no result."""
    name, _, rest = instruction.strip().partition(" ")
    if name.upper() == "SYMBOL" and (code := re.match(r" *(0x[\da-fA-F]{1,4}|[1-9]\d{0,4})", rest)):
        font = re.search(r'\\f *(?:"([^"]*)"|(\S+))', rest)
        return as_drawn(chr(int(code[1], 0)), (font[1] or font[2] or "") if font else "")
    if name.upper() == "MACROBUTTON":
        return rest.strip().partition(" ")[2]
    if name.upper() != "EQ":
        return ""
    if found := re.fullmatch(r" *\\(f|o(?: ?\\a[cdlr])?) ?\(([^(),;]*)[,;]([^(),;]*)\)", rest, re.IGNORECASE):
        if found[1].lower() == "f":
            return _fraction(found[2], found[3])
        # One sign over another, which is how East Asian editions tick a box or ring a number.
        return {"□√": "☑", "□✓": "☑", "□×": "☒"}.get(found[2] + found[3], f"({found[3]})")
    ruby = re.search(r"\\s\\up ?\d+\([^()]*\)[,;]([^()]*)\)$", rest)
    return ruby[1] if ruby else UNKNOWN


def _joined(tag: str, parts: list[str]) -> str:
    if separator := {"m": "; ", "eqArr": "; ", "oMathPara": "; ", "mtable": "; ", "mr": ", ", "mtr": ", "}.get(tag):
        return separator.join(parts)
    texts: list[str] = []
    for part in filter(None, parts):
        # 2 and 1/3 are not 21/3, and x^2 before y is not x^2y.
        if texts and texts[-1][-1].isalnum() and part[0].isalnum() and re.search("[/^_]", texts[-1] + part[:2]):
            is_script = part[1:2] in ("^", "_") and not re.search("[/^_]", texts[-1])
            texts.append(" " if not is_script or part[0].isdecimal() else "")
        elif texts and texts[-1][-1].isdecimal() and part[0].isdecimal() and re.search("[/^_]", part):
            texts.append(" ")
        texts.append(part)
    return "".join(texts)


def _grouped(text: str) -> str:
    text = text.strip()
    return text if _SIMPLE.fullmatch(text) else f"({text})"


def _base(text: str) -> str:
    return _grouped(text) if re.search(r"[-+−/^×⋅]", text[1:]) else text


def _fraction(above: str, below: str) -> str:
    return f"{_grouped(above)}/{_grouped(below)}"


def _root(inside: str, degree: str) -> str:
    sign = {"": "√", "2": "√", "3": "∛", "4": "∜"}.get(degree.strip())
    return f"{sign}({inside})" if sign else f"({inside})^(1/{_grouped(degree)})"


def _scripts(low: str, high: str) -> str:
    return "".join(mark + _grouped(text) for mark, text in (("_", low), ("^", high)) if text.strip())
