"""Conversations, summaries, and documents that are read whole although they are over the budget."""

import base64
import json
import threading

import pytest

import gemlet
from gemlet.cli import ask as ask_command
from gemlet.documents import Reader
from gemlet.documents.qa import answerer, sources
from gemlet.documents.qa.questions import summary_topic
from tests.documents.qa.conftest import codes_in, paged
from tests.server.serving import in_thread, wait_for

pytestmark = pytest.mark.usefixtures("credulous")


def voyage(ship: str):
    """Each test has a ship of its own, since they share one prefix store."""
    facts = {1: "The gate has code 4711.", 40: "The vault has code 5568."}
    return paged(*(f"The {ship} was calm on day {page}. {facts.get(page, '')}" for page in range(1, 41)))


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    for module in (sources, answerer):
        monkeypatch.setattr(module, "BUDGET", 400)


def test_after_reading_ahead_questions_see_everything_with_the_best_passage_beside_them(noise, told):
    prompts = told(lambda prompt: "code 5568")
    reader = Reader(noise, voyage("Argo"))
    assert reader.ask("The vault?").coverage.method == "search" and reader.warm(ahead=False)
    assert reader.ask("The vault?").coverage.method == "search" and reader.warm()
    for later in (reader, Reader(noise, voyage("Argo"))):
        answer = later.ask("The vault?")
        assert (answer.coverage.method, answer.coverage.passages, answer.citations[0].page) == ("whole", 40, 40)
        assert prompts[-1].count("code 5568") == 2 and prompts[-1].count("code 4711") == 1
    assert Reader(noise, voyage("Argo"), budget=400).ask("The vault?").coverage.method == "search"


def test_one_command_uses_what_an_earlier_one_stored(cli, random_folder, tmp_path):
    (file := tmp_path / "log.md").write_text("".join(f"# Day {n}\n\nThe sea was calm.\n" for n in range(150)))
    ask = "ask", "Was the sea calm?", file, "-m", random_folder, "--max-tokens", 2
    methods = [cli.json(*ask, *more)["coverage"]["method"] for more in ([], ["--whole"], [], ["--no-cache"])]
    assert methods == ["search", "whole", "whole", "search"]


@pytest.mark.parametrize("question", ["Summarize", "总结一下", "Please give me a short summary of this document."])
@pytest.mark.parametrize("budget", [None, 200])
def test_a_summary_reads_everything(noise, told, question, budget):
    prompts = told(lambda prompt: "A calm voyage. It took 77 days.")
    answer = Reader(noise, voyage("Beagle"), budget=budget).ask(question)
    assert all(any(f"day {page}." in prompt for prompt in prompts) for page in range(1, 41))
    assert answer.answer == "A calm voyage." and answer.coverage.method == ("parts" if budget else "whole")


@pytest.mark.parametrize(
    ("question", "topic"),
    [("What is this about?", ""), ("概括一下违约责任", "违约责任"), ("What is a summary judgment?", None)],
)
def test_a_summarys_topic(question, topic):
    assert summary_topic(question) == topic


def test_a_conversation_has_its_turns_and_system_prompt_and_ask_has_none(noise, told):
    prompts = told(codes_in)
    reader = Reader(noise, voyage("Cutty"), system="Be brief.")
    talk = reader.conversation()
    assert talk.ask("Vault?").answer == "code 5568"
    assert talk.ask("Why?").citations[0].page == 40  # found by the earlier question's words
    assert prompts[-1].startswith("Be brief.\n") and prompts[-1].endswith("Vault?\ncode 5568\nQuestion: Why?")
    assert not reader.ask("Why?").found
    with pytest.raises(gemlet.GemletError, match="cannot think"):
        Reader(noise, voyage("Cutty"), thinking=True)


def test_the_server_follows_a_conversation_and_reads_ahead_after_its_first_answer(noise, told):
    prompts = told(lambda prompt: "code 5568")
    text = "".join(f"# Day {one.page}\n\n{one.text}\n" for one in voyage("Dawn").passages)

    def ask(**more):
        lines = served.http.post("/documents/ask", json={"documents": [upload]} | more).text.split("\n\n")
        return json.loads(lines[-3].removeprefix("data: "))["result"]

    with in_thread(noise, name="noise") as served:
        file = {"filename": "log.md", "file_data": base64.b64encode(text.encode()).decode()}
        upload = served.http.post("/documents", json=file).json()["id"]
        assert ask(question="The vault?")["coverage"]["method"] == "search"
        wait_for(lambda: "gemlet-read-ahead" not in [thread.name for thread in threading.enumerate()])
        later = ask(question="Why?", history=[{"question": "The vault?", "answer": "code 5568"}])
    assert (later["coverage"]["method"], later["model"]) == ("whole", "noise") and "The vault?" in prompts[-1]


@pytest.mark.parametrize(("typed", "seen"), [(True, [False, True, False]), (False, [False, False, False])])
def test_typed_questions_are_a_conversation_and_piped_ones_are_not(noise, told, monkeypatch, typed, seen):
    lines = ["What is the rent?", "When is the rent due?", *["/new"] * typed, "Who pays the rent?"]
    monkeypatch.setattr(ask_command, "is_interactive", lambda: typed)
    monkeypatch.setattr(ask_command, "typed_lines" if typed else "piped_lines", lambda *_, **__: iter(lines))
    prompts, last = told(lambda prompt: "The rent is 900."), []

    def show(asked, question):
        asked.ask(question)
        last.append(prompts[-1])

    ask_command._converse(Reader(noise, paged("The rent is 900.")), show, keep_history=False)
    assert [prompt.count("Question:") > 1 for prompt in last] == seen
