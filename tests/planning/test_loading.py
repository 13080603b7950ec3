"""The arithmetic against the engine that it describes, and the refusals that loading bases on it."""

import random
import subprocess
import sys

import pytest

import gemlet
from gemlet.backends.base import GLOBAL, LOCAL, NATIVE_STEP_ROWS
from gemlet.backends.native import NativeBackend
from gemlet.errors import ContextError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.planning.footprint import Footprint
from tests.tiny import LAYOUTS, VOCAB, build

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(scope="module")
def narrow(tiny):
    """The 270M's window and pattern. With so little arithmetic, a long context is quick."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 6}
    return tiny.save(build("gemma3", sliding_window=512, max_position_embeddings=65_536, **sizes).half(), "narrow")


def peak_pages(path, context: int, streams: int = 1, **options) -> list[int]:
    """By kind, then together: the most bytes in pages while each stream reads a prompt and all fill the context."""
    model, samples = gemlet.load(path, 1, "cpu", draft=False, **options), []
    backend, forward = model.engine.backend, model.engine.backend.forward

    def sampled(batch):
        samples.append([*(live := model.engine.pages.live_bytes), sum(live)])
        return forward(batch)

    backend.forward = sampled
    prompts = [random.Random(seed).choices(range(VOCAB), k=context - 24) for seed in range(streams)]
    for stream in [model.generate_stream(ids, max_tokens=24, ignore_eos=True, seed=0) for ids in prompts]:
        list(stream)
    return [max(column) for column in zip(*samples, strict=True)]


@pytest.mark.parametrize(("kv_type", "stored"), [("f16", "f32"), ("q8", "q8")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_are_as_large_as_the_native_back_end_makes_them(tiny, layout, kv_type, stored):
    checkpoint = open_checkpoint(tiny.folder(layout))
    backend = NativeBackend(checkpoint.spec, checkpoint.tensors, 1, kv_type)
    assert [64 * size for size in Footprint(checkpoint.spec, 0, 0, stored).bytes_per_token] == backend.page_bytes
    assert backend.step_rows == NATIVE_STEP_ROWS


@pytest.mark.parametrize(
    ("context", "streams"), [(100, 1), (900, 1), (1500, 1), (2500, 1), (4096, 1), (7000, 1), (18_500, 1), (700, 3)]
)
def test_the_plan_bounds_the_engines_pages_closely(cli, narrow, context, streams):
    report = cli.json("plan", narrow, "--context", context, "--streams", streams)
    peak = peak_pages(narrow, context, streams, cache="memory")
    planned = report["kv_page_bytes"] + report["prefix_store_bytes"]
    assert peak[GLOBAL] == report["kv"]["global"]["page_bytes"]
    assert peak[-1] <= planned <= 1.15 * peak[-1]


def test_without_the_store_local_pages_stay_within_their_row_of_the_plan(cli, narrow):
    local = cli.json("plan", narrow, "--context", 5000)["kv"]["local"]
    assert local["kv_bytes"] < peak_pages(narrow, 5000, cache=False)[LOCAL] <= local["page_bytes"]


def test_in_tight_memory_loading_shortens_the_context_to_the_plans_and_stays_within_it(cli, narrow, monkeypatch):
    fixed = (roomy := cli.json("plan", narrow))["total_bytes"] - roomy["kv_page_bytes"] - roomy["prefix_store_bytes"]
    monkeypatch.setenv("GEMLET_MEMORY", f"{fixed // KIB + 2048}K")
    longest = cli.json("plan", narrow)["longest_context"]
    model = gemlet.load(narrow, 1, "cpu")
    assert 4096 < model.context == longest < 65_536
    with pytest.raises(ContextError, match=f"fits in memory is {longest}"):
        model.generate([5] * (longest + 1))
    with pytest.raises(GemletError, match="does not fit in memory"):
        gemlet.load(narrow, 1, "cpu", context=longest + 1)
    assert peak_pages(narrow, longest, cache="memory")[-1] <= 2 * MIB


def test_a_model_too_large_is_refused_before_a_weight_is_read(cli, gemma_270m, monkeypatch):
    monkeypatch.setenv("GEMLET_MEMORY", "250M")
    monkeypatch.setattr(NativeBackend, "__init__", lambda *arguments: pytest.fail("The weights were read."))
    needed = cli.json("plan", gemma_270m, "--context", 256)["total_bytes"] / MIB
    assert f"needs at least {needed:.0f} MiB of memory but 250 MiB" in cli.error("run", "-m", gemma_270m, "Hi")


@pytest.mark.parametrize("model", ["gemma_270m", "smollm"])
def test_the_total_is_within_a_tenth_of_a_real_runs_peak(cli, request, model):
    path = request.getfixturevalue(model)
    # A process inherits its parent's peak, so a small one stands between.
    measure = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    run = [sys.executable, "-m", "gemlet", "run", "-m", path, "--device", "cpu", "--max-tokens", "2", "one two " * 80]
    output = subprocess.check_output([sys.executable, "-c", measure, *run], stdin=subprocess.DEVNULL)
    peak = int(output.split()[-1]) * (1 if sys.platform == "darwin" else KIB)
    assert cli.json("plan", path, "--context", 192)["total_bytes"] == pytest.approx(peak, rel=0.1)
