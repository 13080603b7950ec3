"""`gemlet train`: tune an adapter or a whole model."""

import difflib
import importlib.util
import os
import shlex
import signal
import sys
import tomllib
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from gemlet.cli import options
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import json_text, notice, printable
from gemlet.datasets import Columns
from gemlet.datasets.records import read_text
from gemlet.errors import GemletError, needs_extra
from gemlet.formats.files import one_line, quoted
from gemlet.tuning.folder import PLOT, check_folder
from gemlet.tuning.settings import BaseWeights, Job, Machine, Recipe, Schedule, Switch, this_launch
from gemlet.tuning.training_set import DEFAULT_LENGTH, TrainingSet, load_training_set

_FEW_STEPS = 10


def _apply_config(context: typer.Context, path: Path | None) -> None:
    """The TOML file's values become the defaults, so flags win. They go in as text, to be checked as flags are."""
    if path is None:
        return
    try:
        given = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise GemletError(f"{path} is not valid TOML: {one_line(error)}.") from None
    known = {max(one.opts, key=len).lstrip("-"): one for one in context.command.params if one.name != "config"}
    context.default_map = {}
    for key, value in given.items():
        if (parameter := known.get(key.replace("_", "-"))) is None:
            close = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {close[0]}?" if close else "keys are named as the flags are."
            raise GemletError(f"{path} sets {quoted(key)}, which is not an option; {advice}")
        if isinstance(value, dict) and key == "rank":
            value = ",".join(f"{kind}={rank}" for kind, rank in value.items())
        values = value if isinstance(value, list) and parameter.nargs != 1 else [value]
        if not all(isinstance(one, str | int | float) for one in values):
            raise GemletError(f"{path} must give {key} one plain value.")
        # No shell has seen these paths. Unlike Path's, this function does not raise for an unknown user.
        texts = [os.path.expanduser(str(x)) if parameter.type.name == "path" else str(x) for x in values]  # noqa: PTH111
        context.default_map[str(parameter.name)] = texts[0] if parameter.nargs == 1 else texts


ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Options as TOML; flags win.", callback=_apply_config, is_eager=True),
]


@dataclass(frozen=True)
class _RecipeOptions:
    full: Annotated[bool, typer.Option("--full", help="Tune the whole model instead of an adapter.")] = False
    rank: Annotated[
        str, typer.Option(metavar="RANKS", help="The adapter's rank, or one by kind, as in 16,mlp=8,k=0.")
    ] = Recipe.rank
    alpha: Annotated[float | None, typer.Option(metavar="X", help="LoRA's alpha.  [default: twice the rank]")] = None
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="Its peak.  [default: 2e-4, or 2e-5 with --full]")
    ] = None
    schedule: Annotated[Schedule, typer.Option(help="How the rate falls after the warm-up.")] = Recipe.schedule
    warmup: Annotated[float, typer.Option(metavar="X", help="The share of steps in which it rises.")] = Recipe.warmup
    clip: Annotated[float, typer.Option(metavar="X", help="The longest gradient; 0 for any.")] = Recipe.clip
    weight_decay: Annotated[float, typer.Option(metavar="X", help="AdamW's, for matrices.")] = Recipe.weight_decay
    epochs: Annotated[int, typer.Option(metavar="N", help="Passes over the data.")] = Recipe.epochs
    batch_size: Annotated[int, typer.Option(metavar="N", help="Examples in a batch.")] = Recipe.batch_size
    pack: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="Fill each batch with this many tokens instead.")
    ] = None
    accumulate: Annotated[int, typer.Option(metavar="N", help="Batches in a step.")] = Recipe.accumulate
    stages: Annotated[bool, typer.Option("--stages", help="Train on the files in their order, unmixed.")] = False
    max_length: Annotated[
        int | None, typer.Option(metavar="TOKENS", help=f"The longest example.  [default: {DEFAULT_LENGTH}]")
    ] = None
    long_rows: Annotated[
        Literal["error", "skip", "cut"], typer.Option(help="What becomes of a longer conversation.")
    ] = Recipe.long_rows
    digit_weight: Annotated[float, typer.Option(metavar="X", help="How much more a token with a digit counts.")] = (
        Recipe.digit_weight
    )
    holdout: Annotated[float, typer.Option(metavar="X", help="The share of examples kept for validation.")] = (
        Recipe.holdout
    )
    seed: Annotated[int, typer.Option(metavar="N", help="Sets the order and the first weights.")] = Recipe.seed


