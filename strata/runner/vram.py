"""Measuring what a GPU has, and what the model takes of it."""

from collections.abc import Callable

import torch

from strata.errors import StrataError
from strata.runner.plan import GIB, Vram
from strata.weights.stored import ModelFile

CONTEXT_BYTES = 640 << 20  # the most that CUDA's context is taken to hold; any more belongs to other processes
LATER_BYTES = 256 << 20  # kernels, graphs and cuBLAS, which load after planning
RECORDED_BYTES = 128 << 20  # the buffers of recorded steps, but for the sampler's
FRAGMENTATION = 1.2
LEAST_ROWS = 512


class Meter:
    def __init__(self, file: ModelFile, limit: float | None, device: torch.device) -> None:
        """Before anything is loaded. `limit` is in GiB."""
        free, self.total = torch.cuda.mem_get_info(device)
        self.device, self.before = device, torch.cuda.memory_reserved(device)
        self.runtime = min(self.total - free, CONTEXT_BYTES) + LATER_BYTES
        self.budget = free + self.runtime - LATER_BYTES
        if limit is not None and limit * GIB > self.budget:
            raise StrataError(f"--vram {limit:g} is more than the {self.budget / GIB:.1f} GiB that the GPU has free")
        self.budget = self.budget if limit is None else int(limit * GIB)
        in_ram = ("_exps.weight", "token_embd.weight") if "output.weight" in file.tensors else "_exps.weight"
        dense = sum(tensor.data.nbytes for name, tensor in file.tensors.items() if not name.endswith(in_ram))
        if self.runtime + dense > self.budget:
            raise StrataError(
                f"{self.budget / GIB:.2f} GiB of VRAM cannot hold {self.runtime / GIB:.2f} for the runtime and "
                f"{dense / GIB:.2f} for dense weights: raise --vram, use a smaller file, or use --device cpu"
            )

    def measure(self, working_bytes: Callable[[int], int], max_rows: int) -> tuple[Vram, int]:
        """Once the dense weights are loaded. Steps get fewer rows where their buffers would crowd out the rest."""
        torch.cuda.empty_cache()
        dense = torch.cuda.memory_reserved(self.device) - self.before
        while (buffers := int(FRAGMENTATION * working_bytes(max_rows))) > (self.budget - self.runtime - dense) / 3:
            if max_rows <= LEAST_ROWS:
                break
            max_rows //= 2
        torch.cuda.empty_cache()
        # At this limit, torch hands back its unused buffers instead of taking more.
        torch.cuda.set_per_process_memory_fraction((self.before + self.budget - self.runtime) / self.total, self.device)
        return Vram(self.budget, self.runtime, dense, buffers + RECORDED_BYTES), max_rows
