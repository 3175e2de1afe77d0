"""Paged attention. A page is (KV heads, 2, PAGE_TOKENS, head size): a head's keys, then its values."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from strata.kernels.gpu.activations import emit, saturate
from strata.kernels.gpu.intrinsics import INTERPRETED, await_inputs
from strata.kernels.interface import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def rotate_and_store(
    queries: tl.tensor, qkv: tl.tensor, frequencies: tl.tensor, norms: tl.tensor, eps: float, positions: tl.tensor,
    slots: tl.tensor, pages: tl.tensor, table: tl.tensor, PAGE_STRIDE: tl.constexpr, TABLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr, GATES: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes HEADS heads of one row, be they queries, keys or values."""
    row, head = tl.program_id(0), (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    inside, is_value = (head < QUERIES + 2 * KEYS) & (channel < SIZE), head >= QUERIES + KEYS
    source = qkv + (row * (QUERIES + GATES + 2 * KEYS) + head + tl.minimum(head, GATES)) * SIZE
    position, slot = tl.load(positions + row), tl.load(slots + row)
    await_inputs()
    raw = tl.load(source + channel, inside, 0.0)
    x = raw
    if norms is not None:
        norms += tl.where(head < QUERIES, 0, SIZE)
        shrink = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / SIZE + eps)
        x *= shrink * tl.load(norms + channel, inside, 0.0)
    if PAIRS:
        turning = channel < 2 * PAIRS
        leading = channel % 2 == 0 if ADJACENT else channel < PAIRS
        partner = channel ^ 1 if ADJACENT else tl.where(leading, channel + PAIRS, channel - PAIRS)
        angle = position * tl.load(frequencies + (channel // 2 if ADJACENT else channel % PAIRS), turning, 0.0)
        other = tl.load(source + partner, inside & turning, 0.0)
        if norms is not None:
            other *= shrink * tl.load(norms + partner, inside & turning, 0.0)
        x = x * tl.cos(angle) + tl.where(leading, -other, other) * tl.sin(angle)
    x = tl.where(is_value, raw, x)
    tl.store(queries + (row * QUERIES + head) * SIZE + channel, saturate(x), inside & (head < QUERIES))
    if slot >= 0:
        page = pages + tl.load(table + slot * TABLE_STRIDE + position // PAGE).to(tl.int64) * PAGE_STRIDE
        plane = (head - QUERIES) % KEYS * 2 + (head - QUERIES) // KEYS
        tl.store(page + (plane * PAGE + position % PAGE) * SIZE + channel, saturate(x), inside & (head >= QUERIES))


@triton.jit
def attend_pages(
    q: tl.tensor, positions: tl.tensor, scale: tl.tensor, head_pages: tl.tensor, table: tl.tensor, first: tl.tensor,
    last: tl.tensor, PAGE_STRIDE: tl.constexpr, SIZE: tl.constexpr,
) -> tuple:  # fmt: skip
    """Online softmax in base 2. Returns the weighted sum of values, the top score and the sum of weights."""
    PARTS: tl.constexpr = 1 if INTERPRETED or cuda_capability_geq(8) else 4  # Turing's shared memory holds no page
    TOKENS: tl.constexpr = PAGE // PARTS
    token, channel = tl.arange(0, TOKENS), tl.arange(0, q.shape[1])[None, :]
    total = tl.zeros(q.shape, tl.float32)
    top, mass = tl.full((q.shape[0],), -1e30, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    for index in range(first * PARTS, last * PARTS):
        part = tl.load(table + index // PARTS).to(tl.int64) * PAGE_STRIDE + index % PARTS * (TOKENS * SIZE)
        at = head_pages + part + token[:, None] * SIZE + channel
        keys, values = tl.load(at, channel < SIZE, 0.0), tl.load(at + PAGE * SIZE, channel < SIZE, 0.0)
        scores = tl.dot(q, tl.trans(keys)) * (scale * LOG2_E)
        scores = tl.where(token[None, :] <= positions - index * TOKENS, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(shares.to(tl.float16), values, total * decay[:, None])
        top, mass = new_top, mass * decay + tl.sum(shares, 1)
    return total, top, mass


@triton.jit
def gated(
    x: tl.tensor, qkv: tl.tensor, row: tl.tensor, columns: tl.tensor, inside: tl.tensor, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Without gates, `qkv` is None."""
    if qkv is not None:
        x *= tl.sigmoid(tl.load(qkv + (row * 2 * (QUERIES + KEYS) + columns // SIZE + 1) * SIZE + columns, inside, 0.0))
    return x


@triton.jit
def split_pages(position: tl.tensor, slot: tl.tensor, SPLITS: tl.constexpr) -> tuple:
    """The pages that a row sees, and how many go to a split: by its position alone, so batching changes no sum."""
    count = tl.where(slot < 0, 0, position // PAGE + 1)
    return count, tl.maximum(tl.cdiv(count, SPLITS), 1)


@triton.jit
def attend_rows(
    partials: tl.tensor, log_masses: tl.tensor, queries: tl.tensor, scale: float, positions: tl.tensor,
    slots: tl.tensor, pages: tl.tensor, table: tl.tensor, PAGE_STRIDE: tl.constexpr, TABLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """For decoding: one row's queries of one KV head, over one split of the context."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = QUERIES // KEYS
    member, channel = tl.arange(0, HEADS), tl.arange(0, CHANNELS)[None, :]
    head, inside = kv_head * GROUP + member, (member < GROUP)[:, None] & (channel < SIZE)
    position, slot = tl.load(positions + row), tl.load(slots + row)
    await_inputs()
    q = tl.load(queries + (row * QUERIES + head[:, None]) * SIZE + channel, inside, 0.0)
    count, each = split_pages(position, slot, SPLITS)
    if split * each < count:
        total, top, mass = attend_pages(
            q, position, scale, pages + kv_head * 2 * PAGE * SIZE, table + slot * TABLE_STRIDE, split * each,
            tl.minimum(split * each + each, count), PAGE_STRIDE, SIZE,
        )  # fmt: skip
        at = (row * SPLITS + split) * QUERIES + head
        tl.store(partials + at[:, None] * SIZE + channel, total / mass[:, None], inside)
        tl.store(log_masses + at, top + tl.log2(mass), member < GROUP)


@triton.jit
def merge_splits(
    out: tl.tuple, partials: tl.tensor, log_masses: tl.tensor, qkv: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    split, columns = tl.arange(0, 8)[:, None], start + tl.arange(0, BLOCK)
    count, each = split_pages(tl.load(positions + row), tl.load(slots + row), SPLITS)
    inside = columns < QUERIES * SIZE
    total, mass, top = (
        tl.zeros((8, BLOCK), tl.float32),
        tl.zeros((8, BLOCK), tl.float32),
        tl.full((8, BLOCK), -1e30, tl.float32),
    )
    await_inputs()
    for first in range(0, tl.cdiv(count, each), 8):
        at, live = (row * SPLITS + first + split) * QUERIES, ((first + split) * each < count) & inside
        logs, values = (
            tl.load(log_masses + at + columns // SIZE, live, -float("inf")),
            tl.load(partials + at * SIZE + columns, live, 0.0),
        )
        new_top = tl.maximum(top, logs)
        shares, decay = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        total, mass, top = total * decay + shares * values, mass * decay + shares, new_top
    decay = tl.exp2(top - tl.max(top, 0))
    merged = tl.sum(total * decay, 0) / tl.maximum(tl.sum(mass * decay, 0), 1e-30)
    emit(out, row, start, gated(merged, qkv, row, columns, inside, QUERIES, KEYS, SIZE), QUERIES * SIZE)


@triton.jit(do_not_specialize=["first_span"])
def attend_spans(
    out: tl.tensor, queries: tl.tensor, qkv: tl.tensor, scale: float, spans: tl.tensor, first_span: int,
    positions: tl.tensor, slots: tl.tensor, pages: tl.tensor, table: tl.tensor, PAGE_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """For prefill: one head of ROWS rows of a span. The last rows see most, so they start first."""
    head, span = tl.program_id(0), first_span + tl.program_id(2)
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    await_inputs()
    first, count = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    if start < count:
        position, slot = tl.load(positions + first), tl.load(slots + first)
        offset, channel = (start + tl.arange(0, ROWS))[:, None], tl.arange(0, CHANNELS)[None, :]
        at, inside = ((first + offset) * QUERIES + head) * SIZE + channel, (offset < count) & (channel < SIZE)
        last = tl.where(slot < 0, 0, tl.cdiv(position + tl.minimum(start + ROWS, count), PAGE))
        total, _, mass = attend_pages(
            tl.load(queries + at, inside, 0.0), position + offset, scale,
            pages + head // (QUERIES // KEYS) * 2 * PAGE * SIZE, table + slot * TABLE_STRIDE, 0, last, PAGE_STRIDE,
            SIZE,
        )  # fmt: skip
        total /= tl.maximum(mass, 1e-30)[:, None]
        tl.store(
            out + at, gated(total, qkv, first + offset, head * SIZE + channel, inside, QUERIES, KEYS, SIZE), inside
        )
