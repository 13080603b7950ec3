"""Losses, gradients and updates against transformers with PEFT, and against other ways of computing the same."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from gemlet.conversion import write_model
from gemlet.errors import NumericalError
from gemlet.formats import open_checkpoint
from gemlet.tuning import budget, packs
from gemlet.tuning.packs import pack
from gemlet.tuning.settings import Recipe
from tests.backends.gpus import PretendGpus
from tests.tiny import LAYOUTS
from tests.tuning import rig

FULL = Recipe(full=True, clip=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_gradients_equal_peft(tiny, tmp_path, layout):
    net, examples = rig.network(tiny.folder(layout)), rig.mixed_examples()
    model = rig.in_peft(net, tiny.reference(layout), tiny.folder(layout), tmp_path)
    wanted = rig.reference_loss(model, examples)
    wanted.backward()
    loss, found = rig.gradients(net, examples)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    rig.assert_close(found, {name: tensor.grad for name, tensor in rig.peft_factors(model).items()})


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e"])
def test_rows_of_new_terms_get_pefts_gradients_as_inputs_and_as_outputs(tiny, tmp_path, layout):
    examples = rig.mixed_examples()
    read, written = int(examples[0].tokens[20]), int(examples[1].targets[-1])
    net = rig.network(tiny.folder(layout), spellings={read: [7, 8], written: [9, 10, 11], 1: [4, 5]})
    model = rig.in_peft(net, tiny.reference(layout), tiny.folder(layout), tmp_path)
    rig.reference_loss(model, examples).backward()
    rig.assert_close(rig.gradients(net, examples)[1], {name: x.grad for name, x in rig.peft_factors(model).items()})


@pytest.mark.parametrize("layout", ["gemma3", "gemma3n", "gemma4-e", "gemma4-moe", "llama"])
def test_full_tuning_gives_transformers_gradients(tiny, tmp_path, layout):
    """The reference's gradients are saved as a model, which gives them gemlet's names."""
    model, examples = deepcopy(tiny.reference(layout)).requires_grad_(), rig.mixed_examples()
    wanted_loss = rig.reference_loss(model, examples)
    wanted_loss.backward()
    for tensor in model.parameters():
        tensor.data = tensor.grad if tensor.grad is not None else torch.zeros_like(tensor)
    model.save_pretrained(tmp_path)
    stored = open_checkpoint(tmp_path).tensors

    loss, found = rig.gradients(rig.network(tiny.folder(layout), FULL), examples, FULL)
    assert loss == pytest.approx(wanted_loss.item(), rel=1e-5)
    wanted = {}
    for name, tensor in stored.items():
        if len(tensor.shape) == 3:
            wanted |= {f"{name}.{index}": tensor.expert(index).floats() for index in range(tensor.shape[0])}
        elif name != "per_layer_embedding" and not name.endswith(".scale"):
            wanted[name] = replace(tensor, shift=0.0).floats()
    rig.assert_close(found, {name: torch.tensor(values) for name, values in wanted.items()})


def test_steps_equal_adamw_with_clipping_and_decay_on_peft(tiny, tmp_path):
    recipe = replace(rig.LORA, clip=0.5, weight_decay=0.1, learning_rate=1e-3, warmup=0.4)
    net, examples = rig.network(tiny.folder("gemma3")), rig.mixed_examples()
    model = rig.in_peft(net, tiny.reference("gemma3"), tiny.folder("gemma3"), tmp_path)
    theirs, ours = rig.peft_factors(model), rig.trainer(net, recipe)
    before = {name: tensor.detach().clone() for name, tensor in theirs.items()}
    optimiser = torch.optim.AdamW(theirs.values(), weight_decay=0.1)
    for step, rate in enumerate([5e-4, 1e-3, 1e-3, 2e-3 / 3, 1e-3 / 3]):
        optimiser.zero_grad()
        rig.reference_loss(model, examples[step : step + 2]).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5) > 0.5
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        ours.compute_gradients(examples, [step, step + 1], None)
        ours.update(recipe.rate_at(step, 5))
    moved = [{name: x.detach() - before[name] for name, x in side.items()} for side in (net.weights.trained, theirs)]
    rig.assert_close(*moved, tolerance=1e-2)  # Adam magnifies the rounding of gradients that are nearly 0


def test_accumulating_uneven_rows_equals_one_batch(tiny):
    examples = [rig.example(seed, 5, count) for seed, count in enumerate((3, 10, 50, 200))]
    net = rig.network(tiny.folder("gemma3"))
    (whole, together), (split, apart) = rig.gradients(net, examples), rig.gradients(net, examples, pass_tokens=1)
    assert split == pytest.approx(whole, rel=1e-6)
    rig.assert_close(apart, together, 1e-4)


@pytest.mark.parametrize("layout", ["gemma3n", "gemma4-e", "gemma4-moe"])
@pytest.mark.parametrize("recipe", [rig.LORA, FULL], ids=["lora", "full"])
def test_checkpointing_changes_no_bit(tiny, layout, recipe):
    examples = rig.mixed_examples()
    kept, again = (rig.network(tiny.folder(layout), recipe, checkpointed=on) for on in (False, True))
    (loss, wanted), (other_loss, found) = (rig.gradients(net, examples, recipe) for net in (kept, again))
    assert loss == other_loss
    rig.assert_close(found, wanted, 0)


def test_checkpointing_keeps_little_but_each_layers_input(tiny):
    def kept_bytes(checkpointed):
        net, sizes = rig.network(tiny.folder("gemma4-e"), checkpointed=checkpointed), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            net.hidden_states(pack(rig.mixed_examples(), net.spec))
        return sum(sizes)

    assert 0 < 10 * kept_bytes(True) < kept_bytes(False)


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-e"])
def test_the_budget_counts_the_inputs_keys_and_values_that_checkpointing_keeps(tiny, monkeypatch, layout):
    net, kept, write = rig.network(tiny.folder(layout), checkpointed=True), [], packs.PackedAttention.write
    monkeypatch.setattr(packs.PackedAttention, "write", lambda *given: kept.extend(given[1:3]) or write(*given))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        net.hidden_states(pack([rig.example(0, 0, 50)], net.spec))
    wanted = sum({x.data_ptr(): x.nbytes for x in kept}.values()) / 50
    assert 0.8 * wanted < budget._checkpointed_row_bytes(net.spec, torch.float32) <= wanted  # the last norm keeps some


@pytest.mark.parametrize("checkpointed", [False, True])
def test_shared_keys_give_the_cached_logits_and_pass_gradients_back(tiny, checkpointed):
    import gemlet

    one = rig.example(0, 0, 50)
    recipe = Recipe(rank="0,k=2,v=2")
    net = rig.network(tiny.folder("gemma4-e"), recipe, checkpointed=checkpointed)
    for name, tensor in net.weights.trained.items():
        tensor.detach().mul_(name.endswith(".a"))
    hidden = net.hidden_states(pack([one], net.spec))
    logits = 30 * torch.tanh(hidden @ net.weights.matrix("embedding").T / 30)
    cached = gemlet.load(tiny.folder("gemma4-e"), cache=False).logits(one.tokens)
    np.testing.assert_allclose(logits.detach(), cached, atol=1e-3)

    # One target at the end: only the sharing layers, which come later, can make the earlier keys of layer 3 count.
    found = rig.gradients(net, [rig.example(0, 30, 1)], recipe)[1]
    sources = {layer.kv_source for index, layer in enumerate(net.spec.layers) if layer.kv_source != index}
    assert sources == {2, 3}
    assert all(found[f"layers.{index}.{kind}.b"].norm() > 0 for index in sources for kind in "kv")


def test_long_examples_ask_in_runs_without_a_change(tiny, monkeypatch):
    examples = [rig.example(0, 100, 200), *rig.mixed_examples()]
    net = rig.network(tiny.folder("gemma4-e"))
    wanted = rig.gradients(net, examples)[1]
    monkeypatch.setattr(packs, "_RUN", 23)
    monkeypatch.setattr(packs, "_SHORT", 8)
    rig.assert_close(rig.gradients(net, examples)[1], wanted, 1e-4)


def test_shared_beginnings_and_unseen_rows_are_not_computed(tiny):
    spec = open_checkpoint(tiny.folder("gemma4-e")).spec
    rows = pack([rig.example(seed, 1, 2, range(100, 200)) for seed in range(8)], spec)
    assert len(rows.batch.tokens) == 1 + 100 + 8 * 2
    assert rows.batch.survivors[3:] == [16] * 4  # layer 3 writes the last keys


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-moe", "llama"])
def test_a_packed_base_gives_the_bits_of_an_unpacked_one(tiny, tmp_path, layout):
    write_model(open_checkpoint(tiny.gguf(layout)), path := tmp_path / "small.gguf", "q4_0")
    examples, spellings = rig.mixed_examples(), {5: [7, 8]}
    packed, unpacked = (rig.network(path, packed=on, spellings=spellings) for on in (True, False))
    rig.assert_close(rig.gradients(packed, examples)[1], rig.gradients(unpacked, examples)[1], 0)
    assert not packed.weights.matrices and not packed.weights.experts


def test_bfloat16_products_stay_near_float32(tiny):
    examples = rig.mixed_examples()
    (loss, found), (wanted_loss, wanted) = (
        rig.gradients(rig.network(tiny.folder("gemma3"), dtype=dtype), examples)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert loss == pytest.approx(wanted_loss, rel=1e-2)
    found, wanted = (torch.cat([tensor.flatten() for tensor in side.values()]) for side in (found, wanted))
    assert torch.cosine_similarity(found, wanted, dim=0) > 0.99


@pytest.mark.parametrize("layout", ["gemma3n", "gemma4-moe"])
@pytest.mark.parametrize("kind", ["lora", "packed", "full"])
def test_on_a_pretend_gpu_no_tensor_is_left_behind(tiny, monkeypatch, layout, kind):
    """The forward pass, the loss and the head's gradient. The pretence does not reach into autograd's own pass."""
    monkeypatch.setattr(torch.Tensor, "backward", lambda *arguments: None)
    recipe, options = FULL if kind == "full" else rig.LORA, {"packed": kind == "packed", "spellings": {5: [7, 8]}}
    examples, path = rig.mixed_examples()[:2], tiny.folder(layout)
    wanted = rig.network(path, recipe, **options).loss(examples, 1.0).item()
    with PretendGpus():
        net = rig.network(path, recipe, device=torch.device("cuda:0"), **options)
        assert net.loss(examples, 1.0).item() == pytest.approx(wanted, rel=1e-5)


def test_a_loss_that_is_no_number_stops_the_run(tiny):
    net = rig.network(tiny.folder("gemma3"))
    net.weights.trained["layers.2.q.a"].detach().fill_(torch.nan)
    with pytest.raises(NumericalError, match="learning-rate"):
        rig.gradients(net, rig.mixed_examples())
