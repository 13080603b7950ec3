"""`gemlet plan` against figures worked out by hand, published ones and transformers'."""

import re

import gguf
import pytest

from gemlet import hub
from gemlet.planning.released import RELEASED
from gemlet.shortlist import store
from gemlet.shortlist.build import ensure_shortlist
from tests.homes import stored
from tests.hub.conftest import server  # noqa: F401 (a fixture)
from tests.tiny import LAYOUTS

MIB = 1 << 20
PARTS = ("weight", "shortlist", "image_encoder", "kv_page", "prefix_store", "workspace", "runtime")


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(("context", "mib"), [(512, 12), (32_768, 148), (131_072, 532)])
def test_local_layers_stop_growing_at_the_window(cli, config, context, mib):
    report = cli.json("plan", "-m", config(), "--context", context)
    assert (report["kv_bytes"], report["kv_bytes_all_global"]) == (mib * MIB, 6 * 4096 * context)
    assert report["kv"]["global"]["kv_bytes"] == 4096 * context
    assert report["total_bytes"] == sum(report[f"{part}_bytes"] for part in PARTS)


def test_global_layers_streams_and_8_bits(cli, config):
    def kv(path, *options):
        return cli.json("plan", path, "--context", 32_768, *options)["kv_bytes"] / MIB

    assert kv(config(layer_types=["full_attention"] * 6)) == 768
    assert kv(config(), "--streams", 3) == 3 * 148
    assert kv(config(), "--kv-type", "q8") == 148 * 36 / 64


def test_shared_layers_are_free_and_each_kind_has_its_own_heads(cli, offline):
    small, large = (cli.json("plan", name, "--context", 10_000) for name in ("gemma-4-e2b", "gemma-4-31b"))
    # Bytes for K and V, times layers, heads, head size and tokens.
    assert small["kv_bytes"] == 4 * (12 * 1 * 256 * 512 + 3 * 1 * 512 * 10_000)
    assert small["kv_bytes_unshared"] == 4 * (28 * 1 * 256 * 512 + 7 * 1 * 512 * 10_000)
    assert large["kv_bytes"] == 4 * (50 * 16 * 256 * 1024 + 10 * 4 * 512 * 10_000)


@pytest.mark.parametrize(
    ("alias", "total", "active"),
    [("gemma-3-1b", 1.0, 1.0), ("gemma-3-27b", 27.0, 27.0), ("gemma-1-7b", 8.5, 8.5), ("gemma-4-26b-a4b", 25.2, 3.8)],
)
def test_an_alias_has_its_published_size_without_the_hub(cli, offline, alias, total, active):
    report = cli.json("plan", alias)
    assert [round(report[key] / 1e9, 1) for key in ("parameters", "active_parameters")] == [total, active]


def test_every_alias_is_drawn_in_80_columns(cli, offline):
    assert RELEASED.keys() == {alias for alias in hub.ALIASES if not re.search("embedding|minilm", alias)}
    for alias in RELEASED:
        out, err = cli("plan", alias, "--memory", "8G")
        assert max(map(len, out.splitlines())) <= 80 and "published shape" in err


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "gemma4-unified"])
def test_a_folder_and_its_config_count_what_transformers_holds(cli, tiny, layout):
    model, folder = tiny.reference(layout), tiny.folder(layout)
    weights = {x.data_ptr(): x.numel() for name, x in model.state_dict().items() if not re.search("vision|modal", name)}
    weights |= {x.data_ptr(): x.numel() for name, x in model.state_dict().items() if "modality_router" in name}
    for report in (cli.json("plan", folder), cli.json("plan", folder / "config.json")):
        assert report["parameters"] == sum(weights.values())
        assert report["weight_bytes"] + report["on_disk_bytes"] == 4 * report["parameters"]


