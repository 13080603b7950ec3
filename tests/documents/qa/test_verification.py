"""Each citation gets its verdict. The laws here are invented."""

import json

import pytest

from gemlet.documents import Reader, read_bytes, verify
from gemlet.documents.qa.judge import Judge
from tests.documents.qa.conftest import EXAMPLES

PARKS = """# 青岚市公园法

第一条 公园每日六时开放，二十二时关闭。

第二条 游客不得在湖内游泳或者垂钓。

第三条 损坏花木的，应当照价赔偿。

拒不赔偿的，管理处可以依照第四条处以罚款。

第四条 当事人应当自收到决定之日起十五日内缴纳罚款。

第五条 携带犬只入园的，应当使用牵引绳。
"""
LEASE = """# Office Lease

1. Money
    1. The Tenant shall pay the rent within 10 days after each invoice.
    2. The Landlord shall return the deposit when the keys are handed back.
2. The Tenant must not keep animals in the building.
3. The Landlord shall repair the roof and the heating.
"""


@pytest.fixture
def documents():
    return [read_bytes(PARKS.encode(), "parks.md"), read_bytes(LEASE.encode(), "lease.md")]


@pytest.mark.parametrize(
    ("text", "verdicts"),
    [
        ("根据《公园法》第五条，带狗入园应当使用牵引绳。", ["found"]),
        ("依公园法第3条第一款，损坏花木要照价赔偿。", ["found"]),
        ("游客不得在湖内游泳（公园法第三条）。", ["mismatch 第2条"]),
        ("公园法第五十条规定，携带犬只入园应当使用牵引绳。", ["missing 第5条"]),
        ("公园法第三条第五款规定，损坏花木的应当赔偿。", ["missing 第3条"]),
        ("《森林法》第三条规定，损坏花木的应当赔偿。", ["missing"]),
        ("依照第四条，当事人应当在三十日内缴纳罚款。", ["mismatch"]),
        ("依照第四条，当事人应当在15天内缴纳罚款。", ["found"]),
        ("公园法第二条规定，游客可以在湖内游泳或者垂钓。", ["mismatch"]),
        ("公园法第二条禁止在湖内游泳；第一条要求携带犬只使用牵引绳。", ["found", "mismatch 第5条"]),
        ("公园法第二条、第五条规定，游客不得在湖内游泳，携带犬只应当使用牵引绳。", ["found", "found"]),
        ("公园法第三条规定，拒不赔偿的，管理处可以依照第四条处以罚款。", ["found", "found"]),
        ("公园法第一条规定：\n携带犬只入园的，应当使用牵引绳。", ["mismatch 第5条"]),
        ("Under Section 1.1 of the lease, rent is due within ten days of an invoice.", ["found"]),
        ("Section 1 of the lease requires the Landlord to return the deposit.", ["found"]),
        ("The Landlord must repair the roof. See clause 2 of the lease.", ["mismatch Clause 3"]),
        ("Section 1.9 says that the Landlord returns the deposit.", ["missing Clause 1.2"]),
        ("Clause 3 of the lease requires the Landlord to carry insurance against fire.", ["mismatch"]),
        ("Clause 8 of the lease requires the Landlord to carry insurance against fire.", ["missing"]),
        ("Under Section 1.1 of the lease, rent is due within ten weeks of an invoice.", ["mismatch"]),
        ("Clause 3 of the lease says that the Tenant shall repair the roof and the heating.", ["mismatch"]),
        ("Clause 2 of the lease allows the Tenant to keep animals in the building.", ["mismatch"]),
        ("Clause 2(z) of the lease bans keeping animals in the building.", ["missing Clause 2"]),
        ("公园法第三条第三款规定，损坏花木的应当照价赔偿。", ["missing 第3条"]),
        ("《国家公园法》第三条规定，损坏花木的应当照价赔偿。", ["missing"]),
        (
            "第一条 本解释适用于公园。\n第二条 公园法第五条所称犬只包括幼犬，携带入园应使用牵引绳。\n"
            "第三条 本解释第一条另有规定。",
            ["found"],
        ),
        ("Clause 2 of the lease says the Tenant may keep animals in the building.", ["mismatch"]),
        ("# Section 9: Advice\n\nThis is the first railway, 第一条铁路. ~~Section 8 applies.~~", []),
    ],
)
def test_verdicts(documents, text, verdicts):
    found = verify(text, documents)
    assert [f"{one.verdict} {one.fits}".strip() for one in found] == verdicts
    for one in found:
        assert (one.support >= 0.5) == (one.verdict == "found") and (one.citation is None) == (one.verdict == "missing")
        assert all(words.quote in PARKS + LEASE for words in (one.citation, one.fitting) if words)


