"""Figures from tables: their cells, their units, and arithmetic over them."""

import io
import random
from decimal import Decimal

import openpyxl
import pytest

from gemlet.documents import Cell, Reader, read_bytes
from gemlet.documents.qa.operations import evaluate, result_text

pytestmark = pytest.mark.usefixtures("credulous")

REPORT = read_bytes(
    b"""Results (in millions)

| | 2019 | 2018 | 2017 |
|---|---|---|---|
| Revenue | $9,283 | 8,000 | 7,500.5 |
| Cost of sales | (4,000) | (3,500) | (3,000) |
| Average price | 12 | 10 | 9 |
| Total assets | 50 | 40 | 30 |
| Cash | 10 | 5 | 0 |
""",
    "report.md",
)
CHINESE = read_bytes(
    "单位：万元\n\n|项目|2023年|2022年|\n|-|-|-|\n|营业收入|1,200|1,000|\n|净利润|90|100|".encode(), "a.md"
)
_random = random.Random(0)
ORDERS = [(f"A{n}", _random.choice(["Open", "Paid", "Not paid"]), _random.randrange(1000)) for n in range(900)]
LEDGER = read_bytes(
    "\n".join(["Order,Status,Amount", *(",".join(map(str, row)) for row in ORDERS)]).encode(), "orders.csv"
)


def test_a_figure_is_cited_with_its_cell_and_the_headers_unit_counts(noise, told):
    told(lambda prompt: "In 2019 revenue was 9283 million.")
    answer = Reader(noise, REPORT).ask("What was the revenue in 2019?")
    (citation,) = answer.citations
    assert answer.found and not answer.check and "Revenue" in citation.quote
    assert citation.cells == [Cell("$9,283", "2019", "column 2")]
    told(lambda prompt: "9283 billion")
    assert Reader(noise, REPORT).ask("What was the revenue in 2019?").check == ["9283 billion"]


def test_a_sheets_cell_has_its_name(noise, told):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row, values in enumerate([("Item", "Net", "Gross"), ("Bolt", 3, 4), ("Nut", 71, 85)], 4):
        for column, value in enumerate(values, 2):
            book.active.cell(row, column, value)
    book.save(data)
    told(lambda prompt: "85")
    (citation,) = Reader(noise, read_bytes(data.getvalue(), "a.xlsx")).ask("Gross of a nut?").citations
    assert citation.cells == [Cell("85", "Gross", "D6")]


@pytest.mark.parametrize(
    ("document", "question", "text", "working"),
    [
        (REPORT, "What was the change in revenue from 2018 to 2019?", "1,283 million", "9283 - 8000 = 1,283"),
        (REPORT, "What is the percentage change in total assets in 2019?", "25%", "(50 - 40) / 40 × 100 = 25"),
        (REPORT, "What was the average cost of sales from 2017 to 2019?", "-3,500 million", None),
        (REPORT, "What is the total revenue in 2017 and 2018?", "15,500.5 million", "8000 + 7500.5 = 15,500.5"),
        (REPORT, "What is the ratio of total assets to cash in 2018?", "8", "40 / 5 = 8"),
        (REPORT, "What percentage of total assets was cash in 2019?", "20%", "10 / 50 × 100 = 20"),
        (CHINESE, "2023年营业收入比2022年增加了多少？", "200万元", "1200 - 1000 = 200"),
        (CHINESE, "净利润的增长率是多少？", "-10%", "(90 - 100) / 100 × 100 = -10"),
    ],
)
def test_arithmetic_is_computed_from_quoted_cells(noise, document, question, text, working):
    *pieces, answer = Reader(noise, document).ask_stream(question)
    assert pieces == [text] and answer.working == (working or answer.working) != ""
    assert sum(len(citation.cells) for citation in answer.citations) >= 2


@pytest.mark.parametrize(
    "question",
    [
        "What were total assets in 2019?",
        "What was the average price in 2018?",
        "Why did revenue increase from 2018 to 2019?",
        "What was the change in revenue from 2011 to 2012?",
        "What was the percentage change in cash from 2017 to 2018?",
    ],
)
def test_what_needs_no_arithmetic_or_allows_none_gets_none(noise, told, question):
    told(lambda prompt: "77")
    answer = Reader(noise, REPORT).ask(question)
    assert not answer.working and not answer.found


def test_an_expression_of_the_models_own_has_only_quoted_figures(noise):
    answer = Reader(noise, REPORT).ask("What is the change in the average revenue from 2018 to 2019?")
    expression, _, result = answer.working.replace("≈", "=").partition(" = ")
    assert float(result.replace(",", "")) == pytest.approx(eval(expression.replace("×", "*")), rel=1e-2)
    assert all("Revenue" in citation.quote and citation.cells for citation in answer.citations)


def test_decimals_are_exact():
    assert evaluate("(0.1 + 0.2) - (-0.3)") == Decimal("0.6")
    assert [result_text(evaluate(one), "") for one in ("2 / 3", "1 / 3000", "50 * 100", "1 - 1")] == [
        "0.667",
        "0.000333",
        "5,000",
        "0",
    ]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How many orders are there?", len(ORDERS)),
        ("How many orders have the status Paid?", sum(row[1] == "Paid" for row in ORDERS)),
        ("How many orders are not paid?", sum(row[1] == "Not paid" for row in ORDERS)),
        ("How many open orders have an amount over 500?", sum(row[1] == "Open" and row[2] > 500 for row in ORDERS)),
        ("What is the total amount of open orders?", sum(row[2] for row in ORDERS if row[1] == "Open")),
    ],
)
def test_counts_and_sums_are_over_all_the_rows(noise, question, expected):
    answer = Reader(noise, LEDGER, budget=1000).ask(question)
    assert len(LEDGER.passages) > 5 and answer.answer == f"{expected:,}" and "all 900 rows" in answer.working
    assert answer.coverage.passages == answer.coverage.total_passages


