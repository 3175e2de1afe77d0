"""The small kernels between the matrix products, one program to a row."""

import triton
import triton.language as tl

from strata.kernels.gpu.activations import SWIGLU, activated, emit
from strata.kernels.gpu.formats import load_tile
from strata.kernels.gpu.intrinsics import await_inputs


@triton.jit
def feed(
    tokens: tl.tensor, positions: tl.tensor, slots: tl.tensor, last: tl.tensor, lengths: tl.tensor, ended: tl.tensor
) -> None:
    row = tl.program_id(0)
    await_inputs()
    token, slot = tl.load(tokens + row), tl.load(slots + row)
    tl.debug_barrier()
    if token < 0:
        tl.store(tokens + row, tl.load(last + slot))
        tl.store(positions + row, tl.load(lengths + slot))
        tl.store(slots + row, -1, tl.load(ended + slot) != 0)


@triton.jit
def embed(
    out: tl.tensor, tokens: tl.tensor, table: tl.tensor, scale: float, TYPE: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    await_inputs()
    source = table + tl.load(tokens + row).to(tl.int64) * STRIDE + tl.zeros((1,), tl.int32)
    columns = (start + tl.arange(0, BLOCK))[None, :]
    values = load_tile(source, start, TYPE, WIDTH, BLOCK).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * scale, columns < WIDTH)


@triton.jit
def norm(
    out: tl.tuple, residual: tl.tensor, weight: tl.tensor, eps: float, update: tl.tensor, scale: float, pick: tl.tensor,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    factors = tl.load(weight + columns, inside, 0.0)
    await_inputs()
    row = tl.program_id(0) if pick is None else tl.maximum(tl.load(pick + tl.program_id(0)), 0)
    x = tl.load(residual + row * WIDTH + columns, inside, 0.0)
    if update is not None:
        total = tl.zeros_like(x)
        for part in tl.static_range(PARTS):
            total += tl.load(update + (row.to(tl.int64) * PARTS + part) * WIDTH + columns, inside, 0.0)
        x += scale * total
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * factors
    if update is not None and pick is None:  # after the sum, when every thread that holds a copy has read its own
        tl.store(residual + row * WIDTH + columns, x, inside)
    emit(out, tl.program_id(0), 0, normed, WIDTH)


@triton.jit
def activate(out: tl.tuple, x: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    columns = start + tl.arange(0, BLOCK)
    SKIP: tl.constexpr = WIDTH if ACTIVATION == SWIGLU else 0
    at = x + row.to(tl.int64) * (SKIP + WIDTH) + columns
    await_inputs()
    gate, up = tl.load(at, columns < WIDTH, 0.0), tl.load(at + SKIP, columns < WIDTH, 0.0)
    emit(out, row, start, activated(gate, up, ACTIVATION), WIDTH)


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Integers that sort as the floats do."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def route(
    ids: tl.tensor, weights: tl.tensor, logits: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr, USED: tl.constexpr
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    LOWEST: tl.constexpr = -(2**31)
    await_inputs()
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    padding = tl.load(slots + row) < 0
    keys, rank = tl.where(expert < EXPERTS, ordered(scores), LOWEST), tl.full(expert.shape, USED, tl.int32)
    for place in tl.static_range(USED):  # on integers, since a warp reduces those in one instruction
        best = expert == tl.min(tl.where((keys == tl.max(keys)) & (rank == USED), expert, EXPERTS))
        keys, rank = tl.where(best, LOWEST, keys), tl.where(best, place, rank)
    chosen = rank < USED
    shares = tl.where(chosen, tl.exp(scores - tl.max(scores)), 0.0)
    tl.store(ids + row * USED + rank, tl.where(padding, -1, expert), chosen)
    tl.store(weights + row * USED + rank, shares / tl.sum(shares), chosen)