def test_the_right_one_of_many_documents_is_found():
    fruits = "apples pears plums figs limes dates kiwis melons grapes cherries".split()  # noqa: SIM905
    documents = [
        read_bytes(f"1. It starts in May.\n2. Deliver fresh {one}.".encode(), f"{n}.md") for n, one in enumerate(fruits)
    ]
    (found,) = verify("Section 2 requires fresh cherries.", documents)
    assert (found.verdict, found.citation.file) == ("found", "9.md")


def test_a_sentence_in_the_other_language_is_judged_by_its_meaning(documents, embedder):
    memo = "\n".join(f"Article {n} of parks.md says that dogs must be kept on a lead." for n in (5, 1))
    found = verify(memo, documents, embedder=embedder)
    assert [(one.verdict, one.fits) for one in found] == [("found", ""), ("mismatch", "第5条")]


def test_a_partys_name_is_not_enough_in_common(embedder):
    found = verify("Section 4 requires the Supplier to carry insurance.", EXAMPLES / "contract.md", embedder=embedder)
    assert (found[0].verdict, found[0].fits) == ("mismatch", "")


def test_a_trusted_models_firm_no_overrules_the_words(documents, noise, monkeypatch):
    memo = "Clause 3 of the lease says that the Landlord has repaired the roof."
    assert verify(memo, documents, model=noise)[0].verdict == "found"
    monkeypatch.setattr(Judge, "knows", lambda *arguments: True)
    monkeypatch.setattr(Judge, "log_odds", lambda *arguments: [-5.0])
    assert verify(memo, documents, model=noise)[0].verdict == "mismatch"


def test_the_command_gives_a_line_for_each_citation_in_order(cli, tmp_path):
    memo = "公园法第九条很重要。游客不得游泳或者垂钓（第五条）。\n\n第三条规定损坏花木应当照价赔偿。"
    (folder := tmp_path / "laws").mkdir()
    (folder / "parks.md").write_text(PARKS)
    (folder / "memo.txt").write_bytes(memo.encode("gb18030"))
    out, err = cli("verify", memo, folder / "parks.md", "--json")
    lines = list(map(json.loads, out.splitlines()))
    assert [one["verdict"] for one in lines] == ["missing", "mismatch", "found"] and "Missing: 1." in err
    assert lines[1]["quote"].startswith("第五条") and lines[1]["fits"]["quote"].startswith("第二条")
    assert out == cli("verify", folder / "memo.txt", folder, "--json").out
    assert out == cli("verify", "-", folder / "parks.md", "--json", given=memo).out
    assert "第2条 fits" in cli("verify", memo, folder / "parks.md").out
    assert "no file" in cli.error("verify", "memo.docx", folder)


@pytest.mark.usefixtures("credulous")
@pytest.mark.parametrize(("cited", "verdict"), [("第五条", "found"), ("第四条", "mismatch")])
def test_ask_leaves_out_a_sentence_that_cites_the_neighbouring_article(noise, told, documents, cited, verdict):
    told(lambda prompt: f"根据{cited}，携带犬只入园应当使用牵引绳。")
    answer = Reader(noise, documents[0]).ask("携带犬只入园有什么要求？")
    assert [one.verdict for one in answer.references] == [verdict] and (cited in answer.answer) == (verdict == "found")
    assert answer.references[0].fits == ("" if verdict == "found" else "第5条")
