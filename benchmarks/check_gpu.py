"""Checks on a device that the tests cannot assume. Run it from a clone with the test extra.

python benchmarks/check_gpu.py [MODEL] [--device cuda]

Without MODEL, it compares tiny random checkpoints of every layout with transformers on the CPU, and downloads
nothing. With MODEL, it compares that model with the native back end instead. It exits with 1 if a check fails.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import torch

import gemlet
from gemlet.conversion import write_model
from gemlet.errors import GemletError
from gemlet.formats import open_checkpoint
from gemlet.tuning.settings import Recipe

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.backends import steps
from tests.backends.steps import TOLERANCE, error_of, log_softmax, mean_kl, token_ids
from tests.tiny import LAYOUTS, Tiny, build_assistant, build_smooth, logits_of
from tests.tuning import rig

MOST_KL = 0.01
MOST_DISTANCE = 0.1
REPLY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "logprobs": 0}
TEXT = (
    "The lighthouse keeper wrote down the weather every four hours: wind, cloud, the height of the waves and the "
    "names of the ships that passed. After thirty years the notebooks filled a whole wall, and a student who came to "
    "read them found that the winters had grown shorter by about two weeks."
)


class Check(NamedTuple):
    subject: str
    measure: str
    value: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.value < self.bound


def reply_error(reply: gemlet.Reply, logits: np.ndarray) -> float:
    """How far a greedy reply's log-probabilities are from the best ones of `logits`, as a share of their range."""
    expected = log_softmax(logits[-len(reply.token_ids) :])
    found = np.array([entry.logprob for entry in reply.logprobs])
    return float(np.abs(found - expected.max(-1)).max() / np.ptp(expected))


def greedy_error(reply: gemlet.Reply, logits: np.ndarray) -> float:
    """How far the chosen tokens' logits are below the best ones, as a share of their range."""
    rows = logits[-len(reply.token_ids) :]
    return float((rows.max(-1) - rows[np.arange(len(rows)), reply.token_ids]).max() / np.ptp(rows))


def tiny_checks(tiny: Tiny, layout: str, settings: dict) -> Iterator[Check]:
    ids, reference = token_ids(200), build_smooth(layout)
    folder, expected = tiny.save(reference, layout), logits_of(reference, ids)

    def error(reply: gemlet.Reply, prompt: list[int]) -> float:
        measure = reply_error if reply.logprobs else greedy_error
        return measure(reply, logits_of(reference, prompt + reply.token_ids[:-1]))

    model = gemlet.load(folder, dtype="float32", **settings)
    yield Check(layout, "float32 logits", error_of(model.logits(ids), expected), TOLERANCE)

    prompts = [ids[:3], ids[:70], ids]
    streams = [model.generate_stream(prompt, **REPLY) for prompt in prompts]
    for stream in streams:
        list(stream)
    worst = max(error(stream.reply, prompt) for stream, prompt in zip(streams, prompts, strict=True))
    yield Check(layout, "batched replies", worst, TOLERANCE)

    longer = ids + token_ids(20, seed=1)
    reply = model.generate(longer, **REPLY)
    yield Check(layout, "cached reply", error(reply, longer) if reply.usage.cached_tokens else np.inf, TOLERANCE)

    reply = model.generate(longer, **REPLY | {"logprobs": None, "max_tokens": 80})
    yield Check(layout, "reply from candidates", error(reply, longer), TOLERANCE)

    for name, options in {"bfloat16": {"dtype": "bfloat16"}, "q8 keys and values": {"kv_type": "q8"}}.items():
        found = gemlet.load(folder, **settings, **options).logits(ids)
        yield Check(layout, f"mean KL, {name}", mean_kl(found, expected), MOST_KL)

    if layout == "gemma4-e":
        assistant = tiny.save(build_assistant(layout), "assistant")
        reply = gemlet.load(folder, dtype="float32", draft=assistant, **settings).generate(ids, **REPLY)
        yield Check(layout, "reply with an assistant", error(reply, ids), TOLERANCE)


