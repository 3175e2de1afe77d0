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
HUGE_PAGE = 2 << 20
CACHE_LINE = 64


class Arena:
    """Hands out memory for good, on 2 MiB pages where the system has them. Only touched pages are resident."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._rest):
            self._rest = huge_pages(max(size, SLAB_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken

    def copy(self, data: np.ndarray) -> Tensor:
        """If `data` lies in a mapped file, its pages leave the process as they are copied."""
        target = self.take(data.size).reshape(data.shape)
        for piece in pieces(data):
            move(data[piece], target[piece])
        return torch.from_numpy(target)


def huge_pages(size: int) -> np.ndarray:
    """Untouched bytes, on 2 MiB pages where the system has them. They are freed with their last view."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def pieces(data: np.ndarray) -> list[slice]:
    """Cuts the first axis into pieces of about PIECE_BYTES."""
    step = max(1, PIECE_BYTES * len(data) // data.nbytes)
    return [slice(start, start + step) for start in range(0, len(data), step)]


def move(source: np.ndarray, target: np.ndarray) -> int:
    """Copies, then drops the source's pages. Returns the number of bytes."""
    target[...] = source
    drop_pages(source)
    return source.nbytes


def drop_pages(data: np.ndarray) -> None:
    """If `data` lies in a mapped file, its pages leave the process. They stay readable, from the page cache."""
    if (file := _mapped_file(data)) is not None:
        base = np.frombuffer(file, np.uint8).ctypes.data
        low, high = np.lib.array_utils.byte_bounds(data)
        # A fault maps its neighbours too, up to a huge page. No more than that: other threads are reading the rest.
        start, end = max(0, low - low % HUGE_PAGE - base), high + -high % HUGE_PAGE - base
        file.madvise(mmap.MADV_DONTNEED, start, end - start)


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
