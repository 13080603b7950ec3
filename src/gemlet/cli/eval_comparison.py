"""What the kinds of `gemlet eval` share: the options that choose the models, running each, and saving the results."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemlet.cli import options
from gemlet.cli.output import check_output, writing
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import describe, json_text, notice, printable
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.evaluation.trial import Trial
    from gemlet.evaluation.worker import Result

Models = Annotated[
    list[str] | None,
    typer.Option("--model", "-m", metavar="MODEL", help="Repeat it to compare models.  [default: gemma-4-e2b]"),
]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="DIR", help="A LoRA adapter, or `none`. Repeat it to compare adapters."),
]
Windows = Annotated[
    list[int] | None,
    typer.Option("--window", min=1, metavar="N", help="Run again with the local layers' window narrowed. Repeatable."),
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the results as JSON.")]

Table = Callable[[Sequence["Result"]], str]


@dataclass(frozen=True)
class Comparison:
    models: Models = None
    adapters: Adapters = None
    windows: Windows = None
    output: Output = None
    as_json: options.JsonOption = False
    threads: options.ThreadsOption = None
    device: options.DeviceOption = "auto"
    dtype: options.DtypeOption = None
    context: options.ContextOption = None
    kv_type: options.KvTypeOption = "f16"

    def check_files(self, data: Path | None, *others: Path | None) -> None:
        """Before any work. `others` are written too."""
        outputs = [path for path in (self.output, *others) if path]
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise GemletError("Two outputs have the same name; give each a file of its own.")
        for path in outputs:
            check_output(path, [*([data] if data else []), *map(Path, self.models or ())])

    def run(self, trial: "Trial", table: Table, shortlist: bool = False) -> "Finished":
        """A model that fails, or is interrupted, does not cost the results of the others."""
        from gemlet.evaluation.subjects import NO_ADAPTER, Running, choose_subjects
        from gemlet.evaluation.worker import measure_apart

        if shortlist and self.windows:
            raise GemletError("A shortlist is fitted to the model's own window, so --window cannot use --shortlist.")
        adapters = [adapter for adapter in self.adapters or () if adapter != NO_ADAPTER]
        models = self.models or [options.one_model(None, options.model_for(None, adapters))]
        subjects = choose_subjects(models, self.adapters or (), self.windows or ())
        running = Running(self.threads, self.device, self.dtype, self.context, self.kv_type, shortlist)
        progress, results = Progress(sys.stderr), list["Result"]()
        for number, subject in enumerate(subjects, 1):
            if len(subjects) > 1:
                notice(f"[{number}/{len(subjects)}] {subject.label}")
            try:
                results.append(
                    measure_apart(subject, running, trial, lambda done, total: progress("eval", done, total))
                )
            except (GemletError, MemoryError) as error:
                if len(subjects) == 1:
                    raise
                progress.clear()
                notice(f"No result for {subject.label}: {describe(error)}")
            except KeyboardInterrupt:
                # Shown and not saved: a file would pass for the whole comparison, and its hashes take seconds.
                if results:
                    progress.clear()
                    print(printable(table(results)), file=sys.stderr if self.as_json else sys.stdout, flush=True)
                raise
            finally:
                progress.clear()
        if not results:
            raise GemletError("No model gave a result.")
        return Finished(self, results, table(results), len(subjects) - len(results))


@dataclass(frozen=True)
class Finished:
    comparison: Comparison
    results: Sequence["Result"]
    table: str
    failures: int

    def report(self, kind: str, data: Path | None, settings: Mapping[str, Any], images: bool = False) -> None:
        from gemlet.evaluation.record import record

        output, as_json = self.comparison.output, self.comparison.as_json
        if not as_json:
            print(printable(self.table), flush=True)
        if as_json or output:  # hashing a large model takes seconds
            whole = record(kind, data, settings, self.results, images=images)
            if as_json:
                print(json_text(whole))
            if output:
                with writing(output) as write:
                    write(json.dumps(whole, ensure_ascii=False, indent=2) + "\n")
        if self.failures:
            raise GemletError(f"{self.failures} of {self.failures + len(self.results)} models gave no result.")

    def save_predictions(self, path: Path | None) -> None:
        if path is None:
            return
        rows = [{"model": one.subject.label} | row for one in self.results for row in one.outcome.predictions]
        as_csv = path.suffix.lower() == ".csv"
        with writing(path, as_csv) as write:
            if as_csv:
                from gemlet.plaintext import csv_line

                write(csv_line(list(rows[0])))
                for row in rows:
                    write(csv_line(["\n".join(x) if isinstance(x, list) else x for x in row.values()]))
            else:
                for row in rows:
                    write(json.dumps(row, ensure_ascii=False) + "\n")
