"""Running cases under limits, and telling a finding from a refusal."""

import ast
import os
import re
import resource
import shutil
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

import gemlet
from fuzz import models, replies, stored
from fuzz.cases import Case, Mutator, Unwritable

TARGETS = models.TARGETS | replies.TARGETS | stored.TARGETS

MEMORY_BYTES = 4 << 30  # of address space
CASE_SECONDS = 10  # of CPU time, so that a busy machine is no finding


class Hang(BaseException):
    pass


def write_seeds(name: str, tiny: Any, folder: Path) -> None:
    (files := folder / "files").mkdir(parents=True, exist_ok=True)
    cases = [Case(value) for value in TARGETS[name].seeds(tiny, files)]
    (folder / "seeds").mkdir()
    for number, case in enumerate(cases):
        (folder / "seeds" / f"{number}.json").write_bytes(case.encode())


def limit_process(name: str) -> None:
    def hang(*_: object) -> None:
        raise Hang

    before = psutil.Process().memory_info().vms
    for library in TARGETS[name].libraries:
        import_module(library)
    cap = MEMORY_BYTES + psutil.Process().memory_info().vms - before
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, hang)


class Runner:
    """Keeps the first case of each finding in `folder`, and goes on."""

    def __init__(self, name: str, folder: Path) -> None:
        self._target, self._folder = TARGETS[name], folder
        self.seeds = [Case.decode(path.read_bytes()) for path in sorted((folder / "seeds").iterdir())]
        self.counts: Counter[str] = Counter()
        self.refusal = ""  # the latest
        self._places: set[str] = set()

    def mutator(self) -> Mutator:
        """Its words are the short strings in the source of the parser."""
        packages = [Path(gemlet.__file__).parent / name for name in self._target.packages]
        nodes = [
            node
            for package in packages
            for path in package.glob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
        ]
        strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        return Mutator(self.seeds, [text for text in strings if re.fullmatch(r"\S{1,40}", text)])

    def run(self, case: Case) -> str:
        """One of "ran", "refused", "unwritable" and "failed"."""
        scratch = Path(tempfile.mkdtemp())
        os.environ["GEMLET_HOME"] = str(scratch)
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            outcome = self._attempt(case, scratch)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            outcome = "failed"
            self._keep(case, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            shutil.rmtree(scratch)
        self.counts[outcome] += 1
        return outcome

    def _attempt(self, case: Case, scratch: Path) -> str:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", UserWarning)  # gemlet's own notices
                self._target.run(case, self._folder / "files", scratch)
        except Unwritable:
            return "unwritable"
        except gemlet.GemletError as error:
            message = self.refusal = str(error)
            if not (message.isprintable() and len(message) < 700 and message.endswith((".", "?"))):
                error.add_note("This is not one short, printable sentence.")
                raise
            return "refused"
        return "ran"

    def _keep(self, case: Case, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        place = f"{type(error).__name__} at {Path(ours.filename).name}:{ours.lineno}"
        if place not in self._places:
            self._places.add(place)
            path = self._folder / "findings" / f"{sha256(place.encode()).hexdigest()[:8]}.json"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(case.encode())
            report = "".join(traceback.format_exception(error, limit=-2, chain=False))
            print(f"FINDING {place}: {path}\n{report[:2000]}".encode(errors="replace").decode(), flush=True)
