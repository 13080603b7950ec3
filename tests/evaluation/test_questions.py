import json

import pytest

from gemlet.datasets import Columns
from gemlet.errors import GemletError
from gemlet.evaluation.questions import check_images, read_questions, read_tasks, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*no context or image")

CONTEXT, QUESTION = "Ice floats, as it is light.", "What floats?"
QAS = [{"question": QUESTION, "answers": [{"text": "Ice", "answer_start": 0}, {"text": "Ice"}, {"text": "it"}]}]
SQUAD = {"version": "1.1", "data": [{"title": "Ice", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}
FLAT = {"context": CONTEXT, "question": QUESTION}


def written(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("squad.json", SQUAD),
        ("hub.jsonl", FLAT | {"answers": {"text": ["Ice", "it"], "answer_start": [0, 15]}}),
        ("list.json", [FLAT | {"answer": ["Ice", "it"], "image": None}]),
        ("file.jsonl", {"document": "ice.txt", "question": QUESTION, "answers": ["Ice", "it"]}),
        ("columns.csv", f'\ufeffDocument;Question;Answer 1;Answer 2;Answer 3\r\n"{CONTEXT}";{QUESTION};Ice;it;\r\n'),
        ("json.csv", f'context,question,answers\n"{CONTEXT}",{QUESTION},"[""Ice"", ""it""]"\n'),
        ("pandas.csv", f"context,question,answers\n\"{CONTEXT}\",{QUESTION},\"{{'text': ['Ice', 'it']}}\"\n"),
    ],
)
def test_every_form_gives_the_same_question(tmp_path, name, content):
    written(tmp_path, "ice.txt", CONTEXT + "\n")
    (question,) = read_questions(written(tmp_path, name, content))
    assert question.references == ["Ice", "it"] and not question.images
    assert question.text == f"{CONTEXT}\n\nQuestion: {QUESTION}\nAnswer:"
    assert question.messages[0]["content"].startswith(f"{CONTEXT}\n\nQuestion: {QUESTION}\n")


def test_a_chinese_question_is_put_in_chinese_and_may_have_a_number_for_its_answer(tmp_path):
    (question,) = read_questions(written(tmp_path, "q.json", {"问题": "NFL丢了几分？", "答案": 0}))
    assert (question.text, question.references) == ("问题：NFL丢了几分？\n答案：", ["0"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Why?"}, "needs the fields"),
        ({"question": " ", "answer": "x"}, "question is empty"),
        ({"question": "Why?", "answers": ["", None]}, "answer is empty"),
        ({"question": "Why?", "answers": [{"start": 1}]}, "needs a 'text'"),
        ({"question": "Why?", "answers": "{'text': array(['x'])}"}, "not JSON"),
        ({"question": "Why\ud800", "answer": "x"}, "not valid Unicode"),
        ({"question": "Why?", "answer": "x", "document": "gone.txt"}, "Cannot read"),
        ({"question": "Why?", "answer": "x", "image": "gone.png"}, "gone.png"),
        ({"question": "Why?", "answer": "x", "image": "https://example.org/x.png"}, "never fetches"),
        ({"context": "x", "qas": [QAS[0], 7]}, r"qas\[1\]: A row must be a JSON object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    path = written(tmp_path, "q.jsonl", json.dumps(QAS[0]) + "\n\n" + json.dumps(row))
    with pytest.raises(GemletError, match=f"q.jsonl, line 3.*{cause}"):
        check_images(read_questions(path))


def test_questions_without_an_answer_or_a_context_get_a_warning(tmp_path):
    path = written(tmp_path, "q.json", [*QAS, {"question": "Who?", "answers": [], "is_impossible": True}])
    with pytest.warns(UserWarning, match="Questions that") as warned:
        assert len(read_questions(path)) == 1
    assert "left out: 1" in str(warned[0].message) and "no context or image: 1" in str(warned[1].message)


def test_a_task_is_its_last_learnt_reply(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"b": 2, "a": "北"}'}}
    messages = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "two"},
        {"role": "user", "content": "three"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "four"},
        {"role": "assistant", "content": "wrong", "weight": 0},
    ]
    (question,) = read_tasks(written(tmp_path, "t.jsonl", {"messages": messages}), Columns())
    assert question.messages == messages[:3] and question.references == ['find {"a": "北", "b": 2}']
    with pytest.raises(GemletError, match=r"line 1.*perplexity"):
        read_tasks(written(tmp_path, "t.jsonl", {"text": "Only words."}), Columns())


def test_samples_are_seeded_nested_and_in_order():
    rows = list(range(100))
    small, large = sample(rows, 10, 0), sample(rows, 30, 0)
    assert small == sorted(small) == sample(rows, 10, 0) and set(small) < set(large) and len(large) == 30
    assert small not in (rows[:10], sample(rows, 10, 1)) and sample(rows, None, 0) == sample(rows, 500, 0) == rows
