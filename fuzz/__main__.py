"""Fuzz one target: `python -m fuzz TARGET FOLDER`. FOLDER keeps its seeds, its corpus and its findings."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fuzz.cases import Case, Mutator

if TYPE_CHECKING:
    from fuzz.running import Runner

# A process under atheris grows by some 100 KB with each model that it loads, so each fuzzes only this long.
LEG_SECONDS = 60


def in_a_child(work: Callable[..., object], *arguments: object) -> bool:
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    child.join()
    return child.exitcode == 0


def make_seeds(name: str, folder: Path) -> None:
    from fuzz.running import write_seeds
    from tests.tiny import Tiny

    (folder / "tiny").mkdir(parents=True)
    os.environ["GEMLET_HOME"] = str(folder / "home")
    write_seeds(name, Tiny(folder / "tiny"), folder)


def finish(runner: Runner) -> NoReturn:
    print(json.dumps({**runner.counts, "seconds": round(time.process_time())}), flush=True)
    os._exit(bool(runner.counts["failed"]))  # libFuzzer would take an ordinary exit for a crash


def guided(runner: Runner, mutator: Mutator, folder: Path, seconds: float) -> None:
    import atheris

    def is_case(data: bytes) -> bool:
        return data.startswith(b'[{"')  # libFuzzer begins with inputs of its own

    def run(data: bytes) -> None:
        if is_case(data):
            runner.run(Case.decode(data))
        if time.process_time() > seconds:
            finish(runner)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        # Most of a corpus is refused early, so fresh seeds keep the deeper code in reach.
        case = Case.decode(data) if is_case(data) and rng.random() < 0.7 else rng.choice(runner.seeds)
        changed = mutator.mutate(case, rng).encode()
        return changed if len(changed) <= most else data

    (folder / "corpus").mkdir(exist_ok=True)
    flags = [f"-artifact_prefix={folder}/", "-max_len=200000", "-len_control=0", "-mutate_depth=2", "-timeout=600"]
    atheris.Setup(["fuzz", *flags, str(folder / "corpus"), str(folder / "seeds")], run, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time, guided by coverage (needs atheris)")
    parser.add_argument("--cases", type=int, help="instead, so many seeded mutations of the seeds")
    parser.add_argument("replay", type=Path, nargs="*", help="instead, the cases in these files")
    arguments = parser.parse_intermixed_args()
    name, folder = arguments.target, arguments.folder.absolute()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each of its threads reserves address space
    # Apart, since PyTorch and transformers would count against the memory cap.
    if not ((folder / "seeds").exists() or in_a_child(make_seeds, name, folder)):
        sys.exit("The seeds could not be made.")

    is_guided = not (arguments.cases or arguments.replay)
    with import_module("atheris").instrument_imports(include=["gemlet"]) if is_guided else nullcontext():
        from fuzz.running import Runner, limit_process

        limit_process(name)
        runner = Runner(name, folder)
        for number, seed in enumerate(runner.seeds):  # which also makes gemlet's late imports
            if runner.run(seed) != "ran":
                sys.exit(f"Seed {number} does not run. {runner.refusal}")
    runner.counts.clear()
    mutator = runner.mutator()

    if is_guided:
        legs = [min(left, LEG_SECONDS) for left in range(arguments.seconds, 0, -LEG_SECONDS)]
        sys.exit(sum(not in_a_child(guided, runner, mutator, folder, seconds) for seconds in legs))
    for path in arguments.replay:
        if runner.run(Case.decode(path.read_bytes())) == "unwritable":
            sys.exit(f"{path} is no case of {name}.")
    for seed in range(arguments.cases or 0):
        case = mutator.mutate(runner.seeds[seed % len(runner.seeds)], random.Random(seed))
        (folder / "last.json").write_bytes(case.encode())  # for a crash in native code
        runner.run(case)
    finish(runner)


if __name__ == "__main__":
    main()
