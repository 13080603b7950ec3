"""Text from a picture, with the models inside RapidOCR's wheel."""

import os
import threading
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.pdf.geometry import Piece

_LOCK = threading.Lock()  # the engine keeps state between its stages
LONGEST = 8000  # pixels along a side: the engine shrinks a longer picture


class Reading(NamedTuple):
    pieces: list[Piece]  # in the pixels of the picture, once that is turned back
    turn: int  # of the text, in quarters clockwise
    share: float  # of the picture's ink that lies in the pieces


def installed() -> bool:
    return all(find_spec(name) for name in ("rapidocr", "onnxruntime"))


def recognise(picture: Any, likely: int = 0) -> Reading:
    """`picture` is [height, width, 3], blue first. Text on its side or upside down is found too."""
    import numpy as np

    tries: list[tuple[float, Reading]] = []
    turns = [likely]
    for turn in turns:
        upright = np.ascontiguousarray(np.rot90(picture, turn))
        pieces, sure = _pieces(upright)
        if not pieces and not tries:
            return Reading([], turn, 0)
        tries.append((sure, Reading(pieces, turn, _share(upright, pieces))))
        if sure > 0.6 * sum(len(piece.text) for piece in pieces):
            return tries[-1][1]
        if len(tries) == 1:  # lines that run across are upright or upside down
            across = sum(piece.right - piece.left - piece.height for piece in pieces) > 0
            turns += [(likely + more) % 4 for more in ((2,) if across else (1, 3))]
    return max(tries, key=lambda attempt: attempt[0])[1]


def _pieces(picture: Any) -> tuple[list[Piece], float]:
    """The text found, and how many of its characters were read with confidence in horizontal lines."""
    import numpy as np

    # The engine scales a thin strip up until it is thick enough, whatever its length, and misses text at an edge.
    pad = 32 if min(picture.shape[:2]) < 500 else 0
    with _LOCK:
        found = _engine()(np.pad(picture, ((pad, pad), (pad, pad), (0, 0)), "edge"))
    pieces, sure = [], 0.0
    if getattr(found, "txts", None) is not None:
        for order, (text, corners, score) in enumerate(zip(found.txts, found.boxes - pad, found.scores, strict=True)):
            (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
            if text.strip():
                pieces.append(Piece(text.strip(), left, top, right, bottom, order))
                if score > 0.9 and (right - left > bottom - top or len(text) < 3):
                    sure += len(text)
    return pieces, sure


def _share(picture: Any, pieces: list[Piece]) -> float:
    import numpy as np

    grey = picture.min(2).astype(np.int16)
    ink = abs(grey - int(np.median(grey[::4, ::4]))) > 64
    total = np.count_nonzero(ink)
    for piece in pieces:
        ink[max(int(piece.top), 0) : int(piece.bottom) + 1, max(int(piece.left), 0) : int(piece.right) + 1] = False
    return float(1 - np.count_nonzero(ink) / total) if total else float(bool(pieces))


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the runtime starts; the call below is too late for that
    try:
        import onnxruntime
        from rapidocr import RapidOCR
    except ImportError as error:
        raise UnreadableError(f"needs OCR, whose installation is broken ({error})") from None
    onnxruntime.disable_telemetry_events()
    # Turning single lines would hide that the whole page is upside down, and leave its lines in reverse order.
    # Callers choose the scale, so that a small picture costs little.
    sizes = {"Det.limit_side_len": 32, "Global.max_side_len": LONGEST}
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False, **sizes})
