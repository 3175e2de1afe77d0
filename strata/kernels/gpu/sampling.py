"""Sampling without a sort: score every token, search for the cut-off, and take the best score plus Gumbel noise."""

import triton
import triton.language as tl

from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.rowwise import ordered

GROUP = tl.constexpr(32)  # scores that share one maximum
CHUNK = tl.constexpr(1024)  # scores of one program
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def output_slot(outputs: tl.tensor, slots: tl.tensor) -> tuple:
    row = tl.load(outputs + tl.program_id(0))
    return row, tl.load(slots + row, row >= 0, -1)


@triton.jit
def score(
    scores: tl.tensor, maxima: tl.tensor, masses: tl.tensor, logits: tl.tensor, outputs: tl.tensor, slots: tl.tensor,
    settings: tl.tensor, counts: tl.tensor, bias: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Applies bias, penalties and temperature, and sums up each group."""
    index, group = tl.program_id(0), tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs()
    _, slot = output_slot(outputs, slots)
    if slot >= 0:
        mine, inside = settings + slot * 6, token < VOCAB
        x = tl.load(logits + index * VOCAB + token, inside, -INFINITY) + tl.load(
            bias + slot * VOCAB + token, inside, 0.0
        )
        seen, repeat, temperature = tl.load(counts + slot * VOCAB + token, inside, 0), tl.load(mine + 3), tl.load(mine)
        x = tl.where(seen > 0, tl.where(x > 0, x / repeat, x * repeat), x)
        x -= tl.load(mine + 4) * (seen > 1) + tl.load(mine + 5) * (seen // 2)
        x /= tl.where(temperature > 0, temperature, 1.0)
        top = tl.max(x, 1)
        tl.store(scores + index * GROUPS * GROUP + token, x)
        tl.store(maxima + index * GROUPS + group, top)
        tl.store(masses + index * GROUPS + group, tl.sum(tl.exp(x - tl.maximum(top, -1e38)[:, None]), 1))


@triton.jit
def measure(values: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor) -> tuple:
    """The number of values whose key is at least `floor`, and their probability mass relative to `top`."""
    BLOCK: tl.constexpr = 2048
    number, mass = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        x = tl.load(values + index, index < count, -INFINITY)
        kept = (ordered(x) >= floor) & (index < count)
        number, mass = number + kept.to(tl.int32), mass + tl.where(kept, tl.exp(x - top), 0.0)
    return tl.sum(number), tl.sum(mass)


@triton.jit
def search(
    values: tl.tensor, count: tl.tensor, low: tl.tensor, top: tl.tensor, least_number: tl.tensor, least_mass: tl.tensor
) -> tl.tensor:
    """A key, from `low` up, above which lie the fewest values that reach both the number and the mass."""
    low, high = low.to(tl.int64), ordered(top).to(tl.int64) + 1
    from_low, from_high = count, count * 0
    while (high - low > 1) & (from_low - from_high > 1):
        middle = (low + high) >> 1
        number, mass = measure(values, count, middle.to(tl.int32), top)
        enough = (number >= least_number) & (mass >= least_mass)
        low, from_low = tl.where(enough, middle, low), tl.where(enough, number, from_low)
        high, from_high = tl.where(enough, high, middle), tl.where(enough, from_high, number)
    return low.to(tl.int32)


@triton.jit
def find_cutoff(
    cutoffs: tl.tensor, candidates: tl.tensor, listed: tl.tensor, scores: tl.tensor, maxima: tl.tensor,
    masses: tl.tensor, outputs: tl.tensor, slots: tl.tensor, settings: tl.tensor, top_ks: tl.tensor,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A search over the groups' maxima gives a lower bound; the exact one reads only the groups that pass it."""
    index, group = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS))
    scores, candidates = scores + index * GROUPS * GROUP, candidates + index * GROUPS * GROUP
    maxima, listed = maxima + index * GROUPS, listed + index * GROUPS
    await_inputs()
    _, slot = output_slot(outputs, slots)
    if slot >= 0:
        mine, top_k = settings + slot * 6, tl.load(top_ks + slot)
        top_p, min_p = tl.load(mine + 1), tl.load(mine + 2)
        tops = tl.load(maxima + group, group < GROUPS, -INFINITY)
        top = tl.max(tops)
        lowest = ordered(tl.full((), -INFINITY, tl.float32))
        cutoff, by_number = lowest, (top_k > 0) & (top_k < VOCAB)
        if (tl.load(mine) > 0) & (by_number | (top_p < 1)):
            mass = tl.sum(tl.load(masses + index * GROUPS + group, group < GROUPS, 0.0) * tl.exp(tops - top))
            groups = tl.full((), GROUPS, tl.int32)
            cutoff = search(
                maxima, groups, lowest, top, tl.where(by_number, top_k, 1), tl.where(by_number, 0.0, top_p * mass)
            )
            passed = (ordered(tops) >= cutoff) & (group < GROUPS)
            tl.store(listed + tl.cumsum(passed.to(tl.int32), 0) - 1, group, passed)
            groups = tl.sum(passed.to(tl.int32))
            tl.debug_barrier()
            for start in range(0, groups, 64):
                place, member = (start + tl.arange(0, 64))[:, None], tl.arange(0, GROUP)[None, :]
                values = tl.load(scores + tl.load(listed + place, place < groups, 0) * GROUP + member)
                tl.store(candidates + place * GROUP + member, values, place < groups)
            tl.debug_barrier()
            if by_number:
                cutoff = search(candidates, groups * GROUP, cutoff, top, top_k, 0.0)
                mass = measure(candidates, groups * GROUP, cutoff, top)[1]
            if top_p < 1:
                cutoff = search(candidates, groups * GROUP, cutoff, top, 1, top_p * mass)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, ordered(top + tl.log(min_p)))
        tl.store(cutoffs + index, cutoff)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def draw(
    best_scores: tl.tensor, best_tokens: tl.tensor, scores: tl.tensor, cutoffs: tl.tensor, outputs: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, settings: tl.tensor, seeds: tl.tensor, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    index, chunk = tl.program_id(0), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    await_inputs()
    row, slot = output_slot(outputs, slots)
    if slot >= 0:
        x = tl.load(scores + index * GROUPS * GROUP + token)
        if tl.load(settings + slot * 6) > 0:
            key = scramble(scramble(tl.load(seeds + slot).to(tl.uint32)) + (tl.load(positions + row) + 1).to(tl.uint32))
            bits = scramble(scramble(token.to(tl.uint32) + key) ^ key)
            uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            wait = tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - uniform))
            x = tl.where(ordered(x) >= tl.load(cutoffs + index), x - tl.log(wait), -INFINITY)
        best, place = tl.max(x, 0, return_indices=True)
        tl.store(best_scores + index * tl.num_programs(1) + chunk, best)
        tl.store(best_tokens + index * tl.num_programs(1) + chunk, chunk * CHUNK + place)


