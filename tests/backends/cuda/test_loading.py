"""Which devices get the cuda back end, and what happens when it fails its check."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from gemlet.backends.cuda import loader, self_check
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.backends.cuda.source import Source
from gemlet.backends.devices import TooLargeError, UnusableError, runs_kernels
from gemlet.backends.recorder import Function
from gemlet.backends.torch import TorchBackend
from gemlet.formats import open_checkpoint
from tests.backends.cuda.rig import ON_GPU, new_card

pytestmark = pytest.mark.gpu_kernels


@pytest.fixture
def open_model(tiny, monkeypatch):
    """Each call is as in a new process, which has not met its card yet."""
    checkpoint = open_checkpoint(tiny.folder("gemma1"))
    monkeypatch.setattr(self_check, "STEPS", (1,))

    def open_model(kv_type="f16", or_torch=True, **changes):
        card = new_card()
        vars(card).update(changes)
        monkeypatch.setattr(loader, "open_card", lambda device: card)
        model = checkpoint.spec, checkpoint.tensors
        return loader.open_on_cards(*model, str(card.device), kv_type, "bfloat16", or_torch=or_torch)

    return open_model


def refusing(*_):
    raise RuntimeError("In file included from main.c:\nno compiler.")


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_a_sound_back_end_passes(card, monkeypatch, kv_type):
    if not ON_GPU:
        monkeypatch.setattr(self_check, "STEPS", (3, 1))
    assert self_check.fault_of(lambda *model: CudaBackend(*model, [card, card], kv_type=kv_type), kv_type) is None


def test_a_pass_is_remembered_for_that_card_and_those_types(open_model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gemlet's kernels")
        assert isinstance(open_model(), CudaBackend)
        assert isinstance(open_model(prepare=refusing), CudaBackend)  # it is not checked again
    for other in ({"kv_type": "q8"}, {"name": "Another"}):
        with pytest.warns(UserWarning, match="fail their check"):
            assert isinstance(open_model(prepare=refusing, **other), TorchBackend)


def test_a_pass_is_forgotten_with_another_triton(open_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loader, "fault_of", lambda *_: None)
        patch.setattr(loader, "triton", SimpleNamespace(__version__="3.0.0"))
        assert isinstance(open_model(), CudaBackend)
    with pytest.warns(UserWarning, match="fail their check"):
        assert isinstance(open_model(prepare=refusing), TorchBackend)


def test_a_wrong_kernel_is_found_and_torch_takes_over(open_model, monkeypatch):
    elementwise = Source.elementwise

    def wrong(self, node, x, y):
        return f"rows.silu({x})" if node.function is Function.Gelu else elementwise(self, node, x, y)

    monkeypatch.setattr(Source, "elementwise", wrong)
    with pytest.warns(UserWarning, match=r"its logits differ from the CPU's by \d+%\. Using PyTorch's"):
        assert isinstance(open_model(), TorchBackend)


def test_wrong_candidates_are_found(open_model, monkeypatch):
    choose = CudaBackend.choose

    def wrong(*arguments):
        hidden, (best,) = choose(*arguments)
        return hidden, [best._replace(ids=best.ids[::-1])]

    monkeypatch.setattr(CudaBackend, "choose", wrong)
    with pytest.warns(UserWarning, match="does not find the best tokens"):
        assert isinstance(open_model(), TorchBackend)


def test_a_failure_is_reported_and_not_remembered(open_model, gemlet_home):
    with pytest.warns(UserWarning, match=r"it fails with RuntimeError: no compiler\. Using PyTorch's"):
        assert isinstance(open_model(prepare=refusing), TorchBackend)
    assert not list(gemlet_home.glob("*.checked"))
    assert isinstance(open_model(), CudaBackend)
    assert list(gemlet_home.glob("*.checked"))


def test_a_card_on_which_torch_fails_too_is_unusable(open_model, monkeypatch):
    monkeypatch.setattr(TorchBackend, "step", refusing)
    with pytest.raises(UnusableError, match="and with PyTorch's, it fails with RuntimeError"):
        open_model(prepare=refusing)


def test_a_file_that_fits_only_as_torch_holds_it_runs_there(open_model, monkeypatch):
    monkeypatch.setattr(loader.memory, "part_bytes", lambda *_: [1 << 50])
    with pytest.warns(UserWarning, match="too large for gemlet's kernels"):
        assert isinstance(open_model(), TorchBackend)
    monkeypatch.setattr("gemlet.backends.torch.placement.WORKING_BYTES", 1 << 50)
    with pytest.raises(TooLargeError, match="in its own types"):
        open_model()


def test_torch_takes_over_only_where_it_may(open_model, monkeypatch):
    with pytest.raises(UnusableError, match=r"fail their check .* no compiler\.$"):
        open_model(or_torch=False, prepare=refusing)
    monkeypatch.setattr(loader.memory, "part_bytes", lambda *_: [1 << 50])
    with pytest.raises(TooLargeError, match="in its own types"):
        open_model(or_torch=False)


@pytest.fixture
def machine(monkeypatch):
    def machine(*capabilities, cuda="12.8", triton="3.6.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setitem(sys.modules, "triton", triton and SimpleNamespace(__version__=triton))

    return machine


@pytest.mark.filterwarnings("error")
def test_the_kernels_are_for_nvidias_cards_from_ampere_on(machine):
    machine((8, 6), (7, 5), (12, 0), triton="3.10.0+git")
    devices = ["cuda:0", "cuda:1", "cuda:2", "cuda", "torch-cuda:0", "cpu", "torch-cpu", "mps"]
    assert list(filter(runs_kernels, devices)) == ["cuda:0", "cuda:2"]
    machine((8, 0), (9, 0))
    assert runs_kernels("cuda")
    machine((9, 4), cuda=None)
    assert not runs_kernels("cuda")


@pytest.mark.parametrize("triton", [None, "3.5.1"])
def test_without_a_recent_triton_the_extra_is_named(machine, triton):
    machine((8, 6), triton=triton)
    with pytest.warns(UserWarning, match=r"gemlet\[cuda\]"):
        assert not runs_kernels("cuda")
