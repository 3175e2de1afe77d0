"""Hyper-connections: the residual has HC_MULT streams, which each layer reads and writes with learned weights."""

from abc import ABC

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.activations import pointers, store_activations
from strata.kernels.gpu.base import GpuBase
from strata.kernels.gpu.rowwise import sum_parts, whole_row
from strata.kernels.gpu.runtime.intrinsics import wait_for_previous_kernel
from strata.kernels.gpu.runtime.quick import cdiv, next_power_of_2
from strata.kernels.specs import HyperConnectionSpec
from strata.kernels.types import Activations


@triton.jit
def hc_merge(
    out: tl.tuple,
    merged: tl.tensor,
    streams: tl.tensor,
    weight: tl.tensor,
    eps: float,
    updates: tl.tuple,
    shares: tl.tensor,
    pick: tl.tensor,
    JOINT_NORM: tl.constexpr,
    PARTS: tl.constexpr,
    STORED_STREAMS: tl.constexpr,
    SHARES_STRIDE: tl.constexpr,
    MIXES: tl.constexpr,
    STREAMS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds the updates to STREAMS streams of one row. It writes them to `merged`, and their norm to `out`.

    STORED_STREAMS is 1 while all streams are the same, and otherwise HC_MULT. With MIXES, a row of `shares` goes on
    with a matrix that mixes the streams first. PARTS has the number of parts of each update. JOINT_NORM and MIXES need
    all streams in one program.
    """
    out_row = tl.program_id(0).to(tl.int64)
    first = 0 if STREAMS == HC_MULT else tl.program_id(1) * STREAMS
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN_SIZE
    norm_weights: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        norm_weights += (tl.load(weight + (first + i) * HIDDEN_SIZE + columns, inside, 0.0),)
    wait_for_previous_kernel()
    row = out_row if pick is None else tl.maximum(tl.load(pick + out_row), 0).to(tl.int64)
    old: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        stored = row * STORED_STREAMS + (first + i) % STORED_STREAMS
        old += (tl.load(streams + stored * HIDDEN_SIZE + columns, inside, 0.0),)
    update = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(len(updates)):
        update += sum_parts(updates[i], row, columns, inside, PARTS[i], HIDDEN_SIZE)
    new: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        x = tl.zeros((BLOCK,), tl.float32) if MIXES else old[i]
        for source in tl.static_range(HC_MULT if MIXES else 0):
            x += tl.load(shares + row * SHARES_STRIDE + (1 + source) * HC_MULT + i) * old[source]
        if len(updates) > 0:
            x += 2 * tl.sigmoid(tl.load(shares + row * SHARES_STRIDE + first + i)) * update
        new += (x,)
        squares += x * x
    joint_mean = tl.sum(squares) / (HC_MULT * HIDDEN_SIZE)
    for i in tl.static_range(STREAMS):
        mean_square = joint_mean if JOINT_NORM else tl.sum(new[i] * new[i]) / HIDDEN_SIZE
        inverse_rms = tl.rsqrt(mean_square + eps)
        start = (first + i) * HIDDEN_SIZE
        tl.store(merged + out_row * HC_MULT * HIDDEN_SIZE + start + columns, new[i], inside)
        normed = new[i] * inverse_rms * norm_weights[i]
        store_activations(out, out_row, start, normed, HC_MULT * HIDDEN_SIZE, HIDDEN_SIZE)


@triton.jit
def hc_blend(
    out: tl.tuple,
    normed: tl.tensor,
    gates: tl.tensor,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up BLOCK columns of one row's streams, each value scaled by the sigmoid of its gate."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    columns = start + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    wait_for_previous_kernel()
    for i in tl.static_range(HC_MULT):
        index = (row * HC_MULT + i) * HIDDEN_SIZE + columns
        values = tl.load(normed + index, columns < HIDDEN_SIZE, 0.0)
        total += values * tl.sigmoid(tl.load(gates + index, columns < HIDDEN_SIZE, 0.0))
    store_activations(out, row, start, total, HIDDEN_SIZE)


@triton.jit
def load_logits(
    logits: tl.tensor, scales: tl.tensor, bias: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Load some of a row's logits, with their learned scales and bias applied."""
    scaled = tl.load(logits + index, inside, 0.0) * tl.load(scales + index, inside, 0.0)
    return scaled + tl.load(bias + index, inside, 0.0)


@triton.jit
def hc_collapse(
    out: tl.tuple,
    shares: tl.tensor,
    streams: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    hc_eps: float,
    weight: tl.tensor,
    eps: float,
    ITERATIONS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's first program writes the norm of a weighted sum of its streams to `out`.

    With ITERATIONS, a second program meanwhile writes the row's `shares`: a logit for each stream's gain, and then
    the mixing matrix, which so many of Sinkhorn's iterations bring close to doubly stochastic.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    NUM_SHARES: tl.constexpr = HC_MULT + HC_MULT * HC_MULT if ITERATIONS else 0
    norm_weight = tl.load(weight + columns, columns < HIDDEN_SIZE, 0.0)
    logits += row * (HC_MULT + NUM_SHARES)
    wait_for_previous_kernel()
    if tl.program_id(1) == 0:
        x = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(HC_MULT):
            share = tl.sigmoid(load_logits(logits, scales, bias, i, row >= 0)) + hc_eps
            x += share * tl.load(streams + (row * HC_MULT + i) * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE, 0.0)
        store_activations(out, row, 0, x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps) * norm_weight, HIDDEN_SIZE)
    elif ITERATIONS > 0:
        stream = tl.arange(0, triton.next_power_of_2(HC_MULT))
        exists = stream < HC_MULT
        gains = shares + row * NUM_SHARES + stream
        tl.store(gains, load_logits(logits, scales, bias, HC_MULT + stream, exists), exists)
        index = (1 + stream[:, None]) * HC_MULT + stream[None, :]
        inside = exists[:, None] & exists[None, :]
        matrix = tl.where(exists[None, :], load_logits(logits, scales, bias, HC_MULT + index, inside), -float("inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + hc_eps, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + hc_eps
        for _ in range(ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + hc_eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + hc_eps
        tl.store(shares + row * NUM_SHARES + index, matrix, inside)


class HyperConnectionKernels(GpuBase, ABC):
    """The operations on a residual of several streams."""

    def hc_merge(
        self,
        streams: Tensor,
        weight: Tensor,
        eps: float,
        together: bool,
        updates: tuple[Tensor, ...] = (),
        shares: Tensor | None = None,
        pick: Tensor | None = None,
    ) -> tuple[Tensor, Activations]:
        rows = len(streams if pick is None else pick)
        hc_mult, hidden_size = weight.shape
        merged = self.empty(rows, hc_mult, hidden_size)
        out = self.activations(rows, hc_mult * hidden_size, hidden_size)
        mixes = shares is not None and shares.shape[1] > hc_mult
        # Few rows leave the GPU idle, so each stream gets a program. With many, those would read the updates too often.
        program_streams = hc_mult if together or mixes or rows > self.matvec_rows else 1
        self.launch(
            hc_merge,
            (rows, hc_mult // program_streams),
            out=pointers(out),
            merged=merged,
            streams=streams,
            weight=weight,
            eps=float(eps),
            updates=updates,
            shares=shares,
            pick=pick,
            JOINT_NORM=together,
            PARTS=tuple(update.shape[1:-1].numel() for update in updates),
            STORED_STREAMS=streams.shape[1:-1].numel(),
            SHARES_STRIDE=0 if shares is None else shares.stride(0),
            MIXES=mixes,
            STREAMS=program_streams,
            HC_MULT=hc_mult,
            HIDDEN_SIZE=hidden_size,
            **whole_row(hidden_size),
        )
        return merged, self.completed(out, hidden_size)

    def hc_blend(self, normed: Activations, gates: Tensor, hc_mult: int) -> Activations:
        rows = len(gates)
        hidden_size = gates.shape[1] // hc_mult
        out = self.activations(rows, hidden_size)
        block = 128 if rows <= self.matvec_rows else min(512, next_power_of_2(hidden_size))
        self.launch(
            hc_blend,
            (rows, cdiv(hidden_size, block)),
            out=pointers(out),
            normed=normed.values,
            gates=gates,
            HC_MULT=hc_mult,
            HIDDEN_SIZE=hidden_size,
            BLOCK=block,
        )
        return out

    def hc_collapse(
        self, streams: Tensor, logits: Tensor, spec: HyperConnectionSpec, weight: Tensor, eps: float
    ) -> tuple[Activations, Tensor]:
        rows, hc_mult, hidden_size = streams.shape
        out = self.activations(rows, hidden_size)
        shares = self.empty(rows, logits.shape[1] - hc_mult)
        self.launch(
            hc_collapse,
            (rows, 2 if spec.iterations else 1),
            out=pointers(out),
            shares=shares,
            streams=streams,
            logits=logits,
            scales=spec.scales,
            bias=spec.bias,
            hc_eps=float(spec.eps),
            weight=weight,
            eps=float(eps),
            ITERATIONS=spec.iterations,
            HC_MULT=hc_mult,
            HIDDEN_SIZE=hidden_size,
            **whole_row(hidden_size),
        )
        return out, shares
