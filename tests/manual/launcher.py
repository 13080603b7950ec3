"""What `gemlet` is in the manual's examples: the real command, with short replies and servers in the background."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from gemlet.cli import main
from gemlet.engine import Engine

MOST_TOKENS = 40
_HANG_SECONDS = 600
_submit = Engine.submit


def submit_briefly(engine, request, prompt):
    """A request without stop tokens asks for an exact length."""
    if request.stop_ids and (request.max_tokens is None or request.max_tokens > MOST_TOKENS):
        request = replace(request, max_tokens=MOST_TOKENS)
    return _submit(engine, request, prompt)


def stop_server(note: Path) -> None:
    """`note` names the running server's process, if there is one, and is locked until it has ended."""
    if note.exists():
        with note.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.kill(int(file.read()), signal.SIGTERM)
                fcntl.flock(file, fcntl.LOCK_EX)
        note.unlink()


def _start_server(note: Path, port: int) -> int:
    """In place of the one before it. Returns when it answers."""
    stop_server(note)
    log = note.with_suffix(".log")
    with log.open("w") as output:
        command = [sys.executable, __file__, "--serving", *sys.argv[1:], "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    deadline = time.monotonic() + _HANG_SECONDS
    while f":{port}" not in log.read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            server.terminate()
            sys.exit(log.read_text())
        time.sleep(0.05)
    return 0


def _serve(note: Path) -> int:
    held = os.open(note, os.O_WRONLY | os.O_CREAT)  # until the process ends
    fcntl.flock(held, fcntl.LOCK_EX)
    os.write(held, str(os.getpid()).encode())
    return main(sys.argv[2:])


if __name__ == "__main__":
    Engine.submit = submit_briefly
    note, port = Path(os.environ["MANUAL_SERVER"]), int(os.environ["MANUAL_PORT"])
    if sys.argv[1:2] == ["serve"] and "--help" not in sys.argv:
        sys.exit(_start_server(note, port))
    sys.exit(_serve(note) if sys.argv[1:2] == ["--serving"] else main())
