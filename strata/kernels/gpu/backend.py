"""The kernel interface on the GPU: allocates results, and picks kernels and grids."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from strata.kernels.gpu import attention, drafting, gemm, matvec, mma, recurrence, rowwise, sampling
from strata.kernels.gpu.activations import allocate, pointers
from strata.kernels.gpu.blocks import BlockKernels, keys
from strata.kernels.gpu.formats import upload
from strata.kernels.gpu.latent import LatentKernels
from strata.kernels.gpu.ngrams import NgramKernels
from strata.kernels.gpu.rope import geometry
from strata.kernels.gpu.rowwise import whole_row
from strata.kernels.gpu.streams import StreamKernels
from strata.kernels.gpu.tiles import FLOAT_TYPES
from strata.kernels.interface import (
    Activation,
    Activations,
    Batch,
    Blocks,
    ExpertWeights,
    Heads,
    Recurrence,
    Routing,
    Sequences,
    T,
    Tentative,
    Weight,
)
from strata.weights.stored import StoredTensor


def describe(weight: Weight) -> tuple[str, int, int, int]:
    """The kernels' TYPE, WIDTH, OUTPUTS and STRIDE."""
    return weight.type.name, weight.width, weight.outputs, weight.data.shape[-1]


class Stack(NamedTuple):
    """A stack of expert matrices, as kernels take it."""

    data: Tensor
    kind: constexpr  # the quant type
    width: constexpr
    outputs: constexpr
    stride: constexpr
    expert_stride: constexpr


def stack(weight: Weight) -> Stack:
    return Stack(weight.data, *map(constexpr, (*describe(weight), weight.data.stride(0))))


