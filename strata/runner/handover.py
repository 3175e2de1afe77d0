"""What crosses the cuts of a layer split in a step: the residual goes forward, and what was sampled comes back.

Both go through RAM, so the cards need no peer access. Every wait is a blocking read on the host, which leaves the card
and the CPU's cores to the other stages.
"""

import logging
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np
import torch
from torch import Tensor

from strata.kernels.pinned import NoRoom, pin
from strata.kernels.types import Sequences
from strata.runner.peers import Peers

log = logging.getLogger(__name__)

# A residual crosses in pieces, so that one card copies a piece out while the next card copies the one before in.
PIECE_BYTES = 4 << 20
RING_PIECES = 4


class SharedRing:
    """One end of a ring of pieces in shared RAM. A message on the connection says that a piece is full, or is free."""

    def __init__(self, connection: Connection, descriptor: int, device: torch.device) -> None:
        self.connection = connection
        memory = np.frombuffer(mmap.mmap(descriptor, RING_PIECES * PIECE_BYTES), np.float32)
        os.close(descriptor)
        self.pieces = torch.from_numpy(memory).chunk(RING_PIECES)
        self.piece_size = len(self.pieces[0])
        self.used = 0  # So many pieces have passed this end.
        self.unread = 0  # The sender has not yet heard that so many are free again.
        self.write_started = False
        self.seconds_waited = 0.0
        self.piece_copied = None
        if device.type == "cuda":
            self.piece_copied = torch.cuda.Event()
            self.stream = torch.cuda.current_stream(device)
            try:
                pin(memory, self, headroom=0)
            except NoRoom as cause:
                log.warning("The hand-over between stages will be slower: %s", cause)

    @classmethod
    def create(cls, connection: Connection, device: torch.device) -> "SharedRing":
        """Return the sender's end. The receiver must call `accept`."""
        descriptor = os.memfd_create("strata-handover")
        os.ftruncate(descriptor, RING_PIECES * PIECE_BYTES)
        send_handle(connection, descriptor, 0)
        return cls(connection, descriptor, device)

    @classmethod
    def accept(cls, connection: Connection, device: torch.device) -> "SharedRing":
        return cls(connection, recv_handle(connection), device)

    def start_write(self, tensor: Tensor) -> None:
        """Queue the copy of a tensor that fits one free piece, behind the kernels that compute it.

        Wait for the device, and then call `write` with the same tensor. This saves a decode step a second wait.
        """
        self.write_started = tensor.numel() <= self.piece_size and self.unread < RING_PIECES
        if self.write_started:
            self._next_piece(tensor.numel()).copy_(tensor.view(-1), non_blocking=True)

    def write(self, tensor: Tensor) -> None:
        if self.write_started:
            self.write_started = False
            return self._announce_piece()
        for values in tensor.view(-1).split(self.piece_size):
            self.wait_until_unread(RING_PIECES - 1)
            self._next_piece(len(values)).copy_(values)
            self._announce_piece()

    def start_read(self, tensor: Tensor) -> None:
        """Fill a tensor, but leave its last piece's copy queued. Queue what uses it, and then call `finish_read`."""
        for index, values in enumerate(tensor.view(-1).split(self.piece_size)):
            if index:
                self.finish_read()
            piece = self._next_piece(len(values))
            self.wait()
            values.copy_(piece, non_blocking=True)
            if self.piece_copied:
                self.piece_copied.record(self.stream)

    def finish_read(self) -> None:
        """Wait for the latest piece's copy, and tell the sender that the piece is free."""
        if self.piece_copied:
            self.piece_copied.synchronize()
        self.connection.send_bytes(b"")

    def wait_until_unread(self, pieces: int) -> None:
        """Wait until the receiver has no more than so many pieces left to read."""
        while self.unread > pieces:
            self.wait()
            self.unread -= 1

    def wait(self) -> bytes:
        """Return the other end's next message."""
        began = time.perf_counter()
        message = self.connection.recv_bytes()
        self.seconds_waited += time.perf_counter() - began
        return message

    def _announce_piece(self) -> None:
        self.connection.send_bytes(b"")
        self.unread += 1

    def _next_piece(self, size: int) -> Tensor:
        piece = self.pieces[self.used % RING_PIECES]
        self.used += 1
        return piece[:size]


class Handover:
    """A stage's part in the steps of all stages."""

    def __init__(self, peers: Peers, sequences: Sequences) -> None:
        device = sequences.lengths.device
        self.outgoing = SharedRing.create(peers.next, device) if peers.next else None
        self.incoming = SharedRing.accept(peers.previous, device) if peers.previous else None
        self.sampled = sequences.sampled  # An earlier stage needs it to feed tokens and to commit accepted drafts.
        # Each step waits for the device once, so a copy out of this is done before it is filled again.
        self.on_host = torch.empty(len(self.sampled), dtype=torch.int32, pin_memory=device.type == "cuda")
        self.host_bytes = self.on_host.numpy().data.cast("B")
        self.expects_sampled = False  # A step has sampled, and this stage has not heard the result yet.

    @contextmanager
    def receiving(self, residual: Tensor | None) -> Iterator[None]:
        """Wait for what a step needs from other stages. The step is queued in the `with` block."""
        self.receive_sampled()
        if self.incoming:
            assert residual is not None
            self.incoming.start_read(residual)
        yield
        if self.incoming:
            self.incoming.finish_read()

    def start_sending(self, residual: Tensor) -> None:
        assert self.outgoing
        self.outgoing.start_write(residual)

    def finish_sending(self, residual: Tensor) -> None:
        """The device must have done all that was queued."""
        assert self.outgoing
        self.outgoing.write(residual)

    def send_sampled(self) -> None:
        """Send what the last stage has sampled and drafted back to the others."""
        assert self.incoming
        self.on_host.copy_(self.sampled)
        self.incoming.connection.send_bytes(self.host_bytes)

    def receive_sampled(self) -> None:
        """Wait for it, if it is expected, and pass it on. All earlier stages must do so at the same point of a step."""
        if not self.expects_sampled:
            return
        assert self.outgoing
        self.expects_sampled = False
        self.outgoing.wait_until_unread(0)
        message = self.outgoing.wait()
        if self.incoming:
            self.incoming.connection.send_bytes(message)
        self.host_bytes[:] = message
        self.sampled.copy_(self.on_host, non_blocking=True)

    def take_seconds_waited(self) -> float:
        """Return how long this stage has waited for others since the last call."""
        seconds = 0.0
        for ring in filter(None, (self.incoming, self.outgoing)):
            seconds += ring.seconds_waited
            ring.seconds_waited = 0.0
        return seconds
