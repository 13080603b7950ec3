"""The options that several commands share, and loading a model from them."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gemlet.cli.terminal import notice
from gemlet.errors import GemletError, HubError
from gemlet.storage import cache_mode

if TYPE_CHECKING:
    from gemlet.api import Model
    from gemlet.api.loader import LoadOptions

Device = Literal["auto", "cpu", "cuda", "mps", "torch-cuda", "torch-cpu"]
Dtype = Literal["bfloat16", "float32"]
KvType = Literal["f16", "q8"]

ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A name from `gemlet models`, a Hugging Face repository with an optional :QUANT, a folder or a GGUF file."
        "  [default: gemma-4-e2b, or what `gemlet default` sets]",
    ),
]
ThreadsOption = Annotated[
    int | None, typer.Option("--threads", min=1, metavar="N", help="CPU threads.  [default: one per usable core]")
]
DeviceOption = Annotated[Device, typer.Option("--device", help="Where to compute; auto takes a GPU if it can.")]
DtypeOption = Annotated[Dtype | None, typer.Option("--dtype", help="The number type of the PyTorch back end.")]
ContextOption = Annotated[
    int | None, typer.Option("--context", min=1, metavar="N", help="The most tokens in a prompt and its reply.")
]
KvTypeOption = Annotated[KvType, typer.Option("--kv-type", help="q8 halves the memory that a long text needs.")]
NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write stored prompts on disk.")]
ExactHeadOption = Annotated[
    bool, typer.Option("--exact-head", help="Score every token instead of a shortlist of likely ones.")
]
DraftOption = Annotated[
    str | None, typer.Option("--draft", metavar="MODEL", help="A smaller model that guesses ahead, for speed.")
]
NoDraftOption = Annotated[bool, typer.Option("--no-draft", help="Do not guess ahead, not even from the prompt.")]
AdapterOption = Annotated[
    str | None,
    typer.Option("--adapter", metavar="DIR", help="What `gemlet train` wrote, or another LoRA in PEFT's format."),
]
AdaptersOption = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="[NAME=]DIR", help="A LoRA adapter to offer as a model. Repeat for several."),
]
EmbedderOption = Annotated[
    str | None,
    typer.Option(
        "--embedder",
        metavar="MODEL",
        help="For searching by meaning; none for words alone.  [default: embeddinggemma-2]",
    ),
]
PromptColumnOption = Annotated[str | None, typer.Option("--prompt-column", metavar="NAME", help="What the user says.")]
ResponseColumnOption = Annotated[str | None, typer.Option("--response-column", metavar="NAME", help="The right reply.")]
SystemColumnOption = Annotated[str | None, typer.Option("--system-column", metavar="NAME", help="A system message.")]
PasswordOption = Annotated[str | None, typer.Option("--password", metavar="TEXT", help="Opens encrypted PDFs.")]


def _encoding(name: str | None) -> str | None:
    """Checked here, so that a wrong name gives one error instead of one for each file."""
    from gemlet.plaintext import codec_name

    return None if name is None else codec_name(name)


EncodingOption = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="Of text files.  [default: guessed]", callback=_encoding),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def check_order(arguments: Sequence[str], words: str) -> None:
    """For commands that take some `words` and then paths: a path first and none last is the wrong way round."""
    if os.path.lexists(arguments[0]) and not os.path.lexists(arguments[-1]):
        raise GemletError(f"There is no file or folder at {arguments[-1]!r:.200}; {words} goes before the files.")


def one_model(argument: str | None, option: str | None) -> str:
    """The model named by an argument or by --model, or else the default one."""
    if argument is not None and option is not None:
        raise GemletError("Name the model once: as an argument or with --model.")

    from gemlet.hub import default_model

    named = option if argument is None else argument
    return default_model() if named is None else named


def model_names() -> dict[str, str]:
    """For completion, each with a few words about it."""
    from gemlet import hub

    return dict.fromkeys(hub.ALIASES, "to download") | {model.name: "on disk" for model in hub.local_models()}


def model_for(named: str | None, adapters: Iterable[str | None]) -> str | None:
    """The model that is `named`, or else that of any adapters, since the default one would seldom fit them."""
    folders = [folder for folder in adapters if folder is not None]
    if named is not None or not folders:
        return named

    from gemlet.adapters import base_of
    from gemlet.api.loader import adapter_path

    name, *others = {base_of(adapter_path(folder)) for folder in folders}
    if name is None or others:
        reason = "The adapters name different models" if others else "The adapter does not name its model"
        raise GemletError(f"{reason}, so give one with --model.")
    notice(f"Using the adapter's model, {name[:200]}.")
    return name


def stand_in_note(named: str | None, model: "Model") -> str:
    """For the end of a line that goes with each result. Empty unless the model stands in for the default one."""
    from gemlet.hub import DEFAULT_MODEL, FALLBACK_MODEL, default_model

    if named is not None or model.adapter is not None or model.name.lower() != FALLBACK_MODEL.lower():
        return ""
    return f"Answered by {model.name}, in place of the default model." if default_model() == DEFAULT_MODEL else ""


@dataclass(frozen=True)
class _Running:
    threads: ThreadsOption = None
    device: DeviceOption = "auto"
    dtype: DtypeOption = None
    context: ContextOption = None
    kv_type: KvTypeOption = "f16"
    no_cache: NoCacheOption = False
    exact_head: ExactHeadOption = False
    draft: DraftOption = None
    no_draft: NoDraftOption = False

    @property
    def uses_disk(self) -> bool:
        """Whether what is derived from the user's text may be stored."""
        return cache_mode(not self.no_cache) is True

    def fetch(self, model: str) -> None:
        """Download `model` as loading would."""
        from gemlet.api.loader import fetch

        fetch(model, with_assistant=self.draft is None and not self.no_draft)

    def load_options(self) -> "LoadOptions":
        if self.draft is not None and self.no_draft:
            raise GemletError("Give either --draft or --no-draft, not both.")

        from gemlet.api.loader import LoadOptions

        return LoadOptions(
            threads=self.threads,
            device=self.device,
            dtype=self.dtype,
            context=self.context,
            kv_type=self.kv_type,
            # Memory is kept so that a chat still reads each turn once; it ends with the process.
            cache="memory" if self.no_cache else True,
            exact_head=self.exact_head,
            draft=not self.no_draft if self.draft is None else self.draft,
            paced=isinstance(self, Serving),
        )

    def _load_each(self, model: str | None, adapters: Sequence[str | None], *, fallback: bool) -> list["Model"]:
        options = self.load_options()

        from gemlet import hub
        from gemlet.api.loader import load_each

        if model is None:
            model = hub.default_model()
            if fallback and model == hub.DEFAULT_MODEL:  # nothing stands in for one that the user chose
                # Resolved apart from loading, so that a refused draft model is not mistaken for a refused default.
                try:
                    self.fetch(model)
                except HubError as error:
                    notice(f"The default model, {model}, is not available. {error.__cause__ or error}")
                    notice(f"Using {hub.FALLBACK_MODEL} instead, which is much smaller and is not a Gemma model.")
                    model = hub.FALLBACK_MODEL
        return load_each(model, adapters, options)


