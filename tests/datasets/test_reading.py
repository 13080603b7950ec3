"""Files as people have them, to rows."""

import csv
import io
import json
import random
import re

import pytest

from gemlet.chat.messages import Call, read_turns
from gemlet.datasets import Columns, read_rows, records
from gemlet.errors import GemletError
from tests.datasets.samples import TOOL_TALK, WEATHER, say

PAIR = [say("user", "Q"), say("assistant", "A")]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Takes a file's bytes or text, or else the objects for its lines."""
    monkeypatch.chdir(tmp_path)

    def read(content, name="d.jsonl", **columns):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows((tmp_path / name).relative_to(tmp_path), Columns(**columns))

    return read


def shared(role, value):
    return {"from": role, "value": value if isinstance(value, str) else json.dumps(value)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": PAIR}, PAIR),
        ({"id": 1, "messages": [x | {"tool_calls": None, "name": None} for x in PAIR], "tools": None}, PAIR),
        ({"messages": json.dumps(PAIR)}, PAIR),
        ({"conversations": [shared("human", "Q"), shared("gpt", "A")], "system": "S"}, [say("system", "S"), *PAIR]),
        ({"conversations": [shared("system", "S"), *PAIR], "system": "S"}, [say("system", "S"), *PAIR]),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Below is an instruction"}, PAIR),
        ({"instruction": "Q", "input": float("nan"), "output": "A", "system": None}, PAIR),
        (
            {"instruction": "Add.", "input": "1, 2", "output": 3, "system": "S", "history": [["Q", "A"]]},
            [say("system", "S"), *PAIR, say("user", "Add.\n\n1, 2"), say("assistant", "3")],
        ),
        ({"question": "Why?", "context": "Rain.", "answer": "A"}, [say("user", "Why?\n\nRain."), PAIR[1]]),
        ({"prompt": "Q", "completion": "A"}, PAIR),
        ({"Input ": "Q", "OUTPUT": "A"}, PAIR),
        ({"问题": "Q", "答案": "A"}, PAIR),
        ({"prompt": "Q", "response": {"城": [1, True]}}, [PAIR[0], say("assistant", '{"城": [1, true]}')]),
        ({"prompt": [*PAIR, PAIR[0]], "completion": PAIR[1:]}, [PAIR[0], PAIR[1] | {"weight": 0}, *PAIR]),
        ({"messages": TOOL_TALK, "tools": [WEATHER]}, TOOL_TALK),
    ],
)
def test_layouts(read, fields, expected):
    (row,) = read([fields])
    assert (row.messages, row.tools, row.text) == (expected, fields.get("tools") or [], "")


OSLO, BERGEN = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Bergen"))


@pytest.mark.parametrize(
    "middle",
    [
        [shared("function_call", [OSLO, BERGEN]), shared("observation", ["sun", {"mm": 3}])],
        [shared("function_call", OSLO), shared("function_call", BERGEN), shared("tool", "sun"), say("tool", {"mm": 3})],
        [
            say("assistant", None, function_call=OSLO | {"arguments": '{"city": "Oslo"}'}),
            say("function", "sun", name="weather"),
            say("assistant", "", tool_calls=[{"function": BERGEN}]),
            say("tool", '{"mm": 3}'),
        ],
    ],
)
def test_calls_meet_their_results_in_every_spelling(read, middle):
    (row,) = read([{"conversations": [PAIR[0], *middle, PAIR[1]], "tools": json.dumps([WEATHER["function"]])}])
    results = [(*turn.calls, *turn.parts) for turn in read_turns(row.messages) if turn.role == "tool"]
    assert [(Call("", *call[1:]), text) for call, text in results] == [
        (Call("", **OSLO), "sun"),
        (Call("", **BERGEN), '{"mm": 3}'),
    ]
    assert row.tools == [WEATHER]


def test_plain_text(read):
    assert [row.text for row in read([{"text": " One\n"}, {"text": "Two", "url": "", "id": 2}])] == [" One\n", "Two"]
    assert [row.text for row in read("body,label\nOne,x\n", "d.csv", text="body")] == ["One"]
    assert [row.text for row in read('text\na; b\n"c,\nd"\n', "d.csv")] == ["a; b", "c,\nd"]
    for name in ("d.txt", "d.MD"):
        (row,) = read("[1] 标题\r\n\r\nText\r\n".encode("utf-16"), name)
        assert (row.place, row.text, row.messages) == (name, "[1] 标题\n\nText\n", ())


def test_named_columns(read):
    table = "text,category,Mood\nQ,A,S\n"
    assert read(table, "d.csv", prompt="text", response="category")[0].messages == PAIR
    assert read(table, "d.csv", response="category", system="mood")[0].messages == [say("system", "S"), *PAIR]
    assert (
        read([{"output": "Q", "context": "No.", "input": "A"}], prompt="output", response="input")[0].messages == PAIR
    )
    with pytest.raises(GemletError, match="columns are 'text', 'category', 'Mood'") as caught:
        read(table, "d.csv")
    assert set(re.findall(r"--(\w+)-column", str(caught.value))) == {"prompt", "response", "system", "text"}
    with pytest.raises(GemletError, match="--response-column names 'label', but the columns are 'text', "):
        read(table, "d.csv", response="label")
    with pytest.raises(GemletError, match="different columns"):
        read(table, "d.csv", prompt="text", response="text")
    with pytest.raises(GemletError, match="cannot go with"):
        read(table, "d.csv", prompt="text", text="category")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("form", ["csv,", "csv;", "tsv\t", "json", "jsonl"])
