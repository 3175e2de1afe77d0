"""What the encoders share: patches in, a stack of blocks, and each square of patches out as one token."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from strata.messages import Picture
from strata.models.loader import Count, Positive
from strata.vision.block import Block, Norm, Rotation
from strata.vision.tower import Affine, Tower
from strata.weights.projector import MERGE

SLACK = 1.1  # for the allocator's rounding, and small tensors
LIBRARY_BYTES = 34 << 20  # cuBLAS's workspaces


class Encoder(ABC):
    grid_positions: ClassVar[bool]  # the language model places a picture's rows by M-RoPE
    gelu: ClassVar[str]
    projection: Affine  # of a patch
    merger_width: int  # of the hidden layer in `merge`

    def __init__(self, tower: Tower) -> None:
        self.projector, self.width, self.device, self.dtype = tower.projector, tower.width, tower.device, tower.dtype
        self.most_tokens = tower.projector.most_tokens
        self.stages: int = tower.config.get("vision.block_count", Count)
        self.blocks = [Block(tower, f"v.blk.{index}", self.gelu) for index in range(self.stages)]
        self.norm = Norm(tower, "v.post_ln") if tower.has("v.post_ln.weight") else None
        self.table = tower.positions()
        mean = tower.config.get("vision.image_mean", tuple[float, float, float])
        deviation = tower.config.get("vision.image_std", tuple[Positive, Positive, Positive])
        self.mean, self.deviation = 255 * torch.tensor([mean, deviation], device=self.device).view(2, 3, 1, 1)

    @abstractmethod
    def positions(self, rows: int, columns: int) -> Tensor:
        """The embedding of each place in this grid of patches."""

    @abstractmethod
    def merge(self, squares: Tensor) -> Tensor:
        """The language model's row for each square of patches."""

    def prefixed(self, patches: Tensor) -> Tensor:
        return patches

    def rotation(self, rows: int, columns: int) -> Rotation | None:
        return None

    def encode(self, picture: Picture) -> Generator[None, None, Tensor]:
        """Yields between blocks, and never waits for the GPU. Returns a float32 row for each token."""
        rows, columns = MERGE * picture.rows, MERGE * picture.columns
        x = F.linear(self._patches(picture), *self.projection).add_(self.positions(rows, columns))
        x, rotation = self.prefixed(x), self.rotation(rows, columns)
        for index, block in enumerate(self.blocks):
            if index:
                yield
            x = block(x, rotation)
        x = (self.norm(x) if self.norm else x)[-rows * columns :]
        x = x.view(picture.rows, MERGE, picture.columns, -1).transpose(1, 2).reshape(picture.tokens, -1)
        return self.merge(x).float()

    def working_bytes(self) -> int:
        """The peak for the largest picture, result included. Each line is a phase, in bytes for each patch."""
        size, width, pixels, merged = self.dtype.itemsize, self.width, 3 * self.projector.patch**2, MERGE**2
        hidden, head = max(len(block.up.weight) for block in self.blocks), width // self.blocks[0].heads
        phases = [
            (1 + 3 * 4) * pixels,
            (size + 4 + 4) * width,
            size * 4 * width + ((4 + size) * 2 * width if self.grid_positions else size * 2 * width),
            size * (3 * width + hidden),
            size * 3 * width + (size * self.merger_width + (size + 4) * self.projector.width) // merged,
        ]
        rotation = 2 * 4 * head * self.grid_positions
        return int(SLACK * merged * self.most_tokens * (max(phases) + rotation)) + LIBRARY_BYTES

    def sample(self, downs: Tensor, acrosses: Tensor, align_corners: bool) -> Tensor:
        """The table of positions, bilinearly, at each pair of these coordinates from -1 to 1."""
        grid = torch.stack(torch.meshgrid(acrosses, downs, indexing="xy"), -1).expand(self.width, -1, -1, -1)
        return F.grid_sample(self.table, grid, padding_mode="border", align_corners=align_corners).flatten(1).T

    def _patches(self, picture: Picture) -> Tensor:
        """Row by row, each flattened as (channel, y, x)."""
        patch, side = self.projector.patch, self.projector.side
        # Always of one size, so that torch finds it among the memory that it has pinned before.
        staging = torch.empty(3 * side**2 * self.most_tokens, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        staging = staging[: len(picture.pixels)]
        staging.numpy()[:] = np.frombuffer(picture.pixels, np.uint8)
        image = staging.to(self.device, non_blocking=True).view(picture.height, picture.width, 3).permute(2, 0, 1)
        image = image.to(torch.float32, memory_format=torch.contiguous_format)
        if image.shape[1:] != (size := (picture.rows * side, picture.columns * side)):
            image = F.interpolate(image[None], size, mode="bicubic", antialias=True)[0]
        image = image.sub_(self.mean).div_(self.deviation).to(self.dtype)
        return image.view(3, -1, patch, size[1] // patch, patch).permute(1, 3, 0, 2, 4).reshape(-1, 3 * patch**2)
