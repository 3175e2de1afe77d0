"""Which experts lie in VRAM and in RAM. The logic is C++, because the dispatcher runs it while the GPU waits."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.experts.division import PoolDivision
from strata.kernels import mailbox

assert native.MAILBOX_CODES == (
    mailbox.ROUTE,
    mailbox.STREAM,
    mailbox.STREAM_ROUTED,
    mailbox.NO_PREDICTION,
    mailbox.PREDICTED_FOR_UPLOADS,
    mailbox.PREDICTED_FOR_READS,
    mailbox.UPLOAD,
    mailbox.ELSEWHERE,
    mailbox.LATER,
    mailbox.FAILED,
)

SEED_ROWS = 256  # The routes of so many of a prompt's last tokens decide which experts its reply starts with.


class Scoring(NamedTuple):
    """An expert's score mixes two counts of its routes, each of which halves after so many of its layer's tokens.

    Some models keep to the same experts for a while, and some only have favourites. So the mixture is learned.
    """

    half_life: float = 16  # That of the recent counts. With them alone, infinity is LFU, and 1 or less is LRU.
    lasting_half_life: float = 1024
    recent_weight: float = 0.5  # The recent counts start with this share of the score.
    learning_rate: float = 0.002  # For each token and layer.


DEFAULT_SCORING = Scoring()


@dataclass(frozen=True)
class Statistics:
    """Totals since `restart`. A route is one row's choice of one expert."""

    routes: int
    hits: int  # These routes led to an expert in VRAM.
    computed: int  # These were left to the CPU.
    uploads: int  # So many experts were uploaded for the request that missed them.
    prefetched: int  # These were uploaded for the next layer.
    prefetches_used: int  # The next request used so many of those.
    streamed: int  # These were uploaded by `stream`.
    file_routes: int  # These of the CPU's routes led to an expert that was not in RAM yet.


class Occupancy(NamedTuple):
    """The number of a pool's experts in each tier."""

    vram: int
    ram: int
    duplicates: int  # These are in both.
    uploads: int  # So many have been uploaded since the tiers were filled.


