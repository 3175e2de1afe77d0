"""The values of a sequence's last tokens: in this step's rows, or else in a ring."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.interface import Recent


class Ring(NamedTuple):
    """A Recent, as kernels take it."""

    fresh: Tensor
    ring: Tensor
    fresh_stride: tl.constexpr
    slot_stride: tl.constexpr
    ring_stride: tl.constexpr
    length: tl.constexpr
    width: tl.constexpr


def ring(recent: Recent) -> Ring:
    sizes = recent.fresh.stride(0), *recent.ring.stride()[:2], *recent.ring.shape[1:]
    return Ring(recent.fresh, recent.ring, *map(tl.constexpr, sizes))


@triton.jit
def ring_place(R: tl.tuple, slot: tl.tensor, position: tl.tensor) -> tl.tensor:
    return R.ring + slot.to(tl.int64) * R.slot_stride + position % R.length * R.ring_stride


@triton.jit
def recall(
    R: tl.tuple, slots: tl.tensor, row: tl.tensor, slot: tl.tensor, position: tl.tensor, back: tl.tensor
) -> tl.tensor:
    """The places of the tokens that lie `back` before the row's own. Any before the first get the first's."""
    back = tl.minimum(back, position)
    is_fresh = tl.load(slots + row - back, row >= back, -2) == slot
    return tl.where(
        is_fresh, R.fresh + (row - back).to(tl.int64) * R.fresh_stride, ring_place(R, slot, position - back)
    )


@triton.jit
def remember(R: tl.tuple, positions: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    slot, later = tl.load(slots + row), row + R.length
    if (slot >= 0) & (tl.load(slots + later, later < tl.num_programs(0), -2) != slot):
        values = tl.load(R.fresh + row.to(tl.int64) * R.fresh_stride + columns, columns < R.width)
        tl.store(ring_place(R, slot, tl.load(positions + row)) + columns, values, columns < R.width)
