"""Every operation in plain torch: slow, and the definition that the fast back ends are tested against."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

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
from strata.weights.stored import StoredTensor, decode


def dequantise(weight: Weight, index: Tensor | int | slice = slice(None)) -> Tensor:
    values = torch.from_numpy(decode(weight.data[index].numpy(), weight.type))
    return values if weight.scale is None else values * weight.scale.expand(*weight.data.shape[:-1], 1)[index]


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


def recur_one(x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor) -> Tensor:
    """One token."""
    heads, groups, keys = layer.heads, layer.groups, layer.groups * layer.key_size
    gate, raw, step, strength = x.split([layer.width, layer.channels, heads, heads * layer.delta_rule])
    window = torch.cat([history.view(CONVOLUTION_TAPS - 1, -1), raw[None]])
    history.copy_(window[1:].flatten())
    mixed = F.silu((window * layer.taps).sum(0) + (0 if layer.tap_bias is None else layer.tap_bias))
    step, memory = F.softplus(step + layer.step_bias), memory.view(heads, layer.value_size, layer.key_size)
    memory *= (step * layer.rates).exp()[:, None, None]
    if layer.delta_rule:
        q, k, v = mixed.split([keys, keys, layer.width])
        q, k = (each.view(groups, -1, 1).repeat(heads // groups, 1, 1) for each in (q, k))
        q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        memory += strength.sigmoid()[:, None, None] * (v.view(heads, -1, 1) - memory @ k) * k.mT
        out = (memory @ q)[..., 0] * layer.key_size**-0.5
        return F.rms_norm(out, out.shape[1:], eps=layer.eps).flatten() * layer.norm * F.silu(gate)
    v, k, q = mixed.split([layer.width, keys, keys])
    q, k = (each.view(groups, -1, 1).repeat_interleave(heads // groups, 0) for each in (q, k))
    memory += step[:, None, None] * v.view(heads, -1, 1) * k.mT
    out = (memory @ q)[..., 0] + (0 if layer.skip is None else layer.skip[:, None] * v.view(heads, -1))
    out = (out.flatten() * F.silu(gate)).view(groups, -1)
    return F.rms_norm(out, out.shape[1:], eps=layer.eps).flatten() * layer.norm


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


def choose(logits: Tensor, sequences: Sequences, slot: int, position: int, drafts: list[int]) -> int:
    """The token at that position, after these drafts."""
    temperature, top_p, min_p, repeat, presence, frequency = sequences.settings[slot].tolist()
    counts = sequences.counts[slot] + 2 * torch.tensor(drafts, dtype=torch.long).bincount(minlength=len(logits))
    scores = logits + sequences.bias[slot]
    scores = torch.where(counts > 0, torch.where(scores > 0, scores / repeat, scores * repeat), scores)
    scores = scores - presence * (counts > 1) - frequency * (counts // 2)
    if temperature > 0:
        scores = scores / temperature
        scores[scores < cutoff(scores, int(sequences.top_k[slot]), top_p, min_p)] = -math.inf
        scores += gumbel_noise(int(sequences.seeds[slot]), position, len(scores))
    return int(scores.argmax())


def live_spans(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """The first row, the count and the slot of all but padding."""
    for first, count in batch.spans.tolist():
        if count and batch.slots[first] >= 0:
            yield first, count, int(batch.slots[first])


class ReferenceKernels(Kernels):
    device = torch.device("cpu")

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        return tuple(Weight.of(tensor, torch.tensor(tensor.data)) for tensor in stored)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return step

    def feed(self, batch: Batch, sequences: Sequences) -> None:
        for row in (batch.tokens < 0).nonzero():
            slot, ahead = int(batch.slots[row]), max(0, int(batch.ranks[row]) - 1)
            token = int(sequences.proposals[slot, ahead - 1] if ahead else sequences.tokens[slot])
            batch.tokens[row], batch.positions[row] = max(0, token), sequences.lengths[slot] + ahead
            if sequences.ended[slot] or token < 0:
                batch.slots[row] = -1
        for span, (first, count) in zip(batch.spans, batch.spans.tolist(), strict=True):
            span[1] = (batch.slots[first : first + count] >= 0).sum()

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        return dequantise(table, tokens) * scale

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
        x = residual if pick is None else residual.clone()
        for update in updates:
            x += scale * update.view(len(x), -1, len(weight)).sum(1)
        norm = F.layer_norm if centred else F.rms_norm
        return Activations(norm(x if pick is None else x[pick], weight.shape, weight, eps=eps))

    def pair(
        self, x: Tensor, hidden: Activations, before: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> Activations:
        previous = hidden.values.roll(1, 0)
        for first, _, slot in live_spans(batch):
            previous[first] = before[slot]
        return Activations((F.rms_norm(torch.stack([x, previous], 1), x.shape[1:], eps=eps) * norms).flatten(1))

    def keep(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        for first, count, slot in live_spans(batch):
            target[slot] = hidden.values[first + (sequences.kept[slot] if batch.ranks[first] == 1 else count) - 1]

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        return torch.cat([x.values @ dequantise(weight).T for weight in weights], 1)

    def activate(self, x: Tensor, activation: Activation, gates: Tensor | None = None) -> Activations:
        x = x.sum(1) if x.ndim == 3 else x
        if activation is Activation.SWIGLU:
            gate, up = x.chunk(2, -1)
            x = F.silu(gate) * up
        elif activation is Activation.RELU2:
            x = x.relu().square()
        return Activations(x if gates is None else x * gates[:, -1:].sigmoid())

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        counts = [heads.queries * (1 + heads.gated), heads.keys, heads.keys]
        q, k, v = qkv.view(len(qkv), -1, heads.size).split(counts, 1)
        q, gates = (q[:, ::2], q[:, 1::2].sigmoid()) if heads.gated else (q, 1)
        if heads.norms is not None:
            q, k = (F.rms_norm(x, w.shape, w, heads.eps) for x, w in zip((q, k), heads.norms, strict=True))
        q, k = rotate(q, batch.positions, heads), rotate(k, batch.positions, heads)
        cache = pages.view(len(pages), PAGE_TOKENS, 2, heads.keys, heads.size)
        out = torch.zeros_like(q)
        for row in (batch.slots >= 0).nonzero()[:, 0]:
            seen = torch.arange(int(batch.positions[row]) + 1)
            page, offset = batch.page_table[batch.slots[row], seen // PAGE_TOKENS], seen % PAGE_TOKENS
            cache[page[-1], offset[-1]] = torch.stack([k[row], v[row]]).half()
            if not heads.queries:
                continue
            keys, values = cache[page, offset].float().repeat_interleave(heads.queries // heads.keys, 2).unbind(1)
            shares = (torch.einsum("hd,thd->ht", q[row], keys) * heads.scale).softmax(1)
            out[row] = torch.einsum("ht,thd->hd", shares, values)
        return Activations((out * gates).flatten(1))

    def recur(
        self, x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor, batch: Batch, journal: Tensor | None = None
    ) -> Activations:
        out = torch.zeros(len(x), layer.width)
        for first, count, slot in live_spans(batch):
            state = history[slot], memory[slot]
            if journal is not None and batch.ranks[first]:
                state = history[slot].clone(), memory[slot].clone()
                journal[slot].view(-1, layer.journal_row)[:count, : x.shape[1]] = x[first : first + count]
            for row in range(first, first + count):
                out[row] = recur_one(x[row], layer, *state)
        return Activations(out)

    def commit(self, layers: Sequence[Tentative], batch: Batch, sequences: Sequences) -> None:
        for slot in (slot for first, _, slot in live_spans(batch) if batch.ranks[first]):
            for layer, history, memory, journal in layers:
                size = layer.width + layer.channels + layer.heads * (1 + layer.delta_rule)
                for x in journal[slot].view(-1, layer.journal_row)[: sequences.kept[slot], :size]:
                    recur_one(x, layer, history[slot], memory[slot])

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = logits[:, : routing.experts]
        merits = logits if routing.bias is None else logits.sigmoid() + routing.bias
        ids = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.used]
        weights = logits.gather(1, ids).sigmoid() if routing.sigmoid else logits.gather(1, ids).softmax(1)
        if routing.normalised:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return torch.where(batch.slots[:, None] < 0, -1, ids).int(), weights * routing.scale

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        out = torch.zeros(*ids.shape, experts.down.outputs)
        for expert in ids[ids >= 0].unique().tolist():
            rows, ranks = (ids == expert).nonzero(as_tuple=True)
            first = torch.cat([dequantise(weight, expert) for weight in (experts.gate, experts.up) if weight])
            inner = self.activate(x.values[rows] @ first.T, experts.activation).values
            out[rows, ranks] = inner @ dequantise(experts.down, expert).T * weights[rows, ranks, None]
        return out

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        drawn, s = torch.full_like(batch.outputs, -1), sequences
        for index, row in enumerate(batch.outputs.tolist()):
            if row < 0 or (slot := int(batch.slots[row])) < 0:
                continue
            ahead, position = max(0, int(batch.ranks[row]) - 1), int(batch.positions[row]) + 1
            if ahead and (drawn[index - 1] != batch.tokens[row] or s.ended[slot]):
                continue
            bits = (s.masks[slot, ahead, :, None] >> torch.arange(32) & 1).flatten()[: logits.shape[1]]
            token = choose(logits[index].where((bits > 0) | (s.masked[slot] == 0), -math.inf), s, slot, position, [])
            drawn[index] = s.tokens[slot] = s.history[slot, position : position + 1] = token
            s.lengths[slot], s.kept[slot], s.ended[slot] = position, ahead + 1, token in s.stop_tokens[slot]
            s.counts[slot, token] += 2
        return drawn

    def propose(self, logits: Tensor, ids: Tensor, batch: Batch, sequences: Sequences) -> None:
        for row, _, slot in live_spans(batch):
            whole, ahead = torch.full_like(sequences.bias[slot], -math.inf), int(batch.ranks[row]) - 1
            whole[ids], drafts = logits[row], sequences.proposals[slot]
            drafts[ahead] = choose(whole, sequences, slot, int(batch.positions[row]) + 1, drafts[:ahead].tolist())

    def look_up(self, batch: Batch, sequences: Sequences) -> None:
        for _, _, slot in live_spans(batch):
            text = sequences.history[slot, : sequences.lengths[slot] + 1].tolist()
            found = [(n, end) for n in MATCHES for end in range(n, len(text)) if text[end - n : end] == text[-n:]]
            length, end = max(found, default=(0, 0))
            drafts = text[end:] if found else [-1]
            sequences.proposals[slot] = torch.tensor([*(drafts * WINDOW)[: WINDOW - 1], length])