def training_checks(tiny: Tiny, layout: str, device: str) -> Iterator[Check]:
    """Against the same code on the CPU, which the tests hold to transformers and PEFT."""

    def gradients(path: Path, recipe: Recipe, **options: object) -> torch.Tensor:
        found = rig.gradients(rig.network(path, recipe, **options), rig.mixed_examples(), recipe)[1]
        return torch.cat([tensor.flatten().cpu() for tensor in found.values()])

    there = torch.device(device.removeprefix("torch-"))
    path = tiny.save(build_smooth(layout), layout)
    write_model(open_checkpoint(path), small := path.with_suffix(".gguf"), "q4_0")
    for name, model, recipe, options in [
        ("LoRA", path, rig.LORA, {}),
        ("full tuning", path, Recipe(full=True), {}),
        ("packed and checkpointed", small, rig.LORA, {"packed": True, "checkpointed": True}),
        ("bfloat16", path, rig.LORA, {"dtype": torch.bfloat16}),
    ]:
        expected = gradients(model, recipe)
        here, found = (
            float((gradients(model, recipe, device=place, **options) - expected).norm() / expected.norm())
            for place in (rig.CPU, there)
        )
        # What bfloat16 costs differs tenfold between layouts, so a device may lose twice what the CPU does.
        yield Check(layout, f"gradients, {name}", found, max(TOLERANCE, 2 * here))


def layout_checks(layout: str, device: str) -> list[Check]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, _without_fallback():
        tiny = Tiny(Path(folder))
        return [*tiny_checks(tiny, layout, _settings(device)), *training_checks(tiny, layout, device)]


def all_layout_checks(device: str, jobs: int) -> list[Check]:
    """Most of the time goes into compiling kernels, which several processes do sooner than one."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return [check for checks in pool.map(partial(layout_checks, device=device), LAYOUTS) for check in checks]


def model_checks(name: str | Path, device: str) -> list[Check]:
    """The native back end rounds a quantised model's activations, so here both sides carry an error."""
    native, subject = gemlet.load(name, **_settings("cpu")), Path(name).name
    with _without_fallback():
        model = gemlet.load(name, draft=False, **_settings(device))
    ids = native.tokenizer.encode_prompt(TEXT) if native._tokenizer else token_ids(200)
    harness.progress(f"{model.description}: {model.generate(ids, **REPLY).text!r}")
    expected, whole = native.logits(ids), model.logits(ids)
    singly = steps.logits(model.engine.backend, ids[:32], chunk=1)

    def distance(found: np.ndarray) -> float:
        """Random weights make one token certain, and then a KL is near zero whatever is wrong."""
        return float(np.linalg.norm(found - expected[: len(found)]) / np.linalg.norm(expected[: len(found)]))

    return [
        Check(subject, "mean KL from the native back end", mean_kl(whole, expected), 2 * MOST_KL),
        Check(subject, "distance of the logits, a prompt", distance(whole), MOST_DISTANCE),
        Check(subject, "distance of the logits, a token a step", distance(singly), MOST_DISTANCE),
    ]


def report(checks: list[Check]) -> bool:
    """Prints the worst case of each check and every failure, and returns whether all passed."""
    worst = {check.measure: check for check in sorted(checks, key=lambda check: check.value / check.bound)}
    shown = [check for check in checks if check is worst[check.measure] or not check.passed]
    harness.print_table(
        ["Check", "Worst case", "Found", "Bound", "Result"],
        [[x.measure, x.subject, f"{x.value:.1e}", f"{x.bound:.1e}", "ok" if x.passed else "FAILED"] for x in shown],
    )
    return all(check.passed for check in checks)


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    words = "layouts to check at once, each with about 1 GB of the device's memory; default: %(default)s"
    parser.add_argument("--jobs", type=harness.positive, default=4, help=words)


def _settings(device: str) -> dict:
    return {"device": device, "cache": "memory", "exact_head": True}


@contextmanager
def _without_fallback() -> Iterator[None]:
    """A check that passed on another back end would say nothing about the one that was asked for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Using PyTorch's")
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, torch-cuda, mps or torch-cpu; default: cuda")
    add_jobs_option(parser)
    arguments = parser.parse_args()
    if (device := arguments.device) in ("auto", "cpu"):
        parser.error("--device must name a device that PyTorch runs")
    try:
        checks = model_checks(arguments.model, device) if arguments.model else all_layout_checks(device, arguments.jobs)
    except (GemletError, UserWarning) as error:
        sys.exit(str(error))
    sys.exit(not report(checks))


if __name__ == "__main__":
    main()
