"""Mirrors, proxies, and what is learnt of a model before its weights come."""

import json
import os

import gguf
import numpy as np
import pytest

from gemlet import hub
from gemlet.errors import HubError
from gemlet.formats import open_checkpoint
from tests.formats.helpers import refused, rewrite
from tests.hub.proxy import proxy
from tests.hub.test_hub import REPO, SIZE, made_up, visible

NO_SIZES = {"Content-Length", "Content-Range", "X-Linked-Size"}


@pytest.fixture
def unchecked(monkeypatch):
    """Without a size, a header is always read first, and made-up files have none."""
    monkeypatch.setattr("gemlet.hub.download.remote_outline", lambda *_: None)


@pytest.mark.parametrize("omitted", [{"Content-Length"}, {"Content-Range"}, NO_SIZES])
@pytest.mark.parametrize("shared", [False, True])
def test_a_mirror_that_omits_sizes_and_cuts_connections(server, unchecked, request, omitted, shared):
    if shared:
        request.getfixturevalue("shared_cache")
    files = server.repositories[REPO] = made_up("config.json", "model.safetensors")
    server.omitted, server.most_per_reply = omitted, SIZE // 3
    assert visible(hub.resolve(REPO)) == files
    assert visible(hub.resolve(REPO, refresh=True)) == files
    assert server.sent == SIZE


def test_damage_is_found_without_a_size(server, unchecked):
    server.repositories[REPO] = made_up("m.gguf")
    server.omitted, server.corrupt = NO_SIZES, True
    with refused("checksum"):
        hub.resolve(REPO)


@pytest.mark.parametrize("ignore_ranges", [False, True])
@pytest.mark.parametrize("block", [1 << 12, 1 << 30])
def test_a_header_is_read_without_a_size(server, tiny, monkeypatch, ignore_ranges, block):
    monkeypatch.setattr("gemlet.hub.outline._BLOCK_BYTES", block)
    server.repositories[REPO] = {"m.gguf": tiny.gguf("gemma3").read_bytes()}
    server.omitted, server.ignore_ranges = NO_SIZES, ignore_ranges
    assert hub.fetch_config(REPO) == hub.fetch_config(tiny.gguf("gemma3"))


@pytest.mark.parametrize("kinds", [["socks5"], ["http", "socks5"]], ids="+".join)
def test_a_socks_proxy_alone_or_beside_an_http_one(server, monkeypatch, kinds):
    files, used = made_up("m.gguf"), []
    server.repositories[REPO] = files
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with proxy(used) as address:
        for kind in kinds:
            monkeypatch.setenv("http_proxy" if kind == "http" else "all_proxy", f"{kind}://{address}")
        assert hub.resolve(REPO).read_bytes() == files["m.gguf"]
    assert used == [kinds[0]] * len(server.requests)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("all_proxy", "gopher://127.0.0.1", "proxy or certificate"), ("HF_HUB_DOWNLOAD_TIMEOUT", "1.5", "whole number")],
)
def test_a_setting_that_cannot_be_used(server, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with refused(words, HubError):
        hub.resolve(REPO)


def test_a_name_that_the_hub_does_not_allow(server):
    with refused("can be called a/b--c", HubError):
        hub.resolve("a/b--c")


def test_no_request_is_or_carries_telemetry(server, shared_cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    server.repositories[REPO] = made_up("m.gguf")
    hub.resolve(REPO)
    assert all(REPO in request.path and "torch" not in request.agent for request in server.requests)


class TestALargeDownload:
    @pytest.fixture(autouse=True)
    def _every_download_is_large(self, monkeypatch):
        monkeypatch.setattr("gemlet.hub.download._CHECK_FIRST_BYTES", 0)
        monkeypatch.setattr("gemlet.hub.outline._BLOCK_BYTES", 1 << 14)

    @pytest.mark.parametrize(
        ("keys", "tensors", "words"),
        [
            ({"general.architecture": "mamba"}, {}, "mamba"),
            ({"general.architecture": "gemma4-assistant"}, {}, "is an assistant"),
            ({}, {"odd.weight": (np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}, "IQ2_XXS"),
        ],
    )
    def test_is_refused_from_its_header(self, server, tiny, tmp_path, gemlet_home, keys, tensors, words):
        data = rewrite(tiny.gguf("gemma3"), tmp_path / "m.gguf", keys, tensors).read_bytes()
        server.repositories[REPO] = {"m.gguf": data}
        with refused(words):
            hub.resolve(REPO)
        assert server.sent < len(data) / 4 and list(gemlet_home.iterdir()) == []
        if "assistant" in words:
            assert hub.resolve(REPO, role="draft").read_bytes() == data
        else:
            with refused(words):
                hub.resolve(REPO, role="draft")

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"model_type": "mamba"}, "mamba"),
            ({"model_type": "gemma4_assistant"}, "is an assistant"),
            ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ],
    )
    def test_is_refused_from_its_config(self, server, tiny, change, words):
        files = server.repositories[REPO] = visible(tiny.folder("llama"))
        files["config.json"] = json.dumps(json.loads(files["config.json"]) | change).encode()
        with refused(words):
            hub.resolve(REPO)
        assert server.sent == 0

    def test_goes_ahead_if_it_can_be_run_and_is_not_checked_again(self, server, tiny):
        server.repositories[REPO] = {"m.gguf": tiny.gguf("gemma3").read_bytes()}
        assert open_checkpoint(hub.resolve(REPO)).spec == open_checkpoint(tiny.gguf("gemma3")).spec
        server.requests.clear()
        hub.resolve(REPO, refresh=True)
        assert server.fetched() == []
