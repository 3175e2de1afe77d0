"""Compiling and launching Triton kernels on one device, and capturing them in CUDA graphs."""

import gc
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import triton

from strata.kernels.card import Card
from strata.kernels.types import T
from strata.util.cpus import usable_cpus


class CompilerPool(ThreadPoolExecutor):
    """Threads that compile kernels.

    They also build each kernel's C stub, which Triton would leave to its first launch, one after another.
    """

    def submit(self, compile: Callable[[], Any]) -> Future:  # type: ignore[override]
        def with_stub() -> Any:
            kernel = compile()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(with_stub)


@cache
def hash_kernels() -> None:
    """Hash every kernel in one fixed order.

    A kernel's key in Triton's cache depends on which kernels were hashed before it. Without this, a start that needs
    them in another order would compile them again.
    """
    kernels = []
    for module in pkgutil.walk_packages([str(Path(__file__).parents[1])], "strata.kernels.gpu."):
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, triton.JITFunction):
                hash(member)
                kernels.append(member)
    # Each launch would check that the kernel's global constants still have the values that were hashed, which is slow.
    for kernel in kernels:
        kernel.used_global_vals.clear()


class Launcher:
    """Every kernel is launched through this, so that a step can also be compiled, or run dry for its allocations."""

    def __init__(self, card: Card) -> None:
        hash_kernels()
        self.mode = "run"  # With "compile", a launch only compiles its kernel. With "skip", it does nothing.
        self.after_join = False  # The next kernel also follows another CUDA stream, and must not start early.
        # Whether kernels may start early, as `wait_for_previous_kernel` explains.
        self.overlap = card.has_dependent_launch
        self.trace: list[tuple[str, dict[str, Any]]] | None = None  # A list here gets each launch's name and keywords.

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launch a kernel, unless its grid is empty. `options` are its keyword arguments and Triton's own."""
        if self.trace is not None:
            self.trace.append((kernel.fn.__name__, dict(options)))
        if all(grid) and self.mode != "skip":
            options["launch_pdl"] = self.overlap and not self.after_join
            options["enable_fp_fusion"] = True
            self.after_join = False
            kernel.run(*args, grid=grid, warmup=self.mode == "compile", **options)

    @contextmanager
    def in_mode(self, mode: str) -> Iterator[None]:
        """Switch to the mode "compile" or "skip" for the length of a `with` block."""
        self.mode = mode
        try:
            yield
        finally:
            self.mode = "run"

    def compile(self, steps: Callable[[], object]) -> None:
        """Compile every kernel that `steps` launches, in parallel, and run none."""
        threads = CompilerPool(usable_cpus())
        with self.in_mode("compile"), threads, triton.AsyncCompileMode(threads):
            steps()

    @cached_property
    def graph_memory(self) -> Any:
        """The memory pool that all graphs share."""
        return torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Capture a step in a CUDA graph. Return a function that replays it and gives the step's result."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_blas_handle()  # cuBLAS cannot start during a capture.
        gc.disable()  # Freeing another graph or pinned memory would invalidate the capture.
        try:
            with torch.cuda.graph(graph, self.graph_memory):
                result = step()
        finally:
            gc.enable()
        self.last_graph = graph  # The shared memory pool must never be left without a graph.

        def replay() -> T:
            graph.replay()
            return result

        return replay
