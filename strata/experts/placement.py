"""Which experts hold the GPU's slots. The logic is C++, because the dispatcher runs it while the GPU waits."""

from dataclasses import dataclass

import numpy as np

import strata.kernels.cpu._native as native
from strata.kernels.mailbox import ELSEWHERE, LATER, ROUTE, STREAM, STREAM_ROUTED, UPLOAD

assert native.MAILBOX_CODES == (ROUTE, STREAM, STREAM_ROUTED, UPLOAD, ELSEWHERE, LATER)

HALF_LIFE = 64.0  # tokens


@dataclass(frozen=True)
class Statistics:
    """Totals since `fill`. A route is one row's choice of one expert."""

    routes: int
    hits: int  # routes to a resident expert
    computed: int  # routes left to the CPU
    uploads: int  # experts uploaded for the request that missed them
    early_uploads: int
    early_used: int  # early uploads that the next request used
    streamed: int  # experts uploaded by `stream`


class Placement:
    """A layer is (experts, pool); layers whose experts have one size share a pool, and `pools` has their slot counts.

    An expert's score is its number of routes, halved for every `half_life` tokens that its layer sees: infinity is
    LFU, and 1 or less is LRU. One request is worth a half-life of tokens at most. A new expert takes an empty slot, or
    else the pool's lowest-scored one that the request does not use. With `ring`, placement is frozen: the last
    `ring[p]` slots of pool p serve `stream` alone, and the others change only in `fill`.

    Tables are as in `mailbox.py`. Any thread may call; a bad argument raises ValueError and changes nothing.
    """

    def __init__(
        self,
        layers: list[tuple[int, int]],
        pools: list[int],
        half_life: float = HALF_LIFE,
        ring: list[int] | None = None,
    ) -> None:
        self.layers = layers
        self.native = native.Placement(layers, pools, half_life, ring)

    @property
    def upload_share(self) -> float:
        """Of the distinct misses of `route`, in the long run; 0 at first."""
        return self.native.upload_share

    @upload_share.setter
    def upload_share(self, share: float) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"the share of uploads must be from 0 to 1, not {share}")
        self.native.upload_share = share

    @property
    def balancing(self) -> bool:
        """Whether routes of many misses lean away from `upload_share`, as `rebalance` has taught; not at first."""
        return self.native.balancing

    @balancing.setter
    def balancing(self, on: bool) -> None:
        self.native.balancing = on

    @property
    def prefetch(self) -> int:
        """The most early uploads of one `route`, which adds one for every 512 guesses; 0 at first."""
        return self.native.prefetch

    @prefetch.setter
    def prefetch(self, count: int) -> None:
        if count < 0:
            raise ValueError(f"cannot prefetch {count} experts")
        self.native.prefetch = count

    def fill(self, counts: list[np.ndarray] | None) -> list[np.ndarray]:
        """Starts afresh from a profile, worth one half-life at most, and returns each layer's slots to upload."""
        tables = self.native.fill(None if counts is None else [each.astype(np.int64).tolist() for each in counts])
        return [np.array(table, np.int32) for table in tables]

    def route(self, layer: int, ids: np.ndarray, guesses: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """`slots` and `early` for (rows, used) choices. Misses with most rows, then the best-scored, are uploaded.

        The last layer's guesses are ignored, and its `early` is empty.
        """
        arrays = [
            np.ascontiguousarray(np.atleast_2d([] if each is None else each), np.int32) for each in (ids, guesses)
        ]
        choices = [native.Choices(array.ctypes.data, *array.shape) for array in arrays]
        slots, early = self._table(layer), self._table(layer + 1)
        self.native.route(layer, *choices, slots.ctypes.data, early.ctypes.data)
        return slots, early

    def rebalance(self, cpu_was_late: bool) -> None:
        """After a `route`: later ones of about as many rows give a little less to the side that finished last."""
        self.native.rebalance(cpu_was_late)

    def stream(self, layer: int, first: int, last: int, routed: np.ndarray | None = None) -> np.ndarray:
        """Gives a slot to each expert from `first` to before `last`, and spares those of the previous `stream`.

        A range of up to half the pool, or half the ring, always fits. `routed` says which of the layer's are needed.
        """
        slots = self._table(layer)
        flags = np.broadcast_to(1 if routed is None else routed, slots.shape).astype(np.int32)
        self.native.stream(layer, first, last, flags.ctypes.data, slots.ctypes.data)
        return slots

    def counts(self) -> list[np.ndarray]:
        """Each expert's routes without decay, the profile's included."""
        return [np.array(each, np.int64) for each in self.native.counts()]

    def statistics(self) -> Statistics:
        return Statistics(*self.native.statistics())

    def _table(self, layer: int) -> np.ndarray:
        return np.empty(self.native.experts(layer), np.int32)
