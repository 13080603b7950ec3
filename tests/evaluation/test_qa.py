import json
import random
import string

import numpy as np
import pytest

import gemlet
from gemlet.datasets import Columns, encode_rows, read_rows
from gemlet.engine.model_runner import ModelRunner
from gemlet.evaluation import qa, worker
from gemlet.evaluation.qa import BATCH, Answering
from gemlet.evaluation.questions import read_questions, read_tasks
from gemlet.evaluation.subjects import Subject
from gemlet.formats import open_checkpoint
from gemlet.model.family import FAMILIES
from gemlet.tokenizer import load_tokenizer
from tests.api.scripted import Scripted
from tests.cli.scripted import GREETING
from tests.datasets.samples import TOOL_TALK, WEATHER
from tests.media.models import GEMMA3, part, picture

pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended", "ignore:.*no context or image")


def lines(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def run(trial, folder, **options):
    return trial.run(gemlet.load(folder, 1, "cpu", cache="memory", **options), lambda done, total: None)


def test_rows_are_batched_share_their_documents_and_get_the_replies_that_they_would_alone(
    lettered, tmp_path, monkeypatch
):
    generator = random.Random(0)
    documents = ["".join(generator.choices(string.ascii_letters, k=400)) for _ in range(4)]
    rows = [{"context": text, "question": f"{n}?", "answer": "x\ny"} for text in documents for n in range(10)]
    questions = read_questions(lines(tmp_path, rows))
    alone = gemlet.load(lettered, 1, "cpu", cache=False, draft=False)
    expected = [alone.generate(question.text, max_tokens=24, temperature=0).text.strip() for question in questions]
    steps, step = [], ModelRunner.batch

    def spy(self, slices):
        steps.append([one.end - one.sequence.computed for one in slices])
        return step(self, slices)

    monkeypatch.setattr(ModelRunner, "batch", spy)
    outcome = run(Answering(questions, tuned=False, max_tokens=24), lettered)
    assert [row["prediction"] for row in outcome.predictions] == expected and len(set(expected)) > 3
    assert BATCH // 2 < max(map(len, steps)) <= BATCH
    # Five rows are timed from their start, and then each document is read once.
    assert sum(map(sum, steps)) < (5 + 4) * 400 + 40 * 60


@pytest.mark.parametrize("model", ["lettered", "talker"])
def test_a_task_is_asked_in_the_tokens_that_training_reads(model, request, tmp_path, prompts):
    turns = [("system", "Be brief."), ("user", " Hi <eos> "), ("assistant", "Hello"), ("user", "Bye")]
    talk = [{"role": role, "content": content} for role, content in [*turns, ("assistant", "Go well")]]
    path = lines(tmp_path, [{"messages": talk}, {"instruction": "Add", "input": "1 2", "output": "3"}])
    loaded = gemlet.load(request.getfixturevalue(model), 1, "cpu")
    Answering(read_tasks(path, Columns()), tuned=True, max_tokens=1).run(loaded, lambda done, total: None)
    for row, prompt in zip(read_rows(path), prompts, strict=True):
        example = encode_rows([row], loaded.tokenizer, loaded.checkpoint.spec.family, max_length=512)[-1]
        last_unweighted = (example.weights == 0).nonzero()[0][-1]
        assert prompt == example.tokens[: last_unweighted + 2].tolist()


def test_a_base_model_continues_questions_and_raw_tasks(base, tmp_path):
    path = lines(tmp_path, [{"question": "Label:", "answer": "raw"}])
    for trial in Answering(read_questions(path), tuned=False), Answering(read_tasks(path, Columns()), True, raw=True):
        outcome = run(trial, base)
        assert outcome.scores["exact_match"] == 1 and not outcome.chat


@pytest.mark.parametrize("reference", ["Paris", "Paris\nRome"])
def test_continued_text_ends_with_its_first_line_unless_references_have_several(tiny, base, tmp_path, reference):
    words = load_tokenizer(open_checkpoint(base))
    model = Scripted(tiny, "gemma1", words).says(words.encode("\n\nParis\nRome"), "<eos>")
    questions = read_questions(lines(tmp_path, [{"question": "Where?", "answer": reference}]))
    (row,) = Answering(questions, tuned=False).run(model, lambda done, total: None).predictions
    assert (row["prediction"], row["finish_reason"]) == (reference, "stop")


@pytest.mark.parametrize(("family", "layout"), [("gemma3", "gemma3"), ("gemma4", "gemma4-dense")])
def test_the_calls_that_training_teaches_score_as_right(family, layout, request, cli, tiny, tmp_path, monkeypatch):
    """Gemma 3 is told about tools in words, and Gemma 4 has tokens for them."""
    words = request.getfixturevalue(family)
    row = {"messages": TOOL_TALK[3:5], "tools": [WEATHER]}
    (example,) = encode_rows(read_rows(lines(tmp_path, [row])), words, FAMILIES[family], max_length=512)
    model = Scripted(tiny, layout, words).model
    backend, forward = model.engine.backend, model.engine.backend.forward

    # A model that has learnt the example: it answers by position, since the grammar writes some tokens for it.
    def positions(batch):
        hidden = forward(batch)
        return np.ones_like(hidden) * batch.positions[: len(hidden), None].astype(np.float32)

    def logits(hidden):
        return np.float32(100) * (np.arange(len(words)) == example.targets.take(np.int32(hidden[:, :1]), mode="clip"))

    backend.forward, backend.logits = positions, logits
    monkeypatch.setattr(Subject, "load", lambda self, running: model)
    monkeypatch.setattr(worker, "measure_apart", worker.measure)
    for wanted, right in ((row, 1), (json.loads(json.dumps(row).replace('"Oslo"}', '"Bergen"}')), 0)):
        found = cli.json("eval", "task", lines(tmp_path, [wanted]), "-m", tiny.folder(layout))["results"][0]["scores"]
        assert (found["exact_match"], found["cut"]) == (right, 0) and found["f1"] > 0.8


def test_long_rows_and_endless_replies_are_reported_and_count(talker, tmp_path):
    rows = [("Hi", GREETING), ("Hi", "hello"), ("x" * 100, GREETING), ("Go on @", "again")]
    questions = read_tasks(lines(tmp_path, [{"prompt": a, "response": b} for a, b in rows]), Columns())
    with pytest.warns(UserWarning) as warned:
        outcome = run(Answering(questions, tuned=True, max_tokens=4), talker, context=64)
    assert "line 3 (" in str(warned[0].message) and "1 of 4 replies" in str(warned[1].message)
    assert [row["finish_reason"] for row in outcome.predictions] == ["stop", "stop", "too_long", "length"]
    expected = {"rows": 4, "exact_match": 1 / 4, "f1": (1 + 2 / 4 + 0 + 2 / 5) / 4, "cut": 1, "too_long": 1}
    assert {name: outcome.scores[name] for name in expected} == pytest.approx(expected)
    with pytest.raises(gemlet.ContextError, match="No row"):
        run(Answering(questions[2:3], tuned=True), talker, context=64)


def test_rows_with_images_are_run_again_without_them(seeing, tmp_path, monkeypatch):
    folder = seeing.folder(GEMMA3)
    picture(84, 84).save(tmp_path / "a.png")
    # Most of the tiny vocabulary is unused tokens, which have no text.
    monkeypatch.setattr(qa, "GREEDY", greedy := {"temperature": 0, "logit_bias": dict.fromkeys(range(9, 103), 100)})
    model, text = gemlet.load(folder, 1, "cpu", cache=False), {"type": "text", "text": "What is it?"}
    seen, unseen = (
        model.chat([{"role": "user", "content": content}], max_tokens=24, **greedy).text.strip()
        for content in ([part(tmp_path / "a.png"), text], [text])
    )
    assert seen and seen != unseen
    rows = [{"prompt": text["text"], "response": seen, "image": image} for image in ("a.png", None)]
    trial = Answering(read_tasks(lines(tmp_path, rows), Columns()), True, max_tokens=24, without_image=True)
    outcome = run(trial, folder)
    assert [(row["images"], row["prediction"]) for row in outcome.predictions] == [(1, seen), (0, unseen), (0, unseen)]
    scores = [outcome.scores, outcome.scores["with_image"], outcome.scores["without_image"]]
    assert [(each["rows"], each["exact_match"]) for each in scores] == [(2, 0.5), (1, 1), (1, 0)]
