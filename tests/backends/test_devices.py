"""Choosing a device, and splitting a model by layers over pretend GPUs."""

import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gemlet.backends.assistant import open_assistant
from gemlet.backends.base import LOCAL
from gemlet.backends.devices import UnusableError, choose_device
from gemlet.backends.torch import placement
from gemlet.errors import GemletError
from gemlet.formats import open_checkpoint
from tests.backends.gpus import PretendGpus, device_of
from tests.backends.steps import TOLERANCE, Reader, backend_for, error_of, logits, token_ids
from tests.formats.helpers import refused
from tests.tiny import LAYOUTS, build_assistant

IDS = token_ids(100)


@pytest.fixture
def gpus(monkeypatch):
    """Call it with a model and, for each GPU, the share of that model's float32 size that it has room for."""

    def install(path, shares, capability=(9, 0)) -> None:
        size = sum(placement.part_bytes(open_checkpoint(path).spec, torch.float32, "f16"))
        free = [placement.WORKING_BYTES + int(size * share) for share in shares]
        monkeypatch.setattr(placement, "free_bytes", lambda device: free[device.index])
        monkeypatch.setattr("gemlet.backends.devices._gpu_is_possible", lambda: True)
        monkeypatch.setattr("gemlet.backends.devices._kernels_are_possible", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", None)  # as with AMD's cards, which get the torch back end
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(shares))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(shares))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install


def test_pretend_gpus_refuse_to_mix_devices():
    with PretendGpus():
        a, b = (torch.ones(2, device=torch.device("cuda", index)) for index in range(2))
        assert (a.to(b.device) + b).cpu().numpy().tolist() == [2, 2]
        for mistake in (lambda: a + b, lambda: torch.cat([a[:1], b]), a.numpy):
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_too_large_for_one_gpu_is_split_by_layers(tiny, gpus, layout):
    folder, expected = tiny.folder(layout), tiny.logits(layout, IDS)
    gpus(folder, [0.6, 0.6, 0.6])
    with PretendGpus():
        backend = backend_for(folder, device="cuda", dtype="float32")
        assert error_of(logits(backend, IDS), expected) < TOLERANCE
    homes = [device_of(backend.weights.matrices[f"layers.{i}.q"]).index for i in range(len(backend.spec.layers))]
    assert homes == sorted(homes) and len(set(homes)) > 1
    assert f"on cuda:{homes[-1]}" in backend.description


def test_pages_and_an_assistant_work_across_gpus(tiny, gpus):
    folder, path = tiny.folder("gemma4-e"), tiny.save(build_assistant("gemma4-e"), "split-assistant")

    def run(device: str) -> tuple[np.ndarray, list[int]]:
        backend = backend_for(folder, device=device, dtype="float32", kv_type="q8")
        reader = Reader(backend)
        reader.read(IDS[:-1])
        pages = reader.tables[LOCAL].pages
        pages[-1] = backend.copy_page(LOCAL, backend.import_page(LOCAL, backend.export_page(LOCAL, pages[-1])))
        hidden = reader.read(IDS[-1:])
        drafts = open_assistant(path, backend).drafts(reader.tables, len(IDS), 5, hidden)
        return hidden, [next(drafts)[0] for _ in range(3)]

    expected, drafts = run("torch-cpu")
    gpus(folder, [0.3] * 5)
    with PretendGpus():
        hidden, split_drafts = run("cuda")
    assert error_of(hidden, expected) < 1e-6 and split_drafts == drafts


@pytest.mark.parametrize(
    ("device", "shares", "capability", "description"),
    [
        ("auto", [2, 2], (9, 0), "torch bfloat16, cuda:0"),
        ("auto", [2], (7, 5), "torch float32, cuda:0"),
        ("cuda", [0.1, 2], (8, 0), "torch bfloat16, cuda:1"),
        ("cuda:1", [2, 2], (8, 0), "torch bfloat16, cuda:1"),
        ("auto", [], (8, 0), "native"),
    ],
)
def test_the_device_and_type_that_are_chosen(tiny, gpus, device, shares, capability, description):
    folder = tiny.folder("gemma3")
    gpus(folder, shares, capability)
    with PretendGpus():
        assert backend_for(folder, device=device, any_gpu=True).description.startswith(description)