def test_a_gguf_file_weighs_what_its_tensors_do_and_an_estimate_comes_close(cli, tiny, gemma_270m, offline):
    path = tiny.gguf("gemma3")
    assert cli.json("plan", path)["weight_bytes"] == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    real, estimate = cli.json("plan", gemma_270m), cli.json("plan", "gemma-3-270m:Q4_K_M")
    assert estimate["weight_bytes"] == pytest.approx(real["weight_bytes"], rel=0.02)
    assert (estimate["kv"], estimate["parameters"]) == (real["kv"], real["parameters"])


def test_a_hub_model_is_planned_from_its_header_and_nothing_is_stored(cli, server, tiny, gemlet_home):  # noqa: F811
    path = tiny.gguf("gemma3")
    server.repositories[hub.ALIASES["gemma-3-1b"]] = {"g-Q4_0.gguf": path.read_bytes()}
    assert cli.json("plan", "gemma-3-1b") == cli.json("plan", path) | {"model": "gemma-3-1b"}
    assert server.sent < path.stat().st_size and not stored(gemlet_home)


def test_a_shortlist_counts_once_it_is_built(cli, tiny):
    path = tiny.gguf("gemma3")
    before = cli.json("plan", path)
    ensure_shortlist(path, threads=1, force=True)
    (file,) = store.folder().iterdir()
    assert cli.json("plan", path)["total_bytes"] - before["total_bytes"] == file.stat().st_size - store.HEADER_BYTES > 0
    assert cli.json("plan", path, "--exact-head") == before
    assert cli.json("plan", tiny.folder("gemma3") / "config.json")["shortlist_bytes"] == 0


@pytest.mark.parametrize("memory", ["450M", "0.6GiB"])
def test_the_longest_context_is_the_last_that_fits(cli, config, memory):
    longest = cli.json("plan", config(), "--memory", memory)["longest_context"]
    fits = [cli.json("plan", config(), "--memory", memory, "--context", n)["fits"] for n in (longest, longest + 1)]
    assert fits == [True, False]


def test_images_add_their_tokens_and_their_encoder(cli, offline):
    report = cli.json("plan", "gemma-3-4b", "--images", 3, "--context", 4096)
    assert (report["image_tokens"], report["image_kv_bytes"]) == (768, 768 * 34 * 4 * 256 * 4)
    # The Gemma 3 report's count, with a float32 scale for each 128 values.
    assert report["image_encoder_bytes"] == pytest.approx((2 + 4 / 128) * 417e6, rel=0.02)


def test_the_picture_shows_the_pattern_and_marks_what_does_not_fit(cli, config, offline):
    out = cli("plan", config(), "--context", 32_768, "--memory", "500M").out
    assert "6 layers    ▂▂▂▂▂█\n" in out and "768 MiB if every layer were global: 81% saved" in out
    assert re.search(r"^> +32,768  █+▒+ +\d+ MiB! +148 MiB +768 MiB$", out, re.MULTILINE)
    assert re.search(r"^ +1,024  █+▒* +\d+ MiB  +24.0 MiB +24.0 MiB$", out, re.MULTILINE)
    assert "does not fit in 500 MiB" in out and "at any context" in cli("plan", config(), "--memory", "1M").out
    assert "▂▂▂▂█" * 7 + "\n" + " " * (12 + 15) + "^" * 20 + "\n" in cli("plan", "gemma-4-e2b").out


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, ["--memory", "16"], "--memory must be a size"),
        ({}, ["--weight-type", "Q9"], "'Q9' is not one of"),
        ({}, ["--images", 1], "reads only text"),
        ({"hidden_size": 2560}, ["--images", 3, "--context", 512], "768 tokens, but the context is 512"),
        ({"model_type": "bert"}, [], "is an embedding model"),
        ({"model_type": "t5"}, [], "t5"),
        ({"head_dim": -1}, [], "head_dim"),
    ],
)
def test_a_mistake_gets_one_sentence(cli, config, changes, options, cause):
    assert cause in cli.error("plan", config(**changes), *options)
