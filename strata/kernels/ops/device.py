"""What a back end says of its device, how it loads weights, and how it captures graphs."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from strata.kernels.types import T, Weight
from strata.kernels.workspace import Workspace
from strata.weights.stored import StoredTensor


class DeviceOps(ABC):
    """The operations that prepare steps, and are never part of one."""

    device: torch.device
    has_vram = False  # Without VRAM, a Weight may also be made from the file's own bytes, without `load_matrices`.
    captures_graphs = True  # Whether `capture` may be called.
    operations_run = 0  # A back end that computes on the calling thread counts them, as a sign of progress.
    workspace: Workspace | None = None

    @property
    def fingerprint(self) -> str:
        """Name all that decides how this back end rounds. Stored files are named by it, so it must not change."""
        return "cpu "

    def set_batch_invariant(self, rows: int) -> None:  # noqa: B027
        """Make each row's bits independent of the other rows, in steps of up to so many. Only a GPU has to act."""

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a buffer of a step. Torch provides it unless a workspace has room for it."""
        buffer = self.workspace.empty(shape, dtype) if self.workspace else None
        return torch.empty(shape, dtype=dtype, device=self.device) if buffer is None else buffer

    @contextmanager
    def using(self, workspace: Workspace | None) -> Iterator[None]:
        """Make `empty` use a workspace for the length of a `with` block, in which no graph may be captured."""
        before = self.workspace
        self.workspace = workspace
        try:
            yield
        finally:
            self.workspace = before

    def working_bytes(self, step: Callable[[], object]) -> int:
        """Return the most VRAM that the step's buffers hold at once, without running a kernel."""
        return 0

    @abstractmethod
    def load_matrices(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        """Load matrices that share an input onto the device. Neighbours of one type may be joined into one Weight."""

    def load_embedding(self, stored: StoredTensor) -> Weight:
        """Load a matrix that only `embed` reads, a few rows at a time. A GPU may keep it in pinned RAM."""
        return self.load_matrices(stored)[0]

    def map_table(self, stored: StoredTensor) -> Weight:
        """Describe a table that only `fetch_rows` reads. It stays in its memory-mapped file."""
        with warnings.catch_warnings(action="ignore"):  # Torch warns that the mapping is read-only.
            return Weight.of(stored, torch.from_numpy(stored.data))

    def compile(self, steps: Callable[[], object]) -> None:  # noqa: B027
        """Compile the kernels that `steps` would run, without running them. Most back ends have nothing to do."""

    @abstractmethod
    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Capture the operations that `step` calls as a graph, without running them. Return a function that replays it.

        That function returns what `step` did: the same tensors, filled anew, and valid until any graph is replayed.
        Tensors that were made outside `step` must outlive the graph.
        """
