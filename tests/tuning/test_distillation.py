import numpy as np
import torch

import gemlet
from gemlet.datasets import Example
from gemlet.tuning.packs import pack
from gemlet.tuning.settings import Recipe
from gemlet.tuning.teacher import teacher_targets
from tests.tiny import VOCAB, logits_of
from tests.tuning import rig


def test_distilling_comes_nearer_the_teacher_than_tuning_on_its_text(tiny, speller, other_speller, tmp_path):
    """The text is the teacher's own, so both ways have the same ideal. They are judged on more of it, unseen."""
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(other_speller).requires_grad_(False)
    reference.model.norm.weight += 2  # for a distribution that is far from uniform
    teacher = tiny.save(reference, "sharp-teacher")
    writer, examples = gemlet.load(teacher), []
    for seed in range(72):
        ids = [2, *writer.generate([2], max_tokens=24, top_k=0, top_p=1, seed=seed, ignore_eos=True).token_ids]
        examples.append(Example(np.int32(ids[:-1]), np.int32(ids[1:]), np.ones(24, np.float32)))
    examples, unseen = examples[:64], examples[64:]
    wanted = torch.tensor(np.concatenate([logits_of(reference, one.tokens) for one in unseen])).log_softmax(1)
    lessons = teacher_targets(examples, None, VOCAB, str(teacher), tmp_path, seed=0, threads=1, device="cpu")

    def divergence(steps, taught):
        recipe = Recipe(full=True, learning_rate=3e-3)
        net = rig.network(speller, recipe)
        trainer = rig.trainer(net, recipe)
        for step in range(steps):
            trainer.compute_gradients(examples, range(step % 8, 64, 8), taught)
            trainer.update(recipe.rate_at(step, steps))
        with torch.no_grad():
            logits = net.hidden_states(pack(unseen, net.spec)) @ net.weights.matrix("embedding").T
        return float((wanted.exp() * (wanted - logits.log_softmax(1))).sum(1).mean())

    # Plain tuning gets its best of several lengths, since it soon overfits.
    untuned, plain = divergence(0, None), min(divergence(steps, None) for steps in (8, 16, 32))
    assert divergence(32, lessons) < plain < untuned
