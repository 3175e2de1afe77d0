"""Measuring what a GPU has, and what the model takes of it."""

import logging
from collections.abc import Callable
from pathlib import Path

import pynvml
import torch

from strata.errors import StrataError
from strata.models.loader import block_of
from strata.runner.memory.plan import GIB, TooLittleVram, Vram
from strata.util.wsl import is_wsl
from strata.weights.stored import ModelFile

log = logging.getLogger(__name__)

DISPLAY_BYTES = 1 << 30  # A desktop may take this much on top of what it holds at our start.
CONTEXT_BYTES = 640 << 20  # CUDA's context is taken to hold at most this much. Any more belongs to other processes.
LATER_BYTES = 256 << 20  # Kernels, graphs and cuBLAS load after planning.
LIBRARY_BYTES = 160 << 20  # This is for cuBLAS's buffers, small ones outside the steps, and the allocator's rounding.
FRAGMENTATION = 1.2
MIN_ROWS = 512


def drives_display(device: torch.device, root: Path = Path("/")) -> bool:
    """Under WSL2, Windows may draw on any card, and it moves what does not fit to RAM without a word."""
    if is_wsl(root):
        return True
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return bool(pynvml.nvmlDeviceGetDisplayActive(handle))
    except pynvml.NVMLError:  # A container may lack the library, and a partition of a card has no such state.
        return False


def dense_bytes(file: ModelFile, blocks: range | None = None, num_blocks: int = 0) -> int:
    """Estimate the weights that must be in VRAM. An untied embedding can stay in RAM.

    With `blocks`, only those of the model's `num_blocks` count. What is in no block belongs to the last.
    """
    elsewhere = ["_exps.weight"]
    if "output.weight" in file.tensors:
        elsewhere.append("token_embd.weight")
    total = 0
    for name, tensor in file.tensors.items():
        block = block_of(name)
        if block is None:
            block = num_blocks - 1
        if (blocks is None or block in blocks) and not name.endswith(tuple(elsewhere)):
            total += tensor.data.nbytes
    return total


def margin_of(margins: tuple[int, ...], device: torch.device) -> int | None:
    """Return the MiB that --fit-target leaves free on this card, if it says. A single number is for any card."""
    index = 0 if len(margins) == 1 else device.index or 0
    return margins[index] if index < len(margins) else None


class VramMeter:
    def __init__(
        self, limit: float | None, device: torch.device, margins: tuple[int, ...] = (), sharing: int = 1
    ) -> None:
        """Fix the budget, before anything is loaded. `limit` is --vram, in GiB, and `margins` is --fit-target.

        `sharing` is the number of stages on this card, which must all have opened it. They share it evenly by default.
        """
        free, self.total = torch.cuda.mem_get_info(device)
        self.device = device
        self.reserved_before = torch.cuda.memory_reserved(device)
        contexts = min(self.total - free, sharing * CONTEXT_BYTES)
        self.runtime = contexts // sharing + LATER_BYTES
        self.budget = free + contexts
        if limit is not None and limit * GIB > self.budget:
            raise StrataError(f"--vram {limit:g} is more than the {self.budget / GIB:.1f} GiB that the GPU has free")
        if limit is not None:
            self.budget = int(limit * GIB)
            return
        if (margin := margin_of(margins, device)) is not None:
            self.budget = max(0, self.budget - (margin << 20))
            log.info("leaving %d MiB of VRAM free, as --fit-target asks", margin)
        elif drives_display(device):
            self.budget -= DISPLAY_BYTES
            log.info("leaving %g GiB of VRAM for the display; --vram overrides that", DISPLAY_BYTES / GIB)
        self.budget //= sharing

    def require_room(self, dense: int) -> None:
        """Refuse dense weights of so many bytes before they are loaded, if they cannot fit."""
        if self.runtime + dense > self.budget:
            raise TooLittleVram(
                f"{self.budget / GIB:.2f} GiB of VRAM cannot hold {self.runtime / GIB:.2f} for the runtime and "
                f"{dense / GIB:.2f} for dense weights: raise --vram, use a smaller file, or use --device cpu"
            )

    def measure(self, working_bytes: Callable[[int], int], max_rows: int, graph_bytes: int) -> tuple[Vram, int]:
        """Return what is taken once the dense weights are loaded, and the most rows of a step.

        Steps get fewer rows where their buffers would take over a third of what is left. Graphs keep their own.
        """
        torch.cuda.empty_cache()
        dense = torch.cuda.memory_reserved(self.device) - self.reserved_before
        max_buffers = (self.budget - self.runtime - dense) / 3
        while True:
            workspace = int(FRAGMENTATION * working_bytes(max_rows))
            if workspace <= max_buffers or max_rows <= MIN_ROWS:
                break
            max_rows //= 2
        torch.cuda.empty_cache()
        # At this limit, torch hands back its unused buffers instead of taking more.
        torch_limit = self.reserved_before + self.budget - self.runtime
        torch.cuda.set_per_process_memory_fraction(torch_limit / self.total, self.device)
        buffers = workspace + int(FRAGMENTATION * graph_bytes) + LIBRARY_BYTES
        return Vram(self.budget, self.runtime, dense, buffers, workspace), max_rows
