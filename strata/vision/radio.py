"""Nemotron's encoder: RADIO, with learned rows in front of the patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from strata.vision.encoder import Encoder
from strata.vision.tower import Tower
from strata.weights.projector import MERGE

MERGER_EPSILON = 1e-5  # no key records it


class RadioEncoder(Encoder):
    grid_positions, gelu = False, "none"

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        merged = MERGE**2 * self.width
        self.projection = tower.affine("v.patch_embd", self.width, 3 * self.projector.patch**2)
        tower.unused.pop("v.patch_embd.weight.1", None)  # for video
        self.prefix = tower.values("v.class_embd", -1, self.width)  # the CLS rows and the registers
        self.merger_norm = tower.values("mm.model.mlp.0.weight", merged)
        self.up = tower.affine("mm.model.mlp.1", -1, merged)
        self.merger_width = len(self.up.weight)
        self.down = tower.affine("mm.model.mlp.3", self.projector.width, self.merger_width)

    def positions(self, rows: int, columns: int) -> Tensor:
        """The table is stretched to a square over the longer side, and cropped."""
        side = max(rows, columns)
        centres = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=self.device)
        return self.sample(centres[:rows], centres[:columns], align_corners=False)

    def prefixed(self, patches: Tensor) -> Tensor:
        return torch.cat([self.prefix, patches])

    def merge(self, squares: Tensor) -> Tensor:
        hidden = F.linear(F.rms_norm(squares, squares.shape[1:], self.merger_norm, MERGER_EPSILON), *self.up)
        return F.linear(hidden.relu_().square_(), *self.down)
