"""`gemlet scan`: every clause that meets a check, and the checks that no clause meets."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from gemlet.api.embedder import choose_embedder
from gemlet.cli import options, replies, review
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import describe, json_text, laid_out, notice, unwrapped
from gemlet.documents.document import Document, on_disk
from gemlet.documents.loader import label, read_bytes
from gemlet.documents.parse_pool import Run, each_file
from gemlet.documents.qa.batch import contents
from gemlet.documents.qa.calibration import identity_of
from gemlet.documents.qa.checklists import SHIPPED, Check, one_check, read_checklist
from gemlet.documents.qa.journal import Journal
from gemlet.documents.qa.results import FINDING_KEYS, Finding, Scan, finding_json
from gemlet.documents.qa.scan_progress import resumed
from gemlet.documents.qa.scanner import Scanner
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.documents.review.output import save_review
from gemlet.documents.stored import forget_deleted
from gemlet.errors import GemletError


@options.with_groups
def command(
    *,
    arguments: Annotated[list[str], typer.Argument(metavar="[WHAT] PATH...", help="Files or folders.")],
    checklist: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"Named checks, instead of WHAT; or {' or '.join(SHIPPED)}.")
    ] = None,
    output: review.Output = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each finding.")] = False,
    model: options.ModelOption = None,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    loading: options.Loading,
) -> None:
    """Find every clause of a kind. After an interruption, the same command goes on where it stopped.

    \b
        gemlet scan "a right to terminate" lease.pdf
        gemlet scan --checklist contract-risk-en contracts/ -o findings.html
    """
    checks, paths = _split(arguments, checklist)
    own = Path(checklist) if checklist else None
    form = review.form_of(output, [*filter(None, [own]), *map(Path, paths)])
    forget_deleted()
    files = review.files_in(paths, own, output)
    loaded = loading.load(model, fallback=True)
    searcher, progress = choose_embedder(embedder, loading.threads), Progress(sys.stderr)
    settings = [identity_of(loaded), searcher and searcher.fingerprint, loading.kv_type, loading.dtype, encoding]
    journal = Journal.of(["scan", checks, settings, [str(Path(path).resolve()) for path in paths]])
    scanner, scans, failures = Scanner(loaded, searcher, checks, progress), dict[str, Scan](), []

    def open_file(file: Path, run: Run) -> tuple[str, Document]:
        data, digest = contents(file)
        return digest, on_disk(run(read_bytes, data, str(file), password, encoding), file)

    def scan_of(file: Path, digest: str, document: Document) -> Iterator[Finding | Scan]:
        for warning in document.warnings:
            notice(f"Warning: {warning}")
        sources = Sources(loaded, Corpus(document, embedder=lambda: searcher), None, whole=True)
        try:
            for item in resumed(scanner, sources, file, digest, journal, may_write=loading.uses_disk):
                progress.clear()
                yield item
        finally:
            progress.clear()

    with each_file(files, open_file) as outcomes:
        for number, (file, opened) in enumerate(zip(files, outcomes, strict=True), 1):
            if len(files) > 1:
                notice(f"[{number}/{len(files)}] {file}")
            try:
                if isinstance(opened, Exception):
                    raise opened
                for item in scan_of(file, *opened):
                    if isinstance(item, Scan):
                        scans[label(file)] = item
                        _conclude(label(file), item, to_stdout=not output and not as_json)
                    elif not output:
                        print(json_text(finding_json(item)) if as_json else _shown(item, len(checks) > 1), flush=True)
            except (GemletError, OSError) as error:
                if len(files) == 1 or isinstance(error, BrokenPipeError):
                    raise
                failures.append(f"Not scanned: {describe(error)}")
                notice(failures[-1])
    if note := options.stand_in_note(model, loaded):
        notice(note)
    if output and form == "review":
        save_review(output, scans, checks=checks, notes=failures)
    elif output:
        review.write_rows(
            (finding_json(one) for scan in scans.values() for one in scan.findings), FINDING_KEYS, output, form
        )
    if failures:
        raise GemletError(f"{len(failures)} of {len(files)} files were not scanned.")
    journal.remove()


def _split(arguments: list[str], checklist: str | None) -> tuple[list[Check], list[str]]:
    if checklist is not None:
        return read_checklist(checklist), arguments
    what, *paths = arguments
    if not paths or os.path.isfile(what):  # noqa: PTH113 (never raises)
        raise GemletError('Say what to look for and where, as in `gemlet scan "a right to terminate" lease.pdf`.')
    return one_check(replies.argument_text(what)), paths


def _shown(finding: Finding, named: bool) -> str:
    lines = [f"{finding.check}:"] if named else []
    lines += [f'  "{unwrapped(finding.citation.quote)}"', f"  {finding.citation.place} (score {finding.score:.2f})", ""]
    return laid_out("\n".join(lines), sys.stdout)


def _conclude(file: str, scan: Scan, *, to_stdout: bool) -> None:
    if scan.unmet:
        unmet = "\n".join([f"Nothing in {file} met:", *(f"  {name}" for name in scan.unmet)])
        if to_stdout:
            print(laid_out(unmet, sys.stdout), flush=True)
        else:
            notice(unmet)
    notice(f"Findings: {len(scan.findings):,}. {scan.coverage}")