@dataclass(frozen=True)
class Loading(_Running):
    adapter: AdapterOption = None

    def load(self, model: str | None, *, fallback: bool = False) -> "Model":
        """Loads `model`, or the default one. With `fallback`, a small model replaces a default that the hub refuses."""
        return self._load_each(model_for(model, [self.adapter]), [self.adapter], fallback=fallback)[0]


@dataclass(frozen=True)
class Serving(_Running):
    adapter: AdaptersOption = None

    def adapters(self, model_name: str | None = None) -> dict[str, str]:
        """Their folders, by the names that clients use."""
        folders: dict[str, str] = {}
        for given in self.adapter or ():
            name, equals, folder = given.partition("=")
            if not equals or os.path.exists(given):  # noqa: PTH110 (Path's raises on a long name)
                name, folder = Path(os.path.abspath(given)).name, given  # noqa: PTH100 (a link keeps its own name)
            if not name or not name.isprintable():
                raise GemletError(f"The adapter {given!r:.80} needs a printable name: write --adapter NAME=DIR.")
            if name == model_name or name in folders:
                raise GemletError(f"Two models are called {name!r:.80}; name an adapter with --adapter NAME=DIR.")
            folders[name] = folder
        return folders


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter in its place, and hand the command an instance."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            shown += inspect.signature(parameter.annotation).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def gathered(**given: object) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in group.__dataclass_fields__})
        command(**given)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shown])
    gathered.__signature__ = signature  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return gathered
