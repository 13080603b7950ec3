"""What a schema allows in a string, as a terminal of Lark, for notations in which the string is not JSON's."""

import re
from typing import Any

_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_MINUTE})"
_DAYS = "[0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))])
_PLAIN = f"[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}}"  # RFC 3986
_PATH = f"({_PLAIN}|[:@/])*"
_AUTHORITY = rf"(({_PLAIN}|:)*@)?(({_PLAIN})*|\[({_IPV6})\])(:[0-9]*)?"
_QUERY = f"({_PLAIN}|[:@/?])*"

# The formats that llguidance enforces in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P(({_DAYS})({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//{_AUTHORITY}(/{_PATH})?|/?(({_PLAIN}|[:@]){_PATH})?)(\?{_QUERY})?(#{_QUERY})?",
}

_LENGTHS = {"email": "[^@]{1,64}@.{1,189}", "hostname": ".{1,253}"}

_ANY_TEXT = "(?s:.*)"


def text_patterns(schema: dict[str, Any]) -> list[str] | None:
    """The regular expressions that the whole string must match, for its format and its pattern. None if unknown."""
    from llguidance import regex_to_lark

    patterns = []
    if "format" in schema:
        if (name := str(schema["format"])) not in FORMATS:
            return None
        patterns += [table[name] for table in (FORMATS, _LENGTHS) if name in table]
    if "pattern" in schema:
        if not isinstance(pattern := schema["pattern"], str):
            return None
        # A schema's pattern is searched for, so any text may stand at an end that it does not anchor.
        before = "" if pattern.startswith("^") else _ANY_TEXT
        after = "" if re.sub(r"(?s)\\.", "_", pattern).endswith("$") else _ANY_TEXT
        patterns.append(f"{before}(?:{pattern}){after}")
    return [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
