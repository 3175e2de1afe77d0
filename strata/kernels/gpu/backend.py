"""The kernel interface on the GPU: allocates results, and picks kernels and grids."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from strata.kernels.gpu import attention, gemm, matvec, rowwise, sampling, tiles
from strata.kernels.gpu.activations import MATVEC_ROWS, allocate, pointers
from strata.kernels.gpu.formats import upload
from strata.kernels.gpu.launcher import Launcher
from strata.kernels.interface import (
    Activation,
    Activations,
    Batch,
    ExpertWeights,
    Heads,
    Kernels,
    Sequences,
    T,
    Weight,
)
from strata.weights.stored import StoredTensor


def describe(weight: Weight) -> tuple[str, int, int, int]:
    """The kernels' TYPE, WIDTH, OUTPUTS and STRIDE."""
    return weight.type.name, weight.width, weight.outputs, weight.data.shape[-1]


def describe_first(experts: ExpertWeights) -> tuple[Any, ...]:
    """What the kernels take of the gate, if there is one, and the up projection."""
    gate, up = experts.gate, experts.up
    if gate is None:
        return None, up.data, None, None, *describe(up)
    return gate.data, up.data, gate.type.name, gate.data.shape[-1], *describe(up)


class GpuKernels(Kernels):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.launch = Launcher()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def activations(self, rows: int, width: int) -> Activations:
        return allocate(rows, width, rows <= MATVEC_ROWS, self.device)

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        weights = []
        for type, group in groupby(stored, lambda tensor: tensor.type):
            parts = [upload(tensor, self.device) for tensor in group]
            weights.append(Weight(type, stored[0].shape[-1], torch.cat(parts, -2) if len(parts) > 1 else parts[0]))
        return tuple(weights)

    def compile(self, steps: Callable[[], object]) -> None:
        self.launch.compile(steps)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return self.launch.record(step)

    def feed(self, batch: Batch, sequences: Sequences) -> None:
        state = sequences.tokens, sequences.lengths, sequences.ended
        self.launch(rowwise.feed, (len(batch.tokens),), batch.tokens, batch.positions, batch.slots, *state, num_warps=1)

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        out, block = self.empty(len(tokens), table.width), 1024
        type, width, _, stride = describe(table)
        grid = (len(tokens), cdiv(width, block))
        self.launch(rowwise.embed, grid, out, tokens, table.data, float(scale), type, width, stride, block, num_warps=1)
        return out

    def norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        update: Tensor | None = None,
        scale: float = 1.0,
        pick: Tensor | None = None,
    ) -> Activations:
        rows, width = len(residual if pick is None else pick), len(weight)
        out, block = self.activations(rows, width), max(128, next_power_of_2(width))
        parts = 0 if update is None else update.numel() // residual.numel()
        self.launch(
            rowwise.norm, (rows,), pointers(out), residual, weight, float(eps), update, float(scale), pick, parts, width,
            block, num_warps=min(16, block // 128),
        )  # fmt: skip
        return out

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        rows, total = len(x.values), sum(weight.outputs for weight in weights)
        out, start = self.empty(rows, total), 0
        for weight in weights:
            shape = (total, start, *describe(weight))
            if rows <= MATVEC_ROWS:
                tile = tiles.matvec(weight, rows)
                grid = (cdiv(weight.outputs, tile["TILE"]), min(rows, 1))
                self.launch(matvec.matvec, grid, out, pointers(x), weight.data, *shape, rows, **tile)
            else:
                tile = tiles.gemm(weight, rows)
                grid = (cdiv(rows, tile["ROWS"]), cdiv(weight.outputs, tile["TILE"]))
                self.launch(gemm.gemm, grid, out, x.values, weight.data, rows, *shape, **tile)
            start += weight.outputs
        return out

    def activate(self, x: Tensor, activation: Activation) -> Activations:
        rows, width, block = len(x), x.shape[1] // (1 + activation.gated), 512
        out = self.activations(rows, width)
        self.launch(rowwise.activate, (rows, cdiv(width, block)), pointers(out), x, activation.value, width, block)
        return out

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        rows, width, channels = len(qkv), heads.queries * heads.size, max(16, next_power_of_2(heads.size))
        where = batch.positions, batch.slots
        cache = pages, batch.page_table, pages.stride(0), batch.page_table.stride(0)
        shape = heads.queries, heads.keys, heads.size, channels
        queries, out = self.empty(rows, width, dtype=torch.float16), self.activations(rows, width)
        pairs, together = 0 if heads.frequencies is None else len(heads.frequencies), max(1, 512 // channels)
        self.launch(
            attention.rotate_and_store, (rows, cdiv(heads.queries + 2 * heads.keys, together)), queries, qkv,
            heads.frequencies, *where, *cache, *shape, pairs, heads.adjacent_pairs, together,
        )  # fmt: skip

        short = rows if rows <= MATVEC_ROWS else batch.short_rows
        splits, group = tiles.context_splits(heads.keys), max(16, next_power_of_2(heads.queries // heads.keys))
        partials = self.empty(short, splits, width), self.empty(short, splits, heads.queries)
        self.launch(
            attention.attend_rows, (short, heads.keys, splits), *partials, queries, heads.scale, *where, *cache, *shape,
            splits, group, num_stages=2,
        )  # fmt: skip
        self.launch(
            attention.merge_splits, (short, cdiv(width, 64)), pointers(out), *partials, *where, heads.queries,
            heads.size, splits, 64,
        )  # fmt: skip
        if short < rows:
            tile = tiles.attend_spans(channels)
            grid = (heads.queries, cdiv(batch.longest, tile["ROWS"]), len(batch.spans) - batch.short_spans)
            self.launch(
                attention.attend_spans, grid, out.values, queries, heads.scale, batch.spans, batch.short_spans, *where,
                *cache, *shape, **tile,
            )  # fmt: skip
        return out

    def route(self, logits: Tensor, used: int, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        ids, weights = self.empty(rows, used, dtype=torch.int32), self.empty(rows, used)
        self.launch(rowwise.route, (rows,), ids, weights, logits, batch.slots, experts, used, num_warps=1)
        return ids, weights

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        (rows, used), routes, up, down = ids.shape, ids.numel(), experts.up, experts.down
        inner, out = (
            allocate(routes, up.outputs, rows <= MATVEC_ROWS, self.device),
            self.empty(rows, used, down.outputs),
        )
        first, second = (
            (*describe_first(experts), used, experts.activation.value),
            (weights, down.data, *describe(down)),
        )
        if rows <= MATVEC_ROWS:
            tile = tiles.expert_up(up, rows)
            grid = (cdiv(up.outputs, tile["TILE"]), routes)
            self.launch(matvec.expert_up, grid, pointers(inner), pointers(x), ids, *first, **tile)
            tile = tiles.expert_down(down, rows)
            grid = (cdiv(down.outputs, tile["TILE"]), routes)
            self.launch(matvec.expert_down, grid, out, pointers(inner), ids, *second, **tile)
            return out

        count = len(up.data)
        groups = self.empty(routes + count * rows, dtype=torch.int32), self.empty(count + 1, dtype=torch.int32)
        self.launch(gemm.group_routes, (count + 1,), *groups, ids, routes, used, 2048, num_warps=8)
        for kernel, weight, matrices, target, source, args in (
            (gemm.grouped_up, up, 1 + experts.activation.gated, inner.values, x.values, first),
            (gemm.grouped_down, down, 1, out, inner.values, (*second, used)),
        ):
            tile = tiles.grouped(weight, rows, used, matrices)
            grid = (cdiv(weight.outputs, tile["TILE"]), min(routes, routes // tile["ROWS"] + count + 1))
            self.launch(kernel, grid, target, source, *groups, routes, *args, count, **tile)
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        (rows, vocab), s = logits.shape, sequences
        chunks = cdiv(vocab, sampling.CHUNK.value)
        groups = chunks * sampling.CHUNK.value // sampling.GROUP.value
        where = batch.outputs, batch.slots
        scores, candidates = (self.empty(rows, chunks, sampling.CHUNK.value) for _ in range(2))
        summary, listed = (
            (self.empty(rows, groups), self.empty(rows, groups)),
            self.empty(rows, groups, dtype=torch.int32),
        )
        best = self.empty(rows, chunks), self.empty(rows, chunks, dtype=torch.int32)
        cutoffs, drawn = (self.empty(rows, dtype=torch.int32) for _ in range(2))
        self.launch(
            sampling.score,
            (rows, chunks),
            scores,
            *summary,
            logits,
            *where,
            s.settings,
            s.counts,
            s.bias,
            vocab,
            groups,
        )
        self.launch(
            sampling.find_cutoff, (rows,), cutoffs, candidates, listed, scores, *summary, *where, s.settings, s.top_k,
            vocab, groups, num_warps=8,
        )  # fmt: skip
        self.launch(
            sampling.draw, (rows, chunks), *best, scores, cutoffs, *where, batch.positions, s.settings, s.seeds, groups
        )
        self.launch(
            sampling.commit, (rows,), drawn, *best, *where, batch.positions, s.tokens, s.lengths, s.ended,
            s.stop_tokens, s.counts, vocab, chunks, s.stop_tokens.shape[1], num_warps=1,
        )  # fmt: skip
        return drawn
