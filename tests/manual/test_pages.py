"""The manual agrees with itself and with the command line."""

import re
import runpy
from pathlib import Path

import pytest

from gemlet.cli import COMMANDS
from tests.manual.pages import PAGES, ROOT, prose

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def reference() -> str:
    return runpy.run_path(str(ROOT / "docs" / "commands.py"))["reference"]()


def links(page: Path) -> list[str]:
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_command_reference_is_current(reference):
    written = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert written == reference, "The commands' help has changed: run `python docs/commands.py`."


@every_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert [page.name for page in PAGES if page != readme and page not in linked] == []


@every_page
def test_commands_and_options_in_sentences_exist(page, reference):
    """An option on its own may also be that of a script in the repository."""
    scripts = "".join(file.read_text() for folder in ("benchmarks", "fuzz") for file in ROOT.glob(f"{folder}/*.py"))
    sections = re.findall(r"^## gemlet (\w+)(.*?)(?=^## )", reference, re.MULTILINE | re.DOTALL)
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if command := re.match(r"gemlet ([a-z]+)", span):
            assert command[1] in COMMANDS, span
            known = "".join(text for name, text in sections if name == command[1])
        elif span.startswith("--"):
            known = reference + scripts
        else:
            continue
        assert _options(span) <= _options(known) | {"--help", "--version"}, span


def test_the_chinese_readme_has_the_same_figures():
    """It may leave some out."""
    chinese, english = (re.findall(r"\d[\d,]*\.\d+×?", prose(ROOT / name)) for name in ("README.zh.md", "README.md"))
    remaining = iter(english)
    assert chinese and [figure for figure in chinese if figure not in remaining] == []


def _options(text: str) -> set[str]:
    return set(re.findall(r"--[a-z][a-z-]*", text))
