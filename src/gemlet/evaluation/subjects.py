"""The models of a comparison: which there are, and how each is loaded and described."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemlet import hub
from gemlet.adapters import read_adapter
from gemlet.api import Model
from gemlet.api.loader import LoadOptions, load_each
from gemlet.errors import GemletError
from gemlet.formats import open_checkpoint

NO_ADAPTER = "none"


@dataclass(frozen=True)
class Subject:
    label: str  # its name in tables
    name: str  # of the model, as it was given
    path: Path
    adapter: Path | None = None
    window: int | None = None  # only if it is narrower than the model's own

    def load(self, options: LoadOptions) -> Model:
        # Users' rows stay off the disk, and no earlier run can shorten this one.
        options = replace(options, cache="memory", window=self.window, auto_shortlist=False)
        return load_each(self.path, [self.adapter], options)[0]


def choose_subjects(models: Sequence[str], adapters: Sequence[str], windows: Sequence[int]) -> list[Subject]:
    """Every file is opened here, so that a mistake in the last subject does not wait for the first one's run."""
    models, adapters = list(models), list(adapters) or [NO_ADAPTER]
    count = max(len(models), len(adapters))
    if {len(models), len(adapters)} - {1, count}:
        raise GemletError(
            f"{len(models)} models cannot be paired with {len(adapters)} adapters; "
            f"give one adapter for each, with `--adapter {NO_ADAPTER}` where there is none."
        )
    pairs = zip(models * (count // len(models)), adapters * (count // len(adapters)), strict=True)
    subjects = []
    for name, adapter in dict.fromkeys(pairs):
        checkpoint = open_checkpoint(hub.resolve(name))
        label, folder = _short(name, models), None
        if adapter != NO_ADAPTER:
            label, folder = f"{label} + {_short(adapter, adapters)}", Path(adapter).expanduser()
            read_adapter(folder, checkpoint)
        subjects.append(Subject(label, name, checkpoint.path, folder))
        own = checkpoint.spec.window
        for window in sorted({window for window in windows if window != own}, reverse=True):
            if own is None:
                raise GemletError(f"{name} has no local layers, so it has no window to narrow.")
            if window > own:
                raise GemletError(f"--window can only narrow, and the window of {name} is {own:,}, not {window:,}.")
            subjects.append(Subject(f"{label}, window {window}", name, checkpoint.path, folder, window))
    return subjects


def _short(name: str, among: Sequence[str]) -> str:
    """Without its folders, unless they are what tells it from another."""
    last = Path(name).name
    return last if last and [Path(other).name for other in set(among)].count(last) == 1 else name