class Placement:
    """A layer is (experts, pool), where layers whose experts have one size share a pool.

    A new expert takes an empty slot, or else the pool's lowest-scored one that the request does not use. One request
    adds a half-life of tokens to the recent counts at most. tiers.h says how RAM and the file come in.

    Tables are as in `mailbox.py`. Any thread may call. A bad argument raises ValueError and changes nothing.
    """

    def __init__(
        self,
        layers: list[tuple[int, int]],
        pools: list[PoolDivision],
        scoring: Scoring = DEFAULT_SCORING,
        frozen: bool = False,
        reader: native.ExpertReader | None = None,
    ) -> None:
        """If it is `frozen`, only `stream` changes VRAM, and only outside the frozen slots.

        Without a `reader`, every expert is taken to lie in RAM under its own number.
        """
        self.layers = layers
        self.frozen = frozen
        sizes = [
            native.PoolSizes(each.vram_slots, each.frozen_slots, each.ram_slots, each.stream_slots) for each in pools
        ]
        self.native = native.Placement(layers, sizes, native.Scoring(*scoring), frozen, reader)

    @property
    def upload_share(self) -> float:
        """The share of the distinct misses that `route` uploads in the long run. It starts as 0."""
        return self.native.upload_share

    @upload_share.setter
    def upload_share(self, share: float) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"the share of uploads must be from 0 to 1, not {share}")
        self.native.upload_share = share

    @property
    def balancing(self) -> bool:
        """Whether routes of many misses lean away from `upload_share`, as `rebalance` has taught."""
        return self.native.balancing

    @balancing.setter
    def balancing(self, on: bool) -> None:
        self.native.balancing = on

    @property
    def prefetch(self) -> int:
        """The most prefetches of one `route`. A long step adds as many as PCIe has time for. It starts as 0."""
        return self.native.prefetch

    @prefetch.setter
    def prefetch(self, count: int) -> None:
        if count < 0:
            raise ValueError(f"cannot prefetch {count} experts")
        self.native.prefetch = count

    @property
    def recent_weight(self) -> float:
        """The recent counts' share of the scores, as it has been learned since `restart`."""
        return self.native.learned_weight()

    def restart(self, counts: list[np.ndarray] | None) -> None:
        """Start afresh from a profile, which is worth one half-life at most, and decide what each tier is to hold.

        `fill_vram` and then `fill_ram` must follow for every layer. No step may be in flight.
        """
        self.native.restart(None if counts is None else [layer.astype(np.int64).tolist() for layer in counts])

    def fill_vram(self, layer: int) -> np.ndarray:
        """Return a layer's expert slots. Call it until it asks for no upload, and finish each call's uploads first."""
        slots = self._table(layer)
        self.native.fill_vram(layer, slots.ctypes.data)
        return slots

    def fill_ram(self, layer: int) -> None:
        self.native.fill_ram(layer)

    def route(self, layer: int, ids: np.ndarray, predicted: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return `slots` and `prefetch_slots` for choices of the shape (rows, top_k).

        The misses with most rows, and then the best-scored, are uploaded. Misses that are not in RAM go to the CPU, and
        are being read on return. The last layer's prediction is ignored.
        """
        arrays = [
            np.ascontiguousarray(np.atleast_2d([] if each is None else each), np.int32) for each in (ids, predicted)
        ]
        choices = [native.Choices(array.ctypes.data, *array.shape) for array in arrays]
        slots = self._table(layer)
        prefetch_slots = self._table(layer + 1)
        self.native.route(layer, *choices, slots.ctypes.data, prefetch_slots.ctypes.data)
        return slots, prefetch_slots

    def rebalance(self, cpu_was_late: bool) -> None:
        """After a `route`, make later ones of about as many rows give a little less to the side that finished last."""
        self.native.rebalance(cpu_was_late)

    def stream(self, layer: int, first: int, last: int, routed: np.ndarray | None = None) -> np.ndarray:
        """Give a slot to each expert from `first` to before `last`, and spare those of the previous `stream`.

        A range of up to half the pool, or half the ring, always fits. `routed` says which of the layer's are needed.
        """
        slots = self._table(layer)
        flags = np.broadcast_to(1 if routed is None else routed, slots.shape).astype(np.int32)
        self.native.stream(layer, first, last, flags.ctypes.data, slots.ctypes.data)
        return slots

    def wait_for(self, layer: int, expert: int) -> None:
        """Return once an expert that `route` or `stream` has placed in RAM has been read."""
        self.native.wait_for(layer, expert)

    def exchange_fixed(self, layer: int) -> None:
        """Let the fixed part of the layer's pool follow the routing by one expert, if that is worth a read."""
        self.native.exchange_fixed(layer)

    def resize(self, pool: int, slots: range) -> None:
        """Leave a pool these of its expert slots. The experts in the slots that go are evicted."""
        self.native.resize(pool, slots.start, slots.stop)

    def set_workspace(self, pool: int, num_slots: int) -> None:
        """Say that every prompt borrows a pool's first slots. Experts that are put there stay out of the fixed part."""
        self.native.set_workspace(pool, num_slots)

    def observe(self, layer: int, ids: np.ndarray) -> None:
        """Add choices of the shape (rows, top_k) to the scores, as `route` would, but move no expert."""
        ids = np.ascontiguousarray(ids, np.int32)
        self.native.observe(layer, native.Choices(ids.ctypes.data, *ids.shape))

    def choose_seeds(self) -> None:
        """Decide that the best-scored experts in RAM are to have slots, and evict those that make way for them.

        `fill_vram` must follow for every layer. No step may be in flight.
        """
        self.native.choose_seeds()

    def ram_slots(self, layer: int) -> Tensor:
        """Return a live view of each expert's RAM slot, or -1. It is valid for as long as this placement is."""
        table = (ctypes.c_int32 * self.native.num_experts(layer)).from_address(self.native.ram_slots(layer))
        return torch.frombuffer(table, dtype=torch.int32)

    def counts(self) -> list[np.ndarray]:
        """Return each expert's routes without decay, the profile's included."""
        return [np.array(layer, np.int64) for layer in self.native.counts()]

    def statistics(self) -> Statistics:
        return Statistics(*self.native.statistics())

    def occupancy(self) -> list[Occupancy]:
        return [Occupancy(*pool) for pool in self.native.occupancy()]

    def _table(self, layer: int) -> np.ndarray:
        return np.empty(self.native.num_experts(layer), np.int32)
