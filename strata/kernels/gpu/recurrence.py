"""Mamba-2 and gated DeltaNet. A head's memory is (value size, key size), and stays in registers along a span.

Short spans go token by token. Long ones go by chunks on tensor cores: within a chunk, the recurrence is an attention
whose weights decay. The delta rule first solves a triangular system for what each token writes, for all chunks at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from strata.kernels.gpu.activations import emit, narrowed, saturate, silu
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.interface import CONVOLUTION_TAPS, Recurrence

TAPS = tl.constexpr(CONVOLUTION_TAPS)
CHUNK = tl.constexpr(64)
LEAST_LOG_DECAY = tl.constexpr(-30.0)  # forgets as well as anything lower, and keeps running sums precise


class Layout(NamedTuple):
    """A layer's sizes, and where things lie in a row of input and in a row of convolved channels."""

    delta_rule: tl.constexpr
    heads: tl.constexpr
    groups: tl.constexpr
    key_size: tl.constexpr
    value_size: tl.constexpr
    width: tl.constexpr
    channels: tl.constexpr
    row: tl.constexpr
    queries_at: tl.constexpr
    keys_at: tl.constexpr
    values_at: tl.constexpr


def layout(layer: Recurrence) -> Layout:
    width, keys = layer.width, layer.groups * layer.key_size
    sizes = layer.delta_rule, layer.heads, layer.groups, layer.key_size, layer.value_size, width, layer.channels
    row = width + layer.channels + layer.heads * (1 + layer.delta_rule)
    starts = (0, keys, 2 * keys) if layer.delta_rule else (width + keys, width, 0)
    return Layout(*map(tl.constexpr, (*sizes, row, *starts)))


@triton.jit
def open_span(spans: tl.tensor, slots: tl.tensor, span: tl.tensor) -> tuple:
    """Its first row, its count and its slot. Padding has the count 0."""
    first = tl.load(spans + 2 * span)
    slot = tl.load(slots + first)
    return first.to(tl.int64), tl.where(slot < 0, 0, tl.load(spans + 2 * span + 1)), slot.to(tl.int64)


@triton.jit
def raw_inputs(rows: tl.tensor, history: tl.tensor, offset: tl.tensor, inside: tl.tensor, L: tl.tuple) -> tl.tensor:
    """Negative offsets reach back into the history."""
    return tl.load(tl.where(offset < 0, history + (offset + TAPS - 1) * L.channels, rows + offset * L.row), inside, 0.0)


