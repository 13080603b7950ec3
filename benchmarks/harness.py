"""What the benchmark scripts share: arguments, reports, timing a process, and running llama.cpp's tools."""

import argparse
import compileall
import http.client
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gemlet
from gemlet.storage import write_atomically
from gemlet.system import usable_cores

MIB = 1 << 20
GEMLET = [sys.executable, "-m", "gemlet"]

os.environ["GEMLET_AUTO_SHORTLIST"] = "off"  # a build in the background would disturb what is measured


def parser(description: str, name: str, *, peer: bool = False) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--threads", type=positive, default=usable_cores())
    result.add_argument("--out", type=Path, default=Path(f"{name}.json"), help="default: %(default)s")
    if peer:
        result.add_argument(
            "--llama", type=Path, help="the folder of llama.cpp's programs; without it, only gemlet runs"
        )
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    cells = [list(header), *(["" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return "" if value is None else f"{value:,.{digits}f}{unit}"


def save(arguments: argparse.Namespace, rows: list[dict[str, Any]], key: Sequence[str]) -> list[dict[str, Any]]:
    """Add `rows` to the JSON file, replacing those with the same `key`, so that a table can be filled in parts."""
    earlier = json.loads(arguments.out.read_text())["rows"] if arguments.out.exists() else []
    stamped = [row | {"threads": arguments.threads} for row in rows]
    merged = list({tuple(row[name] for name in key): row for row in earlier + stamped}.values())
    write_atomically(arguments.out, json.dumps({"cpu": _cpu_name(), "rows": merged}, indent=1).encode())
    return merged


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def peak_bytes(usage: Any) -> int:
    """From a `resource.struct_rusage`, which counts in bytes on macOS and in KiB on Linux."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def empty_home() -> Iterator[Path]:
    """Gives this process and its children a GEMLET_HOME of their own: no stored prompts, and no shortlist."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEMLET_HOME"] = folder
        yield Path(folder)


def compile_sources() -> None:
    """As installing does. A source tree may have no bytecode, and then every start would compile it again."""
    compileall.compile_dir(Path(gemlet.__file__).parent, quiet=1)


class Finished(NamedTuple):
    output: str
    first_byte_seconds: float  # from the start of the process to the first byte on its stdout
    peak_bytes: int  # never less than this process's own size, so keep that small


def run(command: Sequence[object], given: str = "") -> Finished:
    """Run a program to its end, with `given` on its stdin."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as source:
        source.write(given.encode())
        source.seek(0)
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdin=source, stdout=subprocess.PIPE, stderr=log) as process:
            output = process.stdout.read(1)
            seconds = time.perf_counter() - start
            output += process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            _failed(command[0], log)
    return Finished(output.decode(errors="replace"), seconds, peak_bytes(usage))


def _failed(program: object, log: Any) -> None:
    log.seek(0)
    sys.exit(f"{program} failed:\n{log.read().decode(errors='replace')[-2000:]}")


class Llama(NamedTuple):
    """llama.cpp's tools on one model, on the CPU."""

    folder: Path
    model: Path
    threads: int

    def command(self, tool: str, *options: object) -> list[object]:
        return [self.folder / tool, "-m", self.model, "-t", self.threads, "-ngl", 0, "--offline", *options]

    def speed(self, depth: int, tokens: int, streams: int, attention: str) -> tuple[float, float]:
        """Tokens a second for the prompts, and for decoding after them, with flash attention "on" or "off".

        Unlike llama-bench, llama-batched-bench times both from one read and warms up on only 16 tokens.
        """
        tokens = max(tokens, 1)  # with none it prints NaN
        sizes = ["-npp", depth, "-ntg", tokens, "-npl", streams, "-c", streams * max(depth + tokens, 256)]
        done = run(self.command("llama-batched-bench", *sizes, "-fa", attention, "--output-format", "jsonl"))
        result = json.loads(next(line for line in done.output.splitlines() if line.startswith("{")))
        return result["speed_pp"], result["speed_tg"]

    @contextmanager
    def server(self, context: int, attention: str, *options: object) -> Iterator["LlamaServer"]:
        """One slot, on a free loopback port; ready when the block starts."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        settings = ["--host", "127.0.0.1", "--port", port, "-np", 1, "-c", context, "-fa", attention, "-fit", "off"]
        command = [str(word) for word in self.command("llama-server", *settings, "--no-warmup", *options)]
        with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                server = LlamaServer(port)
                while not server.ready():
                    if process.poll() is not None:
                        _failed(command[0], log)
                    time.sleep(0.01)
                yield server
            finally:
                process.terminate()


class IkLlama(NamedTuple):
    """ik_llama.cpp on one model, with its weights repacked at load."""

    folder: Path
    model: Path
    threads: int

    def speed(self, depth: int, tokens: int, streams: int, attention: str) -> tuple[float, float]:
        """As `Llama.speed`. This fork's tool prints only a table, and leaves a log in its working folder."""
        tokens = max(tokens, 1)
        sizes = ["-npp", depth, "-ntg", tokens, "-npl", streams, "-c", streams * max(depth + tokens, 256)]
        program = self.folder.absolute() / "llama-batched-bench"
        command = [program, "-m", self.model.absolute(), "-t", self.threads, "-rtr", "-fa", attention, *sizes]
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, errors="replace")
        if not (row := re.search(rf"^\|\s*{depth} \|.*", done.stdout + done.stderr, re.MULTILINE)):
            sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
        cells = row[0].split("|")
        return float(cells[6]), float(cells[8])


class LlamaServer(NamedTuple):
    port: int

    def ready(self) -> bool:
        try:
            return self._request("GET", "/health")[0] == 200
        except OSError:
            return False

    def post(self, path: str, **body: object) -> dict[str, Any]:
        status, reply = self._request("POST", path, json.dumps(body))
        if status != 200:
            sys.exit(f"llama-server answered {path} with {status}: {reply[:500]!r}")
        return json.loads(reply)

    def complete(self, prompt: str | list[int], tokens: int) -> dict[str, Any]:
        """Greedy, reusing what the slot holds."""
        return self.post("/completion", prompt=prompt, n_predict=tokens, temperature=0, cache_prompt=True)

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


def leading_tokens(model: Any, path: Path, count: int) -> list[int]:
    """The first `count` token ids of a text file, without BOS."""
    ids = model.tokenize(path.read_text(encoding="utf-8-sig")[: 12 * count + 100])
    if len(ids) < count:
        sys.exit(f"{path} has only {len(ids):,} of the {count:,} tokens needed.")
    return ids[:count]