def test_every_container_keeps_cells_and_knows_their_lines(read, form, encoding):
    dice = random.Random(form)
    pieces = ["这是一个问题", "，请回答。", "a", '"', ",", ";", "\t", "\n", "\u2028", "\\", "]", "}", " "]
    pairs = [(f"#{n}#", "x" + "".join(dice.choices(pieces, k=12))) for n in range(30)]
    objects = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    if form == "json":
        text = json.dumps(objects, ensure_ascii=False, indent=1).replace('{\n  "prompt', '{"prompt')
    elif form == "jsonl":
        text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in objects)
    else:
        csv.writer(file := io.StringIO(), delimiter=form[-1]).writerows([["prompt", "response"], [], *pairs])
        text = file.getvalue()
    name = "d." + form.rstrip(",;\t")
    rows = read(text.encode(encoding), name)
    assert [tuple(message["content"] for message in row.messages) for row in rows] == pairs
    lines = [text[: text.index(prompt)].count("\n") + 1 for prompt, _ in pairs]
    assert [row.place for row in rows] == [f"{name}, line {line}" for line in lines]


def test_a_cell_may_be_long(read):
    limit = csv.field_size_limit()
    assert len(read("text\n" + "word " * limit, "d.csv")[0].text) == 5 * limit
    assert csv.field_size_limit() == limit


def test_images_count_from_the_file(read, tmp_path):
    (tmp_path / "set").mkdir()
    (row,) = read([{"question": "Q", "answer": "A", "image": "a.png"}], "set/d.jsonl")
    assert row.messages[0]["content"] == [{"type": "image", "image": "set/a.png"}, {"type": "text", "text": "Q"}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("loose", "must be a JSON object"),
        ({"prompt": "Q", "response": " "}, "no response in 'response'"),
        ({"prompt": None, "response": "A"}, "no prompt in 'prompt'"),
        ({"prompt": "Q"}, "The columns are 'prompt'"),
        ({"text": ""}, "no text"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"prompt": "Q", "response": "A", "history": ["Hi"]}, "pairs"),
        ({"messages": "Hi"}, "must be a JSON list"),
        ({"messages": []}, "at least one message"),
        ({"messages": ["Hi"]}, "Message 1 must be an object"),
        ({"messages": PAIR[:1]}, "no reply"),
        ({"messages": PAIR[1:]}, "no reply"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0}]}, "no reply"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": "1"}]}, "Message 2 needs a weight"),
        ({"messages": [*PAIR, PAIR[1] | {"weight": 0}]}, "one weight"),
        ({"messages": [PAIR[0], say("assistant", " ")]}, "replies is empty"),
        ({"messages": [say("narrator", "Q"), PAIR[1]]}, "Message 1 has the role 'narrator'"),
        ({"messages": [*PAIR, shared("observation", "sun")]}, "Message 3 .* no call"),
        ({"messages": [PAIR[0], shared("function_call", "weather(Oslo)")]}, "Message 2 has a tool call that is not"),
        ({"messages": PAIR, "tools": [{"name": "two words"}]}, "Tool 1 needs a function name"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, fields, cause):
    with pytest.raises(GemletError, match=rf"^d\.jsonl, line 2: .*{cause}"):
        read([{"messages": PAIR}, fields])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}', "line 2: This is not valid JSON"),
        ("d.json", '[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: .* comma"),
        ("d.json", '[\n{"text": "a"}', "line 2: .* ends before the array"),
        ("d.json", '[{"text": "a"}, {"text": ""}]', "line 1, row 2: There is no text"),
        ("d.json", '{"text": "a", "text": "b"}', "line 1: The key 'text' occurs twice"),
        ("d.json", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("d.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: The row has 3 cells and the header 2"),
        ("d.csv", "prompt,response\na,b\nc\n", "line 3: The row has 1 cells"),
        ("d.csv", 'sep=,\nprompt,response\na,"b\n\nc"\nd,"e\nf,g\n', "line 6: A quoted cell does not end"),
        ("d.csv", "prompt,prompt,response\na,b,c\n", "line 1: Two columns"),
        ("d.csv", "prompt,response\n", "has no rows"),
        ("d.json", "[]", "has no rows"),
        ("d.txt", "\n", "has no rows"),
        ("d.csv", "Sales report\nprompt,response\na,b\n", "line 2: .* no title above it"),
        ("d.xlsx", b"PK\x03\x04", "save it as"),
        ("d.yaml", "prompt: a", "is not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file(read, name, content, cause):
    with pytest.raises(GemletError, match=f"^{name}.*{cause}"):
        read(content, name)


def test_a_file_that_is_missing_or_too_large(read, tmp_path, monkeypatch):
    with pytest.raises(GemletError, match=r"Cannot read .*gone\.json"):
        read_rows(tmp_path / "gone.json")
    monkeypatch.setattr(records, "MOST_BYTES", 8)
    with pytest.raises(GemletError, match="larger than the limit"):
        read([{"text": "a"}])


def test_damaged_characters_are_reported(read):
    with pytest.warns(UserWarning, match="1 of its characters are damaged.* line 2"):
        read(("好" * 20 + "\n").encode() + b"\xff", "d.txt")
