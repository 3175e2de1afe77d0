"""Keys that stand for blocks of tokens: making them, and choosing among them."""

from abc import ABC
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu import rings
from strata.kernels.gpu.activations import saturate
from strata.kernels.gpu.base import GpuBase
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.quick import cdiv, constant, next_power_of_2
from strata.kernels.gpu.rings import recall, ring
from strata.kernels.gpu.rope import geometry, load_queries, normed, turn
from strata.kernels.gpu.rowwise import ordered
from strata.kernels.interface import PAGE_TOKENS, Batch, Blocks, Heads, Pooling, Recent

PAGE = tl.constexpr(PAGE_TOKENS)
LOWEST = tl.constexpr(-(2**31))
SCORE_BYTES = 64 << 20  # rows are scored in groups that fit, however long the context may get


class Keys(NamedTuple):
    """Blocks, as kernels take them."""

    pages: Tensor
    table: Tensor
    chosen: Tensor
    page_stride: tl.constexpr
    table_stride: tl.constexpr
    tokens: tl.constexpr
    most: tl.constexpr  # chosen for a row; at 0, all blocks count


def keys(blocks: Blocks, batch: Batch) -> Keys:
    # Triton cannot compare a tuple that holds a None.
    chosen, most = (batch.page_table, 0) if blocks.chosen is None else (blocks.chosen, blocks.chosen.shape[1])
    sizes = blocks.pages.stride(0), batch.page_table.stride(0), blocks.tokens, most
    return Keys(blocks.pages, batch.page_table, chosen, *map(constant, sizes))


