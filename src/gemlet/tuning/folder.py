"""The folder that a run writes."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemlet.errors import GemletError
from gemlet.formats.files import names_in, read_json
from gemlet.plots import line_chart
from gemlet.storage import write_atomically
from gemlet.tuning.settings import Job

STATE = "checkpoint.safetensors"
REPORT = "training.json"
PLOT = "loss.svg"
TEACHER = "teacher"

_PLOTTED = 400  # points of the training loss, at most


def check_folder(job: Job) -> None:
    """Other files are never replaced, and those of an earlier run only with --overwrite."""
    if job.resume and job.overwrite:
        raise GemletError("Give either --resume or --overwrite, not both.")
    names = {name for name in names_in(job.out) if not name.startswith(".")} if job.out.exists() else set()
    if STATE in names and not (job.resume or job.overwrite):
        raise GemletError(f"{job.out} holds an unfinished run; go on with --resume, or start again with --overwrite.")
    if REPORT in names and STATE not in names and not job.overwrite:
        raise GemletError(f"{job.out} holds a finished run; choose another folder, or replace it with --overwrite.")
    if names.isdisjoint((STATE, REPORT)) and names - {TEACHER, PLOT}:
        raise GemletError(f"{job.out} already holds other files; choose a new or empty folder.")
    if (job.out / "config.json").exists() and job.out.resolve() == Path(job.model).resolve():
        raise GemletError(f"{job.out} is the model that is being tuned; choose another folder.")
    nearest = next(folder for folder in (job.out, *job.out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise GemletError(f"{nearest} is not a folder that can be written to.")


def clear_leftovers(folder: Path) -> None:
    """A run that was killed while it saved leaves a hidden file as large as a checkpoint."""
    for path in folder.glob(f".{STATE}.*.tmp"):
        path.unlink(missing_ok=True)


def write_plot(folder: Path, losses: Sequence[float], validation: Sequence[tuple[int, float]]) -> None:
    """In a long run each point is the mean of several steps."""
    every = len(losses) // _PLOTTED + 1
    runs = [(first, losses[first : first + every]) for first in range(0, len(losses), every)]
    series = {"training": [(first + len(run), sum(run) / len(run)) for first, run in runs], "validation": validation}
    chart = line_chart({name: points for name, points in series.items() if points}, "Loss", "Step", "Nats per token")
    write_atomically(folder / PLOT, chart.encode(), private=False)


@contextmanager
def publish(folder: Path, report: Mapping[str, Any]) -> Iterator[Path]:
    """A path to write the result at. Its files then move into `folder`, and those of an earlier result go.

    The config is removed first and moved in last, so that a mixture of two results can never be loaded.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".tmp", ".", folder) as temporary:
        yield (result := Path(temporary) / "result")
        names = sorted(names_in(result), key=_is_config)
        earlier = read_json(folder / REPORT).get("files") if (folder / REPORT).exists() else None
        for name in sorted(names_in(folder), key=_is_config, reverse=True):
            if isinstance(earlier, list) and name in earlier:
                (folder / name).unlink()
        text = json.dumps({**report, "files": names}, indent=1) + "\n"
        write_atomically(folder / REPORT, text.encode(), private=False)
        for name in names:
            (result / name).replace(folder / name)
    (folder / STATE).unlink(missing_ok=True)


def _is_config(name: str) -> bool:
    return name in ("config.json", "adapter_config.json")
