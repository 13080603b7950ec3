"""One GPU: its memory, compiling and launching kernels on it, and capturing launches as a graph."""

import hashlib
import linecache
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gemlet.pipeline import run_pipeline
from gemlet.system import usable_cores

_IMPORTS = """\
import triton
import triton.language as tl

from gemlet.backends.cuda.kernels import attention, blocks, instructions, products, rows, top_k

"""

_NOT_CAPTURING = threading.Lock()  # PyTorch cannot empty its cache while any thread captures a graph


class Chip(NamedTuple):
    """What the kernels are fitted to."""

    capability: int  # 86 for sm_86
    multiprocessors: int
    shared_bytes: int  # the most for one program

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start, and fetch its weights, before the one that makes its input has ended."""
        return self.capability >= 90

    @property
    def roomy(self) -> bool:
        """The H100 and its like, which suit larger tiles."""
        return self.shared_bytes > 200_000


class Kernel(NamedTuple):
    """Its arguments are 64-bit integers, so that nothing about it depends on their values."""

    name: str
    body: str
    arguments: int
    warps: int
    stages: int

    def function(self) -> Any:
        return _function(self.name, self.arguments, self.body)

    def compile(self, chip: Chip) -> Any:
        """Needs no GPU. Triton keeps the result on disk."""
        signature = {f"a{index}": "i64" for index in range(self.arguments)}
        options = {"num_warps": self.warps, "num_stages": self.stages, "launch_pdl": chip.overlaps}
        options["enable_fp_fusion"] = True  # Triton's default differs between its versions
        target = GPUTarget("cuda", chip.capability, 32)
        return triton.compile(ASTSource(self.function(), signature), target, options)


@cache
def _function(name: str, arguments: int, body: str) -> Any:
    text = f"{_IMPORTS}\n@triton.jit\ndef {name}({', '.join(f'a{index}' for index in range(arguments))}):\n{body}\n"
    # Triton reads a function's source as a traceback does.
    path = f"<gemlet kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    return scope[name]


class Card:
    """All work goes to the device's current stream, in order."""

    def __init__(self, device: torch.device) -> None:
        found: Any = torch.cuda.get_device_properties(device)
        self.device, self.name = device, str(found.name)
        self.chip = Chip(
            10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
        )
        self._compiled: dict[Kernel, Any] = {}

    # These outlive the caller's mode, and an inference tensor could not be written outside it.
    @torch.inference_mode(False)
    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    @torch.inference_mode(False)
    def staging(self, size: int) -> Tensor:
        """Host memory that copies to and from the card need not wait for."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._compiled]:
            run_pipeline(
                missing,
                lambda kernel: {kernel: kernel.compile(self.chip)},
                self._compiled.update,
                threads=min(usable_cores(), len(missing)),
                in_flight=len(missing),
            )

    def launcher(self, kernel: Kernel, grid: tuple[int, int, int]) -> Callable[..., None]:
        """To be made and called inside `current`."""
        launch: Callable[..., None] = self._compiled[kernel][grid]
        return launch

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            yield

    def capture(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """Record the launches, without running them, as a graph that the result replays."""
        graph = torch.cuda.CUDAGraph()
        with _NOT_CAPTURING, self.current(), torch.cuda.stream(torch.cuda.Stream(self.device)):  # type: ignore[no-untyped-call]
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                launch_all()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()
        return graph.replay

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def free_bytes(self) -> int:
        self.release_unused()
        return torch.cuda.mem_get_info(self.device)[0]

    def release_unused(self) -> None:
        with _NOT_CAPTURING:
            torch.cuda.empty_cache()


@cache
def open_card(device: torch.device) -> Card:
    """One for each device, so that models share their compiled kernels."""
    return Card(device)
