"""`gemlet extract`: one record for each file, with a quote for each value."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from gemlet.cli import options
from gemlet.cli import reply_options as reply
from gemlet.cli.ask import Budget, Whole
from gemlet.cli.groups import with_groups
from gemlet.cli.output import check_output, writing
from gemlet.cli.progress import Progress
from gemlet.cli.spreading import Spreading, absolute
from gemlet.cli.terminal import describe, json_text, notice
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.api import Model
    from gemlet.documents.answering.batch import Extractor, Identity, Journal, Row


@with_groups
def command(
    *,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    schema_file: Annotated[Path, typer.Option("--schema", metavar="FILE", help="A JSON Schema of the record.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout.")] = None,
    form: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", help="Of the records.  [default: csv for a .csv output, else jsonl]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    model: options.ModelOption = None,
    budget: Budget = 8192,
    whole: Whole = False,
    password: options.PasswordOption = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", min=1, metavar="N", help="The most in a value.")] = 256,
    spreading: Spreading,
    loading: options.Loading,
) -> None:
    """Extract a record from each file. After an interruption, the same command goes on where it stopped.

    \b
        gemlet extract --schema examples/risk-clauses.json examples/contracts/ -o risks.csv
    """
    from gemlet.documents.answering import batch
    from gemlet.documents.answering.extracting import wanted_fields
    from gemlet.documents.files import find_files

    if as_json and form == "csv":
        raise GemletError("Give either --json or --format csv, not both.")
    as_csv = form == "csv" or bool(not form and not as_json and output and output.suffix.lower() == ".csv")
    schema = reply.read_schema(schema_file)
    fields = wanted_fields(schema)
    files = find_files(paths)
    if output:
        check_output(output, [schema_file, *map(Path, paths)])
        files = [file for file in files if file.resolve() != output.resolve()]  # an earlier run's, in a folder

    def extractor(loaded: Model) -> Extractor:
        return batch.Extractor(loaded, schema, budget, whole, password, max_tokens)

    with _working(model, loading, spreading, extractor) as work, writing(output, as_csv) as write:
        reading: list[object] = [budget, whole, max_tokens, loading.context, loading.kv_type, loading.dtype]
        reading += filter(None, [work.identity.adapter])
        journal = batch.Journal.of([work.identity.weights, schema, reading, [str(Path(p).resolve()) for p in paths]])
        settle, failures = _Settling(files, journal, loading.uses_disk, work.row), 0
        if as_csv:
            write(batch.csv_header(field.name for field in fields))
        for file, row in zip(files, work.map(settle, range(len(files))), strict=True):
            if isinstance(row, Exception):
                notice(f"No record for {file}: {describe(row)}")
                failures += 1
                continue
            for warning in row["warnings"]:
                notice(f"Warning: {warning}")
            if row["coverage"]["method"] == "search":
                subject = file if spreading.replicas else "It"
                notice(f"{subject} is over the budget, so it was searched for each field; --whole reads everything.")
            write(batch.csv_record(row) if as_csv else json_text(row) + "\n")
    if failures:
        raise GemletError(f"{failures} of {len(files)} files gave no record.")
    journal.remove()


class _Work(NamedTuple):
    identity: Identity
    row: Callable[[str, bytes], Row]
    map: Callable[[Callable[[int], Row | Exception], Iterable[int]], Iterator[Row | Exception]]  # keeps the order


@contextmanager
def _working(
    model: str | None, loading: options.Loading, spreading: Spreading, extractor: Callable[[Model], Extractor]
) -> Iterator[_Work]:
    if not spreading.replicas:
        here, progress = extractor(loading.load(model)), Progress(sys.stderr)

        def row(name: str, data: bytes) -> Row:
            try:
                return here.row(name, data, progress)
            finally:
                progress.clear()

        yield _Work(here.identity(), row, map)
        return
    model = options.model_for(model, [loading.adapter])
    adapter = loading.adapter and absolute(loading.adapter)
    with spreading.connect(model, replace(loading, adapter=adapter), [adapter] if adapter else []) as remote:
        from gemlet.documents.answering.workers import Workers

        def build(threads: int) -> Extractor:
            return extractor(replace(remote.loading, threads=threads).load(remote.model))

        with closing(Workers(spreading.replicas, remote.share, build)) as workers:
            yield _Work(workers.identity(), workers.row, workers.map)


class _Settling:
    """Gives a file's row, or why it has none. Several threads may call it; a row is journalled as it is made."""

    def __init__(self, files: list[Path], journal: Journal, keeps: bool, row: Callable[[str, bytes], Row]) -> None:
        self._files, self._journal, self._keeps, self._row = files, journal, keeps, row
        self._lock = threading.Lock()

    def __call__(self, index: int) -> Row | Exception:
        from gemlet.documents.answering.batch import contents
        from gemlet.documents.reading import label

        file = self._files[index]
        try:
            data, digest = contents(file)
            earlier = self._journal.find(label(file), digest)
            with self._lock:
                notice(f"[{index + 1}/{len(self._files)}] {file}{' (done earlier)' * bool(earlier)}")
            row = earlier or self._row(str(file), data)
        except (GemletError, OSError) as error:
            return error
        with self._lock:
            if self._keeps and not earlier:
                try:
                    self._journal.add(digest, row)
                except OSError as error:
                    notice(f"Warning: this batch cannot be resumed. {describe(error)}")
                    self._keeps = False
        return row
