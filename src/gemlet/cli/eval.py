"""`gemlet eval`: perplexity, the needle test, and scores on the user's own questions and tasks."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gemlet.api.loader import LoadOptions
from gemlet.cli import options, replies
from gemlet.cli.ask import Whole
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import check_output, describe, json_text, notice, open_output, printable
from gemlet.datasets.records import read_text
from gemlet.datasets.rows import Columns
from gemlet.documents.review.corrections import read_sheet
from gemlet.errors import GemletError
from gemlet.evaluation import worker
from gemlet.evaluation.display import answers_table, needle_plot, needle_tables, perplexity_table
from gemlet.evaluation.extraction import Extraction
from gemlet.evaluation.haystack import language_of
from gemlet.evaluation.needle import Needle
from gemlet.evaluation.perplexity import Perplexity
from gemlet.evaluation.qa import Answering, Question
from gemlet.evaluation.questions import check_images, read_questions, read_tasks, sample
from gemlet.evaluation.record import record
from gemlet.evaluation.subjects import NO_ADAPTER, choose_subjects
from gemlet.evaluation.trial import Trial
from gemlet.evaluation.worker import Result
from gemlet.plaintext import csv_line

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

Table = Callable[[Sequence[Result]], str]

command = typer.Typer(subcommand_metavar="KIND ...", rich_markup_mode=None)

File = Annotated[Path, typer.Argument(metavar="FILE")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the prompt as text, without a chat template.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Decides whatever is drawn at random.")]
Shortlist = Annotated[bool, typer.Option("--shortlist", help="Use the model's shortlisted head, if it has one.")]
Predictions = Annotated[
    Path | None, typer.Option("--predictions", metavar="FILE", help="Save every reply, as JSON Lines or as .csv.")
]


@dataclass(frozen=True)
class Comparison:
    """The options that choose the models, and running a trial on each of them."""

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
        """Checks the outputs before any work. `others` are the command's own output files."""
        outputs = [path for path in (self.output, *others) if path]
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise GemletError("Two outputs have the same name; give each a file of its own.")
        for path in outputs:
            check_output(path, [*([data] if data else []), *map(Path, self.models or ())])

    def run(self, trial: Trial, table: Table, shortlist: bool = False) -> "Results":
        """A model that fails, or is interrupted, does not cost the results of the others."""
        if shortlist and self.windows:
            raise GemletError("A shortlist is fitted to the model's own window, so --window cannot use --shortlist.")
        adapters = [adapter for adapter in self.adapters or () if adapter != NO_ADAPTER]
        models = self.models or [options.one_model(None, options.model_for(None, adapters))]
        subjects = choose_subjects(models, self.adapters or (), self.windows or ())
        loading = LoadOptions(
            self.threads, self.device, self.dtype, self.context, self.kv_type, exact_head=not shortlist
        )
        progress, results = Progress(sys.stderr), list[Result]()
        for number, subject in enumerate(subjects, 1):
            if len(subjects) > 1:
                notice(f"[{number}/{len(subjects)}] {subject.label}")
            try:
                results.append(worker.measure_apart(subject, loading, trial, partial(progress, "eval")))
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
        return Results(self, results, table(results), len(subjects) - len(results))


@dataclass(frozen=True)
class Results:
    comparison: Comparison
    by_model: Sequence[Result]
    table: str
    failures: int

    def report(self, kind: str, data: Path | None, settings: Mapping[str, Any], images: bool = False) -> None:
        output, as_json = self.comparison.output, self.comparison.as_json
        if not as_json:
            print(printable(self.table), flush=True)
        if as_json or output:  # hashing a large model takes seconds
            whole = record(kind, data, settings, self.by_model, images=images)
            if as_json:
                print(json_text(whole))
            if output:
                with open_output(output) as write:
                    write(json.dumps(whole, ensure_ascii=False, indent=2) + "\n")
        if self.failures:
            raise GemletError(f"{self.failures} of {self.failures + len(self.by_model)} models gave no result.")

    def save_predictions(self, path: Path | None) -> None:
        if path is None:
            return
        rows = [{"model": one.subject.label} | row for one in self.by_model for row in one.outcome.predictions]
        as_csv = path.suffix.lower() == ".csv"
        with open_output(path, as_csv) as write:
            if as_csv:
                write(csv_line(list(rows[0])))
                for row in rows:
                    write(csv_line(["\n".join(x) if isinstance(x, list) else x for x in row.values()]))
            else:
                for row in rows:
                    write(json.dumps(row, ensure_ascii=False) + "\n")


