"""Sampling without a sort: score every token, search for the cut-off, and take the best score plus Gumbel noise."""

import triton
import triton.language as tl

from strata.kernels import interface
from strata.kernels.gpu.drafting import WINDOW
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.rowwise import ordered

GROUP = tl.constexpr(32)  # scores that share one maximum
CHUNK = tl.constexpr(1024)  # scores of one program
WAYS = tl.constexpr(8)  # of a search, one to a warp
FEW = tl.constexpr(64)  # candidates, which are compared in pairs instead
NOT_A_NUMBER = tl.constexpr(interface.NOT_A_NUMBER)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def output_slot(outputs: tl.tensor, slots: tl.tensor) -> tuple:
    row = tl.load(outputs + tl.program_id(0))
    return row, tl.load(slots + row, row >= 0, -1)


@triton.jit
def token_of(ids: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return column if ids is None else tl.load(ids + column, column < COLUMNS, 0)


@triton.jit
def score(
    scores: tl.tensor, maxima: tl.tensor, masses: tl.tensor, logits: tl.tensor, ids: tl.tensor, outputs: tl.tensor,
    slots: tl.tensor, ranks: tl.tensor, settings: tl.tensor, counts: tl.tensor, bias: tl.tensor, proposals: tl.tensor,
    masked: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Applies mask, bias, penalties and temperature, and sums up each group."""
    index, group = tl.program_id(0), tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    row, slot = output_slot(outputs, slots)
    live, slot = slot >= 0, tl.maximum(slot, 0)
    token, inside = token_of(ids, column, COLUMNS), (column < COLUMNS) & live
    mine, ahead = settings + slot * 6, tl.maximum(tl.load(ranks + row, live, 0) - 1, 0)
    added, seen = tl.load(bias + slot * VOCAB + token, inside, 0.0), tl.load(counts + slot * VOCAB + token, inside, 0)
    for draft in range(ahead):
        seen += tl.where(token == tl.load(proposals + slot * WINDOW + draft), 2, 0)
    temperature, repeat, constrained = tl.load(mine), tl.load(mine + 3), tl.load(masked + slot) != 0
    penalty = tl.load(mine + 4) * (seen > 1) + tl.load(mine + 5) * (seen // 2)
    await_inputs()
    if live:
        x = tl.load(logits + index * COLUMNS + column, inside, -INFINITY) + added
        broken = x != x
        if ids is None and constrained:
            words = masks + (slot * WINDOW + ahead) * tl.cdiv(VOCAB, 32) + token // 32
            x = tl.where(tl.load(words, inside, 0) >> token % 32 & 1 != 0, x, -INFINITY)
        x = tl.where(seen > 0, tl.where(x > 0, x / repeat, x * repeat), x) - penalty
        x = tl.where(broken, INFINITY, x / tl.where(temperature > 0, temperature, 1.0))  # which `draw` looks for
        tl.store(scores + index * GROUPS * GROUP + column, x)
        x = tl.reshape(x, (CHUNK // GROUP, GROUP))
        top = tl.max(x, 1)
        tl.store(maxima + index * GROUPS + group, top)
        tl.store(masses + index * GROUPS + group, tl.sum(tl.exp(x - tl.maximum(top, -1e38)[:, None]), 1))


@triton.jit
def measure(values: tl.tensor, count: tl.tensor, floors: tl.tensor, top: tl.tensor) -> tuple:
    """For each floor, the number of values whose key is at least that, and their probability mass relative to `top`."""
    BLOCK: tl.constexpr = 128
    number, mass = tl.zeros((WAYS, BLOCK), tl.int32), tl.zeros((WAYS, BLOCK), tl.float32)
    for start in tl.range(0, count, BLOCK, loop_unroll_factor=4):
        index = tl.broadcast_to(start + tl.arange(0, BLOCK)[None, :], (WAYS, BLOCK))
        x = tl.load(values + index, index < count, -INFINITY)
        kept = (ordered(x) >= floors[:, None]) & (index < count)
        number, mass = number + kept.to(tl.int32), mass + tl.where(kept, tl.exp(x - top), 0.0)
    return tl.sum(number, 1), tl.sum(mass, 1)


@triton.jit
def search(
    values: tl.tensor, count: tl.tensor, low: tl.tensor, top: tl.tensor, least_number: tl.tensor, least_mass: tl.tensor
) -> tl.tensor:
    """A key, from `low` up, above which lie the fewest values that reach both the number and the mass."""
    low, high = low.to(tl.int64), ordered(top).to(tl.int64) + 1
    from_low, from_high = count, count * 0
    while (high - low > 1) & (from_low - from_high > 1):
        step = (high - low + WAYS - 1) // WAYS
        floors = tl.minimum(low + step * (1 + tl.arange(0, WAYS)), high)
        number, mass = measure(values, count, floors.to(tl.int32), top)
        enough = (number >= least_number) & (mass >= least_mass) & (floors < high)
        low += step * tl.sum(enough.to(tl.int32))
        high = tl.minimum(low + step, high)
        from_low, from_high = tl.min(tl.where(enough, number, from_low)), tl.max(tl.where(enough, from_high, number))
    return low.to(tl.int32)


@triton.jit
def searched_cutoff(
    values: tl.tensor, count: tl.tensor, low: tl.tensor, top: tl.tensor, top_k: tl.tensor, top_p: tl.tensor,
    mass: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if top_k > 0:
        low = search(values, count, low, top, top_k, 0.0)
        mass = tl.max(measure(values, count, low + tl.zeros((WAYS,), tl.int32), top)[1])
    if top_p < 1:
        low = search(values, count, low, top, 1, top_p * mass)
    return low


@triton.jit
def paired_cutoff(
    values: tl.tensor, count: tl.tensor, low: tl.tensor, top: tl.tensor, top_k: tl.tensor, top_p: tl.tensor,
    mass: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The same for FEW values, each of which is tried as the floor."""
    index = tl.arange(0, FEW)
    x = tl.load(values + index, index < count, -INFINITY)
    kept = (ordered(x)[None, :] >= ordered(x)[:, None]) & (index < count)[None, :]
    numbers, masses = tl.sum(kept.to(tl.int32), 1), tl.sum(tl.where(kept, tl.exp(x - top)[None, :], 0.0), 1)
    if top_k > 0:
        low = tl.max(tl.where(numbers >= top_k, tl.maximum(ordered(x), low), low))
        mass = tl.max(tl.where(ordered(x) >= low, masses, 0.0))
    if top_p < 1:
        low = tl.max(tl.where(masses >= top_p * mass, tl.maximum(ordered(x), low), low))
    return low


@triton.jit
def lower_bound(keys: tl.tensor, weights: tl.tensor, low: tl.tensor, top: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A key from which on the weights add up to what is wanted, nearly the highest such, or else `low`."""
    low, high = low.to(tl.int64), ordered(top).to(tl.int64) + 1
    while high - low > 1 << 13:
        middle = low + (high - low) // 2
        enough = tl.sum(tl.where(keys >= middle.to(tl.int32), weights, 0.0)) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low.to(tl.int32)


@triton.jit
def compact(target: tl.tensor, values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Stores the kept values side by side, for all threads to read, and gives their number."""
    tl.store(target + tl.cumsum(kept.to(tl.int32), 0) - 1, values, kept)
    tl.debug_barrier()
    return tl.sum(kept.to(tl.int32))


@triton.jit
def find_cutoff(
    cutoffs: tl.tensor, candidates: tl.tensor, listed: tl.tensor, scores: tl.tensor, maxima: tl.tensor,
    masses: tl.tensor, outputs: tl.tensor, slots: tl.tensor, settings: tl.tensor, top_ks: tl.tensor,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A search over the groups' maxima gives a lower bound; the exact one needs only the scores that pass it."""
    index, group = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS))
    scores, candidates = scores + index * GROUPS * GROUP, candidates + index * GROUPS * GROUP
    maxima, listed = maxima + index * GROUPS, listed + index * GROUPS
    _, slot = output_slot(outputs, slots)
    mine, top_k = settings + tl.maximum(slot, 0) * 6, tl.load(top_ks + slot, slot >= 0, 0)
    temperature, top_p, min_p = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2)
    top_k = tl.where(top_k < VOCAB, top_k, 0)
    await_inputs()
    if slot >= 0:
        tops = tl.load(maxima + group, group < GROUPS, -INFINITY)
        sums = tl.load(masses + index * GROUPS + group, group < GROUPS, 0.0)
        top, cutoff = tl.max(tops), ordered(tl.full((), -INFINITY, tl.float32))
        if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
            mass, weights = tl.sum(sums * tl.exp(tops - top)), tl.where(top_k > 0, 1.0, tl.exp(tops - top))
            cutoff = lower_bound(ordered(tops), weights, cutoff, top, tl.where(top_k > 0, top_k, top_p * mass))
            groups = compact(listed, group, (ordered(tops) >= cutoff) & (group < GROUPS))
            count, member = groups * 0, tl.arange(0, CHUNK)
            for start in range(0, groups, CHUNK // GROUP):
                place = start + member // GROUP
                values = tl.load(scores + tl.load(listed + place, place < groups, 0) * GROUP + member % GROUP)
                count += compact(candidates + count, values, (ordered(values) >= cutoff) & (place < groups))
            if count <= FEW:
                cutoff = paired_cutoff(candidates, count, cutoff, top, top_k, top_p, mass)
            else:
                cutoff = searched_cutoff(candidates, count, cutoff, top, top_k, top_p, mass)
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
    slots: tl.tensor, ids: tl.tensor, positions: tl.tensor, settings: tl.tensor, seeds: tl.tensor,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    index, chunk = tl.program_id(0), tl.program_id(1)
    column = chunk * CHUNK + tl.arange(0, CHUNK)
    token = token_of(ids, column, COLUMNS)
    row, slot = output_slot(outputs, slots)
    seed, position = tl.load(seeds + slot, slot >= 0, 0), tl.load(positions + row, slot >= 0, 0)
    key = scramble(scramble(seed.to(tl.uint32)) + (position + 1).to(tl.uint32))
    bits, temperature = scramble(scramble(token.to(tl.uint32) + key) ^ key), tl.load(settings + slot * 6, slot >= 0, 0)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noise = -tl.log(tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - uniform)))
    await_inputs()
    if slot >= 0:
        x, cutoff = tl.load(scores + index * GROUPS * GROUP + column), tl.load(cutoffs + index)
        broken = x == INFINITY
        if temperature > 0:
            x = tl.where(ordered(x) >= cutoff, x + noise, -INFINITY)
        best, place = tl.max(tl.where(broken, INFINITY, x), 0, return_indices=True)
        tl.store(best_scores + index * tl.num_programs(1) + chunk, best)
        tl.store(best_tokens + index * tl.num_programs(1) + chunk, token_of(ids, chunk * CHUNK + place, COLUMNS))