@triton.jit
def convolve(
    mixed: tl.tensor, x: tl.tensor, taps: tl.tensor, bias: tl.tensor, history: tl.tensor, spans: tl.tensor,
    slots: tl.tensor, SLOT_STRIDE: tl.constexpr, L: tl.tuple, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS rows of SIZE channels: for DeltaNet one head, so that queries and keys can be given unit length here."""
    member, start = tl.arange(0, triton.next_power_of_2(SIZE))[None, :], tl.program_id(1) * ROWS
    channel, offset = tl.program_id(0) * SIZE + member, (start + tl.arange(0, ROWS))[:, None]
    real = (member < SIZE) & (channel < L.channels)
    first, count, slot = open_span(spans, slots, tl.program_id(2))
    await_inputs()
    if start < count:
        rows, past = x + first * L.row + L.width + channel, history + slot * SLOT_STRIDE + channel
        inside = real & (offset < count)
        total = tl.zeros(inside.shape, tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * L.channels + channel, real, 0.0)
            total += weight * raw_inputs(rows, past, offset + tap + 1 - TAPS, inside, L)
        total = silu(total if bias is None else total + tl.load(bias + channel, real, 0.0))
        if L.delta_rule:
            unit = total * tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
            total = tl.where(channel < L.values_at, unit, total)
        tl.store(mixed + (first + offset) * L.channels + channel, narrowed(total, mixed), inside)
        if start == 0:  # the only program that reads these channels' history
            age = tl.arange(0, TAPS)[:, None]
            kept = real & (age < TAPS - 1)
            latest = raw_inputs(rows, past, count + age + 1 - TAPS, kept, L)
            tl.debug_barrier()
            tl.store(past + age * L.channels, latest, kept)


@triton.jit
def gates(
    x: tl.tensor, step_bias: tl.tensor, rates: tl.tensor, row: tl.tensor, inside: tl.tensor, head: tl.tensor,
    L: tl.tuple,
) -> tuple:  # fmt: skip
    """The logarithm of the decay, and the strength of writing. Outside, the memory stays as it is."""
    at = x + row * L.row + L.width + L.channels + head
    step = tl.load(at, inside, 0.0) + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(step))
    step = tl.maximum(step, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    strength = tl.sigmoid(tl.load(at + L.heads, inside, 0.0)) if L.delta_rule else step
    log_decay = tl.maximum(step * tl.load(rates + head), LEAST_LOG_DECAY)
    return tl.where(inside, log_decay, 0.0), tl.where(inside, strength, 0.0)


@triton.jit
def group_start(head: tl.tensor, L: tl.tuple) -> tl.tensor:
    return (head % L.groups if L.delta_rule else head // (L.heads // L.groups)) * L.key_size


@triton.jit
def finish(out: tl.tensor, values: tl.tensor, skip: tl.tensor, head: tl.tensor, L: tl.tuple) -> tl.tensor:
    if L.delta_rule:
        out *= L.key_size**-0.5
    if skip is not None:
        out += tl.load(skip + head) * values
    return out


@triton.jit
def step_rows(
    out: tl.tensor, x: tl.tensor, mixed: tl.tensor, step_bias: tl.tensor, rates: tl.tensor, spans: tl.tensor,
    slots: tl.tensor, L: tl.tuple, skip: tl.tensor, memories: tl.tensor, SLOT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    head, key = tl.program_id(1), tl.arange(0, KEYS)[None, :]
    value = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[:, None]
    column, keyed, valued = head * L.value_size + value, key < L.key_size, value < L.value_size
    first, count, slot = open_span(spans, slots, tl.program_id(2))
    at, inside = memories + slot * SLOT_STRIDE + column * L.key_size + key, keyed & valued & (count > 0)
    memory = tl.load(at, inside, 0.0)
    await_inputs()
    for offset in range(count):
        row = first + offset
        source = mixed + row * L.channels
        q = tl.load(source + L.queries_at + group_start(head, L) + key, keyed, 0.0).to(tl.float32)
        k = tl.load(source + L.keys_at + group_start(head, L) + key, keyed, 0.0).to(tl.float32)
        v = tl.load(source + L.values_at + column, valued, 0.0).to(tl.float32)
        log_decay, strength = gates(x, step_bias, rates, row, offset < count, head, L)
        memory *= tl.exp(log_decay)
        written = v - tl.sum(memory * k, 1, keep_dims=True) if L.delta_rule else v
        memory += strength * written * k
        tl.store(out + row * L.width + column, finish(tl.sum(memory * q, 1, keep_dims=True), v, skip, head, L), valued)
    tl.store(at, memory, inside)


@triton.jit
def decays_between(log_decays: tl.tensor) -> tl.tensor:
    """From token j of a chunk to token i, given the running sums; zero for j > i."""
    token = tl.arange(0, CHUNK)
    gaps = log_decays[:, None] - log_decays[None, :]
    return tl.exp(tl.where(token[:, None] >= token[None, :], gaps, -float("inf")))


@triton.jit(do_not_specialize=["first_span"])
def solve_chunks(
    inverses: tl.tensor, x: tl.tensor, mixed: tl.tensor, step_bias: tl.tensor, rates: tl.tensor, spans: tl.tensor,
    slots: tl.tensor, L: tl.tuple, first_span: int, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Inverts I + A, where A[i, j] is how much of token j's write token i finds under its key."""
    head, start, token, key = tl.program_id(0), tl.program_id(1) * CHUNK, tl.arange(0, CHUNK), tl.arange(0, KEYS)
    await_inputs()
    first, count, _ = open_span(spans, slots, first_span + tl.program_id(2))
    if start < count:
        row, inside = first + start + token, start + token < count
        at = mixed + row[:, None] * L.channels + L.keys_at + group_start(head, L) + key
        k = tl.load(at, inside[:, None] & (key < L.key_size), 0.0)
        log_decay, strength = gates(x, step_bias, rates, row, inside, head, L)
        overlaps = tl.dot(k, tl.trans(k)) * decays_between(tl.cumsum(log_decay, 0)) * strength[:, None]
        # From the inverses of diagonal blocks to those of blocks twice the size. A power series would lose all digits.
        distance = token[:, None] ^ token[None, :]
        inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -overlaps, 0.0))
        for level in tl.static_range(1, 6):
            corner, known = tl.where(distance >> level == 1, overlaps, 0.0).to(tl.float16), inverse.to(tl.float16)
            inverse -= tl.dot(tl.dot(known, corner).to(tl.float16), known)
        tl.store(inverses + (row[:, None] * L.heads + head) * CHUNK + token, inverse, inside[:, None])


