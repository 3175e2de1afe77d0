"""VRAM for experts. Layers whose experts have the same types and shapes share a pool of slots."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from strata.experts.layer import Experts
from strata.kernels.interface import padded_row

STREAM_PARTS = 8  # streaming holds two parts of a layer at once, which should displace only a pool's coldest quarter


@dataclass(frozen=True)
class Pool:
    layers: list[int]
    shapes: list[tuple[int, int]]  # outputs and bytes in a row, for each matrix
    experts: int  # of all its layers

    @property
    def slot_bytes(self) -> int:
        return sum(outputs * row for outputs, row in self.shapes)

    def views(self, memory: Tensor) -> list[Tensor]:
        """The stacks of matrices in (slots, slot_bytes)."""
        starts = accumulate((outputs * row for outputs, row in self.shapes), initial=0)
        return [
            memory[:, start : start + shape[0] * shape[1]].unflatten(1, shape)
            for start, shape in zip(starts, self.shapes, strict=False)
        ]

    def allocate(self, slots: int, device: torch.device) -> list[Tensor]:
        return self.views(torch.zeros(max(1, slots), self.slot_bytes, dtype=torch.uint8, device=device))


def find_pools(layers: list[Experts]) -> list[Pool]:
    kinds = defaultdict(list)
    for index, layer in enumerate(layers):
        kinds[tuple((each.type, *each.data.shape[1:]) for each in layer.stored)].append(index)
    return [
        Pool(
            members,
            [(count, padded_row(row, type)) for type, count, row in kind],
            sum(layers[i].count for i in members),
        )
        for kind, members in kinds.items()
    ]


def total_bytes(pools: list[Pool]) -> int:
    return sum(pool.experts * pool.slot_bytes for pool in pools)


def stream_parts(experts: int, slots: int) -> list[range]:
    """A layer's experts in even runs that its pool can take."""
    count = -(-experts // max(1, slots // STREAM_PARTS))
    return [range(experts * part // count, experts * (part + 1) // count) for part in range(count)]
