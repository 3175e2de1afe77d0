"""The memory of the layers' state: KV pages, each sequence slot's recurrent state, and their copies in RAM."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from strata.kernels.types import PAGE_TOKENS
from strata.messages import Copy, Move, Place, Transfer
from strata.models.state import Paged, PerSequence, Scratch, State
from strata.runner.memory.arena import VramArena
from strata.runner.memory.kv_in_ram import KvInRam, Parts, Segment, SplitPages, pinned_pages
from strata.runner.memory.plan import IndexedKv, Plan
from strata.runner.memory.pools import Entries, PinnedOnUse, zeros

STATE_ALIGNMENT = 256
CHECKPOINT_CHUNKS_AHEAD = 8  # Every running sequence may take a checkpoint in the same step.
PAGE_CHUNKS_AHEAD = 2  # These hold what a long step evicts. Pinning more at once would slow that step's launches.
# The source and the target of each move. Without a source, the target is cleared.
MOVES: dict[Move, tuple[Place | None, Place]] = {
    Move.CLEAR_STATE: (None, Place.SLOT),
    Move.CLEAR_PAGE: (None, Place.PAGE),
    Move.COPY_PAGE: (Place.PAGE, Place.PAGE),
    Move.SPILL_PAGE: (Place.PAGE, Place.HOST_PAGE),
    Move.FETCH_PAGE: (Place.HOST_PAGE, Place.PAGE),
    Move.SAVE_STATE: (Place.SLOT, Place.CHECKPOINT),
    Move.RESTORE_STATE: (Place.CHECKPOINT, Place.SLOT),
}


class StateBytes(NamedTuple):
    """The sizes of all layers' states together."""

    page: int
    seq_slot: int
    scratch: int  # For each sequence slot.


def state_bytes(states: list[State]) -> StateBytes:
    return StateBytes(*(_offsets(_of_kind(states, kind))[-1] for kind in (Paged, PerSequence, Scratch)))


def indexed_kv(states: list[State]) -> IndexedKv | None:
    """Return the sizes of the keys and values that could lie in RAM, if there are any."""
    sizes = [_size(state) for state in _indexed(states)]
    return IndexedKv(page=sum(sizes), largest_layer=max(sizes)) if sizes else None


def device_page_bytes(states: list[State], plan: Plan) -> int:
    """Return the bytes of a page that lie on the device."""
    indexed = indexed_kv(states)
    return state_bytes(states).page - (indexed.page if indexed and plan.cached_pages else 0)


