"""Hands out a step's buffers from given memory, which can then serve something else between such steps."""

import math
import weakref

import torch
from torch import Tensor

ALIGNMENT = 512  # Torch aligns its buffers so, and kernels are compiled for aligned addresses.


class Workspace:
    """As in torch's allocator, a buffer is free once its tensor and all views are gone. So it serves one stream."""

    def __init__(self, memory: Tensor) -> None:
        """`memory` is flat bytes."""
        skipped = -memory.data_ptr() % ALIGNMENT
        self.memory = memory[skipped:]
        self.buffers: dict[int, int] = {}  # This maps the start of each buffer in use to its end.

    @property
    def in_use(self) -> bool:
        return bool(self.buffers)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Return a tensor in the first gap that is large enough, or None if there is none."""
        size = math.prod(shape) * dtype.itemsize
        start = self._first_gap(size)
        if not size or start + size > len(self.memory):
            return None
        self.buffers[start] = start + size + -size % ALIGNMENT
        # A slice of a storage is a storage of its own, which lives as long as any tensor that views it.
        offset = self.memory.storage_offset() + start
        storage = self.memory.untyped_storage()[offset : offset + size]
        weakref.finalize(storage, self.buffers.pop, start)
        return torch.empty(0, dtype=dtype, device=self.memory.device).set_(storage).view(shape)

    def _first_gap(self, size: int) -> int:
        gap = 0
        for start, end in sorted(self.buffers.copy().items()):
            if start - gap >= size:
                break
            gap = end
        return gap
