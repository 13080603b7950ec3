"""Runs a chat template in Jinja's sandbox, with the settings and helpers that transformers gives it."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemlet.errors import CheckpointError
from gemlet.formats.files import one_line


class Template:
    def __init__(self, source: str, **constants: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            tree = sandbox.parse(source)
            _end_finished_scans(tree)
            self._template = sandbox.from_string(tree, helpers | constants)
        except Exception as error:
            raise CheckpointError(f"The model's chat template is not valid Jinja ({one_line(error)}).") from error

    def render(self, messages: list[dict[str, Any]], *, thinking: bool = False, tools: object = None) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=True, enable_thinking=thinking
            )
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise CheckpointError(f"The model's chat template failed on these messages ({one_line(error)}).") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's verdict on an attribute depends only on its name and its owner's type, and takes most of a render."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _end_finished_scans(tree: nodes.Template) -> None:
    """Adds a `break` to each loop whose whole body is `{% if not state.found %}...{% endif %}`.

    Once that test fails nothing runs that could change it. Gemma 4's templates search for each message's neighbour
    in such a loop, which would otherwise make their time quadratic in the number of messages.
    """
    for loop in tree.find_all(nodes.For):
        match loop:
            case nodes.For(
                target=nodes.Name(name=variable),
                body=[
                    nodes.If(
                        test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=state))), elif_=[], else_=[]
                    ) as only
                ],
                else_=[],
            ) if state not in (variable, "loop"):
                only.else_ = [nodes.Break(lineno=only.lineno)]


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
