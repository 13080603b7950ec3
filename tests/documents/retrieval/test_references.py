"""A query that cites a clause, and a hit that refers to one."""

import pytest

from gemlet.cli import main
from gemlet.documents import read_bytes, search
from gemlet.documents.retrieval.terms import terms

FILLER = "各方应当遵守本条规定，诚实守信。" * 40


def law(title: str, name: str, articles: dict[str, str]):
    body = "\n\n".join(f"第{number}条　{text}{FILLER}" for number, text in articles.items())
    return read_bytes(f"{title}\n\n{body}".encode(), name)


CODE = law(
    "中华人民共和国民法典",
    "a.txt",
    {
        "五十八": "法人应当依法成立。",
        "五百八十四": "损失赔偿额依照第五百八十五条。",
        "五百八十五": "当事人可以约定违约金。",
    },
)
OTHER = law("中华人民共和国海商法", "b.txt", {"五百八十五": "船舶应当登记。", "五百八十六": "船员应当持证。"})
CLAUSES = {
    "1.2": "Words in the singular include the plural. See Section 12.6, Section 12.6 and Section 12.6.",
    "8.1": "Liability is capped at the fees paid, except as in Section 8.4.",
    "8.2": "Neither party answers for lost profits.",
    "8.4": "Nothing limits damages for fraud.",
    "12.6": "Notices must be sent by post.",
    "12.7": "Waivers are subject to Section 8.2 of the Companies Act.",
}
AGREEMENT = read_bytes(
    "".join(f"## {number} Clause\n\n{text}\n\n" for number, text in CLAUSES.items()).encode(), "c.md"
)


@pytest.fixture(params=["none", "bert"])
def find(request, tiny_embedder):
    """References come first whatever an embedder thinks, even a random one."""
    embedder = request.param if request.param == "none" else tiny_embedder(request.param).folder
    return lambda query, *documents: search(query, documents, embedder=embedder)


@pytest.mark.parametrize(
    "query", ["第585条", "第五百八十五条", "第 585 條", "Article 585", "art. 585", "第５８５条规定了什么？"]
)
def test_every_spelling_of_an_article_finds_it(find, query):
    assert "第五百八十五条　当事人" in find(query, AGREEMENT, CODE)[0].text


@pytest.mark.parametrize(
    ("query", "file"),
    [("民法典第585条", "a.txt"), ("《海商法》第五百八十五条", "b.txt"), ("Article 585 of b.txt", "b.txt")],
)
def test_the_document_that_is_named_comes_first(find, query, file):
    for documents in ((CODE, OTHER), (OTHER, CODE)):
        first = find(query, *documents)[0]
        assert first.file == file and "第五百八十五条　" in first.text


@pytest.mark.parametrize("query", ["Section 12.6", "What does clause 12.6 say?", "§12.6", "12.6", "第12.6条"])
def test_a_clause_comes_before_those_that_cite_it(find, query):
    assert CLAUSES["12.6"] in find(query, CODE, AGREEMENT)[0].text


def test_a_hit_brings_the_clause_that_it_refers_to_but_not_another_laws():
    assert [hit.text.partition("\n\n")[2] for hit in search("capped fees", AGREEMENT)] == [
        CLAUSES["8.1"],
        CLAUSES["8.4"],
    ]
    assert len(search("waivers", AGREEMENT)) == 1
    assert "约定违约金" in search("损失赔偿额", CODE)[1].text


def test_stored_references_are_those_in_memory(tmp_path):
    (file := tmp_path / "c.md").write_text("\n\n".join(passage.text for passage in AGREEMENT.passages))
    for _ in range(2):
        assert CLAUSES["12.6"] in search("Section 12.6", file)[0].text


@pytest.mark.parametrize(
    ("traditional", "simplified"),
    [("違約金與損害賠償", "违约金与损害赔偿"), ("裡面 裏面 爲 為 臺灣", "里面 里面 为 为 台湾")],
)
def test_traditional_characters_match_simplified_ones(traditional, simplified):
    assert terms(traditional) == terms(simplified)


@pytest.mark.parametrize(
    "query",
    ["民法典合同编第585条", "民法典第八章第585条", "民法典第585至587条", "民法典第585-587条", "民法典第585、586条"],
)
def test_books_chapters_lists_and_ranges_keep_their_first_article(query):
    contract = law("买卖合同", "c.txt", {"五百八十五": "货到付款。"})
    assert "第五百八十五条　当事人" in search(query, [contract, OTHER, CODE])[0].text


def test_the_command_shows_the_clause_that_was_cited(tmp_path, capsys):
    articles = "\n".join(f"第{number}条 {'依照第六条办理。' * 9}" for number in "一二三四五六")
    (file := tmp_path / "a.txt").write_text(articles, encoding="utf-8")
    assert main(["search", "第6条", str(file)]) == 0
    assert capsys.readouterr().out.split("\n")[1].lstrip(" …").startswith("第六条 ")
