"""Turns each operation's tensors into addresses for the C++ engine, which runs it now or as part of a recording."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.errors import StrataError
from strata.kernels.cpu.memory import Arena, Buffers
from strata.kernels.interface import (
    PAGE_TOKENS,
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

assert native.PAGE_TOKENS == PAGE_TOKENS


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return native.instruction_sets()


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()


def _ints(*tensors: Tensor | None) -> list[int]:
    return [_address(tensor, torch.int32) for tensor in tensors]


def _batch(b: Batch) -> native.Batch:
    addresses = _ints(b.tokens, b.positions, b.slots, b.spans, b.outputs, b.page_table)
    return native.Batch(*addresses, b.slots.numel(), b.spans.shape[0], b.outputs.numel(), b.page_table.shape[1])


def _sequences(s: Sequences) -> native.Sequences:
    addresses = _ints(s.tokens, s.lengths, s.ended, s.stop_tokens, s.seeds, s.top_k)
    return native.Sequences(
        *addresses, _address(s.settings), *_ints(s.counts), _address(s.bias), s.stop_tokens.shape[1]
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
        self._engine = native.Engine(available.index(self.isa), threads)
        self._formats = self._engine.formats()
        self._arena, self._buffers, self._recorded_buffers = Arena(), Buffers(), Buffers()
        self._recording: list[native.Operation] | None = None

    def _empty(self, *shape: int, dtype: type = np.float32) -> Tensor:
        return (self._buffers if self._recording is None else self._recorded_buffers).empty(*shape, dtype=dtype)

    def _submit(self, operation: native.Operation) -> None:
        if self._recording is None:
            self._engine.run(native.Program([operation]))
        else:
            self._recording.append(operation)

    def _matrix(self, weight: Weight, width: int) -> native.Matrix:
        if weight.width != width:
            raise ValueError(f"a matrix of width {weight.width} cannot take rows of {width}")
        return native.Matrix(self._formats[weight.type], _address(weight.data, torch.uint8), width, weight.outputs)

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        for tensor in stored:
            if tensor.type not in self._formats:
                raise StrataError(f"the CPU back end does not support weights of type {tensor.type.name}")
        return tuple(Weight(tensor.type, tensor.shape[-1], self._arena.copy(tensor.data)) for tensor in stored)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        self._recorded_buffers.reclaim()  # recordings run one at a time, so all share the same memory
        self._recording = []
        try:
            result = step()
            program = native.Program(self._recording)
        finally:
            self._recording = None

        def replay() -> T:
            self._engine.run(program)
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
        update: Tensor | None = None,
        scale: float = 1.0,
        pick: Tensor | None = None,
    ) -> Activations:
        out = self._empty(len(residual if pick is None else pick), residual.shape[1])
        parts = 0 if update is None else update.shape[1] if update.ndim == 3 else 1
        inputs = _address(residual), _address(weight), eps, _address(update), parts, scale, *_ints(pick)
        self._submit(native.norm(*inputs, *out.shape, out.data_ptr()))
        return Activations(out)

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        rows, width = x.values.shape
        out = self._empty(rows, sum(weight.outputs for weight in weights))
        matrices = [self._matrix(weight, width) for weight in weights]
        self._submit(native.linear(_address(x.values), rows, matrices, out.data_ptr()))
        return out

    def activate(self, x: Tensor, activation: Activation) -> Activations:
        if activation is Activation.IDENTITY:
            return Activations(x)
        out = self._empty(len(x), x.shape[1] // (1 + activation.gated))
        self._submit(native.activate(_address(x), *out.shape, int(activation), out.data_ptr()))
        return Activations(out)

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        if heads.size > native.MAX_HEAD_SIZE:
            raise StrataError(f"attention heads of size {heads.size} are over the limit of {native.MAX_HEAD_SIZE}")
        out = self._empty(len(qkv), heads.queries * heads.size)
        turns = _address(heads.frequencies), 0 if heads.frequencies is None else len(heads.frequencies)
        geometry = native.Heads(heads.queries, heads.keys, heads.size, heads.scale, *turns, heads.adjacent_pairs)
        cache = _address(pages[0], torch.float16), pages.stride(0)
        self._submit(native.attend(_address(qkv), geometry, *cache, _batch(batch), out.data_ptr()))
        return Activations(out)

    def route(self, logits: Tensor, used: int, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        if not 0 < used <= experts:
            raise StrataError(f"a token cannot use {used} of {experts} experts")
        ids, weights = self._empty(rows, used, dtype=np.int32), self._empty(rows, used)
        self._submit(native.route(_address(logits), experts, used, _batch(batch), ids.data_ptr(), weights.data_ptr()))
        return ids, weights

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        (rows, width), used = x.values.shape, ids.shape[1]
        gate = None if experts.gate is None else self._matrix(experts.gate, width)
        up, down = self._matrix(experts.up, width), self._matrix(experts.down, experts.up.outputs)
        stack = native.Experts(gate, up, down, experts.up.data.shape[0], int(experts.activation))
        out = self._empty(rows, 1, experts.down.outputs)
        inputs = _address(x.values), rows, *_ints(ids), _address(weights), used
        self._submit(native.experts(*inputs, stack, out.data_ptr()))
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        drawn, vocab = self._empty(len(batch.outputs), dtype=np.int32), logits.shape[1]
        self._submit(native.sample(_address(logits), vocab, _batch(batch), _sequences(sequences), drawn.data_ptr()))
        return drawn
