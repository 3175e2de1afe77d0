"""What crosses the cuts of a layer split in a step: the residual goes forward, and what was sampled comes back.

Both go through RAM, so the cards need no peer access. Every wait is a blocking read on the host, which leaves the card
and the CPU's cores to the other stages.
"""

import logging
import mmap
import os
import time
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
        self.seconds_waited = 0.0
        if device.type == "cuda":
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

    def write(self, tensor: Tensor) -> None:
        for values in tensor.view(-1).split(self.piece_size):
            self.wait_until_unread(RING_PIECES - 1)
            self._next_piece(len(values)).copy_(values)
            self.connection.send_bytes(b"")
            self.unread += 1

    def read(self, tensor: Tensor) -> None:
        for values in tensor.view(-1).split(self.piece_size):
            self.wait()
            values.copy_(self._next_piece(len(values)))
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
        # Sampling changes these, and an earlier stage reads them to feed tokens and to commit accepted drafts.
        self.sampled = (
            sequences.last_tokens,
            sequences.lengths,
            sequences.ended,
            sequences.num_accepted,
            sequences.draft_tokens,
        )
        sizes = [tensor.numel() for tensor in self.sampled]
        # Each step waits for the device once, so the copies out of this are done before it is filled again.
        self.received = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        parts = self.received.split(sizes)
        self.received_parts = [part.view_as(tensor) for part, tensor in zip(parts, self.sampled, strict=True)]
        self.expects_sampled = False  # A step has sampled, and this stage has not heard the result yet.

    def receive_residual(self, residual: Tensor) -> None:
        assert self.incoming
        self.incoming.read(residual)

    def send_residual(self, residual: Tensor) -> None:
        assert self.outgoing
        self.outgoing.write(residual)

    def send_sampled(self) -> None:
        """Send what the last stage has sampled and drafted back to the others."""
        assert self.incoming
        values = torch.cat([tensor.view(-1) for tensor in self.sampled]).cpu()
        self.incoming.connection.send_bytes(values.numpy().tobytes())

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
        self.received.numpy()[:] = np.frombuffer(message, np.int32)
        for tensor, part in zip(self.sampled, self.received_parts, strict=True):
            tensor.copy_(part, non_blocking=True)

    def take_seconds_waited(self) -> float:
        """Return how long this stage has waited for others since the last call."""
        seconds = 0.0
        for ring in filter(None, (self.incoming, self.outgoing)):
            seconds += ring.seconds_waited
            ring.seconds_waited = 0.0
        return seconds
