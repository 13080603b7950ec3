"""The process behind `gemlet` and `python -m gemlet`: Ctrl-C ends it quietly, whatever code the signal lands in."""

import math
import signal
import sys
import time
from types import FrameType

from gemlet.system import interrupt_later

_AFTERMATH_SECONDS = 5  # an exception this soon after Ctrl-C is taken for its effect
_interrupted_at = -math.inf
_finished = False  # from then on nothing would catch KeyboardInterrupt


def main() -> int:
    global _finished
    # A shell starts background jobs with the signal ignored.
    if listening := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
        sys.unraisablehook = _unraisable
    try:
        try:
            from gemlet import cli

            return cli.main()
        finally:
            _finished = True
    except BaseException:
        # Imports of extension modules and ctypes' calls turn KeyboardInterrupt into other exceptions.
        if time.monotonic() - _interrupted_at < _AFTERMATH_SECONDS:
            return 128 + signal.SIGINT
        raise
    finally:
        if listening:  # all is tidy by now, and the interpreter's own shutdown would print a traceback
            signal.signal(signal.SIGINT, signal.SIG_DFL)


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _interrupted_at
    _interrupted_at = time.monotonic()
    if not _finished:
        raise KeyboardInterrupt


def _unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, so the signal is sent again once that has returned."""
    if isinstance(event.exc_value, KeyboardInterrupt):
        interrupt_later(0.01)
    else:
        sys.__unraisablehook__(event)


if __name__ == "__main__":
    raise SystemExit(main())
