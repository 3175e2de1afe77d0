"""Compiling, launching and recording Triton kernels on one device."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
import triton
from triton.language.target_info import cuda_capability_geq

from strata.kernels.interface import T


class Launcher:
    def __init__(self) -> None:
        self.only_compile = False
        self.overlap = cuda_capability_geq(9)  # see `await_inputs`

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if all(grid):
            kernel.run(*args, grid=grid, warmup=self.only_compile, launch_pdl=self.overlap, **options)

    def compile(self, steps: Callable[[], object]) -> None:
        self.only_compile = True
        try:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
                steps()
        finally:
            self.only_compile = False

    @cached_property
    def graph_memory(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.graph_memory):
            result = step()

        def replay() -> T:
            graph.replay()
            return result

        return replay
