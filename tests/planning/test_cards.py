"""The plan for the cuda back end, and what loading makes of a card's free memory. No test here needs a GPU."""

import gc
import random
import subprocess
import sys
import weakref

import pytest

import gemlet
from gemlet.backends.base import PAGE_TOKENS, OutOfMemoryError, PageRoom
from gemlet.backends.cuda import memory
from gemlet.backends.native import NativeBackend
from gemlet.engine.cache.pages import held_pages
from gemlet.engine.snapshot_policy import REWIND
from gemlet.errors import ContextError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.planning import cards, fit_on_cards
from gemlet.planning.footprint import Footprint
from gemlet.planning.released import RELEASED, released
from tests.tiny import VOCAB

MIB, GIB = 1 << 20, 1 << 30
PARTS = ("weight", "adapter", "image_encoder", "kv_page", "prefix_store", "workspace", "runtime")


@pytest.fixture
def plan(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda model, size, *options: cli.json("plan", model, "--device", "cuda", "--memory", size, *options)


def test_the_27b_in_4_bits_with_32k_plans_within_24_gb(plan):
    report = plan("gemma-3-27b", "24GB", "--context", 32_768)
    assert report["fits"] and report["total_bytes"] <= 24e9


@pytest.mark.parametrize("alias", RELEASED)
def test_a_model_takes_its_file_and_its_pages_and_at_most_a_gigabyte(cli, plan, alias):
    report, on_cpu = plan(alias, "80G"), cli.json("plan", alias)
    file = on_cpu["weight_bytes"] + on_cpu["on_disk_bytes"]
    assert file <= report["weight_bytes"] and report["total_bytes"] <= file + report["kv_page_bytes"] + 1e9
    assert report["total_bytes"] == sum(report[f"{part}_bytes"] for part in PARTS)
    assert report["kv_bytes"] == on_cpu["kv_bytes"]
    assert report.keys() == on_cpu.keys() | {"device", "cards"}
    assert max(map(len, cli("plan", alias, "--device", "cuda", "--memory", "8G").out.splitlines())) <= 80


@pytest.mark.parametrize("options", [[], ["--streams", 3], ["--kv-type", "q8"], ["--images", 1]])
def test_the_longest_context_is_the_last_that_fits(plan, options):
    longest = plan("gemma-3-27b", "21G", *options)["longest_context"]
    fits = [plan("gemma-3-27b", "21G", *options, "--context", n)["fits"] for n in (longest, longest + 1)]
    assert fits == [True, False]


def test_a_model_that_loading_would_refuse_fits_at_no_context(plan):
    least = plan("gemma-3-27b", "80G", "--context", 64)["total_bytes"]
    report = plan("gemma-3-27b", f"{least // MIB + 1}M", "--context", 64)
    assert (report["fits"], report["longest_context"]) == (False, 0)


def test_a_size_needs_neither_torch_nor_triton(config):
    code = "import sys; sys.modules.update(torch=None, triton=None); from gemlet.cli import main; sys.exit(main(ARGS))"

    def run(*options):
        arguments = ["plan", str(config()), "--device", "cuda", *options]
        command = [sys.executable, "-c", code.replace("ARGS", repr(arguments))]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    assert "tokens fits in 24.0 GiB" in run("--memory", "24GB").stdout
    refused = run()
    assert refused.returncode == 1 and "such as --memory 24GB" in refused.stderr


def test_the_cards_that_are_present_are_filled_as_loading_fills_them(cli, config, plan, monkeypatch):
    monkeypatch.setattr(cards, "choose_device", lambda device: device)
    monkeypatch.setattr(cards, "runs_kernels", lambda device: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("gemlet.backends.torch.placement.free_bytes", lambda device: 12 * GIB)

    def ask(alias, *options):
        return cli.json("plan", alias, "--device", "cuda", *options)

    assert ask("gemma-3-4b") == plan("gemma-3-4b", f"{(12 * GIB + memory.CONTEXT_BYTES) // 1024}K")
    longest = ask("gemma-3-27b")["longest_context"]
    within, past = (ask("gemma-3-27b", "--context", n) for n in (longest, longest + 1))
    assert [card["device"] for card in within["cards"]] == ["cuda:0", "cuda:1"]
    assert sum(card["layers"] for card in within["cards"]) == 62
    assert sum(card["total_bytes"] for card in within["cards"]) == within["total_bytes"]
    assert within["fits"] and not past["fits"] and past["total_bytes"] < past["memory_bytes"]
    assert "on cuda:1" in cli("plan", "gemma-3-27b", "--device", "cuda").out
    assert ask("gemma-2-27b")["longest_context"] == 0
    monkeypatch.setattr(cards, "runs_kernels", lambda device: False)
    assert "cannot run here" in cli.error("plan", config(), "--device", "cuda")


class Loaded:
    """A released shape on a card of `size`, as the plan has it."""

    def __init__(self, alias, size, weights):
        self.spec = released(alias)[0]
        self.step_rows = memory.step_rows(self.spec)
        self.page_bytes = [PAGE_TOKENS * each for each in Footprint(self.spec, 0, 0).bytes_per_token]
        self.free = size - memory.CONTEXT_BYTES - weights - memory.workspace_bytes(self.spec)

    def page_rooms(self):
        return [PageRoom("cuda:0", self.free, memory.page_costs(self.page_bytes, self.page_bytes))]


def test_loading_finds_the_plans_context_and_budget(plan):
    report = plan("gemma-3-27b", "24G")
    fit = fit_on_cards(Loaded("gemma-3-27b", 24 * GIB, report["weight_bytes"]), None, None)
    assert (fit.longest_context, fit.store_bytes) == (report["longest_context"], report["prefix_store_budget_bytes"])


def test_a_large_card_keeps_a_long_document(plan):
    report = plan("gemma-3-4b", "80G")
    fit = fit_on_cards(Loaded("gemma-3-4b", 80 * GIB, report["weight_bytes"]), None, None)
    assert report["context"] == 131_072 and fit.store_bytes > 4 * report["kv_page_bytes"]


def test_a_draft_models_pages_count():
    target, draft = Loaded("gemma-3-27b", 24 * GIB, 17 * GIB), Loaded("gemma-3-1b", 0, 0)
    longest = fit_on_cards(target, draft, None).longest_context
    assert longest < fit_on_cards(target, None, None).longest_context
    costs = [
        each.page_rooms()[0].cost(held_pages(each.spec.window, 32_768, REWIND, each.step_rows))
        for each in (target, draft)
    ]
    assert longest > 32_768 and sum(costs) + 2 * memory.later_bytes() <= target.free


@pytest.mark.gpu_kernels
def test_the_back_end_takes_for_pages_what_it_says(tiny, monkeypatch):
    """On two cards, whose shares of a page are rounded up to whole bytes."""
    from gemlet.backends.cuda.backend import CudaBackend
    from tests.backends.cuda.rig import new_card

    checkpoint, two = open_checkpoint(tiny.folder("gemma3")), [new_card(), new_card()]
    places = [two[0]] * 3 + [two[1]] * (len(checkpoint.spec.layers) - 2)
    backend, taken = CudaBackend(checkpoint.spec, checkpoint.tensors, places), []
    assert backend.page_rooms() and fit_on_cards(backend, None, None).longest_context > 2048
    for index, card in enumerate(two):
        monkeypatch.setattr(
            card, "allocate", lambda size, i=index, real=card.allocate: taken.append((i, size)) or real(size)
        )
    for kind, page in enumerate(backend.page_bytes):
        taken.clear()
        held = [backend.new_page(kind) for _ in range(2 * memory.pool_pages(page))]
        for index, room in enumerate(backend.page_rooms()):
            assert -(-sum(size for i, size in taken if i == index) // len(held)) == room.page_costs[kind]


@pytest.fixture
def on_card(tiny, monkeypatch):
    """Loads a model whose native back end claims to be on a card with room for the pages of so many tokens."""

    def load(tokens, **options):
        def page_rooms(self):
            room = PageRoom("card", 0, self.page_bytes)
            pages = room.cost(held_pages(self.spec.window, tokens, REWIND, self.step_rows))
            return [room._replace(free=memory.later_bytes() + pages)]

        monkeypatch.setattr(NativeBackend, "page_rooms", page_rooms, raising=False)
        return gemlet.load(tiny.folder("gemma3"), 1, "cpu", draft=False, **options)

    return load


def reply_to(model, length, seed):
    ids = random.Random(seed).choices(range(VOCAB), k=length)
    return model.generate(ids, max_tokens=80, ignore_eos=True, temperature=0)


def test_the_card_limits_the_context(on_card):
    model = on_card(1536)
    assert model.context == 1536
    with pytest.raises(ContextError, match="fits in memory is 1536"):
        model.generate([5] * 1537)
    with pytest.raises(GemletError, match="does not fit in memory; the longest that does is 1536"):
        on_card(1536, context=1537)
    with pytest.raises(GemletError, match="no room on the GPU"):
        on_card(64)


def test_on_a_full_card_the_store_gives_way_and_the_disk_keeps_its_prompts(on_card, monkeypatch):
    monkeypatch.setenv("GEMLET_CACHE_MEMORY", "1G")
    model, samples = on_card(1536), []
    engine, forward = model.engine, model.engine.backend.forward
    engine.backend.forward = lambda batch: samples.append(sum(engine.pages.live_bytes)) or forward(batch)
    prompts = [(150, 0), (600, 1), (1450, 2), (1400, 3)]
    replies = [reply_to(model, *prompt) for prompt in prompts]
    again = reply_to(model, 1450, 2)
    assert max(samples) <= engine.backend.page_rooms()[0].free - memory.later_bytes()
    assert again.usage.cached_tokens == 1449
    cold = on_card(2048, cache=False)
    assert [reply.token_ids for reply in replies] == [reply_to(cold, *prompt).token_ids for prompt in prompts]
    assert again.token_ids == replies[2].token_ids


def test_with_room_prompts_stay_on_the_card_and_a_dropped_model_leaves_it(on_card):
    model = on_card(1 << 16, cache="memory")
    assert [reply_to(model, 900, seed).usage.cached_tokens for seed in (0, 1, 0)] == [0, 0, 899]
    gc.disable()
    try:
        backend = weakref.ref(model.engine.backend)
        del model
        assert backend() is None
    finally:
        gc.enable()


def test_the_store_gives_way_when_others_have_filled_the_card(on_card, monkeypatch):
    model, new_page = on_card(1 << 16, cache="memory"), NativeBackend.new_page
    pages = model.engine.pages
    reply_to(model, 900, 0)
    full = 3 * sum(pages.live_bytes) // 2

    def scarce(self, kind):
        if sum(pages.live_bytes) >= full:
            raise OutOfMemoryError("The card is full.")
        return new_page(self, kind)

    expected = reply_to(on_card(2048, cache=False), 900, 1).token_ids
    monkeypatch.setattr(NativeBackend, "new_page", scarce)
    assert reply_to(model, 900, 1).token_ids == expected
    full = 0
    with pytest.raises(GemletError, match="The card is full"):
        reply_to(model, 900, 2)