@triton.jit
def commit(
    drawn: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor, outputs: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, last: tl.tensor, lengths: tl.tensor, ended: tl.tensor, stop_tokens: tl.tensor,
    counts: tl.tensor, VOCAB: tl.constexpr, CHUNKS: tl.constexpr, STOPS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    chunk, stop = tl.arange(0, triton.next_power_of_2(CHUNKS)), tl.arange(0, triton.next_power_of_2(STOPS))
    await_inputs()
    row, slot = output_slot(outputs, slots)
    token = tl.full((), -1, tl.int32)
    if slot >= 0:
        winner = tl.argmax(tl.load(best_scores + index * CHUNKS + chunk, chunk < CHUNKS, -INFINITY), 0)
        # The clamps hold only with NaN logits, which must not lead to a stray write.
        token = tl.minimum(tl.load(best_tokens + index * CHUNKS + tl.minimum(winner, CHUNKS - 1)), VOCAB - 1)
        stops = tl.load(stop_tokens + slot * STOPS + stop, stop < STOPS, -1)
        tl.store(last + slot, token)
        tl.store(lengths + slot, tl.load(positions + row) + 1)
        tl.store(ended + slot, tl.max((stops == token).to(tl.int32)))
        tl.atomic_add(counts + slot * VOCAB + token, 2, sem="relaxed")
    tl.store(drawn + index, token)
