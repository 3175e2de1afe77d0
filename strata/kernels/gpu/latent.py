"""Latent attention: all heads of a row share a short list of keys, which are their values too."""

from abc import ABC

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.activations import allocate, emit, narrowed, pointers, saturate
from strata.kernels.gpu.attention import LOG2_E, absorb
from strata.kernels.gpu.base import GpuBase
from strata.kernels.gpu.blocks import key_place, keys
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.quick import cdiv
from strata.kernels.gpu.rings import recall, ring
from strata.kernels.gpu.rope import geometry, load_queries, normed, turn
from strata.kernels.interface import Activations, Batch, Blocks, Latent, Recent

SPLITS = 8  # of a row's list, if there are few rows


@triton.jit
def turn_keys(out: tl.tensor, x: tl.tensor, H: tl.tuple, positions: tl.tensor, STRIDE: tl.constexpr) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, H.channels)[None, :]
    await_inputs()
    key = normed(tl.load(x + row * STRIDE + channel, channel < H.size, 0.0), H.norms + H.size, H)
    tl.store(out + row * H.size + channel, saturate(turn(key, tl.load(positions + row), None, H)), channel < H.size)


@triton.jit
def attend_list(
    partials: tl.tensor, log_masses: tl.tensor, queries: tl.tensor, H: tl.tuple, R: tl.tuple, B: tl.tuple,
    positions: tl.tensor, slots: tl.tensor, STRIDE: tl.constexpr, WINDOW: tl.constexpr, HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one row, over one split of its list: the window, newest first, and then the blocks."""
    head, split, row = tl.program_id(0) * HEADS + tl.arange(0, HEADS), tl.program_id(1), tl.program_id(2)
    channel = tl.arange(0, H.channels)[None, :]
    await_inputs()
    slot, position = tl.load(slots + row), tl.load(positions + row)
    near = tl.minimum(position + 1, WINDOW)
    count = near
    if B is not None:
        complete = (position + 1) // B.tokens
        count += complete if B.most == 0 else tl.minimum(complete, B.most)
    count = tl.where(slot < 0, 0, count)
    each = tl.cdiv(count, tl.num_programs(1) * TOKENS) * TOKENS
    q = saturate(load_queries(queries + row.to(tl.int64) * STRIDE, head, position, None, H))
    total = tl.zeros((HEADS, H.channels), tl.float32)
    top, mass = tl.full((HEADS,), -1e30, tl.float32), tl.zeros((HEADS,), tl.float32)
    for start in range(split * each, tl.minimum(split * each + each, count), TOKENS):
        wanted = start + tl.arange(0, TOKENS)
        index = tl.minimum(wanted, count - 1)
        at = recall(R, slots, row, slot, position, index)
        if B is not None:
            far, block = index >= near, tl.maximum(index - near, 0)
            if B.most > 0:
                block = tl.load(B.chosen + row * B.most + block, far, 0)
            at = tl.where(far, key_place(B, slot, block, far, H.size), at)
        if H.size % 8 == 0:
            at = tl.multiple_of(at, 16)
        seen = tl.load(at[:, None] + channel, channel < H.size, 0.0)
        total, top, mass = absorb(total, top, mass, q, seen, seen, H.scale, (wanted < count)[None, :])
    place, mass = (row.to(tl.int64) * tl.num_programs(1) + split) * H.queries + head, tl.maximum(mass, 1e-30)
    inside = (head < H.queries)[:, None] & (channel < H.size)
    tl.store(partials + place[:, None] * H.size + channel, narrowed(total / mass[:, None], partials), inside)
    tl.store(log_masses + place, top + tl.log2(mass), head < H.queries)


@triton.jit
def merge_lists(
    out: tl.tuple, partials: tl.tensor, log_masses: tl.tensor, sinks: tl.tensor, H: tl.tuple, positions: tl.tensor,
    MEMBERS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One head: adds the sink, and turns the result back. The rows of each group of heads lie together."""
    row, head, channel = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, H.channels)[None, :]
    place, sink = (row * SPLITS + tl.arange(0, SPLITS)[:, None]) * H.queries + head, tl.load(sinks + head) * LOG2_E
    await_inputs()
    logs = tl.load(log_masses + place)
    top = tl.maximum(tl.max(logs), sink)
    shares = tl.exp2(logs - top)
    total = tl.sum(shares * tl.load(partials + place * H.size + channel, channel < H.size, 0.0), 0, keep_dims=True)
    result = turn(total / (tl.sum(shares) + tl.exp2(sink - top)), -tl.load(positions + row), None, H)
    own = head // MEMBERS * tl.num_programs(0) + row
    emit(out, own, head % MEMBERS * H.size, tl.ravel(result), MEMBERS * H.size, H.size)


class LatentKernels(GpuBase, ABC):
    def attend_latent(
        self, queries: Tensor, keys: Tensor, layer: Latent, ring: Tensor, blocks: Blocks | None, batch: Batch
    ) -> list[Activations]:
        window = Recent(self.empty(*keys.shape, dtype=torch.float16), ring)
        self.launch(turn_keys, (len(keys),), window.fresh, keys, geometry(layer.heads), batch.positions, keys.stride(0))
        groups = self.attend_lists(queries, window, layer, blocks, batch) if layer.heads.queries else []
        self.remember(window, batch)
        return groups

    def attend_lists(
        self, queries: Tensor, window: Recent, layer: Latent, blocks: Blocks | None, batch: Batch
    ) -> list[Activations]:
        (rows, width), heads, few = queries.shape, layer.heads, len(queries) <= self.matvec_rows
        splits, tile, shape = (
            SPLITS if few else 1,
            self.tiles.attend_list(few),
            (layer.groups * rows, width // layer.groups),
        )
        partials = self.empty(rows, splits, width, dtype=torch.float32 if few else torch.float16)
        log_masses = self.empty(rows, splits, heads.queries)
        self.launch(
            attend_list, (cdiv(heads.queries, tile["HEADS"]), splits, rows), partials, log_masses, queries,
            geometry(heads), ring(window), keys(blocks, batch) if blocks else None, batch.positions, batch.slots,
            queries.stride(0), layer.window, **tile,
        )  # fmt: skip
        out = self.activations(*shape, heads.size) if heads.size % 32 else allocate(*shape, few, self.device)
        self.launch(
            merge_lists, (rows, heads.queries), pointers(out), partials, log_masses, layer.sinks, geometry(heads),
            batch.positions, heads.queries // layer.groups, splits, num_warps=4 if few else 1,
        )  # fmt: skip
        groups = zip(*(each.split(rows) for each in pointers(out)), strict=True)
        return [self.completed(Activations(values, tuple(packed)), heads.size) for values, *packed in groups]
