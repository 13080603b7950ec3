"""The options that shape a reply, and showing it. An option that is left out takes the model's own default."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemlet.cli.progress import Progress
from gemlet.cli.terminal import is_styled, notice, reply_writer
from gemlet.cli.wrapping import DIM
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.api import Reply, Stream

NO_TEMPLATE = "This model has no chat template, so its family's is used; a base model may not follow it."


def _number(metavar: str, text: str, least: float | None = None, most: float | None = None) -> Any:
    return typer.Option(metavar=metavar, help=text, min=least, max=most)


System = Annotated[
    str | None, typer.Option("--system", metavar="TEXT", help="Instructions for the model: a system message.")
]
MaxTokens = Annotated[int | None, _number("N", "The most tokens (pieces of words) in a reply, thoughts included.", 1)]
Images = Annotated[list[Path] | None, typer.Option("--image", metavar="FILE", help="Show an image. Repeatable.")]
ImageTokens = Annotated[int | None, _number("N", "Gemma 4: tokens for each image. More show finer detail.", 1)]
NoPanAndScan = Annotated[bool, typer.Option("--no-pan-and-scan", help="Gemma 3: do not add crops of long images.")]
Think = Annotated[bool | None, typer.Option("--think/--no-think", help="Reason first, if the model can.")]
ThinkBudget = Annotated[int | None, _number("N", "Think, for at most N tokens.", 0)]
Schema = Annotated[Path | None, typer.Option("--schema", metavar="FILE", help="Reply in JSON that fits this schema.")]


@dataclass(frozen=True)
class Sampling:
    max_tokens: MaxTokens = None
    temperature: Annotated[
        float | None, _number("T", "Higher is more varied; 0 always takes the likeliest token.", 0)
    ] = None
    top_k: Annotated[int | None, _number("N", "Choose among the N likeliest tokens; 0 for all.", 0)] = None
    top_p: Annotated[float | None, _number("P", "Choose among the likeliest tokens that add up to P.", 0, 1)] = None
    min_p: Annotated[float | None, _number("P", "Drop tokens under P times as likely as the best.", 0, 1)] = None
    repetition_penalty: Annotated[
        float | None, _number("X", "Above 1, discourages tokens of the prompt and the reply.")
    ] = None
    presence_penalty: Annotated[
        float | None, _number("X", "Above 0, discourages tokens that the reply already has.")
    ] = None
    frequency_penalty: Annotated[float | None, _number("X", "The same, and more so the more often it has them.")] = None
    seed: Annotated[int | None, _number("N", "The same seed gives the same reply.")] = None
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")] = None

    def given(self) -> dict[str, Any]:
        return given(**asdict(self) | {"stop": [argument_text(text) for text in self.stop] if self.stop else None})


def given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def chat_options(think: bool | None, budget: int | None, image_tokens: int | None, no_crops: bool) -> dict[str, Any]:
    if think is False and budget is not None:
        raise GemletError("Give either --no-think or --think-budget, not both.")
    return given(
        thinking=True if budget is not None else think,
        thinking_budget=budget,
        image_tokens=image_tokens,
        pan_and_scan=False if no_crops else None,
    )


def argument_text(argument: str) -> str:
    """Python escapes the bytes of an argument that its locale cannot decode. They are usually UTF-8."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(argument).decode()
        except UnicodeError:
            raise GemletError("An argument is neither UTF-8 nor text in this locale's encoding.") from None
    return argument


def image_part(path: Path) -> dict[str, Any]:
    """Checked here, since a model can take long to load."""
    if not path.exists() or path.is_dir():
        raise GemletError(f"There is no image file at {path}.")
    return {"type": "image", "image": path}


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise GemletError(f"The schema {path} cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise GemletError(f"The schema {path} is not JSON ({error}).") from None
    if not isinstance(schema, dict):
        raise GemletError(f"The schema {path} must hold a JSON object.")
    return schema


def user_message(images: list[dict[str, Any]], text: object) -> dict[str, Any]:
    """Images go before the text, as in Gemma's training."""
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def show(stream: "Stream", progress: Progress, *, silently: bool = False, markdown: bool = True) -> "Reply":
    """Shows the answer on stdout and the reasoning on stderr as they come. The stream is always closed."""
    answer, reasoning = reply_writer(sys.stdout, markdown=markdown), reply_writer(sys.stderr, style=DIM)
    try:
        with stream:
            for chunk in stream:
                progress.clear()
                if silently:
                    continue
                if chunk.reasoning and is_styled(sys.stdout):  # the two would draw over each other
                    answer.end_line()
                reasoning.write(chunk.reasoning)
                if chunk.text:
                    reasoning.end_line()
                    answer.write(chunk.text)
    finally:
        progress.clear()
        reasoning.end_line()
        answer.end_line()
    return stream.reply


def note_if_cut(reply: "Reply", context: int, *, may_loop: bool = False, way_on: str = "") -> None:
    if reply.finish_reason != "length":
        return
    written = reply.usage.completion_tokens
    if reply.usage.prompt_tokens + written >= context:
        notice(f"The reply was cut: with the prompt, it filled the context of {context:,} tokens. {way_on}".strip())
    elif may_loop:
        notice(f"The reply was cut at {written:,} tokens, since it only repeated itself.")
    else:
        notice(f"The reply was cut at {written:,} token{'' if written == 1 else 's'}; --max-tokens sets that limit.")
