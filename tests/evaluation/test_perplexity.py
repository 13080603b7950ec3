"""Against transformers, with llama-perplexity's protocol spelled out."""

import hashlib
import math
import random
import string

import numpy as np
import pytest

from gemlet.api.loader import LoadOptions, load_each
from gemlet.errors import GemletError
from gemlet.evaluation.perplexity import Perplexity
from gemlet.evaluation.record import record
from gemlet.evaluation.subjects import choose_subjects
from gemlet.evaluation.worker import measure
from tests.media.models import GEMMA3, tokenizer
from tests.tiny import WINDOW, build, logits_of

TEXT = "".join(random.Random(0).choices(string.ascii_letters + " ", k=1000))
RUNNING = LoadOptions(threads=1, device="cpu", exact_head=True)


def losses_of(reference, length: int, first: int, chunks: int) -> np.ndarray:
    import torch

    words = tokenizer(GEMMA3)
    ids = [words.bos_token_id, *words.encode(TEXT, add_special_tokens=False)]
    losses = []
    for chunk in np.reshape(ids[: chunks * length], (chunks, length)):
        logits = torch.from_numpy(logits_of(reference, [words.bos_token_id, *chunk[1:]])).double()
        losses += torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(chunk[1:]), reduction="none")[first:]
    return np.array(losses)


def measured(trial, folder, adapters=(), windows=()):
    subjects = choose_subjects([str(folder)], adapters, windows)
    return [measure(subject, RUNNING, trial, lambda done, total: None) for subject in subjects]


@pytest.mark.parametrize(
    ("trial", "first", "chunks"),
    [
        (Perplexity(TEXT + "\n", 451), 225, 2),  # the first step has no scored row
        (Perplexity(TEXT, 64, chunks=3), 32, 3),
        (Perplexity(TEXT, 64, chunks=3, score_all=True), 0, 3),
    ],
)
def test_perplexity_equals_transformers(tiny, lettered, trial, first, chunks):
    losses = losses_of(tiny.reference("gemma3"), trial.length, first, chunks)
    outcome = measured(trial, lettered)[0].outcome
    perplexity = math.exp(losses.mean())
    assert outcome.scores == pytest.approx(
        {
            "perplexity": perplexity,
            "perplexity_error": perplexity * losses.std(ddof=1) / math.sqrt(len(losses)),
            "bits_per_byte": losses.mean() / math.log(2),
            "chunks": chunks,
        },
        rel=1e-4,
    )
    left = 1001 - chunks * trial.length
    assert outcome.lengths == {"text": 1001, "chunk": trial.length, "scored": len(losses), "left_over": left}


def test_a_narrower_window_equals_a_model_built_with_it(lettered):
    results = measured(Perplexity(TEXT, 64, chunks=2), lettered, windows=[1, 5, WINDOW])
    assert [result.window for result in results] == [WINDOW, 5, 1]
    figures = [result.outcome.scores["perplexity"] for result in results]
    expected = [math.exp(losses_of(build("gemma3", sliding_window=x), 64, 32, 2).mean()) for x in (WINDOW, 5, 1)]
    assert figures == pytest.approx(expected, rel=1e-4) and figures[0] != pytest.approx(figures[1], rel=1e-2)


def test_a_narrowed_model_shares_no_stored_prefix_with_the_model_itself(lettered):
    def cached(window: int | None) -> int:
        (model,) = load_each(lettered, [None], LoadOptions(threads=1, device="cpu", window=window))
        return model.generate(TEXT, max_tokens=1).usage.cached_tokens

    assert [cached(None), cached(5), cached(None) > 900] == [0, 0, True]


def test_an_adapter_is_scored_as_in_peft(lettered, tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(build("gemma3"), config).eval()
    tuned.save_pretrained(tmp_path / "tuned")
    plain, adapted = measured(Perplexity(TEXT, 64, chunks=2), lettered, ["none", str(tmp_path / "tuned")])
    expected = math.exp(losses_of(tuned, 64, 32, 2).mean())
    entry = record("perplexity", None, {}, [adapted])["results"][0]["adapter"]
    weights = tmp_path / "tuned" / "adapter_model.safetensors"
    assert entry["files"][weights.name] == hashlib.sha256(weights.read_bytes()).hexdigest()
    assert adapted.subject.label == "lettered + tuned"
    assert adapted.outcome.scores["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert plain.outcome.scores["perplexity"] != pytest.approx(expected, rel=1e-2)


def test_refusals(lettered, talker):
    for trial, folder, windows, cause in [
        (Perplexity("Short", 64), lettered, [], "6 tokens, and one chunk takes 64"),
        (Perplexity(TEXT, 4096), lettered, [], "context of 2,048"),
        (Perplexity(TEXT), lettered, [WINDOW + 1], "only narrow"),
        (Perplexity(TEXT), talker, [8], "no local layers"),
    ]:
        with pytest.raises(GemletError, match=cause):
            measured(trial, folder, windows=windows)
    with pytest.raises(GemletError, match="cannot be paired"):
        choose_subjects(["a", "b", "c"], ["x", "y"], [])
