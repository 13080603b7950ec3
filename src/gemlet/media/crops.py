"""Cropping and resizing a picture as each generation was trained to see it."""

import math

import numpy as np
from PIL import Image

from gemlet.model.vision import Pixels

Box = tuple[int, int, int, int]  # left, top, right, bottom

# Pan & Scan, with Google's settings.
MIN_RATIO = 1.2
MIN_CROP_SIDE = 256
MAX_CROPS = 4


def square_views(picture: Image.Image, side: int, pan_and_scan: bool) -> list[Pixels]:
    """Gemma 3: the whole picture and then any crops, each stretched to a square."""
    crops = [picture.crop(box) for box in crop_boxes(*picture.size)] if pan_and_scan else []
    return [np.asarray(view.resize((side, side), Image.Resampling.BILINEAR)) for view in (picture, *crops)]


def crop_boxes(width: int, height: int) -> list[Box]:
    """Nearly square pieces along the longer side; none if the picture is nearly square itself, or small."""
    long, short = max(width, height), min(width, height)
    count = min(max(min(math.floor(long / short + 0.5), long // MIN_CROP_SIDE), 2), MAX_CROPS)
    step = -(-long // count)
    if long / short < MIN_RATIO or min(step, short) < MIN_CROP_SIDE:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(start, 0, end, height) if width > height else (0, start, width, end) for start, end in spans]


def fitted(picture: Image.Image, token_side: int, budget: int) -> Pixels:
    """Gemma 4: scaled, up or down, to as many whole tokens as the budget allows at the picture's own proportions."""
    return np.asarray(picture.resize(fitted_size(*picture.size, token_side, budget), Image.Resampling.BICUBIC))


def fitted_size(width: int, height: int, token_side: int, budget: int) -> tuple[int, int]:
    # Where a side comes to a whole number of tokens, rounding decides; these float steps round as the reference does.
    scale = math.sqrt(budget * token_side**2 / (width * height))
    across, down = math.floor(scale * width / token_side), math.floor(scale * height / token_side)
    if not down:
        across, down = min(width // height, budget), 1
    elif not across:
        across, down = 1, min(height // width, budget)
    return across * token_side, down * token_side
