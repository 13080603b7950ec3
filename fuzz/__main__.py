"""Fuzz one target: `python -m fuzz TARGET FOLDER`. FOLDER keeps its seeds, its corpus and its findings."""

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from fuzz.cases import Case


def make_seeds(name: str, folder: Path) -> None:
    from fuzz.running import write_seeds
    from tests.tiny import Tiny

    (folder / "tiny").mkdir(parents=True)
    os.environ["GEMLET_HOME"] = str(folder / "home")
    write_seeds(name, Tiny(folder / "tiny"), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, guided by coverage (needs atheris)")
    parser.add_argument("--cases", type=int, help="instead, so many seeded mutations of the seeds")
    parser.add_argument("replay", type=Path, nargs="*", help="instead, the cases in these files")
    arguments = parser.parse_intermixed_args()
    name, folder = arguments.target, arguments.folder.absolute()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each of its threads reserves address space
    if not (folder / "seeds").exists():
        # In another process, since PyTorch alone is over the memory cap.
        maker = multiprocessing.get_context("fork").Process(target=make_seeds, args=(name, folder))
        maker.start()
        maker.join()

    atheris = None if arguments.cases or arguments.replay else import_module("atheris")
    with atheris.instrument_imports(include=["gemlet"]) if atheris else nullcontext():
        from fuzz.running import Runner, limit_process

        limit_process()
        runner = Runner(name, folder)
        for number, seed in enumerate(runner.seeds):
            if runner.run(seed) != "ran":
                sys.exit(f"Seed {number} does not run. {runner.refusal}")
    runner.counts.clear()
    mutator, started = runner.mutator(), time.process_time()

    def finish() -> None:
        print(json.dumps({**runner.counts} | {"seconds": round(time.process_time() - started)}), flush=True)
        os._exit(bool(runner.counts["failed"]))  # libFuzzer would take an ordinary exit for a crash

    def run_guided(data: bytes) -> None:
        if data.startswith(b'[{"'):  # libFuzzer begins with inputs of its own
            runner.run(Case.decode(data))
        if time.process_time() - started > arguments.seconds:
            finish()

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        # Most of a corpus is refused early, so fresh seeds keep the deeper code in reach.
        case = Case.decode(data) if data.startswith(b'[{"') and rng.random() < 0.7 else rng.choice(runner.seeds)
        changed = mutator.mutate(case, rng).encode()
        return changed if len(changed) <= most else data

    if atheris:
        (folder / "corpus").mkdir(exist_ok=True)
        flags = [f"-artifact_prefix={folder}/", "-max_len=200000", "-len_control=0", "-mutate_depth=2", "-timeout=600"]
        atheris.Setup(
            ["fuzz", *flags, str(folder / "corpus"), str(folder / "seeds")], run_guided, custom_mutator=mutate
        )
        atheris.Fuzz()
    for path in arguments.replay or ():
        if runner.run(Case.decode(path.read_bytes())) == "unwritable":
            sys.exit(f"{path} is no case of {name}.")
    for seed in range(arguments.cases or 0):
        case = mutator.mutate(runner.seeds[seed % len(runner.seeds)], random.Random(seed))
        (folder / "last.json").write_bytes(case.encode())  # for a crash in native code
        runner.run(case)
    finish()


if __name__ == "__main__":
    main()
