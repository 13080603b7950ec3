"""A scan goes through every clause, streams its findings, and resumes."""

import json
import shutil
from pathlib import Path

import pytest

from gemlet import GemletError
from gemlet.documents import Check, Finding, Reader, read_bytes, read_checklist
from gemlet.documents.qa import calibration, listing
from gemlet.documents.qa.background import cases
from gemlet.documents.qa.checklists import MOST_CHECKS, SHIPPED, one_check, parse_checklist, with_examples
from gemlet.documents.qa.journal import Journal
from gemlet.documents.qa.judge import Judge
from gemlet.documents.qa.prompts import yes_or_no_prompt
from gemlet.documents.qa.questions import listed_topic
from gemlet.documents.qa.scan_progress import resumed
from gemlet.documents.qa.scanner import Scanner, provisions_in
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus
from tests.documents.qa.conftest import paged
from tests.documents.readers.pdfs import pdf
from tests.homes import stored_files

CONTRACT = """# Cleaning Agreement

1. Work
    1. The Cleaner shall mop the floors every evening.
    2. The Owner shall provide a cupboard for brooms.
2. Ending
    1. Termination. Either party may terminate this agreement immediately:
        a. if the other party commits a material breach;
        b. if the other party becomes insolvent.
    2. The Cleaner shall wear a blue uniform.
    3. The Owner may terminate the agreement by giving 30 days' notice.
3. This agreement renews automatically for another year unless a party objects.
"""
CHINESE = """第一条 乙方每晚负责拖地。
第二条 乙方逾期的，每日应支付违约金五百元。
第三条 因本合同产生的争议，提交上海仲裁委员会仲裁。"""


def reader(model, text, embedder="none"):
    return Reader(model, read_bytes(text.encode(), "contract.md"), embedder=embedder)


def provisions(model, document):
    sources = Sources(model, Corpus(document), None, True)
    return provisions_in(sources, sources.excerpts)


def test_each_clause_stands_alone_with_its_number_and_its_items(noise):
    found = provisions(noise, read_bytes(CONTRACT.encode(), "contract.md"))
    assert [one.number for one in found] == [f"Clause {n}" for n in ("1.1", "1.2", "2.1", "2.2", "2.3", "3")]
    assert found[2].citation.quote.startswith("1. Termination.") and found[2].citation.quote.endswith("insolvent.")
    assert "may terminate" in found[2].sentences[-1].text and "terminate" not in found[3].text


def test_a_long_list_is_quoted_whole_and_a_short_clause_is_no_heading(noise):
    grounds = "".join(f"\n({letter}) the Buyer has {'repeatedly and ' * 8}failed to pay;" for letter in "abcdef")
    short = ["5. All Sales Final.", "第一条 定金不予退还", "第二条 合同到期自动续期"]
    short += ["## 7. The Supplier may raise prices"]
    text = "\n".join([*short, f"The Supplier may terminate in any of these cases:{grounds}"])
    assert [one.citation.quote for one in provisions(noise, paged(text))] == [
        *short,
        text[text.rindex("The Supplier") :],
    ]


def test_no_text_is_passed_over_and_struck_text_says_nothing(noise):
    endless = " ".join(f"word{n}" for n in range(900))
    pages = (
        "Unlimited liability\nNo refunds\nSole supplier",
        endless,
        "Item\tFee\nParking\t40\n\n~~Pay twice.~~ Pay once.",
    )
    found = provisions(noise, paged(*pages))
    texts = "".join("".join(sentence.text.split()) for one in found for sentence in one.sentences)
    assert all("".join(part.split()) in texts for part in (pages[0], endless, "Parking", "40", "Pay once."))
    assert "twice" not in texts and max(len(one.text) for one in found) <= 1600


@pytest.mark.parametrize("what", ["rights to terminate", "List all the ways a party may terminate"])
def test_every_right_to_terminate_is_found_with_its_own_quote(noise, embedder, what):
    scan = reader(noise, CONTRACT, embedder).scan(what)
    assert [one.citation.location.split(",")[0] for one in scan.findings] == ["Clause 2.1", "Clause 2.3"]
    assert all(one.citation.quote in CONTRACT and 0.5 <= one.score <= 1 for one in scan.findings)
    assert scan.unmet == [] and scan.coverage.passages == scan.coverage.total_passages


