"""Latent attention: all heads of a row share a short list of keys, which are their values too.

A row's list is its sliding window, newest first, and then the keys of its blocks. In paged latent attention, it is
instead the latents of its selected blocks' tokens, and then those of the tokens after the last complete block.
"""

from abc import ABC

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.activations import allocate, pointers, saturate, saturate_for, store_activations
from strata.kernels.gpu.attention.blocks import KernelBlocks, block_key_pointer, kernel_blocks
from strata.kernels.gpu.attention.rings import KernelRing, kernel_ring, recent_pointer
from strata.kernels.gpu.attention.rope import head_geometry, load_queries, norm_heads, rotate
from strata.kernels.gpu.attention.softmax import INITIAL_MAX, LOG2_E, MIN_DIVISOR, attend_tile
from strata.kernels.gpu.base import CODE_BLOCK, GpuBase
from strata.kernels.gpu.runtime.intrinsics import wait_for_previous_kernel
from strata.kernels.gpu.runtime.quick import cdiv, next_power_of_2
from strata.kernels.specs import AttentionSpec
from strata.kernels.types import Activations, Batch, KeyBlocks, RecentRows

SMALL_STEP_SPLITS = 8  # In a small step, each row's list is split among so many programs.


@triton.jit
def rotate_keys(
    out: tl.tensor, keys: tl.tensor, geometry: tl.tuple, positions: tl.tensor, STRIDE: tl.constexpr
) -> None:
    """One program norms and rotates one row's key, and writes it to `out` as float16."""
    HEAD_DIM: tl.constexpr = geometry.head_dim
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, geometry.padded_dim)[None, :]
    wait_for_previous_kernel()
    key = tl.load(keys + row * STRIDE + channel, channel < HEAD_DIM, 0.0)
    key = norm_heads(key, geometry.qk_norms + HEAD_DIM, geometry)
    target = out + row * HEAD_DIM + channel
    key = rotate(key, tl.load(positions + row), None, geometry)
    tl.store(target, saturate(key), channel < HEAD_DIM)