@triton.jit
def winners(
    best_scores: tl.tensor, best_tokens: tl.tensor, index: tl.tensor, live: tl.tensor, VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[None, :]
    scores = tl.load(best_scores + index[:, None] * CHUNKS + chunk, live[:, None] & (chunk < CHUNKS), -INFINITY)
    best, winner = tl.max(scores, 1, return_indices=True)
    token = tl.load(best_tokens + index * CHUNKS + tl.minimum(winner, CHUNKS - 1), live, -1)
    return tl.where(best == INFINITY, NOT_A_NUMBER, tl.minimum(token, VOCAB - 1))


@triton.jit
def accept(
    drawn: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor, outputs: tl.tensor, slots: tl.tensor,
    ranks: tl.tensor, tokens: tl.tensor, positions: tl.tensor, last: tl.tensor, lengths: tl.tensor, ended: tl.tensor,
    kept: tl.tensor, stop_tokens: tl.tensor, counts: tl.tensor, history: tl.tensor, HISTORY: tl.constexpr,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, STOPS: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a window's first output takes the others too."""
    ahead, stop = tl.arange(0, WINDOW), tl.arange(0, triton.next_power_of_2(STOPS))[None, :]
    first, slot = output_slot(outputs, slots)
    index = tl.program_id(0) + ahead
    row = tl.load(outputs + index, index < tl.num_programs(0), -1)
    member = (ahead == 0) | (first >= 0) & (row == first + ahead) & (tl.load(ranks + row, row >= 0, 0) == ahead + 1)
    live = member & (tl.load(slots + row, row >= 0, -1) >= 0)
    await_inputs()
    if tl.load(ranks + first, first >= 0, 0) <= 1:
        token = winners(best_scores, best_tokens, index, live, VOCAB, CHUNKS)
        stops = tl.load(stop_tokens + tl.maximum(slot, 0) * STOPS + stop, stop < STOPS, -1)
        stopped = tl.max((stops == token[:, None]).to(tl.int32), 1) | (token == NOT_A_NUMBER).to(tl.int32)
        rows = tl.sum(live.to(tl.int32))
        holds = (tl.load(tokens + row + 1, ahead + 1 < rows, -2) == token) & (stopped == 0)
        count = tl.min(tl.where(holds, WINDOW, ahead + 1))
        given, final = live & (ahead < count), live & (ahead == count - 1)
        position, own = tl.load(positions + row, live, 0) + 1, slot + ahead * 0
        tl.store(drawn + index, tl.where(given, token, -1), member)
        given &= token >= 0
        tl.store(last + own, token, final & given)
        tl.store(lengths + own, position, final & given)
        tl.store(ended + own, stopped, final)
        tl.store(kept + own, ahead + 1, final)
        tl.atomic_add(counts + own * VOCAB + token, 2, given, sem="relaxed")
        if HISTORY:
            tl.store(history + own * HISTORY + position, token, given & (position < HISTORY))


@triton.jit
def propose(
    proposals: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor, slots: tl.tensor, ranks: tl.tensor,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) + tl.arange(0, 1)
    slot, rank = tl.load(slots + row), tl.load(ranks + row)
    await_inputs()
    tl.store(
        proposals + slot * WINDOW + rank - 1,
        tl.maximum(winners(best_scores, best_tokens, row, slot >= 0, VOCAB, CHUNKS), 0),
        slot >= 0,
    )
