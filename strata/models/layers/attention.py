"""Grouped-query attention over paged keys and values."""

from dataclasses import replace

import torch
from torch import Tensor

from strata.kernels.interface import Activations, Batch, Blocks, Heads, Weight
from strata.models.layers.decoder import Layer
from strata.models.loader import Count, Loader, Positive
from strata.models.state import Paged, State

MAX_HEAD_SIZE = 256
MAX_HEADS, MAX_BLOCK_TOKENS, MAX_CHOSEN = 128, 1024, 4096  # of an indexer, and of the blocks that it chooses among


def rope_frequencies(load: Loader, head_size: int) -> Tensor:
    config = load.config
    turned = config.get("rope.dimension_count", Count, head_size)
    load.require(turned % 2 == 0 and turned <= head_size, f"{turned} rope dimensions do not fit heads of {head_size}")
    frequencies = config.get("rope.freq_base", Positive, 1e4) ** -(torch.arange(0, turned, 2).double() / turned)
    scaling = config.get("rope.scaling.type", str, "linear")
    load.require(scaling in ("none", "linear"), f"the rope scaling {scaling!r} is not supported")
    if scaling == "linear":
        frequencies /= config.get("rope.scaling.factor", float, config.get("rope.scale_linear", float, 0.0)) or 1.0
    frequencies = frequencies.float().to(load.kernels.device)
    return frequencies / load.floats("rope_freqs.weight", turned // 2) if load.has("rope_freqs.weight") else frequencies


class Attention(Layer):
    def __init__(self, load: Loader, prefix: str, width: int, heads: Heads) -> None:
        load.require(heads.queries % heads.keys == 0, f"{heads.keys} KV heads do not divide {heads.queries} heads")
        load.require(heads.size <= MAX_HEAD_SIZE, f"heads of {heads.size} are over the limit of {MAX_HEAD_SIZE}")
        self.kernels, self.heads = load.kernels, heads
        counts = {"q": heads.queries * (1 + heads.gated), "k": heads.keys, "v": heads.keys}
        outputs = {f"{prefix}attn_{name}.weight": count * heads.size for name, count in counts.items()}
        load.split(f"{prefix}attn_qkv.weight", outputs)
        self.qkv = load.matrix(width, outputs)
        self.output = load.matrix(heads.queries * heads.size, {f"{prefix}attn_output.weight": width})
        row = 2 * heads.keys * heads.size
        load.require(load.kv_bits == 16 or heads.size % 32 == 0, f"heads of {heads.size} cannot be cached in 8 bits")
        self.cache = Paged(row, torch.float16) if load.kv_bits == 16 else Paged(row + row // 16, torch.int8)
        self.states: tuple[State, ...] = (self.cache,)

    def __call__(self, x: Activations, batch: Batch, blocks: Blocks | None = None) -> tuple[Tensor, ...]:
        mixed = self.kernels.attend(self.kernels.linear(x, self.qkv), self.heads, self.cache.tensor, batch, blocks)
        return (self.kernels.linear(mixed, self.output),)

    def store(self, x: Activations, batch: Batch) -> None:
        kv = last_outputs(self.qkv, 2 * self.heads.keys * self.heads.size)
        self.kernels.attend(self.kernels.linear(x, kv), replace(self.heads, queries=0), self.cache.tensor, batch)


def last_outputs(weights: tuple[Weight, ...], count: int) -> tuple[Weight, ...]:
    *earlier, last = weights
    if count > last.outputs:
        return *last_outputs(tuple(earlier), count - last.outputs), last
    return (replace(last, data=last.data[-count:]),)