@triton.jit
def key_place(B: tl.tuple, slot: tl.tensor, block: tl.tensor, real: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    last = (block + 1) * B.tokens - 1
    page = tl.load(B.table + slot * B.table_stride + last // PAGE, real, 0)
    return B.pages + page.to(tl.int64) * B.page_stride + last % PAGE // B.tokens * SIZE


@triton.jit
def pool(
    R: tl.tuple, norm: tl.tensor, bias: tl.tensor, H: tl.tuple, B: tl.tuple, offsets: tl.tuple, positions: tl.tensor,
    slots: tl.tensor, HALVES: tl.constexpr, TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0), tl.arange(0, H.channels)[None, :]
    await_inputs()
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if (slot >= 0) & ((position + 1) % B.tokens == 0):
        total, mass = tl.zeros((TOGETHER, H.channels), tl.float32), tl.zeros((TOGETHER, H.channels), tl.float32)
        top = tl.full((TOGETHER, H.channels), -1e30, tl.float32)
        for start in range(0, HALVES * B.tokens, TOGETHER):
            back = (start + tl.arange(0, TOGETHER))[:, None]
            column = tl.where(back < B.tokens, (HALVES - 1) * H.size, 0) + channel
            at, real = (
                recall(R, slots, row, slot, position, back) + column,
                (back < HALVES * B.tokens) & (back <= position),
            )
            inside = real & (channel < H.size)
            logits = tl.zeros((TOGETHER, H.channels), tl.float32)
            if bias is not None:
                logits += tl.load(bias + (position - back) % B.tokens * HALVES * H.size + column, inside, 0.0)
                logits += tl.load(at + HALVES * H.size, inside, 0.0)
            logits = tl.where(real, logits, -float("inf"))
            new_top = tl.maximum(top, logits)
            shares, decay = tl.exp(logits - new_top), tl.exp(top - new_top)
            total, mass, top = total * decay + shares * tl.load(at, inside, 0.0), mass * decay + shares, new_top
        decay = tl.exp(top - tl.max(top, 0, keep_dims=True))
        key = tl.sum(total * decay, 0, keep_dims=True) / tl.sum(mass * decay, 0, keep_dims=True)
        moved = None if offsets is None else recall(offsets, slots, row, slot, position, B.tokens - 1)
        key = turn(normed(key, norm, H), position + 1 - B.tokens, moved, H)
        tl.store(key_place(B, slot, position // B.tokens, slot >= 0, H.size) + channel, saturate(key), channel < H.size)


@triton.jit(do_not_specialize=["first"])
def score_blocks(
    scores: tl.tensor, queries: tl.tensor, weights: tl.tensor, H: tl.tuple, B: tl.tuple, offsets: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, first: int, QUERY_STRIDE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """As integers that sort alike. A row's programs take its blocks in turns."""
    row, head, channel = (first + tl.program_id(0)).to(tl.int64), tl.arange(0, HEADS), tl.arange(0, H.channels)[None, :]
    await_inputs()
    slot, position = tl.load(slots + row), tl.load(positions + row)
    complete = (position + 1) // B.tokens
    if (slot >= 0) & (complete > B.most) & (tl.program_id(1) * TILE < complete):
        moved = None if offsets is None else offsets + 3 * row
        q = tl.trans(saturate(load_queries(queries + row * QUERY_STRIDE, head, position, moved, H)))
        factors = (
            1.0 if weights is None else tl.load(weights + row * WEIGHT_STRIDE + head, head < H.queries, 0.0)[None, :]
        )
        for start in range(tl.program_id(1) * TILE, complete, tl.num_programs(1) * TILE):
            block = start + tl.arange(0, TILE)
            own = tl.load(key_place(B, slot, block, block < complete, H.size)[:, None] + channel, channel < H.size, 0.0)
            score = tl.sum(tl.maximum(tl.dot(own, q), 0.0) * factors, 1)
            score = tl.maximum(ordered(tl.where(score == 0, 0.0, score)), LOWEST + 1)
            tl.store(scores + tl.program_id(0).to(tl.int64) * STRIDE + block, score, block < complete)


@triton.jit
def count_from(least: tl.tensor, held: tl.tensor, scores: tl.tensor, complete: tl.tensor) -> tl.tensor:
    """The scores that are at least so high. The first of them are held in registers."""
    BLOCK: tl.constexpr = held.shape[0]
    found = (held >= least).to(tl.int32)
    for start in range(BLOCK, complete, BLOCK):
        block = start + tl.arange(0, BLOCK)
        found += (tl.load(scores + block, block < complete, LOWEST) >= least).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["first"])
def choose_blocks(
    scores: tl.tensor, B: tl.tuple, positions: tl.tensor, slots: tl.tensor, first: int, STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Bisects for the lowest score that is chosen, and lists the blocks that have it or more."""
    row, place = (first + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    scores, chosen = scores + tl.program_id(0).to(tl.int64) * STRIDE, B.chosen + row * B.most
    await_inputs()
    complete = (tl.load(positions + row) + 1) // B.tokens
    if (tl.load(slots + row) >= 0) & (complete > B.most):
        held = tl.load(scores + place, place < complete, LOWEST)
        low, high = tl.full((), LOWEST + 1, tl.int64), tl.full((), 2**31, tl.int64)
        from_low, from_high = complete, complete * 0
        while (high - low > 1) & (from_low > B.most):
            middle = low + (high - low) // 2
            found = count_from(middle.to(tl.int32), held, scores, complete)
            enough = found >= B.most
            low, from_low = tl.where(enough, middle, low), tl.where(enough, found, from_low)
            high, from_high = tl.where(enough, high, middle), tl.where(enough, from_high, found)
        least, ties, listed = low.to(tl.int32), B.most - from_high, complete * 0
        for start in range(0, complete, BLOCK):
            own = tl.load(scores + start + place, start + place < complete, LOWEST)
            taken = own >= least
            if from_low > B.most:
                tied = (own == least).to(tl.int32)
                taken &= (own > least) | (tl.cumsum(tied, 0) <= ties)
                ties -= tl.sum(tied)
            tl.store(chosen + listed + tl.cumsum(taken.to(tl.int32), 0) - 1, start + place, taken)
            listed += tl.sum(taken.to(tl.int32))
    else:
        every = tl.arange(0, triton.next_power_of_2(B.most))
        tl.store(chosen + every, every, every < B.most)


class BlockKernels(GpuBase, ABC):
    def remember(self, recent: Recent, batch: Batch) -> None:
        rows, width = recent.fresh.shape
        block = min(1024, next_power_of_2(width))
        self.launch(rings.remember, (rows, cdiv(width, block)), ring(recent), batch.positions, batch.slots, block)

    def pool(
        self, x: Recent, pooling: Pooling, heads: Heads, blocks: Blocks, batch: Batch, offsets: Recent | None = None
    ) -> None:
        halves = 1 if pooling.bias is None else pooling.bias.shape[1] // heads.size
        self.launch(
            pool, (len(x.fresh),), ring(x), pooling.norm, pooling.bias, geometry(heads), keys(blocks, batch),
            ring(offsets) if offsets else None, batch.positions, batch.slots, halves,
            min(16, next_power_of_2(halves * blocks.tokens)), num_warps=16 if heads.size > 256 else 4,
        )  # fmt: skip

    def select(
        self, queries: Tensor, weights: Tensor | None, heads: Heads, blocks: Blocks, count: int, batch: Batch
    ) -> Tensor:
        rows, most = len(queries), cdiv(batch.page_table.shape[1] * PAGE_TOKENS, 16 * blocks.tokens) * 16
        chosen, together = self.empty(rows, count, dtype=torch.int32), max(1, SCORE_BYTES // (4 * most))
        scores, known = (
            self.empty(min(rows, together), most, dtype=torch.int32),
            keys(blocks._replace(chosen=chosen), batch),
        )
        strides, block = (queries.stride(0), 0 if weights is None else weights.stride(0), most), min(8192, most)
        for first in range(0, rows, together):
            group, where = min(together, rows - first), (batch.positions, batch.slots, first)
            self.launch(
                score_blocks, (group, max(2, min(64, 512 // group))), scores, queries, weights, geometry(heads), known,
                batch.offsets, *where, *strides, max(16, next_power_of_2(heads.queries)), **self.tiles.score_blocks(),
            )  # fmt: skip
            self.launch(choose_blocks, (group,), scores, known, *where, most, next_power_of_2(block), num_warps=16)
        return chosen
