"""What carries tokens and hidden rows from one step to the next, without the host."""

import triton
import triton.language as tl

from strata.kernels import interface
from strata.kernels.gpu.activations import emit
from strata.kernels.gpu.intrinsics import await_inputs

WINDOW = tl.constexpr(interface.WINDOW)
LEAST_MATCH, MAX_MATCH = tl.constexpr(interface.MATCHES[0]), tl.constexpr(interface.MATCHES[-1])
POSITION_BITS = tl.constexpr(27)


@triton.jit
def open_span(spans: tl.tensor, slots: tl.tensor, span: tl.tensor) -> tuple:
    """Its first row, its count and its slot. Padding has the count 0."""
    first = tl.load(spans + 2 * span)
    slot = tl.load(slots + first)
    return first.to(tl.int64), tl.where(slot < 0, 0, tl.load(spans + 2 * span + 1)), slot.to(tl.int64)


@triton.jit
def feed(
    tokens: tl.tensor, positions: tl.tensor, slots: tl.tensor, ranks: tl.tensor, spans: tl.tensor, last: tl.tensor,
    lengths: tl.tensor, ended: tl.tensor, proposals: tl.tensor,
) -> None:  # fmt: skip
    span, offset = tl.program_id(0), tl.arange(0, WINDOW)
    first, count, slot = open_span(spans, slots, span)
    row, inside, wanted = first + offset, offset < count, (count > 0) & (tl.load(tokens + first) < 0)
    ahead = tl.maximum(tl.load(ranks + row, inside, 0) - 1, 0)
    await_inputs()
    if wanted:
        token = tl.load(tl.where(ahead > 0, proposals + slot * WINDOW + ahead - 1, last + slot))
        live = inside & (token >= 0) & (tl.load(ended + slot) == 0)
        tl.debug_barrier()
        tl.store(tokens + row, tl.maximum(token, 0), inside)
        tl.store(positions + row, tl.load(lengths + slot) + ahead, inside)
        tl.store(slots + row, tl.where(live, slot, -1), inside)
        tl.store(spans + 2 * span + 1, tl.sum(live.to(tl.int32)))


@triton.jit
def pair(
    out: tl.tuple, x: tl.tensor, hidden: tl.tensor, before: tl.tensor, norms: tl.tensor, eps: float, slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr, STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, side, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row, stream, inside = index // STREAMS, index % STREAMS, columns < WIDTH
    factors = tl.load(norms + side * (1 + stream) * WIDTH + columns, inside, 0.0)
    slot = tl.load(slots + row)
    first = tl.load(slots + row - 1, row > 0, -2) != slot
    await_inputs()
    if side == 0:
        y = tl.load(x + row * WIDTH + columns, inside, 0.0)
    else:
        y = tl.load(before + tl.maximum(slot, 0).to(tl.int64) * SLOT_STRIDE + stream * WIDTH + columns, inside, 0.0)
        if hidden is not None:
            y = tl.where(first, y, tl.load(hidden + (index - STREAMS) * WIDTH + columns, inside & ~first, 0.0))
    emit(out, index, side * WIDTH, y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * factors, 2 * WIDTH, WIDTH)


@triton.jit
def keep(
    target: tl.tensor, hidden: tl.tensor, spans: tl.tensor, slots: tl.tensor, ranks: tl.tensor, kept: tl.tensor,
    SLOT_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, count, slot = open_span(spans, slots, tl.program_id(0))
    window = tl.load(ranks + first) == 1
    await_inputs()
    if count > 0:
        row = first + tl.where(window, tl.minimum(tl.load(kept + slot), count), count) - 1
        values = tl.load(hidden + row * WIDTH + columns, columns < WIDTH)
        tl.store(target + slot * SLOT_STRIDE + columns, values.to(tl.float32), columns < WIDTH)


@triton.jit
def look_up(
    proposals: tl.tensor, history: tl.tensor, lengths: tl.tensor, spans: tl.tensor, slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    _, count, slot = open_span(spans, slots, tl.program_id(0))
    if count > 0:
        text, last, merits = history + slot * SLOT_STRIDE, tl.load(lengths + slot), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, last, BLOCK):
            at = start + tl.arange(0, BLOCK)
            matching, length = at < last, tl.zeros((BLOCK,), tl.int32)
            for back in tl.static_range(MAX_MATCH):
                wanted = tl.load(text + tl.maximum(last - back, 0))
                matching &= tl.load(text + at - back, (at < last) & (at >= back), -1) == wanted
                length += matching.to(tl.int32)
            merits = tl.maximum(merits, length << POSITION_BITS | at)
        best, index = tl.max(merits), tl.arange(0, WINDOW)
        longest, found = best >> POSITION_BITS, best ^ best >> POSITION_BITS << POSITION_BITS
        good = longest + index * 0 >= LEAST_MATCH
        drafts = tl.load(text + found + 1 + index % tl.maximum(last - found, 1), good, -1)
        tl.store(proposals + slot * WINDOW + index, tl.where(index < WINDOW - 1, drafts, tl.where(good, longest, 0)))
