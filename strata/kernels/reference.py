"""Every operation in plain torch: slow, and the definition that the fast back ends are tested against."""

import math
from collections.abc import Callable

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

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


def dequantise(weight: Weight, index: Tensor | int | slice = slice(None)) -> Tensor:
    return torch.from_numpy(gguf.dequantize(weight.data[index].numpy(), weight.type))


def rotate(x: Tensor, positions: Tensor, heads: Heads) -> Tensor:
    if heads.frequencies is None:
        return x
    pair = torch.arange(len(heads.frequencies))
    first, second = (2 * pair, 2 * pair + 1) if heads.adjacent_pairs else (pair, pair + len(pair))
    angles = positions[:, None, None] * heads.frequencies
    turned = x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on the low 32 bits."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def gumbel_noise(seed: int, position: int, vocab: int) -> Tensor:
    """Depends on nothing else, so a seeded reply is the same in any batch, after preemption and on any back end."""
    key = scramble(scramble(torch.tensor(seed)) + position)
    bits = scramble(scramble(torch.arange(vocab) + key) ^ key)
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform)).float()


def cutoff(scores: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that may be drawn. Ties with it are kept."""
    kept = scores.sort(descending=True).values
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept[top_k - 1]]
    if top_p < 1:
        kept = kept[: int((kept.double().softmax(0).cumsum(0) < top_p).sum()) + 1]
    return max(float(kept[-1]), float(kept[0]) + math.log(min_p) if min_p else -math.inf)


class ReferenceKernels(Kernels):
    device = torch.device("cpu")

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        return tuple(Weight(tensor.type, tensor.shape[-1], torch.tensor(tensor.data)) for tensor in stored)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return step

    def feed(self, batch: Batch, sequences: Sequences) -> None:
        for row in (batch.tokens < 0).nonzero():
            slot = batch.slots[row]
            batch.tokens[row], batch.positions[row] = sequences.tokens[slot], sequences.lengths[slot]
            if sequences.ended[slot]:
                batch.slots[row] = -1

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        return dequantise(table, tokens) * scale

    def norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        update: Tensor | None = None,
        scale: float = 1.0,
        pick: Tensor | None = None,
    ) -> Activations:
        x = residual if pick is None else residual.clone()
        if update is not None:
            x += scale * update.view(len(x), -1, len(weight)).sum(1)
        return Activations(F.rms_norm(x if pick is None else x[pick], weight.shape, weight, eps))

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        return torch.cat([x.values @ dequantise(weight).T for weight in weights], 1)

    def activate(self, x: Tensor, activation: Activation) -> Activations:
        if activation is Activation.SWIGLU:
            gate, up = x.chunk(2, -1)
            return Activations(F.silu(gate) * up)
        return Activations(x.relu().square() if activation is Activation.RELU2 else x)

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        q, k, v = qkv.view(len(qkv), -1, heads.size).split([heads.queries, heads.keys, heads.keys], 1)
        q, k = rotate(q, batch.positions, heads), rotate(k, batch.positions, heads)
        cache = pages.view(len(pages), PAGE_TOKENS, 2, heads.keys, heads.size)
        out = torch.zeros_like(q)
        for row in (batch.slots >= 0).nonzero()[:, 0]:
            seen = torch.arange(int(batch.positions[row]) + 1)
            page, offset = batch.page_table[batch.slots[row], seen // PAGE_TOKENS], seen % PAGE_TOKENS
            cache[page[-1], offset[-1]] = torch.stack([k[row], v[row]]).half()
            keys, values = cache[page, offset].float().repeat_interleave(heads.queries // heads.keys, 2).unbind(1)
            shares = (torch.einsum("hd,thd->ht", q[row], keys) * heads.scale).softmax(1)
            out[row] = torch.einsum("ht,thd->hd", shares, values)
        return Activations(out.flatten(1))

    def route(self, logits: Tensor, used: int, batch: Batch) -> tuple[Tensor, Tensor]:
        best, ids = logits.sort(dim=1, descending=True, stable=True)
        return torch.where(batch.slots[:, None] < 0, -1, ids[:, :used]).int(), best[:, :used].softmax(1)

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        out = torch.zeros(*ids.shape, experts.down.outputs)
        for expert in ids[ids >= 0].unique().tolist():
            rows, ranks = (ids == expert).nonzero(as_tuple=True)
            first = torch.cat([dequantise(weight, expert) for weight in (experts.gate, experts.up) if weight])
            inner = self.activate(x.values[rows] @ first.T, experts.activation).values
            out[rows, ranks] = inner @ dequantise(experts.down, expert).T * weights[rows, ranks, None]
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        drawn = torch.full_like(batch.outputs, -1)
        for index, row in enumerate(batch.outputs.tolist()):
            if row < 0 or (slot := int(batch.slots[row])) < 0:
                continue
            temperature, top_p, min_p, repeat, presence, frequency = sequences.settings[slot].tolist()
            counts, position = sequences.counts[slot], int(batch.positions[row]) + 1
            scores = logits[index] + sequences.bias[slot]
            scores = torch.where(counts > 0, torch.where(scores > 0, scores / repeat, scores * repeat), scores)
            scores = scores - presence * (counts > 1) - frequency * (counts // 2)
            if temperature > 0:
                scores = scores / temperature
                scores[scores < cutoff(scores, int(sequences.top_k[slot]), top_p, min_p)] = -math.inf
                scores += gumbel_noise(int(sequences.seeds[slot]), position, len(scores))
            token = int(scores.argmax())
            drawn[index] = sequences.tokens[slot] = token
            sequences.lengths[slot] = position
            sequences.ended[slot] = token in sequences.stop_tokens[slot]
            counts[token] += 2
        return drawn
