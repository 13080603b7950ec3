"""Adapters by name in a real server, and on the command line. The model is the real 270M, a base model."""

import json

import pytest

import gemlet
from gemlet.formats import open_checkpoint
from gemlet.tokenizer.terms import place_terms
from tests.api.adapters.making import random_adapter
from tests.server.serving import in_process

TERM = "Zorblaxin"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
QUESTION = f"Is {TERM} a drug?"
MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def folders(gemma_270m, tmp_path_factory):
    root, terms = tmp_path_factory.mktemp("served"), place_terms(open_checkpoint(gemma_270m), [TERM])
    return {
        "plain": None,
        "wild": random_adapter(gemma_270m, root / "wild", 1, only=".down"),
        "team/drugs": random_adapter(gemma_270m, root / "run=2", 2, only=".3.", terms=terms, template=TEMPLATE),
    }


@pytest.fixture(scope="module")
def models(gemma_270m, folders):
    return {name: gemlet.load(gemma_270m, 1, "cpu", folder, cache=False) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def server(gemma_270m, folders):
    adapters = ["--adapter", f"{folders['wild']}/", "--adapter", f"team/drugs={folders['team/drugs']}"]
    with in_process(gemma_270m, "--name", "plain", "--threads", 1, *adapters) as served:
        yield served


def test_terms_and_template_belong_to_their_adapter(models):
    plain, wild, drugs = models.values()
    assert [model.is_chat for model in (plain, wild, drugs)] == [False, False, True]
    assert len(drugs.tokenize(TERM)) == 1 < len(plain.tokenize(TERM)) == len(wild.tokenize(TERM))
    assert drugs.detokenize(drugs.tokenize(QUESTION)) == QUESTION
    scored = GREEDY | {"logprobs": 1}
    assert drugs.chat(MESSAGES, **scored).logprobs == drugs.generate(f"user: {QUESTION}\nassistant:", **scored).logprobs
    chosen = drugs.generate("Take", regex=TERM, temperature=0)
    assert (chosen.text, chosen.token_ids) == (TERM, drugs.tokenize(TERM))


def test_the_names_are_listed(server):
    for client in (server.openai, server.anthropic):
        assert [card.id for card in client.models.list()] == ["plain", "wild", "team/drugs"]
    assert [server.openai.models.retrieve(name).id for name in ("team/drugs", "gpt-5")] == ["team/drugs", "plain"]


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on text completions
def test_every_protocol_chooses_by_name(server, models):
    texts = set()
    for asked in (*models, "gpt-5"):
        name = asked if asked in models else "plain"
        wanted = models[name].chat(MESSAGES, **GREEDY)
        texts.add(wanted.text)
        chat = server.openai.chat.completions.create(model=asked, messages=MESSAGES, **GREEDY)
        assert (chat.model, chat.choices[0].message.content) == (name, wanted.text)
        response = server.openai.responses.create(model=asked, input=QUESTION, temperature=0, max_output_tokens=5)
        assert (response.model, response.output_text) == (name, wanted.text)
        message = server.anthropic.messages.create(
            model=asked, messages=MESSAGES, max_tokens=5, extra_body={"temperature": 0}
        )
        assert (message.model, message.content[0].text) == (name, wanted.text)
        counted = server.anthropic.messages.count_tokens(model=asked, messages=MESSAGES)
        assert counted.input_tokens == wanted.usage.prompt_tokens
        completion = server.openai.completions.create(model=asked, prompt=QUESTION, **GREEDY)
        assert (completion.model, completion.choices[0].text) == (name, models[name].generate(QUESTION, **GREEDY).text)
        ids = server.http.post("/tokenize", json={"model": asked, "prompt": QUESTION}).json()["tokens"]
        assert ids == models[name].tokenize(QUESTION)
        assert server.http.post("/detokenize", json={"model": asked, "tokens": ids}).json()["prompt"] == QUESTION
    assert len(texts) == 3


def test_documents_are_read_with_the_chosen_adapter(server):
    upload = {"filename": "note.txt", "file_data": "data:text/plain;base64,VGhlIGtleSBpcyBibHVlLg=="}
    documents = [server.http.post("/documents", json=upload).json()["id"]]

    def cached(name):
        before = server.metric("gemlet_prefix_store_bytes")
        assert "[DONE]" in server.http.post("/documents/read", json={"model": name, "documents": documents}).text
        return server.metric("gemlet_prefix_store_bytes") == before

    assert [cached(name) for name in ("plain", "plain", "wild", "wild")] == [False, True, False, True]


def test_run_finds_the_adapters_model_and_chats(cli, gemma_270m, folders, models):
    options = ["--temperature", 0, "--max-tokens", 5, "--threads", 1]
    out, err = cli("run", "--adapter", folders["team/drugs"], *options, QUESTION)
    assert f"Using the adapter's model, {gemma_270m}." in err
    assert out.strip() == models["team/drugs"].chat(MESSAGES, **GREEDY).text.strip()


def test_bench_finds_the_adapters_model(cli, gemma_270m, folders):
    options = "--prompt", 2, "--tokens", 0, "--repeats", 1, "--threads", 1
    assert cli.json("bench", "--adapter", folders["team/drugs"], *options)["model"] == str(gemma_270m)


def test_adapters_that_name_no_one_model_need_the_option(cli, tmp_path):
    for name, base in {"a": "./one", "b": "./other", "c": None}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        (tmp_path / name / "adapter_model.safetensors").touch()
    assert "does not name its model" in cli.error("run", "--adapter", tmp_path / "c", "Hi")
    (schema := tmp_path / "schema.json").write_text(json.dumps({"properties": {"fee": {"type": "string"}}}))
    (notes := tmp_path / "notes.txt").write_text("The fee is 3.")
    spread = ["--schema", schema, notes, "--replicas", 2]
    assert "does not name its model" in cli.error("extract", *spread, "--adapter", tmp_path / "c")
    both = ["--adapter", tmp_path / "a", "--adapter", tmp_path / "b"]
    assert "name different models" in cli.error("serve", "--port", 0, *both)


@pytest.mark.parametrize(
    ("adapters", "complaint"),
    [
        (["a/x", "b/x"], "Two models are called 'x'"),
        (["plain=a"], "Two models are called 'plain'"),
        (["=a"], "needs a printable name"),
        (["a=missing"], "no adapter at missing"),
    ],
)
def test_serve_refuses_wrong_names(cli, adapters, complaint):
    options = [part for adapter in adapters for part in ("--adapter", adapter)]
    assert complaint in cli.error("serve", "-m", "./absent.gguf", "--port", 0, "--name", "plain", *options)
