"""The arithmetic that a question asks for, and working an expression out in decimals."""

import ast
import operator
import re
from decimal import Decimal
from typing import Literal, NamedTuple

from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.results import Citation

Operation = Literal["growth", "average", "change", "ratio", "share", "sum"]

# The first that matches takes its words, so "percentage change" is not also a change.
_WORDING: dict[Operation, str] = {
    "growth": r"""(?:percentage|percent|%)\s*(?:of\s)?(?:the\s)?(?:change|increase|decrease|growth|difference|decline)
        (?:\s?/\s?\(?decrease\)?)? | growth\srate | by\swhat\spercent(?:age)?
        | \bin\s(?:percent|percentage\sterms|%)(?=\W*$)
        | 增长率|增幅|降幅|变[化动]率|(?:增长|增加|下降|减少)了?百分之""",
    "average": r"(?<!weighted[-\s])\baverage\b | (?<!加权)平均",
    "change": r"""\b(?:change[ds]?|increased?|decreased?|differences?|grow|declined?|rise|fall)\b
        | \bhow\smuch\s(?:more|less|higher|lower)\b | 增加|增长|减少|下降|变化|变动|相差|差额|[多少高低]了?多少""",
    "ratio": r"\bratio\b | 比率|比值|几倍",
    "share": r"\b(?:proportion|percentage|percent|share)\s(?:of|constitution)\b | \bproportion\b | 占",
    "sum": r"\b(?:sum|total|combined|altogether)\b | 合计|总共|一共|总和|之和|总计",
}
_NO_FIGURE = re.compile(
    r"^\W*(?:why|which|who|when|where|did|does|is|was|in which|in what|how (?:is|are|does|do|was|were)\b)"
    r"|\b(?:which|respective(?:ly)?|caused?|led|drove|driven|contributed|reasons?|factors?|due to|attributed)\b"
    r"|为什么|原因|哪|如何|是否|分别",
    re.IGNORECASE,
)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Worked(NamedTuple):
    text: str
    working: str
    citations: list[Citation]
    support: float
    read: list[Excerpt]


def operations_in(question: str) -> tuple[list[Operation], str]:
    """With the rest of the question."""
    found: list[Operation] = []
    for name, pattern in () if _NO_FIGURE.search(question) else _WORDING.items():
        question, count = re.subn(pattern, " ", question, flags=re.VERBOSE | re.IGNORECASE)
        found += [name] if count else []
    return found, question


def written(value: Decimal) -> str:
    return f"({value:f})" if value < 0 else f"{value:f}"


def expression_for(operation: Operation, values: list[Decimal]) -> str:
    terms = list(map(written, values))
    if operation in ("sum", "average"):
        return " + ".join(terms) if operation == "sum" else f"({' + '.join(terms)}) / {len(terms)}"
    if operation == "growth" and values[1] < 0 <= values[0]:  # from a loss to a profit is up
        return f"({terms[0]} - {terms[1]}) / {-values[1]:f} * 100"
    forms = {
        "change": "{0} - {1}",
        "growth": "({0} - {1}) / {1} * 100",
        "ratio": "{0} / {1}",
        "share": "{0} / {1} * 100",
    }
    return forms[operation].format(*terms)


def evaluate(expression: str) -> Decimal:
    """Raises `ArithmeticError` on a division by zero. The expression comes from a grammar, and is never run."""

    def value(node: ast.expr) -> Decimal:
        if isinstance(node, ast.BinOp):
            return Decimal(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
        return Decimal(expression[node.col_offset : node.end_col_offset])

    return value(ast.parse(expression, mode="eval").body)


def result_text(value: Decimal, unit: str) -> str:
    """Exact if that takes at most four decimals, and otherwise to two, or to three digits of a small number."""
    places = 4 if value == round(value, 4) else max(2, 2 - value.adjusted())
    number = f"{round(value, places).normalize() + 0:,f}"
    return f"{number} {unit}" if unit.isascii() and unit.isalpha() else number + unit


def working_text(expression: str, value: Decimal) -> str:
    sign = "=" if value == round(value, 4) else "≈"
    return f"{expression.replace('*', '×')} {sign} {result_text(value, '')}"
