"""`python interrupting.py MOMENT COUNT ARGUMENT...` runs gemlet, which gets SIGINT the COUNT-th time that MOMENT comes.

A MOMENT is a call of `MODULE:FUNCTION` or `import NAME`. With `finalizer` before a function's name, the signal lands
inside a finalizer. If the function is called again a while after the signal, `WENT ON` is printed.
"""

import os
import pkgutil
import signal
import sys
import threading
import time

from gemlet.__main__ import main

(*kind, name), count = sys.argv.pop(1).split(), int(sys.argv.pop(1))
seen = 0


class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def arrive():
    global seen
    seen += 1
    if seen > count:
        if threading.current_thread().name != "gemlet-pipeline":  # which finishes the pages that it has begun
            os.write(2, b"WENT ON\n")
    elif seen == count and kind == ["finalizer"]:
        Finalized()
        for _ in range(600):
            time.sleep(0.1)
    elif seen == count:
        signal.raise_signal(signal.SIGINT)


if kind == ["import"]:
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == name and arrive())
else:
    original = pkgutil.resolve_name(name)
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")

    def announced(*arguments, **options):
        arrive()
        return original(*arguments, **options)

    setattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute, announced)

raise SystemExit(main())
