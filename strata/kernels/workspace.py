"""Hands out a step's buffers from given memory, which can then serve something else between such steps."""

import math
import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 512  # Torch aligns its buffers so, and kernels are compiled for aligned addresses.


class Buffer(NamedTuple):
    end: int
    storage: weakref.ref  # Its callback frees the buffer.


class Workspace:
    """As in torch's allocator, a buffer is free once its tensor and all views are gone. So it serves one stream."""

    def __init__(self, memory: Tensor) -> None:
        """`memory` is flat bytes."""
        skipped = -memory.data_ptr() % ALIGNMENT
        self.storage = memory.untyped_storage()
        self.device = memory.device
        self.start = int(memory.storage_offset()) + skipped
        self.end = int(memory.storage_offset()) + len(memory)
        self.buffers: dict[int, Buffer] = {}  # These are in use, by their starts.

    @property
    def in_use(self) -> bool:
        return bool(self.buffers)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Return a tensor in the first gap that is large enough, or None if there is none.

        A step calls this a thousand times, so it makes as few calls to torch as it can.
        """
        size = math.prod(shape) * dtype.itemsize
        start = self._first_gap(size)
        if not size or start + size > self.end:
            return None
        # A slice of a storage is a storage of its own, which lives as long as any tensor that views it.
        storage = self.storage[start : start + size]
        reference = weakref.ref(storage, partial(self.buffers.pop, start))
        self.buffers[start] = Buffer(start + size + -size % ALIGNMENT, reference)
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        return tensor.set_(storage, 0, shape)  # type: ignore[call-overload]

    def _first_gap(self, size: int) -> int:
        gap = self.start
        for start, buffer in sorted(self.buffers.copy().items()):
            if start - gap >= size:
                break
            gap = buffer.end
        return gap