@triton.jit
def store_latents(
    latents: tl.tensor,
    pages: tl.tuple,
    positions: tl.tensor,
    seq_slots: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program stores one row's latent. `pages` has them as the keys of blocks of one token."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    wait_for_previous_kernel()
    seq_slot = tl.load(seq_slots + row)
    if seq_slot >= 0:
        latent = tl.load(latents + row * HEAD_DIM + channel, channel < HEAD_DIM, 0.0).to(tl.float32)
        target = block_key_pointer(pages, seq_slot, tl.load(positions + row), seq_slot >= 0, HEAD_DIM)
        tl.store(target + channel, saturate(latent), channel < HEAD_DIM)


@triton.jit
def num_skipped_tokens(blocks: tl.tuple, position: tl.tensor) -> tl.tensor:
    """Count the tokens of the complete blocks that a row has not selected."""
    return tl.maximum((position + 1) // blocks.block_size - blocks.max_selected, 0) * blocks.block_size


@triton.jit
def listed_positions(blocks: tl.tuple, row: tl.tensor, position: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the positions of the tokens at these places of a row's list of latents."""
    skipped = num_skipped_tokens(blocks, position)
    is_selected = (skipped > 0) & (index < blocks.max_selected * blocks.block_size)
    block = tl.load(blocks.selected + row * blocks.max_selected + index // blocks.block_size, is_selected, 0)
    return tl.where(is_selected, block * blocks.block_size + index % blocks.block_size, index + skipped)


@triton.jit
def attend_list(
    partials: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    geometry: tl.tuple,
    window: tl.tuple,
    latents: tl.tuple,
    blocks: tl.tuple,
    positions: tl.tensor,
    seq_slots: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program attends with HEADS heads of one row, over one split of its list, TOKENS keys at a time.

    Either `window` is the KernelRing of the recent keys, or `latents` has the pages of `store_latents`. The other is
    None. The split's result goes to `partials` (rows, splits, heads, head_dim), and the base-2 logarithm of its
    softmax's denominator to `log_sums` (rows, splits, heads).
    """
    HEAD_DIM: tl.constexpr = geometry.head_dim
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    split = tl.program_id(1)
    row = tl.program_id(2)
    channel = tl.arange(0, geometry.padded_dim)[None, :]
    wait_for_previous_kernel()
    seq_slot = tl.load(seq_slots + row)
    position = tl.load(positions + row)
    window_keys = tl.minimum(position + 1, SLIDING_WINDOW)
    num_keys = window_keys
    if latents is not None:
        num_keys = position + 1 - num_skipped_tokens(blocks, position)
    elif blocks is not None:
        num_blocks = (position + 1) // blocks.block_size
        num_keys += num_blocks if blocks.max_selected == 0 else tl.minimum(num_blocks, blocks.max_selected)
    num_keys = tl.where(seq_slot < 0, 0, num_keys)
    per_split = tl.cdiv(num_keys, tl.num_programs(1) * TOKENS) * TOKENS
    q = saturate(load_queries(queries + row.to(tl.int64) * QUERY_STRIDE, head, position, None, geometry))
    total = tl.zeros((HEADS, geometry.padded_dim), tl.float32)
    max_score = tl.full((HEADS,), INITIAL_MAX, tl.float32)
    exp_sum = tl.zeros((HEADS,), tl.float32)
    for start in range(split * per_split, tl.minimum(split * per_split + per_split, num_keys), TOKENS):
        index = start + tl.arange(0, TOKENS)
        clamped = tl.minimum(index, num_keys - 1)
        if latents is not None:
            token = listed_positions(blocks, row, position, clamped)
            source = block_key_pointer(latents, seq_slot, token, token >= 0, HEAD_DIM)
        else:
            source = recent_pointer(window, seq_slots, row, seq_slot, position, clamped)
        if latents is None and blocks is not None:
            is_block = clamped >= window_keys
            block = tl.maximum(clamped - window_keys, 0)
            if blocks.max_selected > 0:
                block = tl.load(blocks.selected + row * blocks.max_selected + block, is_block, 0)
            source = tl.where(is_block, block_key_pointer(blocks, seq_slot, block, is_block, HEAD_DIM), source)
        if HEAD_DIM % 8 == 0:
            source = tl.multiple_of(source, 16)  # Keys that are aligned to 16 bytes load as vectors.
        keys = tl.load(source[:, None] + channel, channel < HEAD_DIM, 0.0)
        visible = (index < num_keys)[None, :]
        total, max_score, exp_sum = attend_tile(total, max_score, exp_sum, q, keys, keys, geometry.scale, visible)
    result = (row.to(tl.int64) * tl.num_programs(1) + split) * geometry.num_heads + head
    exp_sum = tl.maximum(exp_sum, MIN_DIVISOR)
    inside = (head < geometry.num_heads)[:, None] & (channel < HEAD_DIM)
    tl.store(partials + result[:, None] * HEAD_DIM + channel, saturate_for(total / exp_sum[:, None], partials), inside)
    tl.store(log_sums + result, max_score + tl.log2(exp_sum), head < geometry.num_heads)


@triton.jit
def merge_lists(
    out: tl.tuple,
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    geometry: tl.tuple,
    positions: tl.tensor,
    GROUP_HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program merges the splits of one head of one row, adds any sink, and rotates the result back.

    `out` is (groups * rows, GROUP_HEADS * head_dim), so the rows of each group of heads lie together.
    """
    HEAD_DIM: tl.constexpr = geometry.head_dim
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    channel = tl.arange(0, geometry.padded_dim)[None, :]
    index = (row * SPLITS + tl.arange(0, SPLITS)[:, None]) * geometry.num_heads + head
    sink = -float("inf") if sinks is None else tl.load(sinks + head) * LOG2_E
    wait_for_previous_kernel()
    logs = tl.load(log_sums + index)
    max_log = tl.maximum(tl.max(logs), sink)
    weights = tl.exp2(logs - max_log)
    values = tl.load(partials + index * HEAD_DIM + channel, channel < HEAD_DIM, 0.0)
    total = tl.sum(weights * values, 0, keep_dims=True)
    merged = total / (tl.sum(weights) + tl.exp2(sink - max_log))
    merged = rotate(merged, -tl.load(positions + row), None, geometry)
    out_row = head // GROUP_HEADS * tl.num_programs(0) + row
    store_activations(out, out_row, head % GROUP_HEADS * HEAD_DIM, tl.ravel(merged), GROUP_HEADS * HEAD_DIM, HEAD_DIM)


class LatentKernels(GpuBase, ABC):
    """Latent attention over a sliding window and pooled blocks, or over the tokens of selected blocks."""

    def latent_attention(
        self, queries: Tensor, keys: Tensor, spec: AttentionSpec, ring: Tensor, blocks: KeyBlocks | None, batch: Batch
    ) -> list[Activations]:
        window = RecentRows(self.empty(*keys.shape, dtype=torch.float16), ring)
        self.launch(
            rotate_keys,
            (len(keys),),
            out=window.fresh,
            keys=keys,
            geometry=head_geometry(spec),
            positions=batch.positions,
            STRIDE=keys.stride(0),
        )
        groups = self._attend_in_groups(queries, window, spec, blocks, batch) if spec.num_heads else []
        self.write_ring(window, batch)
        return groups

    def store_latents(self, latents: Activations, pages: Tensor, batch: Batch) -> None:
        rows, head_dim = latents.values.shape
        self.launch(
            store_latents,
            (rows,),
            latents=latents.values,
            pages=kernel_blocks(KeyBlocks(1, pages), batch),
            positions=batch.positions,
            seq_slots=batch.seq_slots,
            HEAD_DIM=head_dim,
            BLOCK=next_power_of_2(head_dim),
        )

    def paged_latent_attention(
        self, queries: Tensor, spec: AttentionSpec, pages: Tensor, blocks: KeyBlocks, batch: Batch
    ) -> Tensor:
        out = self.empty(*queries.shape)
        latents = kernel_blocks(KeyBlocks(1, pages), batch)
        self._attend_lists(Activations(out), queries, spec, blocks, batch, latents=latents)
        return out

    def _attend_in_groups(
        self, queries: Tensor, window: RecentRows, spec: AttentionSpec, blocks: KeyBlocks | None, batch: Batch
    ) -> list[Activations]:
        """Attend over the sliding window and the blocks' keys, and return the result of each group of heads."""
        rows, out_features = queries.shape
        out_rows = spec.output_groups * rows
        group_features = out_features // spec.output_groups
        if spec.head_dim % CODE_BLOCK:
            out = self.activations(out_rows, group_features, spec.head_dim)
        else:
            # Each group is multiplied on its own, so the step's rows decide the form, and not `out_rows`.
            out = allocate(out_rows, group_features, rows <= self.matvec_rows, self)
        self._attend_lists(out, queries, spec, blocks, batch, window=kernel_ring(window))
        split_tensors = [tensor.split(rows) for tensor in pointers(out)]
        groups = []
        for values, *packed in zip(*split_tensors, strict=True):
            groups.append(self.completed(Activations(values, tuple(packed)), spec.head_dim))
        return groups

    def _attend_lists(
        self,
        out: Activations,
        queries: Tensor,
        spec: AttentionSpec,
        blocks: KeyBlocks | None,
        batch: Batch,
        window: KernelRing | None = None,
        latents: KernelBlocks | None = None,
    ) -> None:
        """Attend over each row's list of keys. `out` is as in `merge_lists`."""
        rows, out_features = queries.shape
        small_step = rows <= self.matvec_rows
        splits = SMALL_STEP_SPLITS if small_step else 1
        tile = self.tiles.attend_list(small_step)
        geometry = head_geometry(spec)
        partials = self.empty(rows, splits, out_features, dtype=torch.float32 if small_step else torch.float16)
        log_sums = self.empty(rows, splits, spec.num_heads)
        self.launch(
            attend_list,
            (cdiv(spec.num_heads, tile["HEADS"]), splits, rows),
            partials=partials,
            log_sums=log_sums,
            queries=queries,
            geometry=geometry,
            window=window,
            latents=latents,
            blocks=kernel_blocks(blocks, batch) if blocks else None,
            positions=batch.positions,
            seq_slots=batch.seq_slots,
            QUERY_STRIDE=queries.stride(0),
            SLIDING_WINDOW=spec.sliding_window,
            **tile,
        )
        self.launch(
            merge_lists,
            (rows, spec.num_heads),
            out=pointers(out),
            partials=partials,
            log_sums=log_sums,
            sinks=spec.sinks,
            geometry=geometry,
            positions=batch.positions,
            GROUP_HEADS=spec.num_heads // spec.output_groups,
            SPLITS=splits,
            num_warps=4 if small_step else 1,
        )
