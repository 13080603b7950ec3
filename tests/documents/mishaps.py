"""Stand-ins for a reader, which a worker can import."""

import os
import re
import resource
import signal
import time
from pathlib import Path


def behave(data: bytes, name: str) -> object:
    match data:
        case b"crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        case b"bug":
            raise KeyError("secret words")
        case b"grow":
            held = b"x" * (200 << 20)
            time.sleep(len(held))
        case b"stall":
            Path(f"{name}.pid").write_text(str(os.getpid()))
            re.match(r"(a+)+b", "a" * 99)  # holds the interpreter's lock for ever
    return data, os.getpid(), resource.getrlimit(resource.RLIMIT_CORE)
