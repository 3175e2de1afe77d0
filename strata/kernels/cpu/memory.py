"""Where weights and results live."""

import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SLAB_BYTES = 256 << 20
PIECE_BYTES = 16 << 20
CACHE_LINE = 64


class Arena:
    """Hands out memory for good, on 2 MiB pages where the system has them. Only touched pages are resident."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, SLAB_BYTES), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = np.frombuffer(slab, np.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken

    def copy(self, data: np.ndarray) -> Tensor:
        """If `data` lies in a mapped file, its pages leave the process as they are copied."""
        source, target, file = data.reshape(-1), self.take(data.size), _mapped_file(data)
        for start in range(0, data.size, PIECE_BYTES):
            target[start : start + PIECE_BYTES] = source[start : start + PIECE_BYTES]
            if file is not None:
                file.madvise(mmap.MADV_DONTNEED)
        return torch.from_numpy(target.reshape(data.shape))


def _mapped_file(data: np.ndarray) -> mmap.mmap | None:
    owner: object = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap) and memoryview(owner.obj).readonly:
        return owner.obj
    return None


class Buffers:
    """Makes tensors whose memory is used again once they and their views are gone, so a step touches no new pages."""

    def __init__(self) -> None:
        self._all: list[np.ndarray] = []
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, *shape: int, dtype: type = np.float32) -> Tensor:
        size = 1 << (max(4 * math.prod(shape), mmap.PAGESIZE) - 1).bit_length()
        free = self._free[size]
        if not free:
            self._all.append(np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8))
            free.append(self._all[-1])
        buffer = free.pop()
        array: np.ndarray = np.ndarray(shape, dtype, buffer)
        weakref.finalize(array, free.append, buffer)
        return torch.from_numpy(array)

    def reclaim(self) -> None:
        """Lets new tensors overlap all earlier ones, even those still in use."""
        self._free = defaultdict(list)
        for buffer in self._all:
            self._free[len(buffer)].append(buffer)
