"""What a scan looks for: one check, a checklist of the user's, or one that comes with gemlet."""

import csv
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple, TypeAlias

from gemlet.datasets.records import read_text
from gemlet.documents.qa.questions import asks_for_risks, language_of, listed_topic, subject_terms
from gemlet.documents.retrieval.terms import fold
from gemlet.errors import GemletError
from gemlet.plaintext import table_rows
from gemlet.tokenizer.tokenizer import check_text

SHIPPED = ("contract-risk-en", "contract-risk-zh")
MOST_CHECKS = 200
MOST_EXAMPLES = 200  # of one check, counting both kinds
MOST_CHARACTERS = 2000  # in a description or an example
_PROTECTIONS = 2  # a shipped checklist ends with so many checks that are not risks

_BULLET = re.compile(r"(?:[-*•]\s+(?:\[.\]\s+)?|\d{1,3}(?:[.)]\s+|、))")
_NAMED = re.compile(r"([^:：]{1,120})(?:：|:(?:\s+|$)|(?<![ -~]):)(.*)")
_EXAMPLE = re.compile(r"(?:(?P<yes>yes|是)|no|否)\s*[:：](?P<text>.*)", re.IGNORECASE)
_FILLER = re.compile(
    r"\b(?:all|clauses?|provisions?|contracts?|agreements?|part(?:y|ies)|either|rights?|ways?)\b"
    r"|所有|全部|条款|约定|一方|有权|权利|情形|情况|方式|条件"
)
_WRAPPED = re.compile(r"(?<=[a-z,])\n[ \t]+(?=[a-z])(?![^\n:]{0,40}:)")
_COLUMNS = {
    "name": ("name", "check", "名称", "检查项"),
    "description": ("description", "what", "question", "描述", "说明"),
    "examples": ("examples", "yes", "示例"),
    "counterexamples": ("counterexamples", "no", "反例"),
}


class Check(NamedTuple):
    name: str
    description: str
    examples: tuple[str, ...] = ()  # clauses that meet it
    counterexamples: tuple[str, ...] = ()  # clauses that come close, and do not


Checks: TypeAlias = str | Mapping[str, str] | Iterable[Check]


def one_check(what: str) -> list[Check]:
    """Risk is no one thing that a clause could resemble, so asking for it gives the shipped checks for risks."""
    if not check_text(what).strip():
        raise GemletError("Say what to look for, such as 'a right to terminate'.")
    if asks_for_risks(what):
        return shipped(f"contract-risk-{language_of(what)}")[:-_PROTECTIONS]
    return _checked([Check(what.strip(), listed_topic(what) or what.strip())])


def checks_of(given: Checks) -> list[Check]:
    if isinstance(given, str):
        return one_check(given)
    if isinstance(given, Mapping):
        return _checked(_from_value(given))
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(one, Check) for one in listed):
        raise GemletError("The checks must be a string, a mapping of names to descriptions, or a list of Check.")
    return _checked(listed)


def with_examples(check: Check) -> Check:
    """One that has none takes those of a shipped check of the same name, if there is one."""
    if not check.examples and (wanted := _naming(check.description)):
        for known in _known():
            if wanted in map(_naming, known.name.split(" / ")):
                missing = *known.counterexamples, *check.counterexamples
                return check._replace(examples=(known.description, *known.examples), counterexamples=missing)
    return check


@cache
def _known() -> list[Check]:
    return [*_own("topics"), *(check for name in SHIPPED for check in shipped(name))]


def _naming(text: str) -> set[str]:
    """With its negations, or "no cap on liability" would be a name for a cap."""
    return subject_terms(_FILLER.sub("，", folded := fold(text))) | set(re.findall(r"\bno\b|\bnot\b|n't|没有", folded))


