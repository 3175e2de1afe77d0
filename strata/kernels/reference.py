"""Every operation in plain torch: slow, and the definition that the fast back ends are tested against."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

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
    Score,
    Sequences,
    T,
    Tentative,
    Weight,
)
from strata.weights.stored import StoredTensor, decode


def dequantise(weight: Weight, index: Tensor | int | slice = slice(None)) -> Tensor:
    values = torch.from_numpy(decode(weight.data[index].numpy(), weight.type))
    return values if weight.scale is None else values * weight.scale.expand(*weight.data.shape[:-1], 1)[index]


def rotate(x: Tensor, positions: Tensor, heads: Heads, offsets: Tensor | None = None) -> Tensor:
    if heads.frequencies is None:
        return x
    pair = torch.arange(len(heads.frequencies))
    first, second = (2 * pair, 2 * pair + 1) if heads.adjacent_pairs else (pair, pair + len(pair))
    moved = 0 if offsets is None or heads.axes is None else offsets[:, None, heads.axes]
    angles = (positions[:, None, None] + moved) * heads.frequencies
    turned = x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def norm_and_rotate(x: Tensor, heads: Heads, batch: Batch, is_key: bool = False) -> Tensor:
    """(rows, heads, size), from rows of whole heads."""
    x = x.flatten(1).unflatten(1, (-1, heads.size))
    if heads.norms is not None:
        x = F.rms_norm(x, (heads.size,), heads.norms[int(is_key)], heads.eps)
    return rotate(x, batch.positions, heads, batch.offsets)


def to_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float16:
        return x.half()
    x = x.unflatten(-1, (-1, 32))
    scales = (x.abs().amax(-1, keepdim=True) / 127).half()
    codes = (x / scales.float().clamp(min=1e-30)).round().clamp(-127, 127)
    return torch.cat([codes.to(dtype), scales.view(dtype)], -1).flatten(-2)


def from_cache(x: Tensor) -> Tensor:
    if x.dtype == torch.int8:
        codes, scales = x.unflatten(-1, (-1, 34)).split([32, 2], -1)
        x = (codes * scales.view(torch.float16)).flatten(-2)
    return x.float()


def live_rows(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """The number, the slot and the position of all rows but padding."""
    for row, (slot, position) in enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)):
        if slot >= 0:
            yield row, slot, position


def recall(recent: Recent, batch: Batch, row: int, count: int) -> Tensor:
    """The values of up to `count` tokens that end with the row's own, oldest first."""
    slot, position = int(batch.slots[row]), int(batch.positions[row])
    fresh = recent.fresh[: row + 1][batch.slots[: row + 1] == slot]
    earlier = torch.arange(position + 1 - len(fresh))[-count:]
    return torch.cat([recent.ring[slot, earlier % recent.ring.shape[1]], fresh])[-count:]


