"""The encoder of Qwen3.5 and later, whose attention is rotated by the row and the column of each patch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from strata.vision.block import Rotation
from strata.vision.encoder import Encoder
from strata.vision.tower import Tower
from strata.weights.projector import MERGE

ROPE_BASE = 10000.0


class QwenEncoder(Encoder):
    grid_positions, gelu = True, "tanh"

    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        shape, head = (self.width, 3 * self.projector.patch**2), self.width // self.blocks[0].heads
        tower.require(head % 4 == 0, f"heads of {head} values cannot be rotated in two directions")
        self.projection = tower.affine("v.patch_embd", *shape)
        self.projection.weight.add_(tower.values("v.patch_embd.weight.1", *shape))  # a picture is two equal frames
        self.frequencies = ROPE_BASE ** -(torch.arange(head // 4, device=self.device) / (head // 4))
        self.up = tower.affine("mm.0", -1, MERGE**2 * self.width)
        self.merger_width = len(self.up.weight)
        self.down = tower.affine("mm.2", self.projector.width, self.merger_width)

    def positions(self, rows: int, columns: int) -> Tensor:
        downs, acrosses = (torch.linspace(-1, 1, count, device=self.device) for count in (rows, columns))
        return self.sample(downs, acrosses, align_corners=True)

    def rotation(self, rows: int, columns: int) -> Rotation:
        places = torch.meshgrid(*(torch.arange(count, device=self.device) for count in (rows, columns)), indexing="ij")
        angles = (torch.stack(places, -1)[..., None] * self.frequencies).view(rows * columns, 1, 1, -1)
        return torch.cat([angles, angles], -1).cos_(), torch.cat([-angles, angles], -1).sin_()

    def merge(self, squares: Tensor) -> Tensor:
        return F.linear(torch.ops.aten.gelu_(F.linear(squares, *self.up)), *self.down)
