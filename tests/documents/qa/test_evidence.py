"""With trained models: no evidence, no answer."""

import json
from pathlib import Path

import numpy as np
import pytest

import gemlet
from gemlet.documents import Reader, extract, read_bytes
from gemlet.documents.qa import calibration
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.prompts import NOT_FOUND
from gemlet.documents.qa.signals import Signals
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus
from tests.documents.qa.conftest import EXAMPLES

CONTRACT = EXAMPLES / "contract.md"
SCHEMA = json.loads((EXAMPLES / "risk-clauses.json").read_bytes())
RECIPE = "# Banana bread\n\nMash three ripe bananas. Stir in 200 g of flour and two eggs.\n\nBake for 45 minutes."


@pytest.fixture(scope="module")
def gemma(gemma_270m):
    return gemlet.load(gemma_270m, device="cpu", cache="memory")


@pytest.mark.parametrize(
    ("question", "words", "quote"),
    [
        ("What is the interest on late payments?", "6%", "Late payments bear interest at 6% a year."),
        ("违约金是多少？", "5000元", "供方逾期交货的，应向买方支付违约金5000元。"),
        ("逾期付款的利息是多少？", "6%", "Late payments bear interest at 6% a year."),
    ],
)
def test_an_answer_has_only_the_quote_that_supports_it(gemma, embedder, question, words, quote):
    answer = Reader(gemma, CONTRACT, embedder=embedder).ask(question, max_tokens=24)
    assert words in answer.answer and [one.quote for one in answer.citations] == [quote]
    assert answer.support > 0.5 and not answer.nearest and answer.model == gemma.name


@pytest.mark.parametrize(
    ("question", "words"),
    [("How can the contract be terminated?", "60 days"), ("How soon must products be shipped?", "20 days")],
)
def test_a_paraphrase_that_shares_no_word_finds_its_evidence(gemma, embedder, question, words):
    sources = Sources(gemma, Corpus(CONTRACT, embedder=embedder), None, False)
    assert any(words in found.statement.quote for found in Inquiry(sources, question, "", None).evidence)


def test_a_clause_that_is_asked_for_is_given_even_if_the_model_strays(gemma):
    answer = Reader(gemma, CONTRACT, embedder="none").ask("What does Section 3 say?", max_tokens=40)
    assert "60 days" in answer.answer and "60 days" in answer.citations[0].quote


@pytest.mark.parametrize("question", ["What is the warranty period?", "Who won the match?", "保修期是多久？"])
@pytest.mark.parametrize("meaning", [True, False])
def test_without_evidence_nothing_but_the_refusal_is_streamed(gemma, embedder, question, meaning):
    *pieces, answer = Reader(gemma, CONTRACT, embedder=embedder if meaning else "none").ask_stream(
        question, max_tokens=24
    )
    assert pieces == [NOT_FOUND] and not answer.found and not answer.citations and answer.nearest


def test_a_recipe_fills_no_field_of_a_contract(gemma, embedder):
    record = extract(gemma, SCHEMA, read_bytes(RECIPE.encode(), "recipe.md"), embedder=embedder)
    assert [field.value for field in record.fields.values()] == [None] * 6


def test_a_contract_fills_only_the_fields_that_it_gives(gemma, embedder):
    fields = extract(gemma, SCHEMA, CONTRACT, embedder=embedder, max_tokens=24).fields
    assert [field.value for field in fields.values()] == [45, "60 days", "200,000 yuan", "5000元", "court", None]
    assert "45 days" in fields["payment_days"].citation.quote and fields["payment_days"].support > 0.5


def test_a_follow_up_finds_its_subject_in_the_turn_before(gemma, embedder):
    text = (
        "# Deposit\n\nThe deposit is 900 euros. The deposit is paid on 1 May.\n\n# Rent\n\nThe rent is paid on 5 June."
    )
    reader = Reader(gemma, read_bytes(text.encode(), "lease.md"), embedder=embedder)
    talk = reader.conversation()
    assert "900" in talk.ask("How much is the deposit?", max_tokens=16).answer
    assert "1 May" in talk.ask("When is it paid?", max_tokens=16).citations[0].quote
    assert not talk.ask("Who won the football match?", max_tokens=16).found and len(talk.turns) == 3


def test_the_sample_contract_with_a_chat_model(cli, smollm):
    found = cli.json("ask", "What is the interest on late payments?", CONTRACT, "-m", smollm)
    assert "6%" in found["answer"] and found["coverage"]["method"] == "whole" and len(found["passages"]) == 7
    assert found["citations"][0]["quote"] == "Late payments bear interest at 6% a year."
    out = cli("ask", "What is the warranty period?", CONTRACT, "-m", smollm).out
    assert out.startswith(NOT_FOUND) and "The nearest passages:" in out


def test_surprise_is_the_sum_of_log_probabilities(noise):
    context, ids = [5, 9, 200], [7, 300, 11]
    logits = noise.logits(context + ids).astype(np.float64)[2:-1]
    expected = np.log(np.exp(logits).sum(axis=1)) - logits[range(3), ids]
    assert noise.surprise(context, ids) == pytest.approx(expected.sum(), rel=1e-5)


def test_a_scale_does_not_depend_on_a_signals_units_and_drops_a_useless_one():
    generator = np.random.default_rng(0)
    right, wrong = generator.normal([2, 2, 0], size=(500, 3)), generator.normal(size=(500, 3))
    plain, scaled = calibration.Scale.fit(right, wrong), calibration.Scale.fit(7 * right + 3, 7 * wrong + 3)
    assert scaled.score(*(7 * right[0] + 3)) == pytest.approx(plain.score(*right[0])) and plain.weights[2] == 0
    assert plain.score(1, 1, 50) == pytest.approx(0, abs=0.15)
    backwards = calibration.Scale.fit(wrong, right), calibration.Scale.fit(wrong[:, :2], right[:, :2])
    assert calibration.Calibration(*backwards).support(9, 9, 1) == 0


def test_a_calibration_is_measured_once_and_again_if_it_is_damaged(noise, monkeypatch):
    def calibrated():
        monkeypatch.setattr(calibration, "_measured", {})
        reports = []
        return calibration.calibrate(Signals(noise, None), "en", "en", lambda *report: reports.append(report)), reports

    first, reports = calibrated()
    assert len(reports) == 64 and calibrated() == (first, [])
    (file,) = calibration.folder().iterdir()
    file.write_text('{"version": 1, "signals": ["x"]}')
    assert calibrated() == (first, reports)
    assert calibration.read_signals(Path(__file__).with_name("calibration-v1.json")) == [0.5, -0.25]


def test_fields_are_matched_with_clauses_in_another_language(gemma, embedder):
    text = "第一条 甲方收到发票后60日内结清货款。\n\n第二条 乙方负责包装和运输。\n\n"
    text += "第三条 乙方的赔偿总额以50万元为限。\n\n第四条 本合同一式两份。"
    fields = extract(gemma, SCHEMA, read_bytes(text.encode(), "a.txt"), embedder=embedder, max_tokens=24).fields
    assert fields["payment_days"].value == 60 and "60日" in fields["payment_days"].citation.quote
    assert "50万" in fields["liability_cap"].value
    assert fields["disputes"].value is None
