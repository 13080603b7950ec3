"""The assistant that a Gemma 4 alias drafts with unasked. Nothing about it may keep the model from running."""

import os
from contextlib import suppress

from gemlet import hub
from gemlet.errors import GemletError
from gemlet.formats.assistant import AssistantCheckpoint, open_assistant_checkpoint
from gemlet.model.spec import ModelSpec


def fetch_assistant(model: str | os.PathLike[str], *, progress: bool) -> None:
    if name := hub.assistant_of(model):
        with suppress(GemletError):
            hub.resolve(name, progress=progress, role="draft")


def stored_assistant(model: str | os.PathLike[str], spec: ModelSpec) -> AssistantCheckpoint | None:
    """None unless one is on disk and suits the model."""
    with suppress(GemletError):
        if (name := hub.assistant_of(model)) and (path := hub.on_disk(name)):
            return open_assistant_checkpoint(path, spec)
    return None