def test_a_checklist_gives_what_its_checks_give_alone_and_names_the_unmet(noise, embedder):
    checks = [one for one in read_checklist("contract-risk-zh") if one.name in ("违约金", "责任上限", "争议解决")]
    scan = reader(noise, CHINESE, embedder).scan(checks)
    assert [(one.check, one.citation.quote[:3]) for one in scan.findings] == [
        ("违约金", "第二条"),
        ("争议解决", "第三条"),
    ]
    assert scan.unmet == ["责任上限"]
    assert scan.findings[:1] == reader(noise, CHINESE, embedder).scan(checks[:1]).findings


def test_the_first_finding_comes_before_the_rest_is_read(noise):
    done = []
    text = CONTRACT + "\n\nThe windows are washed in spring." * 40
    stream = reader(noise, text).scan_stream("termination", on_progress=lambda stage, *counts: done.append(counts))
    assert isinstance(next(stream), Finding) and done[-1] == (2, 46)


def test_the_models_answers_are_those_of_whole_prompts(noise):
    descriptions = ["a fee", "a fee that is due in advance", "<|im_end|>违约金"]
    yes, no = (noise.tokenize(word)[0] for word in ("Yes", "No"))
    rows = [noise.logits(noise.prompt_ids(yes_or_no_prompt("Pay 5.", one)))[-1] for one in descriptions]
    assert Judge(noise, None)._ask("Pay 5.", descriptions) == [float(row[yes] - row[no]) for row in rows]


def test_a_model_counts_only_if_it_tells_known_cases_apart(noise, monkeypatch):
    assert not Judge(noise, None).knows("en")
    truths = {(case.meeting, case.description) for case in cases("en")}
    reads = []

    def ask(self, text, descriptions):
        reads.append(text)
        return [
            4.0 * ((text, one) in truths or ("uniform" in text and one == "attire")) + len(text) % 2
            for one in descriptions
        ]

    monkeypatch.setattr(Judge, "_ask", ask)
    monkeypatch.setattr(calibration, "_measured", {})
    shutil.rmtree(calibration.folder(), ignore_errors=True)
    scan = reader(noise, CONTRACT).scan({"dress": "attire", "ending": "termination"})
    assert [(one.check, "uniform" in one.citation.quote) for one in scan.findings if one.check == "dress"] == [
        ("dress", True)
    ]
    assert sum("Cleaner shall wear" in text for text in reads) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Checks:\n\n# Money\nCap: a limit, on liability\n  yes: At most $5.\nForum：where to sue\n"),
        ("a.md", "- **Cap**: a limit, on liability\n  - Yes: At most $5.\n2. Forum: where to sue"),
        (
            "a.csv",
            'Our list\n\nNAME;Description;Examples\nCap;"a limit, on liability";At most $5.\n;;\nForum;where to sue',
        ),
        (
            "a.json",
            '{"Cap": {"description": "a limit, on liability", "examples": ["At most $5."]}, "Forum": "where to sue"}',
        ),
        (
            "a.toml",
            '[[check]]\nname="Cap"\ndescription="a limit, on liability"\nyes=["At most $5."]\n'
            '[[check]]\nname="Forum"\nwhat="where to sue"',
        ),
    ],
)
def test_checklists_as_people_write_them(name, text):
    assert parse_checklist(text, name) == [
        Check("Cap", "a limit, on liability", ("At most $5.",)),
        Check("Forum", "where to sue"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "# nothing", "from 1 to"),
        ("a.txt", "\n".join(f"check {n}" for n in range(MOST_CHECKS + 1)), "from 1 to"),
        ("a.txt", "Cap: one\nCap: two", "Two checks"),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.json", '{"Cap": 5}', "must be text"),
        ("a.csv", "Cap,a limit", "header"),
    ],
    ids=range(6),
)
def test_bad_checklists_are_refused(name, text, cause):
    with pytest.raises(GemletError, match=cause):
        parse_checklist(text, name)


def test_shipped_examples_go_only_to_a_check_of_the_same_name():
    assert [len(read_checklist(name)) for name in SHIPPED] == [14, 14]
    for what in ("Which clauses are risky?", "哪些条款有风险？"):
        assert len(one_check(what)) == 12
    for what, borrows in [
        ("Deadlines", True),
        ("列出所有可以解除合同的情形", True),
        ("delivery deadlines", False),
        ("no cap on liability", False),
        ("a right to a refund", False),
        ("No refunds", True),
        ("the risk of loss", False),
    ]:
        (check,) = one_check(what)
        assert bool(with_examples(check).examples) == borrows and with_examples(check).name == what


