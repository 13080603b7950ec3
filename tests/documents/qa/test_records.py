"""Lists, conflicting values, and a contract with its amendments."""

import json
import re

import pytest

from gemlet.documents import Coverage, Field, Record, extract, read_bytes
from gemlet.documents.qa.fields import field_specs
from gemlet.documents.qa.items import _complete_items
from gemlet.documents.qa.record_rows import csv_record, record_of, row_of
from gemlet.documents.qa.records import joined, same_value
from tests.documents.qa.conftest import paged

DAYS = {"properties": {"days": {"type": "integer", "description": "When must an invoice be paid?"}}}
PAGES = (
    "The Client shall pay the invoice within Thirty days.",
    "The Gardener wears boots.",
    "The Gardener shall submit the plans within 15 days after signing.",
)


def shown(prompt):
    return prompt.partition("Document:")[2].partition("Question:")[0]


def first_days(prompt):
    return json.dumps({"days": int(re.search(r"(\d+) days", shown(prompt))[1])})


def deadlines(items, **more):
    return {"properties": {"due": {"type": "array", "description": "What are the deadlines?", "items": items, **more}}}


def test_each_verbatim_item_is_the_sources_own_and_has_its_own_quote(noise, told):
    told(lambda prompt: json.dumps({"due": ["within thirty days", "within 15 days", "within 5 days", "thin"]}))
    record = extract(noise, deadlines({"type": "string", "x-verbatim": True}), paged(*PAGES))
    field = record.fields["due"]
    assert field.value == ["within Thirty days", "within 15 days"]
    assert [(one.citation.page, one.citation.quote) for one in field.items] == [(1, PAGES[0]), (3, PAGES[2])]
    assert record_of(row_of(record, passages=True)) == record
    assert f'"{PAGES[0]}\n{PAGES[2]}","1\n3"' in csv_record(row_of(record))


def test_objects_in_a_list_keep_only_what_their_clause_says(noise, told):
    said = [{"who": "Gardener", "days": 15, "what": "submit the plans"}, {"who": "Mayor", "days": 7, "what": "resign"}]
    told(lambda prompt: json.dumps({"due": said if "plans" in shown(prompt) else [{"who": "client", "days": 31}]}))
    item = {"properties": {"who": {"x-verbatim": True}, "days": {"type": "integer"}, "what": {"type": "string"}}}
    schema = deadlines({"$ref": "#/$defs/item"}) | {"$defs": {"item": {"type": "object", **item}}}
    assert extract(noise, schema, paged(*PAGES)).fields["due"].value == [{"who": "Client", "days": None}, said[0]]


def test_a_list_is_never_empty_beside_a_quote_nor_shortened_silently(noise, told):
    told(lambda prompt: '{"due": []}')
    field = extract(noise, deadlines({"type": "string"}), paged(PAGES[1])).fields["due"]
    assert (field.value, field.citation, field.items) == (None, None, [])
    field = extract(noise, deadlines({"type": "string"}, maxItems=1), paged(*PAGES)).fields["due"]
    assert field.value == [PAGES[0]] and PAGES[2] in field.check[0] and len(field.doubts) == 2


def test_a_reply_that_is_cut_gives_only_its_whole_items():
    reply = '{"a[": [12, "x]", {"b": [1]}, 345]}'
    found = [_complete_items(reply[:end]) for end in range(len(reply) + 1)]
    assert {len(one) for one in found} == {0, 1, 2, 3, 4}
    assert all(one == json.loads(reply)["a["][: len(one)] for one in found)


@pytest.mark.usefixtures("credulous")
@pytest.mark.parametrize(("second", "rivals"), [("45 days", [45]), ("thirty days", [])])
def test_a_conflicting_value_is_reported(noise, told, second, rivals):
    told(first_days)
    record = extract(
        noise, DAYS, paged("An invoice must be paid in 30 days.", f"Each invoice is paid within {second}.")
    )
    field = record.fields["days"]
    assert field.value == 30 and [(one.value, one.citation.page) for one in field.conflicts] == [(n, 2) for n in rivals]
    assert bool(field.doubts) == bool(rivals) == ("conflicts with 45" in csv_record(row_of(record)))


def test_values_that_differ_in_a_unit_a_negation_or_a_letter_are_not_the_same():
    different = [
        ("30 days", "30 months"),
        ("5万元", "5万美元"),
        ("$5,000", "€5,000"),
        ("renewable", "not renewable"),
        ("Party A", "Party B"),
    ]
    same = [
        ("30 days", "within thirty days"),
        ("5万元", "人民币50,000元"),
        ("Acme", "the Acme Company"),
        ("6%", "6 percent"),
    ]
    assert [pair for pair in different + same if same_value(*pair)] == same


@pytest.mark.parametrize(
    "titles",
    [
        ("first amendment", "second amendment"),
        ("补充协议(二)", "补充协议(三)"),
        ("rider\n1 march 2024", "rider\n5 june 2024"),
        ("change order no. 9", "change order no. 10"),
    ],
)
def test_amendments_count_in_the_order_of_their_titles(titles):
    def record(file, title, days):
        return Record(file, {"days": Field(days, None, [], False)}, Coverage("whole", 1, 1, 1, 1), [], title=title)

    records = [record("june.md", titles[1], 3), record("march.md", titles[0], 2), record("z.md", "补充医疗保险合同", 1)]
    together = joined(records, field_specs(DAYS))
    assert together.fields["days"].value == 3 and csv_record(row_of(together)).startswith('"z.md\nmarch.md\njune.md"')


FILES = {
    "amendment-10.md": "An invoice must now be paid in 60 days.",
    "amendment-9.md": "An invoice must now be paid in 45 days.",
    "contract.md": "An invoice must be paid in 30 days.",
}


@pytest.mark.usefixtures("credulous")
def test_the_last_amendment_wins_and_the_others_are_shown(noise, told):
    told(first_days)
    record = extract(noise, DAYS, [read_bytes(text.encode(), name) for name, text in FILES.items()])
    field = record.fields["days"]
    assert (record.file, record.files) == ("contract.md", list(FILES)[::-1])
    assert [(one.value, one.citation.file) for one in [field, *field.conflicts]] == list(
        zip([60, 45, 30], FILES, strict=True)
    )


@pytest.mark.usefixtures("credulous")
def test_the_command_makes_a_record_of_each_folder(cli, random_folder, told, tmp_path):
    told(first_days)
    (schema := tmp_path / "schema.json").write_text(json.dumps(DAYS))
    for folder, names in (("a", FILES), ("b", ["contract.md"]), ("c", ["contract.md"])):
        (tmp_path / "in" / folder).mkdir(parents=True)
        for name in names:
            (tmp_path / "in" / folder / name).write_text(FILES[name])
    (tmp_path / "in" / "c" / "amendment.pdf").write_bytes(b"%PDF-1.7\n\0")
    command = "extract", "--schema", schema, "-m", random_folder
    rows = list(map(json.loads, cli(*command, tmp_path / "in", "--by-folder", status=1).out.splitlines()))
    assert [row["fields"]["days"]["value"] for row in rows] == [60, 30]
    assert cli.json(*command, tmp_path / "in" / "a", "--together") == rows[0]