class StateMemory:
    """A page holds the paged state of all layers in one piece, and a slot the rest, so each move is a single copy.

    Only with KV in RAM does a page have two parts.
    """

    def __init__(
        self,
        states: list[State],
        plan: Plan,
        num_seq_slots: int,
        device: torch.device,
        arena: VramArena | None = None,
        ram_pages: Tensor | None = None,
    ) -> None:
        """With an `arena`, the pages lie there. `ram_pages` has their parts in RAM, if those are pinned already."""
        sizes = state_bytes(states)
        indexed = _indexed(states) if plan.cached_pages else []
        self.base_pages = plan.pages if plan.base_pages is None else plan.base_pages
        self.page_limit = self.base_pages
        if arena:
            # An arena gives empty pages some bytes, which are no part of an entry.
            self.pages = Entries(arena.pages[:, : device_page_bytes(states, plan)], arena.page_numbers[: plan.pages])
        else:
            self.pages = Entries(zeros(plan.pages, device_page_bytes(states, plan), device))
        self.seq_slots = zeros(num_seq_slots, sizes.seq_slot, device)
        _bind([state for state in _of_kind(states, Paged) if state not in indexed], self.pages.memory)
        per_sequence = _of_kind(states, PerSequence)
        _bind(per_sequence, self.seq_slots)
        self.starts_in_slot = dict(zip(per_sequence, _offsets(per_sequence), strict=False))
        _bind(_of_kind(states, Scratch), zeros(num_seq_slots, sizes.scratch, device))

        def in_ram(count: int, entry_bytes: int, chunks_ahead: int) -> Entries:
            if device.type == "cuda":
                return PinnedOnUse(count, entry_bytes, device, chunks_ahead)
            return Entries(zeros(count, entry_bytes, device))

        self.host_pages = in_ram(plan.host_pages, sizes.page, PAGE_CHUNKS_AHEAD)
        self.checkpoints = in_ram(plan.checkpoints, sizes.seq_slot, CHECKPOINT_CHUNKS_AHEAD)
        self.pools = {
            Place.PAGE: self.pages,
            Place.HOST_PAGE: self.host_pages,
            Place.SLOT: Entries(self.seq_slots),
            Place.CHECKPOINT: self.checkpoints,
        }
        self.kv_in_ram: KvInRam | None = None
        self.split_pools: dict[Place, SplitPages] = {}
        if indexed:
            assert plan.base_pages is None, "both parts of a page must lie in the row of its number"
            if ram_pages is None:
                ram_pages = pinned_pages(plan.pages, _offsets(indexed)[-1], device)
            _bind(indexed, ram_pages)
            staging = zeros(plan.pages, max(map(_size, indexed)), device)
            self.kv_in_ram = KvInRam(indexed, ram_pages, plan.cached_pages, staging)
            self._split_pages(ram_pages, _segments(_of_kind(states, Paged), indexed))

    def _split_pages(self, ram_pages: Tensor, segments: list[Segment]) -> None:
        """Replace the pools of pages by views that have both parts."""
        pages = self.pages
        host_pages = self.host_pages

        def page_parts(number: int) -> Parts:
            return Parts(ram_pages[number], pages[number])

        def host_page_parts(number: int) -> Parts:
            return Parts(*host_pages[number].tensor_split([ram_pages.shape[1]]))

        self.split_pools[Place.PAGE] = SplitPages(pages, page_parts, segments)
        self.split_pools[Place.HOST_PAGE] = SplitPages(host_pages, host_page_parts, segments)
        self.pools.update(self.split_pools)

    def prepare_ram(self) -> None:
        """Get the first checkpoint and the first evicted pages their place in RAM, so that no request waits for it."""
        self.checkpoints.prepare()
        self.host_pages.prepare()

    def expect(self, transfer: Transfer) -> None:
        """Prepare for a transfer that is about to start. No step reads the pages that it loads until it is done."""
        if self.kv_in_ram and transfer.load:
            for file in transfer.files:
                for place, number in file.parts:
                    if place is Place.PAGE:
                        self.kv_in_ram.invalidate(number)

    def apply(self, copy: Copy) -> None:
        source, target = MOVES[copy.move]
        if self.kv_in_ram and target in self.split_pools:
            source_parts = None if source is None else self.split_pools[source].parts(copy.source)
            self.kv_in_ram.copy(self.split_pools[target].parts(copy.target), source_parts)
            if target is Place.PAGE:
                self.kv_in_ram.invalidate(copy.target)
        elif source is None:
            self.pools[target][copy.target].zero_()
        else:
            self.pools[target][copy.target].copy_(self.pools[source][copy.source], non_blocking=True)

    def save_part(self, save: Copy, states: list[State]) -> None:
        """Copy some neighbouring layers' share of a sequence slot to a checkpoint."""
        if saved := _of_kind(states, PerSequence):
            part = slice(self.starts_in_slot[saved[0]], self.starts_in_slot[saved[-1]] + _size(saved[-1]))
            self.checkpoints[save.target][part].copy_(self.seq_slots[save.source, part], non_blocking=True)


def _of_kind(states: list[State], kind: type[State]) -> list[State]:
    return [state for state in states if isinstance(state, kind)]


def _indexed(states: list[State]) -> list[Paged]:
    """Return the states that a cache of blocks can serve. Their blocks have one size, and never straddle pages."""
    found = [state for state in states if isinstance(state, Paged) and state.block_size]
    found = [state for state in found if PAGE_TOKENS % state.block_size == 0]
    return [state for state in found if state.block_size == found[0].block_size]


def _segments(paged: list[State], indexed: list[Paged]) -> list[Segment]:
    """Return where each state lies if the indexed ones are in RAM."""
    segments = []
    ends = {True: 0, False: 0}
    for state in paged:
        in_ram = state in indexed
        segments.append(Segment(in_ram, ends[in_ram], ends[in_ram] + _size(state)))
        ends[in_ram] += _size(state)
    return segments


def _size(state: State) -> int:
    """Return the bytes that a state takes of a page or slot."""
    size = prod(state.shape) * state.dtype.itemsize
    return size + -size % STATE_ALIGNMENT


def _offsets(states: Sequence[State]) -> list[int]:
    """Return where each state starts in a page or slot, and last the size of one."""
    return [0, *accumulate(map(_size, states))]


def _bind(states: Sequence[State], memory: Tensor) -> None:
    """Give each state its columns of every page or slot."""
    for state, start in zip(states, _offsets(states), strict=False):
        values = memory[:, start:].view(state.dtype)
        state.tensor = values[:, : prod(state.shape)].unflatten(1, state.shape)