class GpuKernels(StreamKernels, NgramKernels, BlockKernels, LatentKernels):
    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        weights = []
        for type, group in groupby(stored, lambda tensor: tensor.type):
            parts = [upload(tensor, self.device) for tensor in group]
            weights.append(Weight(type, stored[0].shape[-1], torch.cat(parts, -2) if len(parts) > 1 else parts[0]))
        return tuple(weights)

    def place_table(self, stored: StoredTensor) -> Weight:
        """In pinned RAM: a lookup over PCIe costs microseconds, and the VRAM holds hundreds of experts."""
        data = upload(stored, self.device)
        pinned = torch.empty(data.shape, dtype=data.dtype, pin_memory=data.is_cuda)
        return Weight(stored.type, stored.shape[-1], pinned.copy_(data))

    def compile(self, steps: Callable[[], object]) -> None:
        self.launch.compile(steps)

    def working_bytes(self, step: Callable[[], object]) -> int:
        """The most memory that the step's buffers hold at once. Runs no kernel."""
        torch.cuda.reset_peak_memory_stats(self.device)
        with self.launch.instead("skip"):
            step()
        return torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return self.launch.record(step)

    def feed(self, batch: Batch, sequences: Sequences) -> None:
        self.launch(
            drafting.feed, (len(batch.spans),), batch.tokens, batch.positions, batch.slots, batch.ranks, batch.spans,
            sequences.tokens, sequences.lengths, sequences.ended, sequences.proposals, num_warps=1,
        )  # fmt: skip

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
        updates: tuple[Tensor, ...] = (),
        scale: float = 1.0,
        pick: Tensor | None = None,
        centred: bool = False,
    ) -> Activations:
        rows, width = len(residual if pick is None else pick), len(weight)
        out, parts = self.activations(rows, width), tuple(update.shape[1:-1].numel() for update in updates)
        self.launch(
            rowwise.norm, (rows,), pointers(out), residual, weight, float(eps), updates, float(scale), pick, centred,
            parts, residual.stride(0), width, **whole_row(width),
        )  # fmt: skip
        return out

    def pair(
        self, x: Tensor, hidden: Activations | None, before: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> Activations:
        streams, width = len(norms) - 1, x.shape[1]
        out = self.activations(len(x) * streams, 2 * width, width)
        self.launch(
            drafting.pair, (len(out.values), 2), pointers(out), x, hidden.values if hidden else None, before, norms,
            float(eps), batch.slots, before.stride(0), streams, width, **whole_row(width),
        )  # fmt: skip
        return self.completed(out, width)

    def keep(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        width = hidden.values.shape[1]
        self.launch(
            drafting.keep, (len(batch.spans), cdiv(width, 1024)), target, hidden.values, batch.spans, batch.slots,
            batch.ranks, sequences.kept, target.stride(0), width, 1024,
        )  # fmt: skip

    def shuffled(self, x: Activations, weight: Weight) -> Tensor:
        if weight.type in FLOAT_TYPES:
            return x.values
        out = self.empty(len(x.values), gemm.shuffled_width(weight.type.name, weight.width), dtype=torch.float16)
        self.launch(
            gemm.shuffle, (len(out), cdiv(out.shape[1], 1024)), out, x.values, weight.type.name, weight.width, 1024
        )
        return out

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        return self.linear_apart([x] * len(weights), weights)

    def linear_apart(self, xs: Sequence[Activations], weights: tuple[Weight, ...]) -> Tensor:
        rows, total = len(xs[0].values), sum(weight.outputs for weight in weights)
        out, start = self.empty(rows, total), 0
        for x, weight in zip(xs, weights, strict=True):
            shape = (total, start, *describe(weight))
            if rows <= self.matvec_rows:
                tile = self.tiles.matvec(weight, rows)
                kernel = mma.matvec_mma if "EARLY" in tile else matvec.matvec
                where = matvec.grid(rows, weight.outputs, tile)
                self.launch(kernel, where, out, pointers(x), weight.data, rows, *shape, **tile)
            elif next_power_of_2(rows) >= self.tiles.cublas_rows and weight.type not in FLOAT_TYPES:
                halves = self.empty(weight.outputs, weight.width, dtype=torch.float16)
                grid = (cdiv(weight.width, 1024), cdiv(weight.outputs, 4))
                self.launch(gemm.unpack_matrix, grid, halves, weight.data, *describe(weight), 4, 1024)
                if self.launch.mode == "run":
                    torch.mm(x.values, halves.T, out_dtype=torch.float32, out=out[:, start : start + weight.outputs])
            else:
                tile = self.tiles.gemm(weight, rows)
                grid = (cdiv(rows, tile["ROWS"]), cdiv(weight.outputs, tile["TILE"]))
                self.launch(gemm.gemm, grid, out, self.shuffled(x, weight), weight.data, rows, *shape, **tile)
            start += weight.outputs
        return out

    def activate(
        self, x: Tensor, activation: Activation, gates: Tensor | None = None, limit: float = math.inf
    ) -> Activations:
        rows, parts, width = len(x), x.shape[1:-1].numel(), x.shape[-1] // (1 + activation.gated)
        out, block = self.activations(rows, width), 128 if rows <= self.matvec_rows else 1024
        self.launch(
            rowwise.activate, (rows, cdiv(width, block)), pointers(out), x, gates,
            0 if gates is None else gates.shape[1], activation.value, float(limit), parts, x.stride(-2), width, block,
        )  # fmt: skip
        return out

    def attend(
        self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch, blocks: Blocks | None = None
    ) -> Activations:
        rows, width, channels = len(qkv), heads.queries * heads.size, max(16, next_power_of_2(heads.size))
        where = batch.positions, batch.slots
        cache = pages, batch.page_table, pages.stride(0), batch.page_table.stride(0)
        shape = heads.queries, heads.keys, heads.size, channels
        queries, out = self.empty(rows, width, dtype=torch.float16), self.activations(rows, width)
        together = max(1, 512 // channels)
        self.launch(
            attention.rotate_and_store, (rows, cdiv(heads.queries + 2 * heads.keys, together)), queries, qkv,
            geometry(heads), batch.offsets, *where, *cache, *shape, heads.queries * heads.gated, together,
        )  # fmt: skip
        if not heads.queries:
            return out

        # Rows that choose their tokens share none with their neighbours, so each is on its own even in a prompt.
        few, gates, chosen = rows <= self.matvec_rows, qkv if heads.gated else None, blocks and keys(blocks, batch)
        short, group = (
            rows if few or blocks else batch.short_rows,
            max(16, next_power_of_2(heads.queries // heads.keys)),
        )
        splits, block = (1, 1024) if blocks and not few else (self.tiles.context_splits(heads.keys), 128)
        partials = self.empty(short, splits, width), self.empty(short, splits, heads.queries)
        self.launch(
            attention.attend_rows, (short, heads.keys, splits), *partials, queries, heads.scale, chosen, *where, *cache,
            *shape, splits, group, **self.tiles.attend_rows(channels),
        )  # fmt: skip
        self.launch(
            attention.merge_splits, (short, cdiv(width, block)), pointers(out), *partials, gates, chosen, *where,
            *shape[:3], splits, block,
        )  # fmt: skip
        if short < rows:
            tile = self.tiles.attend_spans(channels)
            grid = (heads.queries, cdiv(batch.longest, tile["ROWS"]), len(batch.spans) - batch.short_spans)
            self.launch(
                attention.attend_spans, grid, out.values, queries, gates, heads.scale, batch.spans, batch.short_spans,
                *where, *cache, *shape, **tile,
            )  # fmt: skip
        return out

    def recur(
        self, x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor, batch: Batch, journal: Tensor | None = None
    ) -> Activations:
        journal = memory if journal is None else journal  # never touched, but the kernels round as they do with one
        noting = batch.ranks, journal, journal.stride(0)
        rows, spans, layout = len(x), len(batch.spans), recurrence.layout(layer)
        few, where = rows <= self.matvec_rows, (batch.spans, batch.slots)
        mixed = self.empty(rows, layer.channels, dtype=torch.float32 if few else torch.float16)
        size, together = layer.key_size if layer.delta_rule else 128, 4 if few else 16
        self.launch(
            recurrence.convolve, (cdiv(layer.channels, size), cdiv(batch.longest, together), spans), mixed, x,
            layer.taps, layer.tap_bias, history, *where, history.stride(0), *noting, layout, size, together,
        )  # fmt: skip

        read, keys = self.empty(rows, layer.width), max(16, next_power_of_2(layer.key_size))
        inputs, state = (x, mixed, layer.step_bias, layer.rates, *where, layout), (layer.skip, memory, memory.stride(0))
        short, tile = spans if few else batch.short_spans, self.tiles.step_rows(layer.value_size)
        grid = (cdiv(layer.value_size, tile["VALUES"]), layer.heads, short)
        self.launch(recurrence.step_rows, grid, read, *inputs, *state, *noting, **tile)
        if short < spans:
            chunk, inverses = recurrence.CHUNK.value, None
            if layer.delta_rule:
                inverses = self.empty(rows, layer.heads, chunk, dtype=torch.float16)
                grid = (layer.heads, cdiv(batch.longest, chunk), spans - short)
                self.launch(recurrence.solve_chunks, grid, inverses, *inputs, short, keys, **self.tiles.solve_chunks())
            tile = self.tiles.scan_chunks(layer.value_size)
            grid = (cdiv(layer.value_size, tile["VALUES"]), layer.heads, spans - short)
            self.launch(recurrence.scan_chunks, grid, read, *inputs, *state, inverses, short, keys, **tile)

        size = layer.value_size if layer.delta_rule else layer.width // layer.groups
        out, block = self.activations(rows, layer.width, size), max(32, next_power_of_2(size))
        self.launch(
            recurrence.gate_and_norm, (rows, layer.width // size), pointers(out), read, x, layer.norm, float(layer.eps),
            batch.slots, layout, layer.sigmoid_gate, size, block, num_warps=min(8, cdiv(block, 128)),
        )  # fmt: skip
        return self.completed(out, size)

    def commit(self, layers: Sequence[Tentative], batch: Batch, sequences: Sequences) -> None:
        (layer, history, memory, journal), last = layers[0], layers[-1]
        gaps = [
            (b.data_ptr() - a.data_ptr()) // 4 // max(1, len(layers) - 1)
            for a, b in zip(layers[0][2:], last[2:], strict=True)
        ]
        tile = self.tiles.replay(layer.value_size)
        self.launch(
            recurrence.replay, (layer.heads * cdiv(layer.value_size, tile["VALUES"]), len(layers), len(batch.spans)),
            history, memory, journal, batch.spans, batch.slots, batch.ranks, sequences.kept, recurrence.layout(layer),
            (memory.stride(0), gaps[0], journal.stride(0), gaps[1]), **tile,
        )  # fmt: skip

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        (rows, stride), used = logits.shape, routing.used
        ids, weights = self.empty(rows, used, dtype=torch.int32), self.empty(rows, used)
        self.launch(
            rowwise.route, (rows,), ids, weights, logits, routing.bias, float(routing.scale), routing.table,
            batch.tokens, batch.slots, stride, routing.experts, used, routing.score.value, routing.normalised,
            num_warps=1,
        )  # fmt: skip
        return ids, weights

    def experts(
        self,
        x: Activations,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        passes: Iterable[Tensor | None] = (None,),
        count: int = 0,
    ) -> Tensor:
        """If `experts` is a pool of slots, each pass has the mailbox's `slots` for the layer's `count` experts."""
        (rows, used), routes, count = ids.shape, ids.numel(), count or len(experts.up.data)
        gate, up, down = experts.gate, experts.up, experts.down
        out = self.empty(rows, used, down.outputs)
        first = gate and stack(gate), stack(up), experts.activation.value, float(experts.limit)
        if rows <= self.matvec_rows:
            inner = pointers(allocate(routes, up.outputs, True, self.device))
            for slots in passes:
                tile = self.tiles.expert_up(up, next_power_of_2(rows) * used)
                grid = (routes, cdiv(up.outputs, tile["TILE"]))
                self.launch(matvec.expert_up, grid, inner, pointers(x), ids, slots, *first, used, **tile)
                tile = self.tiles.expert_down(down, next_power_of_2(rows) * used)
                grid = (routes, cdiv(down.outputs, tile["TILE"]))
                self.launch(matvec.expert_down, grid, out, inner, ids, slots, weights, stack(down), **tile)
            return out

        groups = self.empty(routes + count * rows, dtype=torch.int32), self.empty(count + 1, dtype=torch.int32)
        self.launch(gemm.group_routes, (count + 1,), *groups, ids, routes, used, 2048, num_warps=8)
        inputs = self.shuffled(x, up), self.shuffled(x, gate) if gate and gate.type != up.type else None
        halves = self.empty(routes, gemm.shuffled_width(down.type.name, down.width), dtype=torch.float16)
        for slots in passes:
            for kernel, weight, target, args in (
                (gemm.grouped_up, up, halves, (*inputs, *first, down.type.name)),
                (gemm.grouped_down, down, out, (halves, weights, stack(down))),
            ):
                tile = self.tiles.grouped(weight, next_power_of_2(rows) * used // count)
                grid = (cdiv(target.shape[-1], tile["TILE"]), min(routes, routes // tile["ROWS"] + count + 1))
                self.launch(kernel, grid, target, *args, *groups, slots, routes, used, count, **tile)
        return out

    def draw(self, logits: Tensor, ids: Tensor | None, batch: Batch, s: Sequences) -> tuple[Tensor, Tensor]:
        """The best noisy score in each chunk of each row, and its token."""
        (rows, columns), where = logits.shape, (batch.outputs, batch.slots)
        chunks = cdiv(columns, sampling.CHUNK.value)
        groups = chunks * sampling.CHUNK.value // sampling.GROUP.value
        scores, candidates = (self.empty(rows, chunks, sampling.CHUNK.value) for _ in range(2))
        summary, listed = [self.empty(rows, groups) for _ in range(2)], self.empty(rows, groups, dtype=torch.int32)
        best = self.empty(rows, chunks), self.empty(rows, chunks, dtype=torch.int32)
        cutoffs = self.empty(rows, dtype=torch.int32)
        self.launch(
            sampling.score, (rows, chunks), scores, *summary, logits, ids, *where, batch.ranks, s.settings, s.counts,
            s.bias, s.proposals, s.masked, s.masks, s.bias.shape[1], columns, groups,
        )  # fmt: skip
        self.launch(
            sampling.find_cutoff, (rows,), cutoffs, candidates, listed, scores, *summary, *where, s.settings, s.top_k,
            columns, groups, num_warps=8,
        )  # fmt: skip
        self.launch(
            sampling.draw, (rows, chunks), *best, scores, cutoffs, *where, ids, batch.positions, s.settings, s.seeds,
            columns, groups,
        )  # fmt: skip
        return best

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        s, drawn = sequences, self.empty(len(logits), dtype=torch.int32)
        best = self.draw(logits, None, batch, s)
        self.launch(
            sampling.accept, (len(logits),), drawn, *best, batch.outputs, batch.slots, batch.ranks, batch.tokens,
            batch.positions, s.tokens, s.lengths, s.ended, s.kept, s.stop_tokens, s.counts, s.history,
            s.history.shape[1], s.bias.shape[1], best[0].shape[1], s.stop_tokens.shape[1],
        )  # fmt: skip
        return drawn

    def propose(self, logits: Tensor, ids: Tensor, batch: Batch, sequences: Sequences) -> None:
        best = self.draw(logits, ids, batch, sequences)
        self.launch(
            sampling.propose, (len(logits),), sequences.proposals, *best, batch.slots, batch.ranks,
            sequences.bias.shape[1], best[0].shape[1], num_warps=1,
        )  # fmt: skip

    def look_up(self, batch: Batch, sequences: Sequences) -> None:
        self.launch(
            drafting.look_up, (len(batch.spans),), sequences.proposals, sequences.history, sequences.lengths,
            batch.spans, batch.slots, sequences.history.stride(0), 2048, num_warps=16,
        )  # fmt: skip
