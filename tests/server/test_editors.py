"""Code completion, with the requests that llama.vim, llama.vscode and Continue send."""

import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from gemlet.server.protocols import llama_server
from tests.api.test_raw_prompts import coder
from tests.server.serving import in_thread
from tests.tokenizer.vocabularies import show

__all__ = ["coder"]

GAP = "⟦<bos>⟧{}⟦<|fim_prefix|>⟧{}⟦<|fim_suffix|>⟧{}⟦<|fim_middle|>⟧"
RAW = "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
AT_CURSOR = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\n<eos>"}


@pytest.fixture(scope="module")
def server(coder):
    with in_thread(coder.model) as served:
        yield served


@pytest.fixture
def prompts(coder, monkeypatch):
    """What the engine is given."""
    seen, submit = [], coder.model.engine.submit

    def noting(request, prompt):
        seen.append(show(coder.tokenizer, prompt.items))
        return submit(request, prompt)

    monkeypatch.setattr(coder.model.engine, "submit", noting)
    return seen


def writes(coder, text, end="<|file_separator|>"):
    coder.says(coder.tokenizer.encode(text), end, "<eos>")


def streamed(answer):
    return [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: ")]


@pytest.mark.parametrize("suffix", ["\n<eos>", ""])
def test_a_suffix_makes_a_gap(server, coder, prompts, suffix):
    writes(coder, "sys")
    (choice,) = server.http.post("/v1/completions", json={"prompt": "import ", "suffix": suffix}).json()["choices"]
    assert (choice["text"], choice["finish_reason"], prompts) == ("sys", "stop", [GAP.format("", "import ", suffix)])


def test_a_model_that_cannot_fill_in_refuses_all_but_an_empty_suffix(server, coder, prompts, monkeypatch):
    monkeypatch.setattr(coder.tokenizer, "controls", {})
    for path, body in [("/v1/completions", {"prompt": "a", "suffix": "b"}), ("/infill", AT_CURSOR)]:
        answer = server.http.post(path, json=body)
        assert (answer.status_code, "fill-in-the-middle" in answer.text) == (400, True)
    coder.says(coder.tokenizer.eos_id)
    assert server.http.post("/v1/completions", json={"prompt": "a", "suffix": ""}).status_code == 200
    assert prompts == ["⟦<bos>⟧a"]


def test_infill_as_llama_vim_asks(server, coder, prompts):
    fields = ["content", "timings/prompt_n", "timings/predicted_n", "truncated", "tokens_cached"]
    extra = [{"filename": "a.py", "text": "<|fim_middle|>" + "z" * 70, "time": [1, 2]}]
    body = {"id_slot": 0, "input_extra": extra, "samplers": ["infill"], "cache_prompt": True, "stop": []}
    empty = {"input_prefix": "", "input_suffix": "", "prompt": ""}
    writes(coder, "q")
    assert server.http.post("/infill", json=body | empty | {"n_predict": 0, "response_fields": [""]}).json() == {}
    writes(coder, " = 1")
    answer = server.http.post("/infill", json=body | AT_CURSOR | {"n_predict": 128, "response_fields": fields})
    other = f"a.py\n{extra[0]['text']}⟦<|file_separator|>⟧"
    assert prompts == [GAP.format(other, "", ""), GAP.format(other, "def f():\n  x", "\n<eos>")]
    assert answer.text.startswith('{"content":" = 1"')  # llama.vim looks for just this spelling
    result = answer.json()
    assert list(result) == fields and (result["timings/predicted_n"], result["truncated"]) == (4, False)
    assert result["tokens_cached"] >= 64  # the first request had the other file read ahead


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("limits", "text", "stop_type"),
    [
        ({}, "a\n  b\n\t\tc\n d\ne", "eos"),
        ({"n_indent": 2}, "a\n  b\n\t\tc\n ", "limit"),
        ({"t_max_predict_ms": 2500}, "a\n  b", "limit"),
        ({"n_predict": 3, "max_tokens": 9}, "a\n ", "limit"),
        ({"stop": ["b"]}, "a\n  ", "word"),
    ],
)
def test_limits_on_a_suggestion(server, coder, monkeypatch, limits, text, stop_type, stream):
    monkeypatch.setattr(llama_server, "time", SimpleNamespace(monotonic=count(1).__next__))  # a second for each token
    writes(coder, "a\n  b\n\t\tc\n d\ne")
    answer = server.http.post("/infill", json=AT_CURSOR | limits | {"stream": stream})
    results = streamed(answer) if stream else [answer.json()]
    assert ("".join(one["content"] for one in results), results[-1]["stop_type"]) == (text, stop_type)
    assert [one["stop"] for one in results] == [False] * (len(results) - 1) + [True]


def test_the_oldest_other_files_give_way_and_the_answer_says_so(server, coder, prompts, monkeypatch):
    monkeypatch.setattr(coder.model.engine, "config", replace(coder.model.engine.config, context=64))
    extra = [{"filename": name, "text": name * 17} for name in "abcde"]  # 20 tokens each, and 4 for the gap
    body = {"input_prefix": "", "input_suffix": "", "input_extra": extra, "n_predict": 20}
    writes(coder, "x")
    assert server.http.post("/infill", json=body).json()["truncated"] is True
    assert prompts == [GAP.format("".join(f"{x}\n{x * 17}⟦<|file_separator|>⟧" for x in "de"), "", "")]
    assert server.http.post("/infill", json=body | {"input_prefix": "p" * 64}).status_code == 400


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_a_raw_prompt_holds_control_tokens_only_if_the_server_allows_it(server, coder, prompts, path):
    body = {"prompt": RAW, "stop": ["<start_of_turn>"], "n_predict": 9}
    with in_thread(coder.model, control_tokens=True) as allowing:
        for one in (server, allowing):
            coder.says(coder.tokenizer.encode("<s"), "<start_of_turn>")
            result = one.http.post(path, json=body | {"control_tokens": True}).json()
            assert (result["content"] if path == "/completion" else result["choices"][0]["text"]) == "<s"
        writes(coder, "x")
        assert allowing.http.post("/v1/completions", json={"prompt": RAW, "suffix": RAW}).status_code == 200
    assert prompts == [f"⟦<bos>⟧{RAW}", GAP.format("", "a", "b"), GAP.format("", RAW, RAW)]
