"""A residual of several streams."""

from abc import ABC

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.activations import emit, pointers
from strata.kernels.gpu.base import GpuBase
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.quick import cdiv, next_power_of_2
from strata.kernels.gpu.rowwise import sum_parts, whole_row
from strata.kernels.interface import Activations, Mixing


@triton.jit
def merge(
    out: tl.tuple, merged: tl.tensor, streams: tl.tensor, weight: tl.tensor, eps: float, updates: tl.tuple,
    shares: tl.tensor, pick: tl.tensor, TOGETHER: tl.constexpr, PARTS: tl.constexpr, SOURCES: tl.constexpr,
    SHARES_STRIDE: tl.constexpr, MIXED: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    factors: tl.tuple = ()
    for i in tl.static_range(COUNT):
        factors += (tl.load(weight + i * WIDTH + columns, inside, 0.0),)
    await_inputs()
    row = index if pick is None else tl.maximum(tl.load(pick + index), 0).to(tl.int64)
    old: tl.tuple = ()
    for i in tl.static_range(COUNT):
        old += (tl.load(streams + (row * SOURCES + i % SOURCES) * WIDTH + columns, inside, 0.0),)
    update, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(len(updates)):
        update += sum_parts(updates[i], row, columns, inside, PARTS[i], WIDTH)
    new: tl.tuple = ()
    for i in tl.static_range(COUNT):
        x = tl.zeros((BLOCK,), tl.float32) if MIXED else old[i]
        for source in tl.static_range(COUNT if MIXED else 0):
            x += tl.load(shares + row * SHARES_STRIDE + (1 + source) * COUNT + i) * old[source]
        if len(updates) > 0:
            x += 2 * tl.sigmoid(tl.load(shares + row * SHARES_STRIDE + i)) * update
        new, squares = new + (x,), squares + x * x  # noqa: RUF005
    mean = tl.sum(squares) / (COUNT * WIDTH)
    for i in tl.static_range(COUNT):
        shrink = tl.rsqrt((mean if TOGETHER else tl.sum(new[i] * new[i]) / WIDTH) + eps)
        tl.store(merged + (index * COUNT + i) * WIDTH + columns, new[i], inside)
        emit(out, index, i * WIDTH, new[i] * shrink * factors[i], COUNT * WIDTH, WIDTH)


@triton.jit
def blend(
    out: tl.tuple, normed: tl.tensor, gates: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    await_inputs()
    for i in tl.static_range(COUNT):
        at = (row * COUNT + i) * WIDTH + columns
        total += tl.load(normed + at, columns < WIDTH, 0.0) * tl.sigmoid(tl.load(gates + at, columns < WIDTH, 0.0))
    emit(out, row, start, total, WIDTH)


@triton.jit
def mixing_logits(logits: tl.tensor, scales: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(logits + at, inside, 0.0) * tl.load(scales + at, inside, 0.0) + tl.load(bias + at, inside, 0.0)


@triton.jit
def collapse(
    out: tl.tuple, shares: tl.tensor, streams: tl.tensor, logits: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    floor: float, weight: tl.tensor, eps: float, ITERATIONS: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A second program for each row makes its shares meanwhile."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    WRITTEN: tl.constexpr = COUNT + COUNT * COUNT if ITERATIONS else 0
    factors = tl.load(weight + columns, columns < WIDTH, 0.0)
    logits += row * (COUNT + WRITTEN)
    await_inputs()
    if tl.program_id(1) == 0:
        x = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(COUNT):
            share = tl.sigmoid(mixing_logits(logits, scales, bias, i, row >= 0)) + floor
            x += share * tl.load(streams + (row * COUNT + i) * WIDTH + columns, columns < WIDTH, 0.0)
        emit(out, row, 0, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * factors, WIDTH)
    elif ITERATIONS > 0:
        stream = tl.arange(0, triton.next_power_of_2(COUNT))
        real = stream < COUNT
        tl.store(shares + row * WRITTEN + stream, mixing_logits(logits, scales, bias, COUNT + stream, real), real)
        at, inside = (1 + stream[:, None]) * COUNT + stream[None, :], real[:, None] & real[None, :]
        mixes = tl.where(real[None, :], mixing_logits(logits, scales, bias, COUNT + at, inside), -float("inf"))
        mixes = tl.exp(mixes - tl.max(mixes, 1, keep_dims=True))
        mixes = tl.where(inside, mixes / tl.sum(mixes, 1, keep_dims=True) + floor, 0.0)
        mixes /= tl.sum(mixes, 0, keep_dims=True) + floor
        for _ in range(ITERATIONS - 1):
            mixes /= tl.sum(mixes, 1, keep_dims=True) + floor
            mixes /= tl.sum(mixes, 0, keep_dims=True) + floor
        tl.store(shares + row * WRITTEN + at, mixes, inside)


class StreamKernels(GpuBase, ABC):
    def merge(
        self,
        streams: Tensor,
        weight: Tensor,
        eps: float,
        together: bool,
        updates: tuple[Tensor, ...] = (),
        shares: Tensor | None = None,
        pick: Tensor | None = None,
    ) -> tuple[Tensor, Activations]:
        rows, (count, width) = len(streams if pick is None else pick), weight.shape
        merged, out = self.empty(rows, count, width), self.activations(rows, count * width, width)
        sources, *parts = (each.shape[1:-1].numel() for each in (streams, *updates))
        sharing = (0, False) if shares is None else (shares.stride(0), shares.shape[1] > count)
        self.launch(
            merge, (rows,), pointers(out), merged, streams, weight, float(eps), updates, shares, pick, together,
            tuple(parts), sources, *sharing, count, width, **whole_row(width),
        )  # fmt: skip
        return merged, self.completed(out, width)

    def blend(self, normed: Activations, gates: Tensor, streams: int) -> Activations:
        rows, width = len(gates), gates.shape[1] // streams
        out, block = (
            self.activations(rows, width),
            128 if rows <= self.matvec_rows else min(512, next_power_of_2(width)),
        )
        self.launch(blend, (rows, cdiv(width, block)), pointers(out), normed.values, gates, streams, width, block)
        return out

    def collapse(
        self, streams: Tensor, logits: Tensor, mixing: Mixing, weight: Tensor, eps: float
    ) -> tuple[Activations, Tensor]:
        rows, count, width = streams.shape
        out, shares = self.activations(rows, width), self.empty(rows, logits.shape[1] - count)
        self.launch(
            collapse, (rows, 2 if mixing.iterations else 1), pointers(out), shares, streams, logits, mixing.scales,
            mixing.bias, float(mixing.eps), weight, float(eps), mixing.iterations, count, width, **whole_row(width),
        )  # fmt: skip
        return out, shares
