"""`gemlet extract`: one record for each file, with a quote for each value."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from gemlet.api import Model
from gemlet.cli import options, replies, review
from gemlet.cli.ask import Budget, Whole
from gemlet.cli.progress import Progress
from gemlet.cli.ray_options import RayOptions, absolute
from gemlet.cli.terminal import describe, json_text, notice, open_output
from gemlet.documents.document import Document, on_disk
from gemlet.documents.loader import label, read_bytes
from gemlet.documents.parse_pool import Run, each_file
from gemlet.documents.qa.batch import ExtractedRow, Extractor, contents
from gemlet.documents.qa.fields import FieldSpec, Schema, field_specs
from gemlet.documents.qa.journal import Journal, Row
from gemlet.documents.qa.record_rows import csv_header, csv_record, record_of, row_of
from gemlet.documents.qa.records import joined
from gemlet.documents.qa.results import Record
from gemlet.documents.qa.sources import BUDGET
from gemlet.documents.review.output import save_review
from gemlet.documents.stored import forget_deleted, is_gone
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.cluster.workers import Workers


@options.with_groups
def command(
    *,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    schema_file: Annotated[Path, typer.Option("--schema", metavar="FILE", help="A JSON Schema of the record.")],
    output: review.Output = None,
    form: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", help="Of the records.  [default: by the name of the output, else jsonl]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    together: Annotated[
        bool, typer.Option("--together", help="One record from all the files: a contract and its amendments.")
    ] = False,
    by_folder: Annotated[bool, typer.Option("--by-folder", help="One record from the files of each folder.")] = False,
    model: options.ModelOption = None,
    budget: Budget = None,
    whole: Whole = False,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", min=1, metavar="N", help="The most in a value.")] = 256,
    ray_options: RayOptions,
    loading: options.Loading,
) -> None:
    """Extract a record from each file. After an interruption, the same command goes on where it stopped.

    \b
        gemlet extract --schema examples/risk-clauses.json examples/contracts/ -o risks.xlsx
    """
    if as_json and form == "csv":
        raise GemletError("Give either --json or --format csv, not both.")
    if together and by_folder:
        raise GemletError("Give either --together or --by-folder, not both.")
    schema = replies.read_schema(schema_file)
    fields = field_specs(schema)
    named = review.form_of(output, [schema_file, *map(Path, paths)])
    if output and output.suffix.lower() == ".xlsx" and (form or as_json):
        raise GemletError(f"{output} would be a workbook, so leave out --format and --json.")
    chosen = form or ("jsonl" if as_json else named)
    forget_deleted()
    groups = _groups(review.files_in(paths, output), together, by_folder)
    files = [file for group in groups for file in group]
    searcher = embedder and absolute(embedder)

    def extractor(loaded: Model) -> Extractor:
        return Extractor(loaded, schema, budget, whole, max_tokens, searcher, loading.threads, encoding)

    with ExitStack() as stack:
        runner = stack.enter_context(_open_extractor(model, loading, ray_options, extractor))
        identity, failures = runner.identity(), list[str]()
        settings: list[object] = [budget or BUDGET, whole, max_tokens, loading.context, loading.kv_type, loading.dtype]
        settings += filter(None, [identity.adapter, encoding, searcher])
        journal = Journal.of([identity.weights, schema, settings, [str(Path(p).resolve()) for p in paths]])
        journal.drop(is_gone)  # version 1 has relative names, which only this batch can resolve
        run = _Batch(files, journal, loading.uses_disk, password, encoding)
        rows = run.in_process(runner) if isinstance(runner, Extractor) else run.on_workers(runner)
        records = _records(
            groups, stack.enter_context(closing(rows)), fields, failures, named=bool(ray_options.replicas)
        )
        _write(records, output, chosen, schema, failures)
    if failures:
        raise GemletError(f"{len(failures)} of {len(files)} files gave no record.")
    journal.remove()


def _groups(files: list[Path], together: bool, by_folder: bool) -> list[list[Path]]:
    groups: dict[Path | None, list[Path]] = {}
    for file in files:
        groups.setdefault(None if together else file.parent if by_folder else file, []).append(file)
    return list(groups.values())


def _records(
    groups: list[list[Path]],
    rows: Iterator[Row | Exception],
    fields: list[FieldSpec],
    failures: list[str],
    *,
    named: bool,
) -> Iterator[Record]:
    """A group with a file that gave no record gives none, since that file may be what changes the others."""
    for group in groups:
        records = []
        for file, row in zip(group, rows, strict=False):
            if isinstance(row, Exception):
                failures.append(f"No record for {file}: {describe(row)}")
                notice(failures[-1])
                continue
            records.append(record := record_of(row))
            for warning in record.warnings:
                notice(f"Warning: {warning}")
            if record.coverage.method == "search":
                subject = file if named else "It"
                notice(f"{subject} is over the budget, so it was searched for each field; --whole reads everything.")
        if len(records) == len(group):
            yield joined(records, fields) if len(group) > 1 else records[0]


def _write(records: Iterator[Record], output: Path | None, form: str, schema: Schema, failures: list[str]) -> None:
    """`failures` is complete once `records` has ended."""
    if output and form == "review":
        return save_review(output, list(records), schema=schema, notes=failures)
    with open_output(output, form == "csv") as write:
        if form == "csv":
            write(csv_header(list(schema["properties"])))
        for row in map(row_of, records):
            write(csv_record(row) if form == "csv" else json_text(row) + "\n")


@contextmanager
def _open_extractor(
    model: str | None, loading: options.Loading, ray_options: RayOptions, extractor: Callable[[Model], Extractor]
) -> Iterator[Extractor | Workers]:
    if not ray_options.replicas:
        yield extractor(loading.load(model))
        return
    model = options.model_for(model, [loading.adapter])
    adapter = loading.adapter and absolute(loading.adapter)
    with ray_options.connect(model, replace(loading, adapter=adapter), [adapter] if adapter else []) as remote:
        from gemlet.cluster.workers import Workers

        def build(threads: int) -> Extractor:
            return extractor(replace(remote.loading, threads=threads).load(remote.model))

        with closing(Workers(ray_options.replicas, remote.share, build)) as workers:
            yield workers


class _Opened(NamedTuple):
    digest: str
    document: Document | None  # None if the journal has its record


class _Batch:
    """Gives each file's row, or why it has none, in order. A row is journalled as it is made."""

    def __init__(
        self, files: list[Path], journal: Journal, resumable: bool, password: str | None, encoding: str | None
    ) -> None:
        self._files, self._journal, self._resumable = files, journal, resumable
        self._options = password, encoding
        self._lock = threading.Lock()

    def in_process(self, extractor: Extractor) -> Generator[Row | Exception, None, None]:
        """Later files are parsed while the model works."""
        progress = Progress(sys.stderr)

        def make(document: Document | None, older: Row | None) -> ExtractedRow:
            assert document
            try:
                return extractor.row(document, older, progress)
            finally:
                progress.clear()

        with each_file(self._files, self._open) as outcomes:
            for index, opened in enumerate(outcomes):
                if isinstance(opened, Exception):
                    self._announce(index, done=False)
                    yield opened
                else:
                    yield self._row_for(index, opened.digest, partial(make, opened.document))

    def on_workers(self, workers: Workers) -> Generator[Row | Exception, None, None]:
        def row_for(index: int) -> Row | Exception:
            file = self._files[index]
            try:
                data, digest = contents(file)
            except (GemletError, OSError) as error:
                return error
            path = os.path.realpath(file)
            return self._row_for(index, digest, lambda older: workers.row(path, older, data, str(file), *self._options))

        yield from workers.map(row_for, range(len(self._files)))

    def _open(self, file: Path, run: Run) -> _Opened:
        data, digest = contents(file)
        if self._journal.is_current(label(file), digest):
            return _Opened(digest, None)
        return _Opened(digest, on_disk(run(read_bytes, data, str(file), *self._options), file))

    def _row_for(self, index: int, digest: str, make: Callable[[Row | None], ExtractedRow]) -> Row | Exception:
        file = self._files[index]
        earlier, done = self._journal.find(label(file), digest), self._journal.is_current(label(file), digest)
        self._announce(index, done=done)
        if earlier and done:
            return earlier
        try:
            row, private = make(earlier)
        except (GemletError, OSError) as error:
            return error
        with self._lock:
            if private:  # an earlier release, or the file before it was encrypted, may have left a record
                self._journal.drop({label(file), os.path.realpath(file)}.__contains__)
            elif self._resumable:
                try:
                    self._journal.add(digest, row, file)
                except OSError as error:
                    notice(f"Warning: this batch cannot be resumed. {describe(error)}")
                    self._resumable = False
        return row

    def _announce(self, index: int, *, done: bool) -> None:
        with self._lock:
            notice(f"[{index + 1}/{len(self._files)}] {self._files[index]}{' (done earlier)' if done else ''}")