@pytest.mark.parametrize(
    ("cuda", "capability", "chosen"), [("12.8", (8, 0), "cuda"), ("12.8", (7, 5), "cpu"), (None, (9, 4), "cpu")]
)
@pytest.mark.filterwarnings("error")
def test_auto_takes_a_gpu_only_for_the_cuda_back_end(tiny, gpus, monkeypatch, cuda, capability, chosen):
    gpus(tiny.folder("gemma3"), [2], capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.6.0"))
    assert (choose_device("auto"), choose_device("auto", any_gpu=True)) == (chosen, "cuda")


def test_auto_leaves_apples_gpu_to_training(tiny, gpus, monkeypatch):
    gpus(tiny.folder("gemma3"), [])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (choose_device("auto"), choose_device("auto", any_gpu=True)) == ("cpu", "mps")


def test_auto_goes_from_the_cuda_back_end_to_the_cpu(tiny, gpus, monkeypatch):
    def open_on_cards(*arguments, or_torch):
        if not or_torch:
            raise UnusableError("It fails.")
        return "torch"

    gpus(folder := tiny.folder("gemma3"), [2])
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "gemlet.backends.cuda.loader", SimpleNamespace(open_on_cards=open_on_cards))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.6.0"))
    with pytest.warns(UserWarning, match="Using the CPU. It fails"):
        assert backend_for(folder, device="auto").description.startswith("native")
    assert backend_for(folder, device="cuda") == backend_for(folder, device="auto", any_gpu=True) == "torch"
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.5.1"))
    with pytest.warns(UserWarning, match=r"Using the CPU.*gemlet\[cuda\]"):
        assert choose_device("auto") == "cpu"


@pytest.mark.parametrize(
    ("is_mac", "cuda", "has_triton", "imported"),
    [
        (False, "12.8", True, True),
        (True, "12.8", True, False),
        (False, None, True, False),
        (False, "12.8", False, False),
    ],
)
def test_auto_imports_torch_only_if_the_answer_may_be_a_gpu(tmp_path, is_mac, cuda, has_triton, imported):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("print('imported'); raise ImportError")
    (tmp_path / "torch/version.py").write_text(f"cuda: str = {cuda!r}\nhip: str = '6.4'\n")
    if has_triton:
        (tmp_path / "triton.py").touch()
    code = (
        f"import sys; from gemlet.backends import devices; sys.path[:] = [{str(tmp_path)!r}]; "
        f"devices.IS_MAC, devices.has_gpu_driver = {is_mac}, lambda: True; print(devices.choose_device('auto'))"
    )
    said = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert said == (["imported", "cpu"] if imported else ["cpu"])


def test_a_model_too_large_for_all_gpus(tiny, gpus):
    folder = tiny.folder("gemma3")
    gpus(folder, [0.2, 0.2])
    with refused("needs .* free is .* on cuda:0 and .* on cuda:1", GemletError):
        backend_for(folder, device="cuda")
    with pytest.warns(UserWarning, match="Using the CPU"):
        assert backend_for(folder, device="auto", any_gpu=True).description.startswith("native")


def test_a_split_is_in_order_and_within_each_devices_room():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(200):
        costs = rng.integers(1, 100, rng.integers(2, 30)).tolist()
        room = {torch.device("cuda", index): int(size) for index, size in enumerate(rng.integers(-50, 800, 3))}
        devices = placement.split(costs, room)
        outcomes.add(devices and len(set(devices)))
        if devices is None:
            # Filling in order wastes less than one part on each device.
            assert sum(max(0, size - max(costs)) for size in room.values()) < sum(costs)
            continue
        assert all(a.index <= b.index for a, b in pairwise(devices))
        for device in set(devices):
            assert sum(cost for cost, at in zip(costs, devices, strict=True) if at == device) <= room[device]
    assert outcomes == {None, 1, 2, 3}


@pytest.mark.parametrize(
    ("options", "shares", "words"),
    [
        ({"device": "gpu"}, [], "not one of"),
        ({"device": "cuda"}, [], "cuda is not available"),
        ({"device": "cuda:2"}, [2, 2], "last GPU is cuda:1"),
        ({"device": "mps"}, [], "no Apple GPU"),
        ({"device": "torch-cpu", "dtype": "float16"}, [], "overflows float16"),
        ({"device": "cpu", "dtype": "bfloat16"}, [], "applies only to"),
        ({"device": "cpu", "kv_type": "q4"}, [], "neither f16 nor q8"),
    ],
)
def test_impossible_choices_are_refused(tiny, gpus, options, shares, words):
    gpus(tiny.folder("gemma3"), shares)
    with refused(words, GemletError):
        backend_for(tiny.folder("gemma3"), **options)


def test_without_torch(monkeypatch):
    monkeypatch.setattr("gemlet.backends.devices._gpu_is_possible", lambda: True)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert choose_device("auto") == choose_device("auto", any_gpu=True) == "cpu"
    with refused("needs PyTorch: pip install", GemletError):
        choose_device("cuda")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("Tried to allocate 2.00 GiB."), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_running_out_of_memory_is_one_sentence_and_spoils_nothing(tiny, monkeypatch, error):
    backend = backend_for(tiny.folder("gemma3"), device="torch-cpu")

    def exhausted(*args, **kwargs):
        raise error

    with monkeypatch.context() as patch, refused("ran out of memory", GemletError):
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", exhausted)
        logits(backend, IDS)
    assert error_of(logits(backend, IDS), tiny.logits("gemma3", IDS)) < TOLERANCE
