"""Memory for the layers' state: how much there is, and moving it about."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np
import torch
from torch import Tensor

from strata.errors import StrataError
from strata.kernels.interface import PAGE_TOKENS
from strata.messages import Copy, Move, RunnerOptions
from strata.models.state import Paged, PerSequence, State

CPU_POOL_TOKENS = 32768
GPU_POOL_TOKENS = 262144
GPU_WORKING_BYTES = 3 << 30  # kept free for activations and graphs
GIB = 1 << 30


def offsets(states: Sequence[State]) -> list[int]:
    """Where each state starts in a page or slot, and last the size of one."""
    sizes = (prod(state.shape) * state.dtype.itemsize for state in states)
    return [0, *accumulate(size + -size % 256 for size in sizes)]


@dataclass(frozen=True)
class Plan:
    pages: int
    checkpoints: int
    spare_pages: int


def plan(options: RunnerOptions, page_bytes: int, slot_bytes: int, trained_context: int, free: int | None) -> Plan:
    """`free` is the GPU's memory after the weights, and None on the CPU."""
    tokens = trained_context if options.context == 0 else options.context
    pages = -(-(tokens or (CPU_POOL_TOKENS if free is None else GPU_POOL_TOKENS)) // PAGE_TOKENS)
    ram = options.cache_ram << 20
    if free is None:
        return Plan(pages, ram // slot_bytes if slot_bytes else 0, 0)
    room = free - GPU_WORKING_BYTES - options.slots * slot_bytes
    fitting = max(0, room) // max(1, page_bytes)
    if fitting < (pages if tokens else 1):
        raise StrataError(
            f"the cache needs {(pages * page_bytes + options.slots * slot_bytes) / GIB:.1f} GiB, but the GPU has "
            f"{max(0, free - GPU_WORKING_BYTES) / GIB:.1f} GiB left for it: lower -c or -np, or use --device cpu"
        )
    checkpoints = ram * 3 // 4 // slot_bytes if slot_bytes else 0
    return Plan(min(pages, fitting), checkpoints, (ram - checkpoints * slot_bytes) // max(1, page_bytes))


def zeros(rows: int, size: int, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.zeros(rows, size, dtype=torch.uint8, device=device)
    flat = torch.from_numpy(np.zeros(rows * size + 4096, np.uint8))  # takes RAM only as it is used
    return flat[-flat.data_ptr() % 4096 :][: rows * size].view(rows, size)


class StateMemory:
    """A page holds the paged state of all layers in one piece, and a slot the rest, so each move is a single copy."""

    def __init__(self, states: list[State], options: RunnerOptions, trained_context: int, device: torch.device) -> None:
        paged = [state for state in states if isinstance(state, Paged)]
        per_sequence = [state for state in states if isinstance(state, PerSequence)]
        page_bytes, slot_bytes, on_gpu = offsets(paged)[-1], offsets(per_sequence)[-1], device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else None
        self.plan, self.recurrent = plan(options, page_bytes, slot_bytes, trained_context, free), bool(per_sequence)
        pages, self.slots = self.bind(paged, self.plan.pages, device), self.bind(per_sequence, options.slots, device)
        spare = zeros(self.plan.spare_pages, page_bytes, torch.device("cpu"))
        checkpoints = zeros(self.plan.checkpoints, slot_bytes, torch.device("cpu"))
        self.pinned = [pool for pool in (spare, checkpoints) if on_gpu and pool.numel()]
        for pool in self.pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pool.zero_().data_ptr(), pool.numel(), 0))
        self.routes = {
            Move.COPY_PAGE: (pages, pages),
            Move.SPILL_PAGE: (pages, spare),
            Move.FETCH_PAGE: (spare, pages),
            Move.SAVE_STATE: (self.slots, checkpoints),
            Move.RESTORE_STATE: (checkpoints, self.slots),
        }

    def __del__(self) -> None:
        for pool in getattr(self, "pinned", ()):
            torch.cuda.cudart().cudaHostUnregister(pool.data_ptr())

    @staticmethod
    def bind(states: Sequence[State], count: int, device: torch.device) -> Tensor:
        starts = offsets(states)
        memory = zeros(count, starts[-1], device)
        for state, start in zip(states, starts, strict=False):
            state.tensor = memory[:, start:].view(state.dtype)[:, : prod(state.shape)].unflatten(1, state.shape)
        return memory

    def apply(self, copy: Copy) -> None:
        if copy.move is Move.CLEAR_STATE:
            self.slots[copy.target].zero_()
        else:
            source, target = self.routes[copy.move]
            target[copy.target].copy_(source[copy.source], non_blocking=True)
