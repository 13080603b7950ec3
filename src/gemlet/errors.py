"""The exceptions that gemlet raises for causes a user can act on. Each message is one sentence."""

from collections.abc import Iterable


class GemletError(Exception):
    """Base of every error below, and the error for bad arguments."""


class CheckpointError(GemletError):
    """A model's files are missing, damaged or of a kind that gemlet does not run."""


class HubError(GemletError):
    """The hub refused a repository or could not be reached."""


class UnreachableError(HubError):
    """The hub gave no answer at all, so asking it for another repository is no use."""


class ContextError(GemletError):
    """A prompt is longer than the model's context."""


class NumericalError(GemletError):
    """The model computed NaN or infinity."""


class ClosedError(GemletError):
    """A model was closed before or during its use."""

    def __init__(self, message: str = "The model has been closed; load it again to use it.") -> None:
        super().__init__(message)


def needs_extra(subject: str, extra: str) -> str:
    """The sentence for `subject`, such as "Training", when the packages of an optional extra are missing."""
    names = {"cuda": "Triton 3.6 or later", "mcp": "the MCP SDK", "ocr": "RapidOCR", "ray": "Ray", "torch": "PyTorch"}
    return f'{subject} needs {names[extra]}: pip install "gemlet[{extra}]".'


def join_some(names: Iterable[str], most: int = 12) -> str:
    """The first few names for a message, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
