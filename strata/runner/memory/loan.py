"""The buffers that steps borrow from the expert slots.

A long step needs a gigabyte or two of buffers, and a decode step next to none. So where experts are offloaded, steps
that are no graphs take theirs from a workspace that lies in the expert slots, and graphs get those slots back.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from strata.kernels.ops import Kernels
from strata.runner.memory.arena import VramArena


class BufferLoan:
    def __init__(self, kernels: Kernels, arena: VramArena, resize_slots: Callable[[], None]) -> None:
        """`resize_slots` keeps the expert slots within what the arena leaves them. The workspace starts out lent."""
        self.kernels = kernels
        self.arena = arena
        self.resize_slots = resize_slots

    def for_step(self, as_graph: bool) -> AbstractContextManager:
        """Lend or return the workspace as the next step needs it. The step is to be queued in a `with` block."""
        workspace = self.arena.workspace
        if workspace is None:
            return nullcontext()
        if as_graph:
            if self.arena.buffer_bytes == 0:  # A layerwise prefill keeps its loan while other steps run.
                self.give_back()
            return nullcontext()
        if self.arena.buffer_bytes is None:
            self.borrow(0)
        return self.kernels.using(workspace)

    def borrow(self, size: int) -> Tensor:
        """Borrow the workspace and so many more bytes, in place of the last loan. Return the latter."""
        memory = self.arena.lend_buffers(size)
        self.fit_slots()
        return memory

    def give_back(self) -> None:
        """End the loan. The workspace stays lent if a tensor still lies in it."""
        workspace = self.arena.workspace
        if workspace and workspace.in_use:
            if self.arena.buffer_bytes:
                self.borrow(0)
            return
        self.arena.end_loan()
        self.fit_slots()

    def fit_slots(self) -> None:
        """Make the expert slots follow a change of the loan or of the page limit."""
        # The dispatcher hands out slots while a step runs, so no step may be running when they change.
        torch.get_device_module(self.kernels.device).synchronize()
        self.resize_slots()
