"""Crops, sizes and pixels against transformers' processors, at the real models' settings."""

import numpy as np
import pytest
from transformers import Gemma3ImageProcessorPil, Gemma4ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from gemlet.media.crops import crop_boxes, fitted, fitted_size, square_views
from gemlet.media.vision import BUDGETS
from tests.media.models import PAN_AND_SCAN, picture

_SIDES = [1, 2, 47, 48, 255, 256, 257, 480, 500, 510, 511, 512, 599, 600, 640, 750, 767, 768, 896, 1080, 1920, 2688]
SIZES = [(width, height) for width in [*_SIDES, 9000] for height in [*_SIDES, 9000]]


def test_crops():
    reference = Gemma3ImageProcessorPil()
    for width, height in SIZES:
        # Each pixel holds its own column, or its own row.
        columns = np.broadcast_to(np.arange(width), (1, height, width))
        rows = np.broadcast_to(np.arange(height)[:, None], (1, height, width))
        crops = zip(*(reference.pan_and_scan(image, **PAN_AND_SCAN) for image in (columns, rows)), strict=True)
        expected = [(x[0, 0, 0], y[0, 0, 0], x[0, -1, -1] + 1, y[0, -1, -1] + 1) for x, y in crops]
        assert crop_boxes(width, height) == expected, (width, height)


@pytest.mark.parametrize(
    ("size", "count"), [((2688, 896), 4), ((300, 1301), 5), ((900, 896), 1), ((1, 1), 1), ((5000, 2), 1)]
)
def test_gemma3_pixels(size, count):
    image = picture(*size)
    reference = Gemma3ImageProcessorPil(size={"height": 896, "width": 896}, do_rescale=False, do_normalize=False)
    expected = reference(image, do_pan_and_scan=True, input_data_format="channels_first", **PAN_AND_SCAN)
    views = square_views(image, 896, pan_and_scan=True)
    assert len(views) == count
    assert np.array_equal(np.stack(views).transpose(0, 3, 1, 2), expected["pixel_values"])
    assert np.array_equal(square_views(image, 896, pan_and_scan=False), views[:1])


@pytest.mark.parametrize("budget", BUDGETS)
def test_gemma4_sizes(budget):
    random = np.random.default_rng(budget).integers(1, 5000, (2000, 2)).tolist()
    whole = [(side * across, side * budget // across) for side in range(1, 100) for across in (2, 5, 7, 10, 14)]
    for width, height in [*SIZES, *random, *whole, (65_535, 1), (1, 65_535)]:
        expected = get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3)
        assert fitted_size(width, height, 48, budget) == expected[::-1], (width, height)


@pytest.mark.parametrize(
    ("size", "budget"), [((1920, 1080), 280), ((640, 360), 1120), ((1, 1), 70), ((5000, 4), 70), ((4, 5000), 140)]
)
def test_gemma4_pixels(size, budget):
    image = picture(*size)
    reference = Gemma4ImageProcessorPil(max_soft_tokens=budget, do_rescale=False)
    expected = reference(image, input_data_format="channels_first")
    pixels = fitted(image, 48, budget)
    assert pixels.size == expected["num_soft_tokens_per_image"][0] * 48 * 48 * 3
    for patch, (x, y) in zip(expected["pixel_values"][0], expected["image_position_ids"][0], strict=True):
        assert x < 0 or np.array_equal(pixels[16 * y : 16 * y + 16, 16 * x : 16 * x + 16].ravel(), patch)
