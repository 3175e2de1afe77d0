"""Turns each operation's tensors into addresses for the C++ engine, which runs it now or as part of a recording."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.errors import StrataError
from strata.kernels.codebooks import CODEBOOK_TYPES, codebook
from strata.kernels.cpu.memory import Arena, Buffers
from strata.kernels.interface import (
    CONVOLUTION_TAPS,
    MATCHES,
    PAGE_TOKENS,
    WINDOW,
    Activation,
    Activations,
    Batch,
    ExpertWeights,
    Heads,
    Kernels,
    Recurrence,
    Routing,
    Sequences,
    T,
    Tentative,
    Weight,
)
from strata.weights.stored import QuantType, StoredTensor

assert native.PAGE_TOKENS == PAGE_TOKENS and native.CONVOLUTION_TAPS == CONVOLUTION_TAPS
assert (WINDOW, MATCHES[0], MATCHES[-1]) == native.DRAFTING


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


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()


def _ints(*tensors: Tensor | None) -> list[int]:
    return [address(tensor, torch.int32) for tensor in tensors]


def _update(x: Tensor) -> native.Update:
    return native.Update(address(x), x.shape[1] if x.ndim == 3 else 1)


def _states(states: Tensor, size: int) -> native.States:
    if states.shape[1] != size:
        raise ValueError(f"a slot has room for {states.shape[1]} values of a state of {size}")
    return native.States(address(states[0]), states.stride(0))


def _batch(b: Batch) -> native.Batch:
    addresses = _ints(b.tokens, b.positions, b.slots, b.ranks, b.spans, b.outputs, b.page_table)
    return native.Batch(*addresses, b.slots.numel(), b.spans.shape[0], b.outputs.numel(), b.page_table.shape[1])


def _sequences(s: Sequences) -> native.Sequences:
    addresses = _ints(s.tokens, s.lengths, s.ended, s.stop_tokens, s.seeds, s.top_k)
    addresses += address(s.settings), *_ints(s.counts), address(s.bias)
    addresses += _ints(s.kept, s.proposals, s.history, s.masked, s.masks)
    return native.Sequences(*addresses, s.stop_tokens.shape[1], s.history.shape[1], s.bias.shape[1])


def _recurrence(layer: Recurrence, history: Tensor, memory: Tensor, journal: Tensor | None) -> tuple:
    sizes = layer.heads, layer.groups, layer.key_size, layer.value_size
    tensors = layer.taps, layer.tap_bias, layer.step_bias, layer.rates, layer.skip, layer.norm
    return (
        native.Recurrence(layer.delta_rule, *sizes, *map(address, tensors), layer.eps),
        _states(history, (CONVOLUTION_TAPS - 1) * layer.channels),
        _states(memory, layer.width * layer.key_size),
        native.States(0, 0) if journal is None else _states(journal, journal.shape[1]),
    )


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
        return native.Experts(gate, up, down, len(experts.up.data), int(experts.activation))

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
        self._submit(native.feed(_batch(batch), _sequences(sequences)))

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        out = self._empty(len(tokens), table.width)
        self._submit(native.embed(self._matrix(table, table.width), *_ints(tokens), len(tokens), scale, out.data_ptr()))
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
        out = self._empty(len(residual if pick is None else pick), residual.shape[1])
        inputs = address(residual), address(weight), eps, [_update(each) for each in updates], scale, *_ints(pick)
        self._submit(native.norm(*inputs, centred, *out.shape, out.data_ptr()))
        return Activations(out)

    def pair(
        self, x: Tensor, hidden: Activations, before: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> Activations:
        (rows, width), inputs = x.shape, (address(x), address(hidden.values))
        out = self._empty(rows, 2 * width)
        self._submit(
            native.pair(*inputs, _states(before, width), address(norms), eps, width, _batch(batch), out.data_ptr())
        )
        return Activations(out)

    def keep(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        width = hidden.values.shape[1]
        self._submit(
            native.keep(address(hidden.values), width, _states(target, width), _batch(batch), _sequences(sequences))
        )

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        rows, width = x.values.shape
        out = self._empty(rows, sum(weight.outputs for weight in weights))
        matrices = [self._matrix(weight, width) for weight in weights]
        self._submit(native.linear(address(x.values), rows, matrices, out.data_ptr()))
        return out

    def activate(self, x: Tensor, activation: Activation, gates: Tensor | None = None) -> Activations:
        if activation is Activation.IDENTITY and gates is None and (x.ndim == 2 or x.shape[1] == 1):
            return Activations(x.flatten(1))
        out = self._empty(len(x), x.shape[-1] // (1 + activation.gated))
        gating = address(gates), 0 if gates is None else gates.shape[1]
        self._submit(native.activate(_update(x), *out.shape, int(activation), *gating, out.data_ptr()))
        return Activations(out)

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        if heads.size > native.MAX_HEAD_SIZE:
            raise StrataError(f"attention heads of size {heads.size} are over the limit of {native.MAX_HEAD_SIZE}")
        out = self._empty(len(qkv), heads.queries * heads.size)
        turns = address(heads.frequencies), 0 if heads.frequencies is None else len(heads.frequencies)
        options = heads.adjacent_pairs, address(heads.norms), heads.eps, heads.gated
        geometry = native.Heads(heads.queries, heads.keys, heads.size, heads.scale, *turns, *options)
        cache = address(pages[0], torch.float16), pages.stride(0)
        self._submit(native.attend(address(qkv), geometry, *cache, _batch(batch), out.data_ptr()))
        return Activations(out)

    def recur(
        self, x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor, batch: Batch, journal: Tensor | None = None
    ) -> Activations:
        if layer.heads % layer.groups:
            raise StrataError(f"{layer.heads} recurrent heads do not divide into {layer.groups} groups")
        if x.shape[1] != (width := layer.width + layer.channels + layer.heads * (1 + layer.delta_rule)):
            raise ValueError(f"a recurrence of width {width} cannot take rows of {x.shape[1]}")
        out = self._empty(len(x), layer.width)
        recurrence = _recurrence(layer, history, memory, journal)
        self._submit(native.recur(address(x), *recurrence, _batch(batch), out.data_ptr()))
        return Activations(out)

    def commit(self, layers: Sequence[Tentative], batch: Batch, sequences: Sequences) -> None:
        where = _batch(batch), _sequences(sequences)
        for layer in layers:
            self._submit(native.commit(*_recurrence(*layer), *where))

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        (rows, columns), experts, used = logits.shape, routing.experts, routing.used
        if columns < experts:
            raise StrataError(f"a router with {columns} outputs cannot choose among {experts} experts")
        if not 0 < used <= experts:
            raise StrataError(f"a token cannot use {used} of {experts} experts")
        ids, weights = self._empty(rows, used, dtype=np.int32), self._empty(rows, used)
        rule = native.Routing(experts, used, routing.sigmoid, address(routing.bias), routing.normalised, routing.scale)
        self._submit(native.route(address(logits), columns, rule, _batch(batch), ids.data_ptr(), weights.data_ptr()))
        return ids, weights

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        (rows, width), used = x.values.shape, ids.shape[1]
        out = self._empty(rows, 1, experts.down.outputs)
        inputs = address(x.values), rows, *_ints(ids), address(weights), used
        self._submit(native.experts(*inputs, self.stack(experts, width), out.data_ptr()))
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        drawn = self._empty(len(batch.outputs), dtype=np.int32)
        self._submit(native.sample(address(logits), _batch(batch), _sequences(sequences), drawn.data_ptr()))
        return drawn

    def propose(self, logits: Tensor, ids: Tensor, batch: Batch, sequences: Sequences) -> None:
        self._submit(native.propose(address(logits), *_ints(ids), len(ids), _batch(batch), _sequences(sequences)))

    def look_up(self, batch: Batch, sequences: Sequences) -> None:
        self._submit(native.look_up(_batch(batch), _sequences(sequences)))