@dataclass(frozen=True)
class _MachineOptions:
    threads: options.ThreadsOption = None
    device: options.DeviceOption = "auto"
    dtype: options.DtypeOption = None
    base_weights: Annotated[
        BaseWeights, typer.Option(help="Whether frozen weights stay in the file's types, which is slower.")
    ] = Machine.base_weights
    checkpointing: Annotated[Switch, typer.Option(help="Whether layers are computed twice, to save memory.")] = (
        Machine.checkpointing
    )


@options.with_groups
def command(
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA...", help="JSON, JSON Lines, CSV, text or a corrected sheet.")
    ],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the result.")],
    model: options.ModelOption = None,
    config: ConfigOption = None,
    prompt_column: options.PromptColumnOption = None,
    response_column: options.ResponseColumnOption = None,
    system_column: options.SystemColumnOption = None,
    text_column: Annotated[str | None, typer.Option(metavar="NAME", help="Plain text to learn.")] = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Examples to validate with, instead of held-out ones.")
    ] = None,
    terms: Annotated[Path | None, typer.Option(metavar="FILE", help="New vocabulary, a term on each line.")] = None,
    teacher: Annotated[str | None, typer.Option(metavar="MODEL", help="Learn this model's probabilities.")] = None,
    recipe_options: _RecipeOptions,
    validate_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Between validations.  [default: a quarter of all]")
    ] = None,
    save_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Between checkpoints.  [default: five minutes' worth]")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the folder's checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in the folder.")] = False,
    machine_options: _MachineOptions,
    as_json: options.JsonOption = False,
) -> None:
    """Tune a LoRA adapter, or a whole model, on your own examples, and print its folder."""
    recipe, machine, launch = Recipe(**asdict(recipe_options)), Machine(**asdict(machine_options)), this_launch()
    job = Job(
        data=data,
        out=output,
        model=options.one_model(None, model),
        columns=Columns(prompt_column, response_column, system_column, text_column),
        validation=validation,
        terms=terms,
        teacher=teacher,
        resume=resume,
        overwrite=overwrite,
        save_every=save_every,
        validate_every=validate_every,
    )
    if not importlib.util.find_spec("torch"):
        raise GemletError(needs_extra("Training", "torch"))
    if launch.is_main:
        check_folder(job)
    else:
        warnings.simplefilter("ignore")
    dataset, bar = load_training_set(job, recipe, progress=launch.is_main), Progress(sys.stderr)

    def log(message: str) -> None:
        if launch.is_main:
            bar.clear()
            notice(message)

    def on_progress(stage: str, done: int, total: int, detail: str) -> None:
        if launch.is_main:
            bar(stage, done, total, detail)

    log(_summary(dataset))
    if len(dataset.steps) < _FEW_STEPS:
        log("So few steps will hardly change the model: bring more examples, or raise --epochs.")
    from gemlet.tuning.run import train

    # Schedulers and launchers stop a run with SIGTERM, and it should then save a checkpoint as it does at Ctrl-C.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = train(job, recipe, machine, dataset, launch, log, on_progress)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        bar.clear()
    loading = [str(output)] if recipe.full else [job.model, "--adapter", str(output)]
    log(f"The loss is plotted in {output / PLOT}. Try the result: {shlex.join(['gemlet', 'chat', '-m', *loading])}")
    if launch.is_main:
        print(json_text({"output": str(output), **report}) if as_json else printable(str(output)))


def _summary(dataset: TrainingSet) -> str:
    examples, held = dataset.examples, len(dataset.validation)
    tokens, targets = sum(len(x.tokens) for x in examples), sum(int((x.weights > 0).sum()) for x in examples)
    held_out = f", and {held:,} more for validation" if held else ""
    return (
        f"Examples: {len(examples):,}, with {tokens:,} tokens of which {targets:,} are learnt{held_out}. "
        f"Steps: {len(dataset.steps):,}."
    )
