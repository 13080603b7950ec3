import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from gemlet.tuning import loss
from gemlet.tuning.loss import Targets, cross_entropy
from gemlet.tuning.weights import Table


def problem(rows, vocabulary, width, choices):
    torch.manual_seed(0)
    targets = Targets(
        torch.randint(vocabulary, (rows, choices)), torch.randn(rows, choices).softmax(1), torch.rand(rows)
    )
    return torch.randn(rows, width), torch.randn(vocabulary, width), targets


@pytest.mark.parametrize("cap", [0.0, 3.0])
@pytest.mark.parametrize("choices", [1, 20])
def test_loss_and_gradients_equal_the_dense_ones(monkeypatch, cap, choices):
    monkeypatch.setattr(loss, "LOGIT_BYTES", 4 * 500 * 7)
    monkeypatch.setattr(loss, "_HEAD_VALUES", 16 * 130)
    hidden, head, targets = problem(30, 500, 16, choices)
    x, matrix = hidden.double().requires_grad_(), head.double().requires_grad_()
    logits = cap * torch.tanh(x @ matrix.T / cap) if cap else x @ matrix.T
    dense = torch.zeros_like(logits).scatter_add(1, targets.ids, targets.probabilities.double())
    wanted = torch.nn.functional.cross_entropy(logits, dense, reduction="none") @ targets.weights.double()
    wanted.backward()

    head.requires_grad_().grad = torch.zeros_like(head)
    found, gradient = cross_entropy(hidden, Table(head, torch.float32), cap, targets, learn=True)
    assert found.item() == pytest.approx(wanted.item(), rel=1e-6)
    torch.testing.assert_close(gradient, x.grad.float())
    torch.testing.assert_close(head.grad, matrix.grad.float())


def test_4096_targets_over_gemmas_vocabulary_need_under_256_mb(monkeypatch):
    """Dense logits would be 4 GiB. The head is narrow to keep this quick, and is cut as one of width 640 is.

    It stops after four blocks of rows, since a block that ends with the memory it began with can repeat for ever.
    """
    hidden, head, targets = problem(4096, 262_144, 4, 256)
    head.requires_grad_().grad = torch.zeros_like(head)
    table, blocks = Table(head, torch.float32), []

    def learn(logits, inputs):
        Table.add_head_gradient(table, logits, inputs)
        with record_function("block"):
            blocks.append(len(inputs))
        if len(blocks) == 4:
            raise InterruptedError

    monkeypatch.setattr(table, "add_head_gradient", learn)
    monkeypatch.setattr(loss, "_HEAD_VALUES", loss._HEAD_VALUES // 160)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run, pytest.raises(InterruptedError):
        cross_entropy(hidden, table, 30.0, targets, learn=True)
    events = [event for event in run.profiler.kineto_results.events() if event.name() in ("[memory]", "block")]
    events.sort(key=lambda event: event.start_ns())
    held = torch.tensor([event.nbytes() if event.name() == "[memory]" else 0 for event in events]).cumsum(0)
    assert 64e6 < held.max() < 256e6
    after_blocks = held[[event.name() == "block" for event in events]].tolist()
    assert blocks == [128] * 4 and after_blocks[1:] == [after_blocks[1]] * 3
