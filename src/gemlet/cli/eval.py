"""`gemlet eval`: perplexity, the needle test, and scores on the user's own questions and tasks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gemlet.cli import options
from gemlet.cli.eval_comparison import Comparison
from gemlet.cli.groups import with_groups
from gemlet.cli.output import writing
from gemlet.cli.terminal import notice
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.evaluation.qa import Question

command = typer.Typer(subcommand_metavar="KIND ...", rich_markup_mode=None)

File = Annotated[Path, typer.Argument(metavar="FILE")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the prompt as text, without a chat template.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Decides whatever is drawn at random.")]
Shortlist = Annotated[bool, typer.Option("--shortlist", help="Use the model's shortlisted head, if it has one.")]
Predictions = Annotated[
    Path | None, typer.Option("--predictions", metavar="FILE", help="Save every reply, as JSON Lines or as .csv.")
]


@dataclass(frozen=True)
class Asking:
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
        context.fail("Say what to measure: perplexity, needle, qa or task.")


@command.command(short_help="How well a text is predicted.")
@with_groups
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
    from gemlet.evaluation.display import perplexity_table
    from gemlet.evaluation.perplexity import Perplexity

    comparison.check_files(file)
    finished = comparison.run(Perplexity(_text(file), length, chunks, score_all), perplexity_table)
    settings = {"length": length, "chunks": chunks, "score_all": score_all}
    finished.report("perplexity", file, settings)


@command.command(short_help="Whether a key is found in a long text.")
@with_groups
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
    from gemlet.evaluation.display import needle_plot, needle_tables
    from gemlet.evaluation.haystack import language_of
    from gemlet.evaluation.needle import Needle

    across, down = _numbers(lengths, "--lengths"), _numbers(depths, "--depths")
    if down[-1] > 100:
        raise typer.BadParameter(f"--depths are percentages from 0 to 100, not {down[-1]}.")
    if plot and plot.suffix.lower() != ".svg":
        raise GemletError(f"The heat map is an SVG file, so name it {plot.stem}.svg.")
    comparison.check_files(haystack, plot, predictions)
    text = _text(haystack) if haystack else None
    trial = Needle(across, down, language or language_of(text or ""), text, trials, seed, raw)
    finished = comparison.run(trial, lambda results: needle_tables(results, across, down), shortlist)
    finished.save_predictions(predictions)
    if plot:
        with writing(plot) as write:
            write(needle_plot(finished.results, across, down))
    settings = {name: value for name, value in asdict(trial).items() if name != "text"}
    finished.report("needle", haystack, settings)


@command.command(short_help="Answers to questions about passages or images.")
@with_groups
def qa(*, file: File, asking: Asking, comparison: Comparison) -> None:
    """Score the answers to the questions in a SQuAD, JSON, JSON Lines or CSV file.

    \b
        gemlet eval qa questions.jsonl -m gemma-3-4b -m gemma-4-e2b --limit 200
    """
    from gemlet.evaluation.questions import read_questions

    comparison.check_files(file, asking.predictions)
    _answer("qa", file, read_questions(file), asking, comparison, {})


@command.command(short_help="Replies to rows like those for training.")
@with_groups
def task(
    *,
    file: File,
    prompt: options.PromptColumnOption = None,
    response: options.ResponseColumnOption = None,
    system: options.SystemColumnOption = None,
    asking: Asking,
    comparison: Comparison,
) -> None:
    """Score replies against the last assistant message of each row, in any file that `gemlet train` takes.

    \b
        gemlet eval task test.csv -m base.gguf --adapter none --adapter tuned/
    """
    from gemlet.datasets.rows import Columns
    from gemlet.evaluation.questions import read_tasks

    comparison.check_files(file, asking.predictions)
    columns = {"prompt_column": prompt, "response_column": response, "system_column": system}
    _answer("task", file, read_tasks(file, Columns(prompt, response, system)), asking, comparison, columns)


def _answer(
    kind: str,
    file: Path,
    questions: Sequence["Question"],
    asking: Asking,
    comparison: Comparison,
    columns: dict[str, str | None],
) -> None:
    from gemlet.evaluation.display import answers_table
    from gemlet.evaluation.qa import Answering
    from gemlet.evaluation.questions import check_images, sample

    chosen = sample(questions, asking.limit, asking.seed)
    images = any(question.images for question in chosen)
    if asking.without_image and not images:
        raise GemletError(f"--without-image needs rows that have images, and those of {file} have none.")
    if asking.raw and (row := next((question for question in chosen if question.images or question.tools), None)):
        raise GemletError(f"{row.place} has an image or tools, which have no place in a --raw prompt.")
    check_images(chosen)
    if len(chosen) < len(questions):
        notice(f"Using a sample of {len(chosen):,} of the {len(questions):,} rows.")
    trial = Answering(chosen, kind == "task", asking.raw, asking.max_tokens, asking.without_image)
    finished = comparison.run(trial, answers_table, asking.shortlist)
    finished.save_predictions(asking.predictions)
    settings = {name: value for name, value in asdict(asking).items() if name not in ("predictions", "shortlist")}
    finished.report(kind, file, settings | columns, images)


def _text(file: Path) -> str:
    from gemlet.datasets.records import read_text

    if not (text := read_text(file)).strip():
        raise GemletError(f"{file} has no text.")
    return text


def _numbers(text: str, option: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise typer.BadParameter(f"{option} takes whole numbers with commas between them, not {text[:40]!r}.")
    return sorted(set(map(int, parts)))
