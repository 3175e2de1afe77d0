"""The one owner of all routed experts of a model. The runner talks to this, and never asks where an expert is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

from torch import Tensor

from strata.experts.layer import Experts, Finish, RoutedRows
from strata.messages import ExpertStats


@dataclass(frozen=True)
class ExpertPlan:
    """The bytes of experts that each tier holds. An expert that is in two tiers counts in both."""

    vram: int = 0
    ram: int = 0
    file: int = 0  # These are in neither of the others, and are read from the model's file when they are needed.
    offloaded: bool = False  # Whether VRAM is a cache of expert slots, and the CPU computes some of the misses.


class StepTimer(Protocol):
    """Runs real steps, by which a store can choose its settings."""

    max_rows: int

    def time_step(self, rows: int, seed: int) -> float:
        """Return the seconds of a step of so many random tokens."""

    def forget_graphs(self) -> None:
        """Drop the captured steps, after a change to the kernels that a step launches."""


@runtime_checkable
class LayerwiseExperts(Protocol):
    """A store that can run many chunks through a layer with one upload of its experts."""

    def begin_layer(self, index: int) -> None:
        """Start the layer's first upload, which runs beside whatever is queued until `sum_layer`."""

    def sum_layer(self, index: int, chunks: list[RoutedRows], sums: list[Tensor]) -> None:
        """Add the weighted outputs of each chunk's experts to its sums, which are (rows, 1, hidden_size)."""

    def seed(self) -> None:
        """Fill the slots with the experts that the last rows of each `sum_layer` chose. The device must be idle."""


class ExpertStore(ABC):
    """Only `start` has to be given. The other methods do nothing where all experts stay in one place."""

    # Whether a prefill chunk of any size brings nearly all experts to the device, so that small chunks do not pay.
    prefers_full_chunks = False

    def __init__(self, layers: list[Experts]) -> None:
        self.layers = layers

    def bind(self) -> None:
        """Make the layers call this store."""
        for index, layer in enumerate(self.layers):
            layer.bind(partial(self.start, index))

    @abstractmethod
    def start(self, index: int, rows: RoutedRows) -> Finish:
        """Queue the work of one layer's experts."""

    def load(self) -> None:  # noqa: B027
        """Fill the tiers. Until then, steps can be compiled but not run, and the compiler can use the RAM."""

    def begin_step(self) -> None:  # noqa: B027
        """Prepare for a step that is about to be launched."""

    def end_step(self) -> None:  # noqa: B027
        """Note that a step's results have arrived, or raise RunnerError if its experts failed."""

    def in_every_mode(self, run_steps: Callable[[], None]) -> None:
        """Call `run_steps` under each setting that `calibrate` may choose and that needs other kernels."""
        run_steps()

    def calibrate(self, timer: StepTimer) -> None:  # noqa: B027
        """Choose the settings that depend on the machine."""

    def reset(self) -> None:  # noqa: B027
        """Forget the routing of the warm-up. No step may be in flight."""

    def resize_vram(self, byte_ranges: list[range]) -> None:  # noqa: B027
        """Keep each pool's expert slots within these of its bytes, since the rest is lent. The device must be idle."""

    def progress(self) -> int:
        """Return a count that changes for as long as the work on a slow step goes on. Any thread may call this."""
        return 0

    def stats(self) -> ExpertStats | None:
        """Return the hits and the bytes of each tier, or None if experts never move."""
        return None

    def save(self, closing: bool) -> None:  # noqa: B027
        """Keep what has been learnt of the routing for the next start. It is called while idle, and at exit."""
