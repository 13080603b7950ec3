"""Text from the picture of a page, with the models inside RapidOCR's wheel."""

import os
import threading
from functools import cache
from importlib.util import find_spec
from typing import Any

from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.pdf.pieces import Piece

_LOCK = threading.Lock()  # the engine keeps state between its stages


def installed() -> bool:
    return all(find_spec(name) for name in ("rapidocr", "onnxruntime"))


def recognise(picture: Any) -> list[Piece]:
    """`picture` is [height, width, 3], blue first. A page that was scanned on its side or upside down is turned."""
    import numpy as np

    with _LOCK:
        tries = []
        for turns in (0, 1, 3, 2):
            found = _engine()(np.ascontiguousarray(np.rot90(picture, turns)))
            if getattr(found, "txts", None) is None:
                if not turns:
                    return []
                continue
            pieces, sure = [], 0.0
            for order, (text, corners, score) in enumerate(zip(found.txts, found.boxes, found.scores, strict=True)):
                (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
                if text.strip():
                    pieces.append(Piece(text.strip(), left, top, right, bottom, order))
                    sure += len(text) * (score > 0.9 and right - left > bottom - top)
            if sure > 0.6 * sum(len(piece.text) for piece in pieces):
                return pieces
            tries.append((sure, pieces))
    return max(tries, key=lambda attempt: attempt[0])[1]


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
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False})
