"""The base class of the GPU back end's groups of operations."""

from abc import ABC

import torch

from strata.kernels.card import Card
from strata.kernels.gpu.activations import MATVEC_ROWS, allocate
from strata.kernels.gpu.runtime.launcher import Launcher
from strata.kernels.gpu.tuning.tiles import Tiles
from strata.kernels.ops import Kernels
from strata.kernels.specs import IDENTITY
from strata.kernels.types import Activations

CODE_BLOCK = 32  # Activations are quantised in blocks of so many columns.


class GpuBase(Kernels, ABC):
    """Holds the device, the launcher and the tile sizes, and allocates results."""

    has_vram = True
    # A "small step" has up to so many rows. In it, each row has the bits that it would have alone.
    matvec_rows = MATVEC_ROWS

    def __init__(self, device: torch.device, card: Card | None = None) -> None:
        """Pass a card only if the device is no GPU, as when kernels are compiled or interpreted without one."""
        self.device = device
        self.card = card or Card.of(device)
        self.launch = Launcher(self.card)
        self.tiles = Tiles(self.card)
        self.captures_graphs = device.type == "cuda"  # Triton's interpreter cannot capture graphs.

    @property
    def fingerprint(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)} " if self.device.type == "cuda" else "cpu "

    def set_batch_invariant(self, rows: int) -> None:
        """Only the mat-vec kernels round alike in any batch."""
        self.matvec_rows = rows

    def activations(self, rows: int, in_features: int, piece: int = 0) -> Activations:
        """Allocate the input of a matrix product, for a kernel whose programs each write `piece` columns.

        A block of codes must not straddle two pieces. If one would, only floats are allocated, and the caller must
        pass the result through `completed`.
        """
        if piece % CODE_BLOCK:
            return Activations(self.empty(rows, in_features))
        return allocate(rows, in_features, rows <= self.matvec_rows, self)

    def completed(self, out: Activations, piece: int) -> Activations:
        """Add the forms that products read, if `activations` had to leave them out."""
        return self.activate(out.values, IDENTITY) if piece % CODE_BLOCK else out
