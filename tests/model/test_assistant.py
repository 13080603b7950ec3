"""Gemma 4's assistant checkpoints: the drafts of transformers, and replies that they leave unchanged."""

import json
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gemlet
from gemlet.backends.assistant import Assistant, open_assistant
from gemlet.engine.drafts import Drafter
from gemlet.engine.sampler import Sampler
from gemlet.formats.assistant import is_assistant
from tests.backends.steps import DEVICES, TOLERANCE, Reader, backend_for, error_of, exact, token_ids
from tests.draft_costs import surely_the_best
from tests.formats.helpers import refused
from tests.tiny import VOCAB, build, build_assistant

DRAFTS = 4
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 3}

# Name -> (the target's layout, the assistant's settings, whether it is converted to GGUF).
CASES = {
    "clustered": ("gemma4-e", CLUSTERED, False),
    "untied": ("gemma4-dense", {"tie_word_embeddings": False}, False),
    "unified": ("gemma4-unified", {}, False),
    "gguf": ("gemma4-moe", {}, True),
}


@pytest.fixture(scope="module")
def cases(tiny) -> dict:
    made = {}
    for name, (layout, settings, convert) in CASES.items():
        model = build_assistant(layout, **settings)
        path = tiny.save(model, f"assistant-{name}")
        made[name] = SimpleNamespace(
            layout=layout, model=model, path=tiny.convert(path, path.name) if convert else path
        )
    return made


def their_drafts(target, assistant, ids: list[int]) -> tuple[list[int], np.ndarray]:
    """The first round of transformers' own candidate generator, where the target has read all but the last token."""
    import torch
    from transformers import GenerationConfig
    from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

    assistant.generation_config.num_assistant_tokens = DRAFTS
    embeddings, settings = target.get_input_embeddings(), GenerationConfig(max_length=1000)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, embeddings, settings)
    outputs = target(input_ids=torch.tensor([ids[:-1]]), **generator.model_kwargs_overrides)
    tokens, logits = generator.get_candidates(torch.tensor([ids]), {}, outputs, False, 0)
    return tokens[0, len(ids) :].tolist(), logits[0].numpy()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_drafts_match_transformers(tiny, cases, name, device):
    case, ids = cases[name], token_ids(151)
    backend = backend_for(tiny.folder(case.layout), **exact(device))
    assistant, reader = open_assistant(case.path, backend), Reader(backend)
    for length in (1, 10, 100, 150):  # inside the window, past it, and after a local page was let go
        hidden = reader.read(ids[reader.length : length])[-1]
        tokens, expected = their_drafts(tiny.reference(case.layout), case.model, ids[: length + 1])
        drafts = list(islice(assistant.drafts(reader.tables, length, ids[length], hidden), DRAFTS))
        assert [token for token, _ in drafts] == tokens

        found = np.stack([logits for _, logits in drafts])
        scored = np.isfinite(found)
        assert (scored.sum(-1) == (3 * VOCAB // 16 if name == "clustered" else VOCAB)).all()
        assert error_of(found[scored], expected[scored]) < TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["clustered", "gguf"])
def test_a_reply_is_unchanged_by_the_assistant(tiny, cases, monkeypatch, name, device):
    case, prompt = cases[name], token_ids(120, seed=2)
    folder, settings = tiny.folder(case.layout), {"threads": 1, "cache": False, **exact(device)}
    asked, drafts_of = [], Assistant.drafts

    def spy(self, tables, length, token, hidden, pick):
        asked.append((length, token, found := []))
        for draft in islice(drafts_of(self, tables, length, token, hidden, pick), DRAFTS):
            found.append(draft[0])
            yield draft

    monkeypatch.setattr(Assistant, "drafts", spy)
    monkeypatch.setattr(Sampler, "predict", surely_the_best)
    monkeypatch.setattr(Drafter, "_copy", lambda *_: [])  # a random model repeats itself, and copies come first
    for sampling in ({"temperature": 0}, {"temperature": 1.0, "seed": 3}):
        plain, drafting = (gemlet.load(folder, draft=draft, **settings) for draft in (False, case.path))
        asked.clear()
        options = {"max_tokens": 20, "ignore_eos": True, **sampling}
        reply = drafting.generate(prompt, **options).token_ids
        assert reply == plain.generate(prompt, **options).token_ids
        # The engine gave the assistant the state, the token and the keys that transformers gives it.
        assert len(asked) > 2
        for length, token, drafts in (asked[0], asked[-1]):
            known = (prompt + reply)[: length + 1]
            assert token == known[-1]
            assert drafts == their_drafts(tiny.reference(case.layout), case.model, known)[0][: len(drafts)]


def test_an_assistant_cannot_run_alone(tiny, cases):
    assert not is_assistant(tiny.folder("gemma4-e")) and not is_assistant(tiny.gguf("gemma4-e"))
    for case in cases.values():
        assert is_assistant(case.path)
        with refused("cannot run alone"):
            gemlet.load(case.path)


def test_the_assistant_of_another_model_is_refused(tiny, cases):
    narrow = tiny.save(build("gemma4-e", hidden_size=64), "narrow-target")
    for target, words in [
        (tiny.folder("gemma3"), "only for Gemma 4"),
        (tiny.folder("gemma4-dense"), "local keys of 1 x 32, not 2 x 32"),
        (narrow, "width of 96, not 64"),
    ]:
        with refused(words):
            gemlet.load(target, threads=1, device="cpu", draft=cases["clustered"].path)


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"num_centroids": 7}, {}, "num_centroids"),
        ({"centroid_intermediate_top_k": 17}, {}, "centroid_intermediate_top_k"),
        ({}, {"masked_embedding.token_ordering": np.zeros(VOCAB, np.int64)}, "each token once"),
        ({}, {"post_projection.weight": np.zeros((96, 32), np.float32)}, "post_projection"),
    ],
)
def test_a_damaged_assistant_is_refused(tiny, cases, tmp_path, settings, tensors, words):
    folder = shutil.copytree(cases["clustered"].path, tmp_path / "assistant")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    save_file(load_file(cases["clustered"].path / "model.safetensors") | tensors, folder / "model.safetensors")
    with refused(words):
        open_assistant(folder, backend_for(tiny.folder("gemma4-e"), device="cpu"))
