"""`gemlet extract`: one record for each file, with a quote for each value."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from gemlet.cli import options
from gemlet.cli import reply_options as reply
from gemlet.cli.ask import Budget, Whole
from gemlet.cli.groups import with_groups
from gemlet.cli.output import check_output, writing
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import describe, json_text, notice
from gemlet.errors import GemletError


@with_groups
def command(
    *,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    schema_file: Annotated[Path, typer.Option("--schema", metavar="FILE", help="A JSON Schema of the record.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout.")] = None,
    form: Annotated[
        Literal["jsonl", "csv"] | None, typer.Option("--format", help="[default: csv for a .csv output, else jsonl]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    model: options.ModelOption = None,
    budget: Budget = 8192,
    whole: Whole = False,
    password: options.PasswordOption = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", min=1, metavar="N", help="The most in a value.")] = 256,
    loading: options.Loading,
) -> None:
    """Extract a record from each file. After an interruption, the same command goes on where it stopped.

    \b
        gemlet extract --schema examples/risk-clauses.json contracts/ -o risks.csv
    """
    from gemlet.checkpoint.identity import fingerprint
    from gemlet.documents import extract
    from gemlet.documents.answering import batch
    from gemlet.documents.answering.extracting import wanted_fields
    from gemlet.documents.files import find_files
    from gemlet.documents.reading import label

    if as_json and form == "csv":
        raise GemletError("Give either --json or --format csv, not both.")
    as_csv = form == "csv" or bool(not form and not as_json and output and output.suffix.lower() == ".csv")
    schema = reply.read_schema(schema_file)
    fields = wanted_fields(schema)
    files = find_files(paths)
    if output:
        check_output(output, [schema_file, *map(Path, paths)])
        files = [file for file in files if file.resolve() != output.resolve()]  # an earlier run's, in a folder
    loaded = loading.load(model)
    for field in fields:  # a schema that cannot be enforced is one error, not one for each file
        loaded.generate_stream("{", schema=field.schema).close()
    reading = [budget, whole, max_tokens, loading.context, loading.kv_type, loading.dtype]
    if loaded._adapter:
        reading.append(loaded._adapter.fingerprint)
    journal = batch.Journal.of(
        [fingerprint(loaded._checkpoint), schema, reading, [str(Path(p).resolve()) for p in paths]]
    )
    keeps = loading.uses_disk
    progress, failures = Progress(sys.stderr), 0

    with writing(output, as_csv) as write:
        if as_csv:
            write(batch.csv_header(field.name for field in fields))
        for number, file in enumerate(files, 1):
            try:
                digest = batch.digest_of(file)
                earlier = journal.find(label(file), digest)
                notice(f"[{number}/{len(files)}] {file}{' (done earlier)' * bool(earlier)}")
                row = earlier or batch.row_of(
                    extract(
                        loaded,
                        schema,
                        file,
                        budget=budget,
                        whole=whole,
                        password=password,
                        max_tokens=max_tokens,
                        on_progress=progress,
                    )
                )
            except (GemletError, OSError) as error:
                progress.clear()
                notice(f"No record for {file}: {describe(error)}")
                failures += 1
                continue
            progress.clear()
            if keeps and not earlier:
                try:
                    journal.add(digest, row)
                except OSError as error:
                    notice(f"Warning: this batch cannot be resumed. {describe(error)}")
                    keeps = False
            for warning in row["warnings"]:
                notice(f"Warning: {warning}")
            if row["coverage"]["method"] == "search":
                notice("It is over the budget, so it was searched for each field; --whole reads everything.")
            write(batch.csv_record(row) if as_csv else json_text(row) + "\n")
    if failures:
        raise GemletError(f"{failures} of {len(files)} files gave no record.")
    journal.remove()
