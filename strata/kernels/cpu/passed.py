"""Tensors and settings as the C++ engine takes them. It trusts what it is given, so layouts are checked here."""

import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.errors import StrataError
from strata.kernels.interface import CONVOLUTION_TAPS, Batch, Blocks, Heads, Recent, Recurrence, Sequences


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()


def ints(*tensors: Tensor | None) -> list[int]:
    return [address(tensor, torch.int32) for tensor in tensors]


def update(x: Tensor) -> native.Update:
    if x.ndim == 3:
        return native.Update(address(x), x.shape[1], x.shape[2])
    return native.Update(address(x[:1]), 1, x.stride(0))


def strided(x: Tensor | None) -> native.Strided:
    return native.Strided(0, 0, 0) if x is None else native.Strided(address(x[:1]), x.stride(0), x.shape[1])


def recent(r: Recent) -> native.Recent:
    (fresh, ring), dtype = r, r.ring.dtype
    if fresh.shape[1] != ring.shape[2]:
        raise ValueError(f"a ring of rows of {ring.shape[2]} cannot take rows of {fresh.shape[1]}")
    sizes = (count * dtype.itemsize for count in (fresh.stride(0), *ring.stride()[:2], ring.shape[2]))
    return native.Recent(address(fresh[:1], dtype), address(ring[0, 0], dtype), *sizes, ring.shape[1])


def blocks(b: Blocks | None) -> native.Blocks:
    if b is None:
        return native.Blocks(0, 0, 0, 0, 0)
    most = 0 if b.chosen is None else b.chosen.shape[1]
    return native.Blocks(b.tokens, address(b.pages[0], torch.float16), b.pages.stride(0), *ints(b.chosen), most)


def heads(h: Heads) -> native.Heads:
    if h.size > native.MAX_HEAD_SIZE:
        raise StrataError(f"attention heads of size {h.size} are over the limit of {native.MAX_HEAD_SIZE}")
    turns = address(h.frequencies), 0 if h.frequencies is None else len(h.frequencies), h.adjacent_pairs
    return native.Heads(h.queries, h.keys, h.size, h.scale, *turns, address(h.norms), h.eps, h.gated, *ints(h.axes))


def states(states: Tensor, size: int) -> native.States:
    if states.shape[1] != size:
        raise ValueError(f"a slot has room for {states.shape[1]} values of a state of {size}")
    return native.States(address(states[0]), states.stride(0))


def batch(b: Batch) -> native.Batch:
    addresses = ints(b.tokens, b.positions, b.slots, b.ranks, b.spans, b.outputs, b.page_table)
    sizes = b.slots.numel(), b.spans.shape[0], b.outputs.numel(), b.page_table.shape[1]
    return native.Batch(*addresses, *sizes, *ints(b.offsets))


def sequences(s: Sequences) -> native.Sequences:
    addresses = ints(s.tokens, s.lengths, s.ended, s.stop_tokens, s.seeds, s.top_k)
    addresses += address(s.settings), *ints(s.counts), address(s.bias)
    addresses += ints(s.kept, s.proposals, s.history, s.masked, s.masks)
    return native.Sequences(*addresses, s.stop_tokens.shape[1], s.history.shape[1], s.bias.shape[1])


def recurrence(layer: Recurrence, history: Tensor, memory: Tensor, journal: Tensor | None) -> tuple:
    sizes = layer.heads, layer.groups, layer.key_size, layer.value_size
    tensors = layer.taps, layer.tap_bias, layer.step_bias, layer.rates, layer.skip, layer.norm
    return (
        native.Recurrence(layer.delta_rule, *sizes, *map(address, tensors), layer.eps, layer.sigmoid_gate),
        states(history, (CONVOLUTION_TAPS - 1) * layer.channels),
        states(memory, layer.width * layer.key_size),
        native.States(0, 0) if journal is None else states(journal, journal.shape[1]),
    )