def _own(name: str) -> list[Check]:
    return parse_checklist(Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8"), name)


def shipped(name: str) -> list[Check]:
    """Its checks are of different kinds, so each learns from the others' examples what it is not."""
    if name not in SHIPPED:
        raise GemletError(f"There is no checklist called {name!r:.40}; gemlet has {' and '.join(SHIPPED)}.")
    checks = _own(name)
    rivals = [[text for other in checks if other is not check for text in other.examples] for check in checks]
    return [
        check._replace(counterexamples=(*check.counterexamples, *others))
        for check, others in zip(checks, rivals, strict=True)
    ]


def read_checklist(name: str | os.PathLike[str]) -> list[Check]:
    """From a file, or else the one of that name that comes with gemlet."""
    if not (path := Path(name)).exists():
        if os.fspath(name) in SHIPPED:
            return shipped(os.fspath(name))
        raise GemletError(f"There is no checklist at {os.fspath(name)!r}; gemlet has {' and '.join(SHIPPED)}.")
    return parse_checklist(read_text(path), str(path))


def parse_checklist(text: str, file_name: str) -> list[Check]:
    """The suffix of `file_name` gives the format."""
    suffix = PurePath(file_name).suffix.lower()
    try:
        if suffix == ".json" or text.lstrip().startswith(("{", '["', "[{")):
            return _checked(_from_value(json.loads(text)))
        if suffix == ".toml":
            return _checked(_from_value(tomllib.loads(text)))
        return _checked(_from_table(text) if suffix in (".csv", ".tsv") else _from_lines(text))
    except GemletError as error:
        raise GemletError(f"{file_name}: {error}") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise GemletError(f"{file_name} cannot be read as a checklist: {str(error).rstrip('.')}.") from None


def _from_lines(text: str) -> list[Check]:
    checks: list[Check] = []
    for line in map(str.strip, _WRAPPED.sub(" ", text).splitlines()):
        if line.startswith("#") or not any(map(str.isalnum, line)):
            continue
        line = line[bullet.end() :] if (bullet := _BULLET.match(line)) else line
        if (example := _EXAMPLE.fullmatch(line)) and checks:
            kind = "examples" if example["yes"] else "counterexamples"
            checks[-1] = checks[-1]._replace(**{kind: (*getattr(checks[-1], kind), example["text"].strip())})  # type: ignore[arg-type]
        elif named := _NAMED.fullmatch(line):
            name, description = (part.strip(" \t*\"'") for part in named.groups())
            checks += [Check(name, description)] if description else []  # or else it is a heading
        else:
            checks.append(Check(line, line))
        if len(checks) > MOST_CHECKS or (checks and sum(map(len, checks[-1][2:])) > MOST_EXAMPLES):
            break
    has_title = len(checks) > 2 and [check.name == check.description for check in checks] == [True] + [False] * (
        len(checks) - 1
    )
    return checks[1:] if has_title and re.search(r"(?i)check\s?list|清单", checks[0].name) else checks


def _from_table(text: str) -> Iterator[Check]:
    rows = [cells for _, cells in table_rows(text) if any(map(str.strip, cells))]
    names = {*_COLUMNS["name"], *_COLUMNS["description"]}
    header = next((at for at, cells in enumerate(rows) if names & {cell.strip().casefold() for cell in cells}), None)
    if header is None:
        raise GemletError("A table of checks needs a header row with the columns name and description.")
    return (_from_fields(dict(zip(rows[header], cells, strict=False))) for cells in rows[header + 1 :])


def _from_value(value: object) -> list[Check]:
    if isinstance(value, Mapping):
        if listed := [
            inner for key, inner in value.items() if key in ("check", "checks") and not isinstance(inner, str)
        ]:
            return _from_value(listed[0])
        return [
            _from_fields({"name": name, **(one if isinstance(one, Mapping) else {"description": one})})
            for name, one in value.items()
        ]
    if not isinstance(value, list):
        raise GemletError("A checklist must map names to descriptions, or list the checks.")
    return [_from_fields(one if isinstance(one, Mapping) else {"name": one}) for one in value]


def _from_fields(given: Mapping[str, object]) -> Check:
    folded = {str(key).strip().casefold(): value for key, value in given.items()}
    name, description, *both = (next((folded[key] for key in keys if key in folded), "") for keys in _COLUMNS.values())
    if not isinstance(name, str) or not isinstance(description, str):
        raise GemletError("A check's name and description must be text.")
    listed = [one.splitlines() if isinstance(one, str) else one for one in both]
    if not all(isinstance(one, list) and all(isinstance(text, str) for text in one) for one in listed):
        raise GemletError(f"The examples of {name!r:.40} must be a list of texts.")
    examples, counterexamples = (tuple(filter(None, map(str.strip, one))) for one in listed)  # type: ignore[call-overload]
    return Check(name.strip() or description.strip(), description.strip() or name.strip(), examples, counterexamples)


def _checked(given: Iterable[Check]) -> list[Check]:
    checks, names = list(given), set()
    if not checks or len(checks) > MOST_CHECKS:
        raise GemletError(f"A checklist needs from 1 to {MOST_CHECKS} checks.")
    for check in checks:
        texts = [check.name, check.description, *check.examples, *check.counterexamples]
        if not all(check_text(text).strip() for text in texts):
            raise GemletError("A check, or one of its examples, is empty.")
        if len(texts) - 2 > MOST_EXAMPLES or max(map(len, texts)) > MOST_CHARACTERS:
            limits = f"{MOST_EXAMPLES} examples, and {MOST_CHARACTERS:,} characters in each text"
            raise GemletError(f"The check {check.name!r:.40} is over the limits of {limits}.")
        if check.name in names:
            raise GemletError(f"Two checks are called {check.name!r:.40}.")
        names.add(check.name)
    return checks