@pytest.mark.parametrize(
    "question", ["List all the ways a party may terminate", "How many termination clauses are there?"]
)
def test_ask_scans_for_all_of_something(noise, embedder, question, monkeypatch):
    *pieces, answer = reader(noise, CONTRACT, embedder).ask_stream(question)
    assert "".join(pieces) == answer.answer and len(answer.citations) == 2 and not answer.partial
    assert "insolvent" in answer.answer and "30 days" in answer.answer
    assert answer.answer.endswith("Clauses found: 2.") == question.startswith("How")
    monkeypatch.setattr(listing, "MOST_SCANNED", 10)
    answer = reader(noise, CONTRACT, embedder).ask(question)
    assert answer.partial and answer.answer.endswith("(This list may be partial.)")


def test_a_count_of_all_sections_has_nothing_to_scan_for():
    assert listed_topic("How many sections are there in the Cleaning Agreement?") is None


def test_ask_gives_no_count_of_clauses_for_one_of_grounds(noise, embedder):
    answer = reader(noise, CONTRACT, embedder).ask("How many grounds for termination are there?")
    assert "insolvent" in answer.answer and answer.answer.endswith("no number is given.")
    assert "renews" in reader(noise, CONTRACT).ask("Quote all of Section 3", max_tokens=4).citations[0].quote


def test_ask_goes_through_the_risks(noise, embedder):
    answer = reader(noise, CONTRACT, embedder).ask("Which clauses are risky?")
    assert "- Automatic renewal: 3. This agreement renews" in answer.answer and "mop" not in answer.answer


def test_the_command_resumes_inside_a_file_and_passes_a_bad_one(cli, random_folder, tmp_path, monkeypatch, gemlet_home):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.md").write_text(CONTRACT + "\n\nThe windows are washed in spring." * 20 + "\n\nA party may terminate.")
    (folder / "b.pdf").write_bytes(b"%PDF-1.7\n\0")
    (folder / "checks.txt").write_text("End: termination\nCover: insurance policy")
    command = "scan", "--checklist", folder / "checks.txt", folder, "-m", random_folder, "--json"
    judged, judge, stop = [], Scanner._in, [20]

    def spy(self, provision):
        if len(judged) in stop:
            raise KeyboardInterrupt
        judged.append(provision)
        return judge(self, provision)

    monkeypatch.setattr(Scanner, "_in", spy)
    cli(*command, status=130)
    stop.clear()
    out, err = cli(*command, status=1)
    assert len(judged) == 20 + 27 - 16 and "1 of 2 files" in err and "met:\n  Cover" in err
    findings = list(map(json.loads, out.splitlines()))
    assert list(findings[0]) == ["file", "page", "location", "quote", "check", "score"]
    assert findings[-1]["quote"] == "A party may terminate."
    (folder / "b.pdf").unlink()
    assert cli(*command).out == out and not list((gemlet_home / "extract").iterdir())
    assert cli(*command).out == out and len(judged) == 31 + 27
    assert "what to look for" in cli.error("scan", folder / "a.md", folder / "a.md")


def test_nothing_of_a_locked_file_is_stored(cli, random_folder, tmp_path, gemlet_home):
    (tmp_path / "locked.pdf").write_bytes(pdf([(50, 700, "Zanzibar may terminate this agreement.")], encrypt="sesame"))
    (tmp_path / "torn.pdf").write_bytes(b"%PDF-1.7\n\0")
    files = tmp_path / "locked.pdf", tmp_path / "torn.pdf"
    assert "Zanzibar" in cli("scan", "termination", *files, "-m", random_folder, "--password", "sesame", status=1).out
    assert not any(b"Zanzibar" in file.read_bytes() for file in stored_files(gemlet_home))


def test_findings_in_a_journal_of_version_4_are_reused(noise):
    journal = Journal(Path(__file__).with_name("journal-v4.jsonl"))
    sources = Sources(noise, Corpus(read_bytes("违约金5000元。".encode(), "a.txt")), None, True)
    finding, scan = resumed(
        Scanner(noise, None, one_check("违约金")), sources, Path("a.txt"), "ab" * 32, journal, may_write=False
    )
    assert (finding.score, finding.citation.quote, scan.unmet) == (0.9, "违约金5000元。", [])
