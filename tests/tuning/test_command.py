"""`gemlet train` as users run it, and its results in gemlet, transformers and PEFT."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

import gemlet
from gemlet.cli.progress import Progress
from gemlet.tuning import run
from gemlet.tuning.budget import Budget
from gemlet.tuning.network import Network
from tests.tiny import logits_of
from tests.tuning.conftest import COLOURS, NAMES

QUICK = ("--epochs", 1, "--batch-size", 4)
THOROUGH = ("--epochs", 40, "--batch-size", 12, "--learning-rate", 5e-3)


def answers(model, questions=COLOURS):
    replies = [model.chat([{"role": "user", "content": text}], temperature=0, max_tokens=9) for text in questions]
    assert {reply.finish_reason for reply in replies} == {"stop"}
    return [reply.text for reply in replies]


def report(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.fixture
def seen(monkeypatch):
    """The examples of each pass, as text."""
    passes, loss = [], Network.loss

    def spy(self, examples, *others):
        passes.append(examples)
        return loss(self, examples, *others)

    monkeypatch.setattr(Network, "loss", spy)
    return passes


def spelled(example):
    return "".join(NAMES[token] for token in example.tokens)


@pytest.mark.parametrize(("epochs", "warned"), [(3, True), (4, False)])
def test_a_run_of_few_steps_is_pointed_out(cli, speller, colours, tmp_path, epochs, warned):
    err = cli("train", colours, "-m", speller, "-o", tmp_path / "out", "--batch-size", 4, "--epochs", epochs).err
    assert f"Steps: {3 * epochs}." in err and ("So few steps" in err) == warned


def test_an_adapter_learns_and_answers_alike_unmerged_exported_and_in_peft(train, cli, speller, tmp_path):
    import peft
    import transformers

    folder = train("adapter", *THOROUGH)
    tuned = gemlet.load(speller, adapter=folder)
    assert tuned.is_chat and answers(tuned) == list(COLOURS.values())
    cli("convert", speller, tmp_path / "tuned.gguf", "--adapter", folder, "--type", "q8_0", "--no-check")
    assert answers(gemlet.load(tmp_path / "tuned.gguf")) == list(COLOURS.values())
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(speller), folder)
    ids = [2, *tuned.tokenize("the grass is green, and the sky is blue")]
    np.testing.assert_allclose(tuned.logits(ids), logits_of(model, ids), atol=1e-3)


def test_eval_compares_an_adapter_with_the_model_that_it_names(train, cli, speller, colours, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    adapters = ("--adapter", "none", "--adapter", train("adapter", *QUICK))
    results = cli.json("eval", "perplexity", colours, "--length", 32, *adapters, "--threads", 1)["results"]
    assert [result["model"]["name"] for result in results] == [str(speller)] * 2
    assert results[1]["scores"]["perplexity"] != results[0]["scores"]["perplexity"]


def test_full_tuning_from_a_gguf_file_gives_a_model(train, cli, speller, tmp_path):
    import transformers

    cli("convert", speller, source := tmp_path / "base.gguf", "--type", "q8_0", "--no-check")
    folder = train("whole", "--full", *THOROUGH, "-m", source)
    tuned = gemlet.load(folder)
    assert answers(tuned) == list(COLOURS.values())
    ids, model = [2, *tuned.tokenize("snow")], transformers.AutoModelForCausalLM.from_pretrained(folder)
    np.testing.assert_allclose(tuned.logits(ids), logits_of(model, ids), atol=1e-3)


@pytest.mark.parametrize("full", [False, True])
def test_a_new_term_becomes_one_token_that_the_model_reads_and_writes(train, speller, tmp_path, full):
    (terms := tmp_path / "terms.txt").write_text("违约金\r\n\r\n合同条款\r\n", "utf-8-sig")
    (data := tmp_path / "terms.csv").write_text(
        "prompt,response\n违约金,fine\nclause,合同条款\n合同条款,clause\n", "utf-8"
    )
    folder = train("tuned", "--terms", terms, *THOROUGH, *["--full"] * full, data=[data])
    tuned = gemlet.load(folder) if full else gemlet.load(speller, adapter=folder)
    assert [len(tuned.tokenize(term)) for term in ("违约金", "合同条款")] == [1, 1]
    assert answers(tuned, ["违约金", "clause", "合同条款"]) == ["fine", "合同条款", "clause"]


def test_validation_is_never_trained_on_and_is_reported_and_plotted(train, seen):
    folder = train("out", "--holdout", 0.25, "--epochs", 4, "--batch-size", 9, "--validate-every", 2)
    held, trained = ({spelled(one) for examples in seen if len(examples) == n for one in examples} for n in (3, 9))
    assert len(held) == 3 and len(held | trained) == 12
    result = report(folder)
    assert [step for step, _ in result["validation"]] == [0, 2, 4] and len(result["losses"]) == 4
    lines = ElementTree.parse(folder / "loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [4, 3]
    assert not (folder / "checkpoint.safetensors").exists()


def test_validation_loss_is_that_of_inference(train, speller, tmp_path):
    (text := tmp_path / "text.txt").write_text("Some words to be scored, well past the window.")
    folder = train("out", *QUICK, "--learning-rate", 1e-2, "--validation", text)
    for (_, loss), adapter in zip(report(folder)["validation"][::3], (None, folder), strict=True):
        model = gemlet.load(speller, adapter=adapter)
        ids = [2, *model.tokenize(text.read_text()), 1]
        logits = model.logits(ids[:-1]).astype(np.float64)
        wanted = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]]
        assert loss == pytest.approx(wanted.mean(), rel=1e-4)


def test_stages_keep_their_order_and_digits_their_weight(train, colours, seen, tmp_path):
    (hard := tmp_path / "hard.jsonl").write_text('{"prompt": "sum", "response": "a 12"}\n')
    train("out", "--stages", "--epochs", 2, "--batch-size", 12, "--digit-weight", 3, data=[colours, hard])
    assert [len(examples) for examples in seen] == [12, 12, 1, 1]
    last = seen[-1][0]
    assert spelled(last) == "<bos><start_of_turn>user\nsum<end_of_turn>\n<start_of_turn>model\na▁12"
    assert last.weights[last.weights > 0].tolist() == [1, 1, 3, 3, 1]


def test_the_teacher_and_then_the_steps_move_the_one_bar_to_its_end(train, other_speller, seen, monkeypatch):
    reports = []
    monkeypatch.setattr(Progress, "__call__", lambda self, *report: reports.append(report))
    train("out", *QUICK, "--teacher", other_speller)
    tokens = sum(len(one.tokens) for examples in seen for one in examples)
    counts = [report[:3] for report in reports]
    assert counts == sorted(counts) and counts[0] == ("teacher", 0, tokens)
    assert counts[-4:] == [("teacher", tokens, tokens), *(("train", step, 3) for step in (1, 2, 3))]


def test_accumulation_gives_the_run_of_a_larger_batch(train):
    one, other = train("one", "--batch-size", 6), train("other", "--batch-size", 2, "--accumulate", 3)
    assert report(one)["losses"] == report(other)["losses"] and len(report(one)["losses"]) == 6


def test_options_come_from_toml_and_flags_win(cli, train, speller, colours, tmp_path):
    (config := tmp_path / "run.toml").write_text(
        f"data = ['{colours}']\nmodel = '{speller}'\noutput = '{tmp_path / 'out'}'\nepochs = 5\nlearning-rate = 1e-3\n"
        "stages = true\nfull = false\nbatch_size = 6\nthreads = 1\n[rank]\nattention = 2\nmlp = 0\nup = 3\n"
    )
    result = cli.json("train", "--config", config, "--epochs", 1)
    assert len(result["losses"]) == 2 and result["recipe"]["learning_rate"] == 1e-3 and result["recipe"]["stages"]
    tensors = load_file(tmp_path / "out" / "adapter_model.safetensors")
    ranks = {name.split(".")[-3]: len(values) for name, values in tensors.items() if "lora_A" in name}
    assert ranks == {"q_proj": 2, "k_proj": 2, "v_proj": 2, "o_proj": 2, "up_proj": 3}


def test_paths_in_toml_may_start_from_the_home_folder(cli, train, speller, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.toml").write_text(f"data = '~/{colours.name}'\noutput = '~/out'\nthreads = 1\n")
    assert cli("train", "--config", "run.toml", "-m", speller, *QUICK).out == f"{tmp_path / 'out'}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epoch = 2", "did you mean epochs"),
        ("epochs = ", "not valid TOML"),
        ("epochs = [1]", "one plain value"),
        ("epochs = 1.5", "1.5"),
        ("schedule = 'steep'", "steep"),
    ],
)
def test_a_bad_toml_file_is_refused(cli, colours, tmp_path, text, words):
    (config := tmp_path / "run.toml").write_text(text)
    status = 2 if words in text else 1
    assert words in cli.error("train", colours, "-o", tmp_path / "out", "--config", config, status=status)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--rank", "0"], "nothing to train"),
        (["--rank", "q:4"], "16,mlp=8"),
        (["--rank", "query=4"], "names query"),
        (["--full", "--rank", "4"], "cannot go with --full"),
        (["--full", "--base-weights", "packed"], "cannot stay packed"),
        (["--learning-rate", "nan"], "--learning-rate must be"),
        (["--epochs", "0"], "--epochs must be"),
        (["--max-length", "20"], "colours.csv, line 2"),
        (["--max-length", "9999"], "context of 2048"),
        (["--resume", "--overwrite"], "not both"),
        (["--device", "cuda"], "not available"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(train, tmp_path, options, words):
    assert words in train("out", *options, refused=True)
    assert not (tmp_path / "out").exists()


def test_a_bad_row_is_named_before_the_model_is_looked_for(train, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n{"prompt": "a"}\n')
    assert "rows.jsonl, line 2" in train("out", "-m", tmp_path / "absent", data=[data], refused=True)


def test_without_torch_the_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "gemlet[torch]" in train("out", refused=True)


def test_little_memory_packs_the_base_then_checkpoints_and_then_refuses(
    cli, gemma_270m, colours, tmp_path, monkeypatch
):
    arguments = [
        "train",
        colours,
        "-m",
        gemma_270m,
        "--epochs",
        1,
        "--batch-size",
        12,
        "--rank",
        1,
        "-o",
        tmp_path / "o",
    ]
    monkeypatch.setenv("GEMLET_MEMORY", "500M")
    assert "where 500 MiB is free" in cli(*arguments, status=1).err
    monkeypatch.setenv("GEMLET_MEMORY", "700M")
    assert "--base-weights packed" in cli(*arguments, "--base-weights", "unpacked", status=1).err
    assert "packed base weights, activation checkpointing" in cli(*arguments).err


@pytest.mark.parametrize("batch", [1, 4])
def test_checkpointing_is_announced_if_a_pass_needs_it(cli, train, speller, colours, tmp_path, monkeypatch, batch):
    monkeypatch.setattr(run, "plan_budget", lambda *arguments, **options: Budget(False, 512, 60))
    options = ("-o", tmp_path / "out", "--epochs", 1, "--batch-size", batch, "--threads", 1)
    assert ("activation checkpointing" in cli("train", colours, "-m", speller, *options).err) == (batch > 1)


def test_only_a_runs_own_files_are_replaced_and_only_if_asked(train, speller, tmp_path):
    folder = train("out", *QUICK, "--full")
    (folder / "notes.txt").write_text("mine")
    assert "--overwrite" in train("out", *QUICK, refused=True)
    assert "is the model" in train("out", *QUICK, "--overwrite", "-m", folder, refused=True)
    train("out", *QUICK, "--overwrite")
    names = {path.name for path in folder.iterdir()}
    assert names == {*report(folder)["files"], "training.json", "loss.svg", "notes.txt"} and "config.json" not in names
    assert "other files" in train(speller, "--overwrite", refused=True)
    assert "not a folder" in train("out/notes.txt/inner", refused=True)
