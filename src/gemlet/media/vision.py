"""Images in a prompt. Pillow and the encoders are imported, and their files opened, when the first one arrives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gemlet.errors import CheckpointError, GemletError

if TYPE_CHECKING:
    from gemlet.backends.base import Backend
    from gemlet.engine.request import ImageSpan
    from gemlet.formats import Checkpoint
    from gemlet.media.encoder import Encoder
    from gemlet.tokenizer import Tokenizer

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens for one image: those that Gemma 4 was trained with
DEFAULT_BUDGET = 280

# Gemma 3 was trained with exactly these words around an image and its crops.
_BEFORE_WHOLE = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better "


class Vision:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        tokenizer: Tokenizer | None,
        progress: bool,
        download: bool = True,
    ) -> None:
        self._checkpoint, self._backend, self._tokenizer = checkpoint, backend, tokenizer
        self._progress, self._download = progress, download

    def expand(
        self, part: Mapping[str, Any], *, image_tokens: int | None = None, pan_and_scan: bool | None = None
    ) -> list[int | str | ImageSpan]:
        """What takes an image part's place in the prompt: marker ids, text, and a span for each run of image tokens.

        The back end is not used until a span is encoded.
        """
        from gemlet.media.crops import fitted, square_views
        from gemlet.media.image_files import read_image

        encoder = self._encoder
        spec, (start, end) = encoder.spec, self._markers
        if pan_and_scan not in (None, False, True):
            raise GemletError(f"pan_and_scan must be true or false, not {pan_and_scan!r:.40}.")

        if spec.kind != "siglip":
            if pan_and_scan:
                raise GemletError("Pan & Scan is Gemma 3's; for more detail, give Gemma 4 more image tokens.")
            budget = DEFAULT_BUDGET if image_tokens is None else image_tokens
            if budget not in BUDGETS:
                raise GemletError(f"Image tokens must be 70, 140, 280, 560 or 1120, not {budget!r:.40}.")
            return [start, encoder.span(fitted(read_image(part), spec.token_side, int(budget))), end]

        if image_tokens not in (None, count := (spec.positions // spec.pool) ** 2):
            raise GemletError(f"Gemma 3 always takes {count} tokens for a view; only Gemma 4 has a choice of budget.")
        pictures = square_views(read_image(part), spec.positions * spec.patch, pan_and_scan in (None, True))
        runs: list[list[int | str | ImageSpan]] = [
            ["\n\n", start, encoder.span(view), end, "\n\n"] for view in pictures
        ]
        if len(runs) == 1:
            return runs[0]
        items = [_BEFORE_WHOLE, *runs[0], _BEFORE_CROPS, *runs[1]]
        for run in runs[2:]:
            items += [" ", *run]
        return items

    @cached_property
    def _encoder(self) -> Encoder:
        from gemlet.media.encoder import Encoder, open_vision

        return Encoder(open_vision(self._checkpoint, progress=self._progress, download=self._download), self._backend)

    @cached_property
    def _markers(self) -> tuple[int, int]:
        from gemlet.formats.vision import image_traits, marker_ids

        if self._tokenizer is None:
            return marker_ids(self._checkpoint)
        names = image_traits(self._checkpoint.spec).markers
        start, end = map(self._tokenizer.control_id, names)
        if start is None or end is None:
            raise CheckpointError(f"The model's vocabulary lacks {' and '.join(names)}, which go around an image.")
        return start, end
