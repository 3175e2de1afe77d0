"""Turns each operation's tensors into addresses for the C++ engine, which runs it now or as part of a recording."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.errors import StrataError
from strata.kernels.codebooks import CODEBOOK_TYPES, codebook
from strata.kernels.cpu import passed
from strata.kernels.cpu.memory import Arena, Buffers
from strata.kernels.cpu.passed import address
from strata.kernels.interface import (
    CONVOLUTION_TAPS,
    MATCHES,
    NOT_A_NUMBER,
    PAGE_TOKENS,
    WINDOW,
    Activation,
    Activations,
    Batch,
    Blocks,
    ExpertWeights,
    Heads,
    Kernels,
    Latent,
    Mixing,
    Ngrams,
    Pooling,
    Recent,
    Recurrence,
    Routing,
    Sequences,
    T,
    Tentative,
    Weight,
)
from strata.weights.stored import QuantType, StoredTensor

assert native.PAGE_TOKENS == PAGE_TOKENS and native.CONVOLUTION_TAPS == CONVOLUTION_TAPS
assert (WINDOW, MATCHES[0], MATCHES[-1], NOT_A_NUMBER) == native.DRAFTING


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return native.instruction_sets()


@cache
def _set_codebooks() -> None:
    """Levels as small as they can be and without a sign, and entries as the octets of src/simd/codebooks.h."""
    for type in CODEBOOK_TYPES:
        entries, levels = codebook(type)
        levels //= np.gcd.reduce(levels, None)
        unsigned = np.pad(levels + levels.max(), ((0, 0), (0, 8 - levels.shape[1])))
        octets = (entries << [0, 8, 16, 24, 4, 12, 20, 28][: entries.shape[1]]).sum(1)
        native.set_codebook(QuantType[type].value, unsigned.ravel().tolist(), octets.tolist())


class CpuKernels(Kernels):
    device = torch.device("cpu")

    def __init__(self, threads: int, isa: str | None = None) -> None:
        available = instruction_sets()
        self.isa = isa or available[0]
        if self.isa not in available:
            raise StrataError(f"this CPU cannot run the instruction set {isa}; it has {', '.join(available)}")
        if threads < 1:
            raise StrataError(f"the number of threads must be at least 1, not {threads}")
        _set_codebooks()
        self.engine = native.Engine(available.index(self.isa), threads)
        self._formats = self.engine.formats()
        self._arena, self._buffers, self._recorded_buffers = Arena(), Buffers(), Buffers()
        self._recording: list[native.Operation] | None = None

    def _empty(self, *shape: int, dtype: type = np.float32) -> Tensor:
        return (self._buffers if self._recording is None else self._recorded_buffers).empty(*shape, dtype=dtype)

    def _submit(self, operation: native.Operation) -> None:
        if self._recording is None:
            self.engine.run(native.Program([operation]))
        else:
            self._recording.append(operation)

    def _matrix(self, weight: Weight, width: int) -> native.Matrix:
        if weight.width != width:
            raise ValueError(f"a matrix of width {weight.width} cannot take rows of {width}")
        if weight.type not in self._formats:
            raise StrataError(f"the CPU back end does not support weights of type {weight.type.name}")
        data = weight.data
        first, stride = (data[0], data.stride(0)) if data.ndim == 3 else (data, 0)
        sizes = width, weight.outputs, stride
        return native.Matrix(self._formats[weight.type], address(first, torch.uint8), *sizes, address(weight.scale))

    def stack(self, experts: ExpertWeights, width: int) -> native.Experts:
        """Each expert's matrix is contiguous, but there may be a gap before the next one's."""
        gate = None if experts.gate is None else self._matrix(experts.gate, width)
        up, down = self._matrix(experts.up, width), self._matrix(experts.down, experts.up.outputs)
        return native.Experts(gate, up, down, len(experts.up.data), int(experts.activation), experts.limit)

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        for tensor in stored:
            if tensor.type not in self._formats:
                raise StrataError(f"the CPU back end does not support weights of type {tensor.type.name}")
        return tuple(Weight.of(tensor, self._arena.copy(tensor.data)) for tensor in stored)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        self._recorded_buffers.reclaim()  # recordings run one at a time, so all share the same memory
        self._recording = []
        try:
            result = step()
            program = native.Program(self._recording)
        finally:
            self._recording = None

        def replay() -> T:
            self.engine.run(program)
            return result

        return replay

    def feed(self, batch: Batch, sequences: Sequences) -> None:
        self._submit(native.feed(passed.batch(batch), passed.sequences(sequences)))

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        out = self._empty(len(tokens), table.width)
        self._submit(
            native.embed(self._matrix(table, table.width), *passed.ints(tokens), len(tokens), scale, out.data_ptr())
        )
        return out

    def _fetching(self, table: Weight, ids: Tensor, out: Tensor) -> native.Operation:
        return native.fetch(self._matrix(table, table.width), *passed.ints(ids), len(ids), address(out))

    def fetch(self, table: Weight, ids: Tensor) -> Callable[[], Tensor]:
        out = self._empty(len(ids), table.width)
        self._submit(self._fetching(table, ids, out))
        return lambda: out

    def fetch_later(self, table: Weight, ids: Tensor, out: Tensor) -> native.Callback:
        return native.Callback(self.engine, self._fetching(table, ids, out))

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
        out = self._empty(len(residual if pick is None else pick), residual.shape[1])
        inputs = passed.strided(residual), address(weight), eps, [*map(passed.update, updates)], scale
        self._submit(native.norm(*inputs, *passed.ints(pick), centred, len(out), out.data_ptr()))
        return Activations(out)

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
        shape = len(streams if pick is None else pick), *weight.shape
        merged, out = self._empty(*shape), self._empty(*shape).flatten(1)
        inputs = passed.update(streams), address(weight), eps, together, [*map(passed.update, updates)]
        self._submit(
            native.merge(*inputs, passed.strided(shares), *passed.ints(pick), *shape, address(merged), address(out))
        )
        return merged, Activations(out)

    def blend(self, normed: Activations, gates: Tensor, streams: int) -> Activations:
        out = self._empty(len(gates), gates.shape[1] // streams)
        self._submit(
            native.blend(address(normed.values), address(gates), len(out), streams, out.shape[1], address(out))
        )
        return Activations(out)

    def collapse(
        self, streams: Tensor, logits: Tensor, mixing: Mixing, weight: Tensor, eps: float
    ) -> tuple[Activations, Tensor]:
        rows, count, width = streams.shape
        out, shares = self._empty(rows, width), self._empty(rows, logits.shape[1] - count)
        rule = native.Mixing(address(mixing.scales), address(mixing.bias), mixing.eps, mixing.iterations)
        inputs = address(streams), address(logits), rule, address(weight), eps
        self._submit(native.collapse(*inputs, rows, count, width, address(out), address(shares)))
        return Activations(out), shares

    def hash_ngrams(self, tokens: Recent, ngrams: Ngrams, batch: Batch) -> Tensor:
        ids = self._empty(len(batch.slots) * len(ngrams.sizes), dtype=np.int32)
        tables = address(ngrams.multipliers, torch.int64), *passed.ints(ngrams.sizes, ngrams.starts)
        rule = native.Ngrams(*tables, len(ngrams.multipliers), len(ngrams.sizes), ngrams.boundary)
        self._submit(native.hash_ngrams(passed.recent(tokens), rule, passed.batch(batch), ids.data_ptr()))
        return ids

    def gate_values(self, pairs: Tensor, queries: Activations, norms: Tensor, eps: float) -> Tensor:
        out, inputs = self._empty(len(pairs), norms.numel()), map(address, (pairs, queries.values, norms))
        self._submit(native.gate_values(*inputs, eps, len(pairs), *norms.shape[1:], address(out)))
        return out

    def add_convolved(self, streams: Tensor, x: Tensor, normed: Recent, taps: Tensor, gap: int, batch: Batch) -> None:
        inputs = address(streams), passed.strided(x), passed.recent(normed), address(taps)
        self._submit(native.add_convolved(*inputs, len(taps), gap, passed.batch(batch)))

    def remember(self, recent: Recent, batch: Batch) -> None:
        self._submit(native.remember(passed.recent(recent), passed.batch(batch)))

    def pair(
        self, x: Tensor, hidden: Activations | None, before: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> Activations:
        (rows, width), streams = x.shape, len(norms) - 1
        out = self._empty(rows * streams, 2 * width)
        inputs = address(x), address(hidden.values if hidden else None), passed.states(before, streams * width)
        self._submit(native.pair(*inputs, address(norms), eps, streams, width, passed.batch(batch), out.data_ptr()))
        return Activations(out)

    def keep(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        width = hidden.values.shape[1]
        self._submit(
            native.keep(
                address(hidden.values),
                width,
                passed.states(target, width),
                passed.batch(batch),
                passed.sequences(sequences),
            )
        )

    def _multiply(self, x: Activations, weights: Sequence[Weight], out: Tensor) -> None:
        rows, width = x.values.shape
        matrices = [self._matrix(weight, width) for weight in weights]
        self._submit(native.linear(address(x.values), rows, matrices, out.data_ptr(), out.stride(0)))

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        out = self._empty(len(x.values), sum(weight.outputs for weight in weights))
        self._multiply(x, weights, out)
        return out

    def linear_apart(self, xs: Sequence[Activations], weights: tuple[Weight, ...]) -> Tensor:
        sizes = [weight.outputs for weight in weights]
        out = self._empty(len(xs[0].values), sum(sizes))
        for x, weight, part in zip(xs, weights, out.split(sizes, 1), strict=True):
            self._multiply(x, [weight], part)
        return out

    def activate(
        self, x: Tensor, activation: Activation, gates: Tensor | None = None, limit: float = math.inf
    ) -> Activations:
        if activation is Activation.IDENTITY and gates is None and x.is_contiguous() and x.shape[1:-1].numel() == 1:
            return Activations(x.flatten(1))
        out = self._empty(len(x), x.shape[-1] // (1 + activation.gated))
        self._submit(
            native.activate(passed.update(x), *out.shape, activation, limit, passed.strided(gates), address(out))
        )
        return Activations(out)

    def attend(
        self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch, blocks: Blocks | None = None
    ) -> Activations:
        out, quantised = self._empty(len(qkv), heads.queries * heads.size), pages.dtype == torch.int8
        first = address(pages[0], torch.int8 if quantised else torch.float16)
        seen = native.Pages(first, pages.stride(0) * pages.itemsize, quantised), passed.blocks(blocks)
        self._submit(native.attend(address(qkv), passed.heads(heads), *seen, passed.batch(batch), out.data_ptr()))
        return Activations(out)

    def pool(
        self, x: Recent, pooling: Pooling, heads: Heads, blocks: Blocks, batch: Batch, offsets: Recent | None = None
    ) -> None:
        halves = 1 if pooling.bias is None else pooling.bias.shape[1] // heads.size
        inputs = passed.recent(x), native.Pooling(address(pooling.norm), address(pooling.bias), halves)
        where = passed.blocks(blocks), passed.batch(batch), passed.recent(offsets) if offsets else None
        self._submit(native.pool_blocks(*inputs, passed.heads(heads), *where))

    def select(
        self, queries: Tensor, weights: Tensor | None, heads: Heads, blocks: Blocks, count: int, batch: Batch
    ) -> Tensor:
        chosen = self._empty(len(queries), count, dtype=np.int32)
        inputs = passed.strided(queries), passed.strided(weights), passed.heads(heads), passed.blocks(blocks)
        self._submit(native.select(*inputs, count, passed.batch(batch), chosen.data_ptr()))
        return chosen

    def attend_latent(
        self, queries: Tensor, keys: Tensor, layer: Latent, ring: Tensor, blocks: Blocks | None, batch: Batch
    ) -> list[Activations]:
        out = self._empty(layer.groups, len(keys), queries.shape[1] // layer.groups)
        window = Recent(self._empty(*keys.shape, dtype=np.float16), ring)
        inputs = passed.strided(queries), passed.strided(keys), passed.heads(layer.heads), address(layer.sinks)
        seen = passed.recent(window), passed.blocks(blocks), passed.batch(batch)
        self._submit(native.attend_latent(*inputs, layer.window, layer.groups, *seen, out.data_ptr()))
        return [Activations(each) for each in out if layer.heads.queries]

    def recur(
        self, x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor, batch: Batch, journal: Tensor | None = None
    ) -> Activations:
        if layer.heads % layer.groups:
            raise StrataError(f"{layer.heads} recurrent heads do not divide into {layer.groups} groups")
        if x.shape[1] != (width := layer.width + layer.channels + layer.heads * (1 + layer.delta_rule)):
            raise ValueError(f"a recurrence of width {width} cannot take rows of {x.shape[1]}")
        out = self._empty(len(x), layer.width)
        recurrence = passed.recurrence(layer, history, memory, journal)
        self._submit(native.recur(address(x), *recurrence, passed.batch(batch), out.data_ptr()))
        return Activations(out)

    def commit(self, layers: Sequence[Tentative], batch: Batch, sequences: Sequences) -> None:
        where = passed.batch(batch), passed.sequences(sequences)
        for layer in layers:
            self._submit(native.commit(*passed.recurrence(*layer), *where))

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        (rows, columns), experts, used = logits.shape, routing.experts, routing.used
        if columns < experts:
            raise StrataError(f"a router with {columns} outputs cannot choose among {experts} experts")
        if not 0 < used <= experts:
            raise StrataError(f"a token cannot use {used} of {experts} experts")
        ids, weights = self._empty(rows, used, dtype=np.int32), self._empty(rows, used)
        weighting = routing.normalised, routing.scale
        rule = native.Routing(
            experts, used, routing.score, address(routing.bias), *weighting, *passed.ints(routing.table)
        )
        self._submit(
            native.route(address(logits), columns, rule, passed.batch(batch), ids.data_ptr(), weights.data_ptr())
        )
        return ids, weights

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        (rows, width), used = x.values.shape, ids.shape[1]
        out = self._empty(rows, 1, experts.down.outputs)
        inputs = address(x.values), rows, *passed.ints(ids), address(weights), used
        self._submit(native.experts(*inputs, self.stack(experts, width), out.data_ptr()))
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        drawn = self._empty(len(batch.outputs), dtype=np.int32)
        self._submit(native.sample(address(logits), passed.batch(batch), passed.sequences(sequences), drawn.data_ptr()))
        return drawn

    def propose(self, logits: Tensor, ids: Tensor, batch: Batch, sequences: Sequences) -> None:
        self._submit(
            native.propose(
                address(logits), *passed.ints(ids), len(ids), passed.batch(batch), passed.sequences(sequences)
            )
        )

    def look_up(self, batch: Batch, sequences: Sequences) -> None:
        self._submit(native.look_up(passed.batch(batch), passed.sequences(sequences)))