@triton.jit(do_not_specialize=["first_span"])
def scan_chunks(
    out: tl.tensor, x: tl.tensor, mixed: tl.tensor, step_bias: tl.tensor, rates: tl.tensor, spans: tl.tensor,
    slots: tl.tensor, L: tl.tuple, skip: tl.tensor, memories: tl.tensor, SLOT_STRIDE: tl.constexpr,
    inverses: tl.tensor, first_span: int, KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    head, token, key = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    column, keyed, valued = head * L.value_size + value, key < L.key_size, value < L.value_size
    await_inputs()
    first, count, slot = open_span(spans, slots, first_span + tl.program_id(2))
    at = memories + slot * SLOT_STRIDE + column * L.key_size + key[:, None]
    held = keyed[:, None] & valued & (count > 0)
    memory = tl.load(at, held, 0.0)
    for start in range(0, count, CHUNK):
        row, inside = first + start + token, start + token < count
        source, present = mixed + row[:, None] * L.channels, inside[:, None]
        q = tl.load(source + L.queries_at + group_start(head, L) + key, present & keyed, 0.0)
        k = tl.load(source + L.keys_at + group_start(head, L) + key, present & keyed, 0.0)
        v = tl.load(source + L.values_at + column, present & valued, 0.0).to(tl.float32)
        log_decay, strength = gates(x, step_bias, rates, row, inside, head, L)
        so_far, whole, before = tl.cumsum(log_decay, 0), tl.sum(log_decay), saturate(memory)
        if L.delta_rule:
            inverse = tl.load(inverses + (row[:, None] * L.heads + head) * CHUNK + token, present, 0.0)
            written = tl.dot(inverse, saturate(strength[:, None] * (v - tl.exp(so_far)[:, None] * tl.dot(k, before))))
        else:
            written = strength[:, None] * v
        shares = saturate(tl.dot(q, tl.trans(k)) * decays_between(so_far))
        result = tl.dot(shares, saturate(written), tl.exp(so_far)[:, None] * tl.dot(q, before))
        tl.store(out + row[:, None] * L.width + column, finish(result, v, skip, head, L), present & valued)
        memory = tl.dot(tl.trans(k), saturate(written * tl.exp(whole - so_far)[:, None]), memory * tl.exp(whole))
    tl.store(at, memory, held)


@triton.jit
def gate_and_norm(
    out: tl.tuple, read: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: float, slots: tl.tensor, L: tl.tuple,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE
    member = tl.arange(0, BLOCK)
    columns, inside = start + member, member < SIZE
    factors, real = tl.load(weight + columns, inside, 0.0), tl.load(slots + row) >= 0
    gate = silu(tl.load(x + row * L.row + columns, inside, 0.0))
    await_inputs()
    y = tl.load(read + row * L.width + columns, inside & real, 0.0)
    y = y if L.delta_rule else y * gate
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps) * factors
    emit(out, row, start, y * gate if L.delta_rule else y, L.width, SIZE)
