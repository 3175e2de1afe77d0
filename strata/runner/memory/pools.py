"""Pools of equal entries, such as KV pages or checkpoints, that are reached by number."""

import logging
import mmap
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from strata.kernels.host import huge_pages
from strata.kernels.pinned import NoRoom, pin

log = logging.getLogger(__name__)

PINNED_CHUNK_BYTES = 64 << 20
HEADROOM_BYTES = 32 << 20
HOST = torch.device("cpu")


class Entries:
    def __init__(self, memory: Tensor, rows: Sequence[int] | None = None) -> None:
        """`memory` has a row of bytes for each entry. `rows` is the row of each number, if they differ."""
        self.memory = memory
        self.rows = range(len(memory)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Tensor:
        return self.memory[self.rows[number]]

    @property
    def entry_bytes(self) -> int:
        return self.memory.shape[1]

    def pieces(self, number: int) -> list[Tensor]:
        """Return an entry's bytes, in the order that a file has them."""
        return [self[number]]

    def prepare(self) -> None:
        """Do now what would hold up the first step that uses an entry."""


def zeros(count: int, entry_bytes: int, device: torch.device) -> Tensor:
    """On the host, the memory takes RAM only as it is used."""
    if device.type == "cuda":
        return torch.zeros(count, entry_bytes, dtype=torch.uint8, device=device)
    size = count * entry_bytes
    return torch.from_numpy(huge_pages(max(1, size)))[:size].view(count, entry_bytes)


class PinnedOnUse(Entries):
    """Entries in RAM that a GPU copies to and from. Pinning takes RAM, so it is done in chunks, as they are used.

    Low numbers are handed out first, so the chunks after the one in use are pinned in the background.
    """

    def __init__(self, count: int, entry_bytes: int, device: torch.device, chunks_ahead: int) -> None:
        super().__init__(torch.empty(0, entry_bytes, dtype=torch.uint8), range(count))
        self.chunk_entries = max(1, PINNED_CHUNK_BYTES // max(1, entry_bytes))
        self.num_chunks = -(-count // self.chunk_entries)
        self.chunks_ahead = chunks_ahead
        self.chunks: dict[int, Future[Tensor]] = {}
        self.lock = threading.Lock()  # The disk's threads ask for entries too, and no chunk may be made twice.
        self.pinning = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))
        self.can_pin = True
        # Where pinning meets a limit, this is let go again, so that the runner's own buffers still find room.
        self.headroom: Tensor | None = None

    def __getitem__(self, number: int) -> Tensor:
        index, row = divmod(number, self.chunk_entries)
        self._start_pinning(range(index, min(index + 1 + self.chunks_ahead, self.num_chunks)))
        return self.chunks[index].result()[row]

    def prepare(self) -> None:
        """Pin the first chunk, which follows no other. A step would wait some 30 ms for it."""
        if self.num_chunks:
            self._start_pinning(range(1))
            self.chunks[0].result()

    def _start_pinning(self, indices: range) -> None:
        with self.lock:
            for index in indices:
                if index not in self.chunks:
                    self.chunks[index] = self.pinning.submit(self._new_chunk, index)

    def _new_chunk(self, index: int) -> Tensor:
        count = min(self.chunk_entries, len(self) - index * self.chunk_entries)
        chunk = zeros(count, self.entry_bytes, HOST)
        if not self.can_pin or not chunk.numel():
            return chunk
        try:
            if self.headroom is None:
                self.headroom = _pinned(zeros(1, HEADROOM_BYTES, HOST))
            _pinned(chunk)
        except NoRoom as cause:
            self.can_pin = False
            self.headroom = None
            log.warning("Copies to and from --cache-ram will be slower: %s", str(cause))
        return chunk


def _pinned(memory: Tensor) -> Tensor:
    """Pin fresh memory while steps are running.

    Launches wait for the driver while it pins, so the pages are made resident first. They would wait far longer while
    it unpins, so no headroom is tried out.
    """
    memory.view(-1).numpy()[:: mmap.PAGESIZE] = 0
    pin(memory.numpy(), memory, headroom=0)
    return memory
