import pytest

from gemlet import hub
from gemlet.cli.progress import Progress
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.retrieval import index, members
from tests.documents.qa.conftest import EXAMPLES
from tests.hub.conftest import server  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("credulous")

ASK = ("ask", "Who pays?", EXAMPLES / "contract.md", "--max-tokens", 4)


def test_a_file_is_parsed_once(cli, random_folder, monkeypatch):
    first = cli.json(*ASK, "-m", random_folder)
    monkeypatch.setattr(members, "read_bytes", None)
    assert cli.json(*ASK, "-m", random_folder) == first
    assert len(list(index.folder().iterdir())) == 1


@pytest.mark.parametrize(("flags", "setting"), [(["--no-cache"], "on"), ([], "memory")])
def test_without_the_cache_no_text_is_stored(cli, random_folder, monkeypatch, flags, setting):
    monkeypatch.setenv("GEMLET_CACHE", setting)
    assert cli.json(*ASK, "-m", random_folder, *flags)["citations"]
    assert not index.folder().exists()


def test_a_refused_default_model_is_replaced_aloud(cli, server, random_folder):  # noqa: F811
    server.repositories[hub.FALLBACK_MODEL] = {file.name: file.read_bytes() for file in random_folder.iterdir()}
    err = cli(*ASK).err
    assert f"Using {hub.FALLBACK_MODEL}" in err and f"Answered by {hub.FALLBACK_MODEL}" in err
    assert cli.json(*ASK)["model"] == cli.json("run", "Hi", "--max-tokens", 1)["model"] == hub.FALLBACK_MODEL


def test_no_progress_bar_is_drawn_once_the_answer_has_begun(cli, random_folder, monkeypatch):
    monkeypatch.setattr(Progress, "__call__", lambda self, *progress: print("[bar]"))
    before, _, after = cli(*ASK, "-m", random_folder).out.rpartition("[bar]\n")
    assert before.replace("[bar]\n", "") == "" and after


@pytest.mark.parametrize("command", ["ask", "search"])
def test_words_after_the_files_are_explained(cli, command):
    assert "goes before the files" in cli.error(command, EXAMPLES / "contract.md", "Who pays?")


def test_a_mistyped_first_file_is_pointed_out(cli, random_folder):
    assert "no file at 'contrct.md'" in cli("ask", "contrct.md", *ASK[2:], "-m", random_folder).err
    assert "no file at" not in cli(*ASK, "-m", random_folder).err


def test_a_search_that_finds_nothing_says_so(cli, random_folder, monkeypatch):
    monkeypatch.setattr(Inquiry, "support", lambda self, statement: self._judged.setdefault(statement, 0.0))
    out, err = cli("ask", "zzzz?", *ASK[2:], "-m", random_folder, "--budget", 64)
    assert "Not in these documents" in out and "found no evidence" in err


@pytest.mark.parametrize(("name", "more"), [("records.xls", []), ("records.xlsx", ["--format", "csv"])])
def test_text_is_not_written_under_a_workbooks_name(cli, tmp_path, name, more):
    schema, output = EXAMPLES / "risk-clauses.json", tmp_path / name
    assert ".xlsx" in cli.error("extract", "--schema", schema, EXAMPLES / "contract.md", "-o", output, *more)
    assert not output.exists()