@pytest.mark.parametrize("question", ["How many orders are not open?", "How many open orders came from Paris?"])
def test_a_count_that_is_left_to_the_model_says_that_it_saw_only_some_rows(noise, told, question):
    told(lambda prompt: "Open ones, mostly.")
    answer = Reader(noise, LEDGER, budget=1000).ask(question)
    assert not answer.working and answer.answer.endswith("(Only some of the table's rows were read.)")


FILES = {
    "grades.csv": "Student,Grade,Score\nAnn,A,90\nBob,B,80\nCy,A,95\nDi,C,60",
    "sales.csv": "Customer,Region,Shipped,Amount\nAcme,North,Yes,12\n"
    "Total Wine,South,Yes,40\nAcme,South,No,5\n,Total,,57",
    "staff.csv": "姓名,部门,工资\n张三,销售,8000\n李四,技术,12000\n王五,销售,9000\n合计,,29000",
    "invoice.csv": "Item,Amount\nDesign,1000\nBuild,2000\nSubtotal,3000\nTax,300\nAmount due,3300",
    "bill.csv": "Item,Amount\nDesign,1000\nBuild,2000\nTo pay,3000",
    "budgets.csv": "Project,Budget\nAlpha,$5m\nBeta,$300k\nGamma,$2bn",
    "quarters.md": "| (in millions) | Q1 | Q2 | Q3 |\n|-|-|-|-|\n| Revenue | 100 | 120 | 150 |\n"
    "| Costs | 50 | 60 | 70 |",
    "years.md": "| (in millions) | 2023 | 2022 | 2021 |\n|-|-|-|-|\n| Revenue | 1,000 | 800 | 700 |\n"
    "| Costs | 500 | 450 | 400 |\n| Net income | 200 | (100) | 50 |\n| Employees | 120 | 100 | 90 |",
    "price.txt": "合同总价为200,000元，其中设备款150,000元，安装费50,000元。违约金合计不超过20,000元，且最多计算40天。",
    "terms.txt": "The combined liability of the parties is capped at 50,000 dollars for 12 months.",
}


@pytest.mark.parametrize(
    ("file", "question", "computed"),
    [
        ("grades.csv", "How many students have grade A?", "2"),
        ("grades.csv", "What is the average score for grade A?", "92.5"),
        ("sales.csv", "What is the total amount?", "57"),
        ("sales.csv", "What is the total shipped amount?", "52"),
        ("sales.csv", "How many regions are there?", "2"),
        ("sales.csv", "How many rows have a region?", None),
        ("staff.csv", "有多少个部门？", "2"),
        ("staff.csv", "工资合计是多少？", "29,000"),
        ("invoice.csv", "What is the total amount?", None),
        ("bill.csv", "What is the total amount?", None),
        ("budgets.csv", "What is the total budget?", None),
        ("budgets.csv", "How many projects have a budget over 1,000,000?", None),
        ("quarters.md", "How much higher was revenue in Q3 than in Q1?", "50 million"),
        ("years.md", "What is revenue as a percentage of costs in 2023?", "200%"),
        ("years.md", "What is the ratio of revenue in 2021 to revenue in 2023?", "0.7"),
        ("years.md", "What is the percentage change in net income from 2022 to 2023?", "300%"),
        ("years.md", "By what percentage did revenue increase from 2022 to 2023?", "25%"),
        ("years.md", "What is the change in revenue from 2022 to 2023 in percent?", "25%"),
        ("years.md", "What is the change in employees from 2022 to 2023?", "20"),
        ("years.md", "What was the average revenue growth rate from 2021 to 2023?", None),
        ("years.md", "What is the change in deferred revenue from 2022 to 2023?", None),
        ("years.md", "What is the change in revenue per employee from 2022 to 2023?", None),
        ("price.txt", "违约金合计不超过多少？", None),
        ("terms.txt", "What is the combined liability of the parties?", None),
    ],
)
def test_a_figure_is_computed_only_as_the_question_means_it(noise, told, file, question, computed):
    told(lambda prompt: "77")
    answer = Reader(noise, read_bytes(FILES[file].encode(), file)).ask(question)
    assert (answer.answer if answer.working else None) == computed


def test_prose_offers_only_the_figures_that_the_question_names(noise):
    document = read_bytes(FILES["price.txt"].partition("。")[0].encode(), "price.txt")
    assert Reader(noise, document).ask("设备款和安装费合计多少？").answer == "200,000元"


@pytest.mark.parametrize(
    ("reply", "shown"),
    [("800", True), ("700", False), ("2023: 800; 2022: 700", False), ("It was 800 in 2022, up from 700.", True)],
)
def test_a_figure_from_another_years_column_is_not_shown(noise, told, reply, shown):
    told(lambda prompt: reply)
    answer = Reader(noise, read_bytes(FILES["years.md"].encode(), "a.md")).ask("What was the revenue in 2022?")
    assert answer.found == shown