@dataclass(frozen=True)
class QuestionOptions:
    limit: Annotated[int | None, typer.Option("--limit", min=1, metavar="N", help="A sample of so many rows.")] = None
    seed: Seed = 0
    raw: Raw = False
    max_tokens: Annotated[
        int | None,
        typer.Option("--max-tokens", min=1, metavar="N", help="The most in a reply.  [default: by the references]"),
    ] = None
    without_image: Annotated[
        bool, typer.Option("--without-image", help="Run the rows that have images again without them.")
    ] = False
    predictions: Predictions = None
    shortlist: Shortlist = False


@command.callback(invoke_without_command=True)
def _kinds(context: typer.Context) -> None:
    """Measure one model, or several side by side."""
    if context.invoked_subcommand is None:
        context.fail("Say what to measure: perplexity, needle, qa, task or extract.")


@command.command(short_help="How well a text is predicted.")
@options.with_groups
def perplexity(
    *,
    file: File,
    length: Annotated[int, typer.Option("--length", min=3, metavar="N", help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, typer.Option("--chunks", min=1, metavar="N", help="Only the first so many.")] = None,
    score_all: Annotated[bool, typer.Option("--score-all", help="Score whole chunks, not second halves.")] = False,
    comparison: Comparison,
) -> None:
    """Measure perplexity on a text file, as llama-perplexity does.

    \b
        gemlet eval perplexity book.txt -m gemma-3-1b --length 2048 --window 128
    """
    comparison.check_files(file)
    results = comparison.run(Perplexity(_text(file), length, chunks, score_all), perplexity_table)
    settings = {"length": length, "chunks": chunks, "score_all": score_all}
    results.report("perplexity", file, settings)


@command.command(short_help="Whether a key is found in a long text.")
@options.with_groups
def needle(
    *,
    lengths: Annotated[str, typer.Option("--lengths", metavar="N,N", help="In tokens.")] = "1024,2048,4096,8192",
    depths: Annotated[str, typer.Option("--depths", metavar="N,N", help="In per cent.")] = "0,25,50,75,100",
    trials: Annotated[int, typer.Option("--trials", min=1, metavar="N", help="Keys for each length and depth.")] = 1,
    haystack: Annotated[Path | None, typer.Option("--haystack", metavar="FILE", help="Your own filler text.")] = None,
    language: Annotated[
        Literal["en", "zh"] | None, typer.Option("--language", help="[default: that of the haystack, or en]")
    ] = None,
    plot: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Save a heat map as SVG.")] = None,
    seed: Seed = 0,
    raw: Raw = False,
    predictions: Predictions = None,
    shortlist: Shortlist = False,
    comparison: Comparison,
) -> None:
    """Hide a pass key at each depth of a text of each length, and ask for it.

    \b
        gemlet eval needle -m gemma-3-1b --lengths 4096,16384 --language zh --plot needle.svg
    """
    across, down = _numbers(lengths, "--lengths"), _numbers(depths, "--depths")
    if down[-1] > 100:
        raise typer.BadParameter(f"--depths are percentages from 0 to 100, not {down[-1]}.")
    if plot and plot.suffix.lower() != ".svg":
        raise GemletError(f"The heat map is an SVG file, so name it {plot.stem}.svg.")
    comparison.check_files(haystack, plot, predictions)
    text = _text(haystack) if haystack else None
    trial = Needle(across, down, language or language_of(text or ""), text, trials, seed, raw)
    results = comparison.run(trial, lambda each: needle_tables(each, across, down), shortlist)
    results.save_predictions(predictions)
    if plot:
        with open_output(plot) as write:
            write(needle_plot(results.by_model, across, down))
    settings = {name: value for name, value in asdict(trial).items() if name != "text"}
    results.report("needle", haystack, settings)


@command.command(short_help="Answers to questions about passages or images.")
@options.with_groups
def qa(*, file: File, flags: QuestionOptions, comparison: Comparison) -> None:
    """Score the answers to the questions in a SQuAD, JSON, JSON Lines or CSV file.

    \b
        gemlet eval qa questions.jsonl -m gemma-3-4b -m gemma-4-e2b --limit 200
    """
    comparison.check_files(file, flags.predictions)
    _answer("qa", file, read_questions(file), flags, comparison, {})


@command.command(short_help="Replies to rows like those for training.")
@options.with_groups
def task(
    *,
    file: File,
    prompt: options.PromptColumnOption = None,
    response: options.ResponseColumnOption = None,
    system: options.SystemColumnOption = None,
    flags: QuestionOptions,
    comparison: Comparison,
) -> None:
    """Score replies against the last assistant message of each row, in any file that `gemlet train` takes.

    \b
        gemlet eval task test.csv -m base.gguf --adapter none --adapter tuned/
    """
    comparison.check_files(file, flags.predictions)
    columns = {"prompt_column": prompt, "response_column": response, "system_column": system}
    _answer("task", file, read_tasks(file, Columns(prompt, response, system)), flags, comparison, columns)


@command.command(short_help="Extracted fields, against a sheet that you have corrected.")
@options.with_groups
def extract(
    *,
    file: Annotated[Path, typer.Argument(metavar="SHEET")],
    schema_file: Annotated[
        Path | None, typer.Option("--schema", metavar="FILE", help="[default: the one that a workbook was made with]")
    ] = None,
    whole: Whole = False,
    embedder: options.EmbedderOption = None,
    predictions: Predictions = None,
    comparison: Comparison,
) -> None:
    """Extract again from the files that a corrected sheet names, and score each field against the sheet.

    \b
        gemlet eval extract review.xlsx -m gemma-3-4b -m gemma-4-e2b
    """
    comparison.check_files(file, predictions)
    schema, records = read_sheet(file).records(replies.read_schema(schema_file) if schema_file else None)
    results = comparison.run(Extraction(schema, records, embedder, whole), answers_table)
    results.save_predictions(predictions)
    results.report("extract", file, {"schema": schema, "whole": whole, "embedder": embedder})


def _answer(
    kind: str,
    file: Path,
    questions: Sequence[Question],
    flags: QuestionOptions,
    comparison: Comparison,
    columns: dict[str, str | None],
) -> None:
    chosen = sample(questions, flags.limit, flags.seed)
    images = any(question.images for question in chosen)
    if flags.without_image and not images:
        raise GemletError(f"--without-image needs rows that have images, and those of {file} have none.")
    if flags.raw and (row := next((question for question in chosen if question.images or question.tools), None)):
        raise GemletError(f"{row.place} has an image or tools, which have no place in a --raw prompt.")
    check_images(chosen)
    if len(chosen) < len(questions):
        notice(f"Using a sample of {len(chosen):,} of the {len(questions):,} rows.")
    trial = Answering(chosen, kind == "task", flags.raw, flags.max_tokens, flags.without_image)
    results = comparison.run(trial, answers_table, flags.shortlist)
    results.save_predictions(flags.predictions)
    settings = {name: value for name, value in asdict(flags).items() if name not in ("predictions", "shortlist")}
    results.report(kind, file, settings | columns, images)


def _text(file: Path) -> str:
    if not (text := read_text(file)).strip():
        raise GemletError(f"{file} has no text.")
    return text


def _numbers(text: str, option: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise typer.BadParameter(f"{option} takes whole numbers with commas between them, not {text[:40]!r}.")
    return sorted(set(map(int, parts)))