def block_places(blocks: Blocks, numbers: Tensor, pages: Tensor, size: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """All keys, and the index of these among them. `pages` are the sequence's."""
    last = (numbers + 1) * blocks.tokens - 1
    return blocks.pages.unflatten(1, (-1, size)), (pages[last // PAGE_TOKENS], last % PAGE_TOKENS // blocks.tokens)


def seen_blocks(blocks: Blocks, row: int, position: int) -> Tensor:
    complete = (position + 1) // blocks.tokens
    return torch.arange(complete) if blocks.chosen is None else blocks.chosen[row, :complete].long()


def block_keys(blocks: Blocks, batch: Batch, row: int, size: int) -> Tensor:
    numbers = seen_blocks(blocks, row, int(batch.positions[row]))
    keys, places = block_places(blocks, numbers, batch.page_table[batch.slots[row]], size)
    return keys[places].float()


def recur_one(x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor) -> Tensor:
    """One token."""
    heads, groups, keys = layer.heads, layer.groups, layer.groups * layer.key_size
    gate, raw, step, strength = x.split([layer.width, layer.channels, heads, heads * layer.delta_rule])
    gate = gate.sigmoid() if layer.sigmoid_gate else F.silu(gate)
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
        return F.rms_norm(out, out.shape[1:], eps=layer.eps).flatten() * layer.norm * gate
    v, k, q = mixed.split([layer.width, keys, keys])
    q, k = (each.view(groups, -1, 1).repeat_interleave(heads // groups, 0) for each in (q, k))
    memory += step[:, None, None] * v.view(heads, -1, 1) * k.mT
    out = (memory @ q)[..., 0] + (0 if layer.skip is None else layer.skip[:, None] * v.view(heads, -1))
    out = (out.flatten() * gate).view(groups, -1)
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

    def fetch(self, table: Weight, ids: Tensor) -> Callable[[], Tensor]:
        return lambda: dequantise(table, ids)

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
        (count, width), rows = weight.shape, len(streams)
        x = streams.view(rows, -1, width).expand(rows, count, width).clone()
        if shares is not None:
            if shares.shape[1] > count:
                x = shares[:, count:].reshape(rows, count, count).mT @ x
            for update in updates:
                x += 2 * shares[:, :count, None].sigmoid() * update.view(rows, -1, width).sum(1, keepdim=True)
        x = x if pick is None else x[pick]
        return x, Activations((F.rms_norm(x, weight.shape[not together :], eps=eps) * weight).flatten(1))

    def blend(self, normed: Activations, gates: Tensor, streams: int) -> Activations:
        return Activations((normed.values * gates.sigmoid()).unflatten(1, (streams, -1)).sum(1))

    def collapse(
        self, streams: Tensor, logits: Tensor, mixing: Mixing, weight: Tensor, eps: float
    ) -> tuple[Activations, Tensor]:
        count, logits = streams.shape[1], logits * mixing.scales + mixing.bias
        x = ((logits[:, :count, None].sigmoid() + mixing.eps) * streams).sum(1)
        shares = logits[:, count:].clone()
        if mixing.iterations:
            mixes = shares[:, count:].unflatten(1, (count, count)).softmax(2) + mixing.eps
            for axis in [1, *[2, 1] * (mixing.iterations - 1)]:
                mixes /= mixes.sum(axis, keepdim=True) + mixing.eps
            shares[:, count:] = mixes.flatten(1)
        return Activations(F.rms_norm(x, weight.shape, weight, eps)), shares

    def hash_ngrams(self, tokens: Recent, ngrams: Ngrams, batch: Batch) -> Tensor:
        longest, ids = len(ngrams.multipliers), torch.zeros(len(batch.slots), len(ngrams.sizes), dtype=torch.int32)
        for row, _, _ in live_rows(batch):
            own, *before = recall(tokens, batch, row, longest)[:, 0].flip(0).tolist()
            before = [*takewhile(lambda token: token != ngrams.boundary, before), *[ngrams.boundary] * longest]
            _, *hashes = accumulate(map(operator.mul, [own, *before], ngrams.multipliers.tolist()), operator.xor)
            ids[row] = (
                torch.tensor(hashes).repeat_interleave(ids.shape[1] // len(hashes)) % ngrams.sizes + ngrams.starts
            )
        return ids.flatten()

    def gate_values(self, pairs: Tensor, queries: Activations, norms: Tensor, eps: float) -> Tensor:
        _, count, width = norms.shape
        keys, value = pairs.unflatten(1, (-1, width)).split([count, 1], 1)
        keys = F.rms_norm(keys, (width,), eps=eps) * norms[0]
        agreement = (keys * queries.values.view_as(keys)).sum(2, keepdim=True) * width**-0.5
        taken = (agreement.sign() * agreement.abs().clamp(min=1e-6).sqrt()).sigmoid() * value
        return torch.cat([taken, F.rms_norm(taken, (width,), eps=eps) * norms[1]], 1).flatten(1)

    def add_convolved(self, streams: Tensor, x: Tensor, normed: Recent, taps: Tensor, gap: int, batch: Batch) -> None:
        for row, _, _ in live_rows(batch):
            inputs = recall(normed, batch, row, (len(taps) - 1) * gap + 1).flip(0)[::gap]
            streams[row] += (x[row] + F.silu((inputs * taps.flip(0)[: len(inputs)]).sum(0))).view_as(streams[row])

    def remember(self, recent: Recent, batch: Batch) -> None:
        for row, slot, position in live_rows(batch):
            recent.ring[slot, position % recent.ring.shape[1]] = recent.fresh[row]

    def pair(
        self, x: Tensor, hidden: Activations | None, before: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> Activations:
        previous = before.new_zeros(len(x), before.shape[1]) if hidden is None else hidden.values.roll(1, 0)
        for first, _, slot in live_spans(batch):
            previous[first] = before[slot]
        normed = F.rms_norm(torch.cat([x, previous], 1).unflatten(1, norms.shape), x.shape[1:], eps=eps) * norms
        return Activations(torch.cat([normed[:, :1].expand_as(normed[:, 1:]), normed[:, 1:]], 2).flatten(0, 1))

    def keep(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        for first, count, slot in live_spans(batch):
            rows = min(count, int(sequences.kept[slot])) if batch.ranks[first] == 1 else count
            target[slot] = hidden.values[first + rows - 1]

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        return torch.cat([x.values @ dequantise(weight).T for weight in weights], 1)

    def linear_apart(self, xs: Sequence[Activations], weights: tuple[Weight, ...]) -> Tensor:
        return torch.cat([self.linear(x, (weight,)) for x, weight in zip(xs, weights, strict=True)], 1)

    def activate(
        self, x: Tensor, activation: Activation, gates: Tensor | None = None, limit: float = math.inf
    ) -> Activations:
        x = x.sum(1) if x.ndim == 3 else x
        if activation is Activation.SWIGLU:
            gate, up = x.chunk(2, -1)
            x = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        elif activation is Activation.RELU2:
            x = x.relu().square()
        elif activation is Activation.SILU:
            x = F.silu(x)
        return Activations(x if gates is None else x * gates[:, -1:].sigmoid())

    def attend(
        self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch, blocks: Blocks | None = None
    ) -> Activations:
        counts = [heads.queries * (1 + heads.gated), heads.keys, heads.keys]
        q, k, v = qkv.view(len(qkv), -1, heads.size).split(counts, 1)
        q, gates = (q[:, ::2], q[:, 1::2].sigmoid()) if heads.gated else (q, 1)
        q, k = norm_and_rotate(q, heads, batch), norm_and_rotate(k, heads, batch, is_key=True)
        cache = pages.view(len(pages), PAGE_TOKENS, 2, heads.keys, -1)
        out = torch.zeros_like(q)
        for row, slot, position in live_rows(batch):
            table, seen = batch.page_table[slot], torch.arange(position + 1)
            cache[table[position // PAGE_TOKENS], position % PAGE_TOKENS] = to_cache(
                torch.stack([k[row], v[row]]), pages.dtype
            )
            if not heads.queries:
                continue
            if blocks:
                block = seen // blocks.tokens
                seen = seen[
                    torch.isin(block, seen_blocks(blocks, row, position)) | (block == len(seen) // blocks.tokens)
                ]
            stored = from_cache(cache[table[seen // PAGE_TOKENS], seen % PAGE_TOKENS])
            keys, values = stored.repeat_interleave(heads.queries // heads.keys, 2).unbind(1)
            shares = (torch.einsum("hd,thd->ht", q[row], keys) * heads.scale).softmax(1)
            out[row] = torch.einsum("ht,thd->hd", shares, values)
        return Activations((out * gates).flatten(1))

    def pool(
        self, x: Recent, pooling: Pooling, heads: Heads, blocks: Blocks, batch: Batch, offsets: Recent | None = None
    ) -> None:
        tokens, size = blocks.tokens, heads.size
        for row, slot, position in live_rows(batch):
            if (position + 1) % tokens:
                continue
            if pooling.bias is None:
                key = recall(x, batch, row, tokens).mean(0)
            else:
                halves = pooling.bias.shape[1] // size
                rows = recall(x, batch, row, halves * tokens).view(-1, tokens, 2, halves, size)
                rows[:, :, 1] += pooling.bias.view(tokens, halves, size)
                values, logits = torch.cat([*rows[:-1, :, :, 0], rows[-1, :, :, -1]]).unbind(1)
                key = (logits.softmax(0) * values).sum(0)
            key, start = F.rms_norm(key, (size,), pooling.norm, heads.eps), torch.tensor([position + 1 - tokens])
            keys, place = block_places(blocks, start // tokens, batch.page_table[slot], size)
            moved = None if offsets is None else recall(offsets, batch, row, tokens)[:1]
            keys[place] = rotate(key[None, None], start, heads, moved)[0].half()

    def select(
        self, queries: Tensor, weights: Tensor | None, heads: Heads, blocks: Blocks, count: int, batch: Batch
    ) -> Tensor:
        q, chosen = norm_and_rotate(queries, heads, batch), torch.zeros(len(queries), count, dtype=torch.int32)
        for row, _, _ in live_rows(batch):
            scores = (block_keys(blocks, batch, row, heads.size) @ q[row].T).relu()
            scores = (scores if weights is None else scores * weights[row]).sum(1)
            chosen[row, : len(scores)] = scores.argsort(descending=True, stable=True)[:count].sort().values
        return chosen

    def attend_latent(
        self, queries: Tensor, keys: Tensor, layer: Latent, ring: Tensor, blocks: Blocks | None, batch: Batch
    ) -> list[Activations]:
        heads = layer.heads
        window = Recent(norm_and_rotate(keys, heads, batch, is_key=True)[:, 0].half(), ring)
        q = norm_and_rotate(queries, heads, batch)
        out = torch.zeros_like(q)
        for row, _, _ in live_rows(batch) if heads.queries else ():
            seen = recall(window, batch, row, layer.window).float()
            seen = torch.cat([seen, block_keys(blocks, batch, row, heads.size)]) if blocks else seen
            out[row] = torch.cat([q[row] @ seen.T * heads.scale, layer.sinks[:, None]], 1).softmax(1)[:, :-1] @ seen
        self.remember(window, batch)
        groups = rotate(out, -batch.positions, heads).flatten(1).chunk(layer.groups, 1)
        return [Activations(each.contiguous()) for each in groups if heads.queries]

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
        scores = logits.sigmoid() if routing.score is Score.SIGMOID else F.softplus(logits).sqrt()
        merits = logits if routing.bias is None else scores + routing.bias
        ids = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.used]
        ids = ids if routing.table is None else routing.table[batch.tokens.clamp(min=0)].long()
        weights = logits.gather(1, ids).softmax(1) if routing.score is Score.SOFTMAX else scores.gather(1, ids)
        if routing.normalised:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        same = ids[:, :, None] == ids[:, None]
        unused = (batch.slots[:, None] < 0) | same.tril(-1).any(2)
        return torch.where(unused, -1, ids).int(), weights * same.sum(2) * routing.scale

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        out = torch.zeros(*ids.shape, experts.down.outputs)
        for expert in ids[ids >= 0].unique().tolist():
            rows, ranks = (ids == expert).nonzero(as_tuple=True)
            first = torch.cat([dequantise(weight, expert) for weight in (experts.gate, experts.up) if weight])
            inner = self.activate(x.values[rows] @ first.T, experts.activation, limit=experts.limit).values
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
            if logits[index].isnan().any():
                drawn[index], s.ended[slot], s.kept[slot] = NOT_A_NUMBER, 1, ahead + 1
                continue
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
