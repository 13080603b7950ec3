"""The manual agrees with itself, with the command line and with the source tree."""

import re
import runpy
from pathlib import Path

import pytest

from gemlet.cli import COMMANDS
from tests.manual.pages import PAGES, ROOT, name, prose

PACKAGE = ROOT / "src" / "gemlet"
every_page = pytest.mark.parametrize("page", PAGES, ids=name)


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
    written = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    assert written == reference, "The commands' help has changed: run `python docs/commands.py`."


@every_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize("index", [ROOT / "README.md", ROOT / "docs" / "README.md"], ids=name)
def test_the_readme_links_to_every_page(index):
    linked = {index.parent / link.partition("#")[0] for link in links(index)}
    below = [page for page in PAGES if page.is_relative_to(index.parent) and page != index]
    assert [name(page) for page in below if page not in linked] == []


@every_page
def test_source_paths_exist(page):
    """A path may start from the repository or the package, and a bare file name may be anywhere in the package."""
    spans = " ".join(re.findall(r"`([^`]+)`", prose(page)))
    for path in re.findall(r"(?<![\w/.-])(?:src|csrc|tests|benchmarks|deploy|docs|fuzz|\.ci|\.github)/[\w./-]*", spans):
        assert (ROOT / path).exists(), path
    for path in re.findall(r"[\w./-]+\.(?:py|cpp|h)\b", spans):
        anywhere = "/" not in path and any(PACKAGE.rglob(path))
        assert (ROOT / path).is_file() or (PACKAGE / path).is_file() or anywhere, path


def test_the_architecture_page_names_every_package_and_only_real_code():
    spans = re.findall(r"`([^`]+)`", prose(ROOT / "docs/internals/architecture.md"))
    assert {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")} <= set(spans)
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("csrc/**/*.h")]
    words = set(re.findall(r"\w+", "".join(file.read_text(encoding="utf-8") for file in files)))
    for span in spans:
        if span.endswith("/"):
            assert (ROOT / span).is_dir() or (PACKAGE / span).is_dir(), span
        elif re.fullmatch(r"[\w.]+", span) and not span.endswith((".py", ".toml")):
            assert set(span.split(".")) <= words, span


def test_pages_that_the_code_cites_exist():
    folders = ("src", "tests", "benchmarks", "fuzz", "deploy")
    for file in (file for folder in folders for kind in ("py", "yml") for file in ROOT.glob(f"{folder}/**/*.{kind}")):
        for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text(encoding="utf-8")):
            assert (ROOT / page).exists(), f"{name(file)}: {page}"


def test_every_variable_of_gemlet_is_in_the_reference():
    source = "".join(file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py"))
    stated = re.findall(r"`(GEMLET_\w+)`", prose(ROOT / "docs/reference/environment.md"))
    assert set(re.findall(r'"(GEMLET_\w+)"', source)) == set(stated)


@every_page
def test_commands_and_options_in_sentences_exist(page, reference):
    """An option on its own may also be that of a script in the repository."""
    scripts = "".join(file.read_text() for folder in ("benchmarks", "fuzz") for file in ROOT.glob(f"{folder}/*.py"))
    sections = re.findall(r"^## gemlet (\w+)(.*?)(?=^## )", reference, re.MULTILINE | re.DOTALL)
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if command := re.match(r"gemlet ([a-z]+)", span):
            assert command[1] in COMMANDS, span
            known = "".join(text for heading, text in sections if heading == command[1])
        elif span.startswith("--"):
            known = reference + scripts
        else:
            continue
        assert _options(span) <= _options(known) | {"--help", "--version"}, span


def test_the_chinese_readme_has_the_same_figures():
    """It may leave some out."""
    chinese, english = (re.findall(r"\d[\d,]*\.\d+×?", prose(ROOT / file)) for file in ("README.zh.md", "README.md"))
    remaining = iter(english)
    assert chinese and [figure for figure in chinese if figure not in remaining] == []


def _options(text: str) -> set[str]:
    return set(re.findall(r"--[a-z][a-z-]*", text))
