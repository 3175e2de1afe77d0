"""Matrix products of a few rows, bound by memory: integer dot products on weights that are read once."""

import triton
import triton.language as tl

from strata.kernels.gpu.activations import SWIGLU, activated, emit
from strata.kernels.gpu.formats import first_run, four_words, has_shift, is_float, load_tile, run_gap, unpack
from strata.kernels.gpu.intrinsics import await_inputs, dot16, prefetch

AHEAD_BYTES = tl.constexpr(16 << 20)  # of weights, fetched into L2 early


@triton.jit
def weight_rows(matrix: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return matrix + tl.minimum(outputs, OUTPUTS - 1).to(tl.int64) * STRIDE


@triton.jit
def prefetch_tile(
    matrix: tl.tensor, start: tl.tensor, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr
) -> None:
    lines = tl.arange(0, triton.next_power_of_2(triton.cdiv(TILE * STRIDE, 128))) * 128
    prefetch(matrix + tl.minimum(start * STRIDE + tl.minimum(lines, TILE * STRIDE - 1), OUTPUTS * STRIDE - 1))


@triton.jit
def add_unit(
    total: tl.tensor, weights: tl.tuple, x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Every rounding is spelled out, so that a row's result does not depend on how many rows there are."""
    low, high, scale, high_scale, shift, high_shift = weights
    GAP: tl.constexpr = run_gap(TYPE)
    run = first_run(unit, TYPE)
    codes = x[1].to(tl.pointer_type(tl.int32)) + (run // 2 * 4 + run % 2 * (WIDTH // 8)) + row * (WIDTH // 4)
    scales, sums = x[2] + run // 2 + row * (WIDTH // 32), x[3] + run + row * (WIDTH // 16)
    zero = tl.zeros(scale.shape, tl.int32)
    dots = dot16(low, four_words(codes), zero)
    if GAP == 1:
        dots = dot16(high, four_words(codes + WIDTH // 8), dots)
    else:
        total = tl.fma(dot16(high, four_words(codes + GAP * 2), zero) * high_scale, tl.load(scales + GAP // 2), total)
    total = tl.fma(dots * scale, tl.load(scales), total)
    if has_shift(TYPE):
        total = tl.fma(shift, tl.load(sums), tl.fma(high_shift, tl.load(sums + GAP), total))
    return total


@triton.jit
def dot_rows(
    matrix: tl.tensor, start: tl.tensor, x: tl.tuple, first: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple:  # fmt: skip
    """TILE outputs from `start`, for each of ROWS rows of x from `first`, as (teams, outputs of a team).

    A team of LANES threads shares an output, and neighbouring teams have neighbouring outputs.
    """
    sums: tl.tuple = ()
    if is_float(TYPE):
        rows = weight_rows(matrix, start + tl.arange(0, TILE), OUTPUTS, STRIDE)
        totals = (tl.zeros((TILE, 512), tl.float32),) * ROWS
        for column in tl.range(0, WIDTH, 512, loop_unroll_factor=4):
            tile, columns = load_tile(rows, column, TYPE, WIDTH, 512).to(tl.float32), column + tl.arange(0, 512)
            added: tl.tuple = ()
            for i in tl.static_range(ROWS):
                added += (tl.fma(tile, tl.load(x[0] + (first + i) * WIDTH + columns, columns < WIDTH, 0.0), totals[i]),)
            totals = added
        for i in tl.static_range(ROWS):
            sums += (tl.sum(totals[i], 1, keep_dims=True),)
    else:
        TEAMS: tl.constexpr = WARPS * 32 // LANES
        team = tl.arange(0, TEAMS)[None, :, None]
        rows = weight_rows(matrix, start + team + TEAMS * tl.arange(0, TILE // TEAMS), OUTPUTS, STRIDE)
        totals = (tl.zeros((LANES, TEAMS, TILE // TEAMS), tl.float32),) * ROWS
        for base in tl.range(0, WIDTH // 32, LANES, loop_unroll_factor=4 if ROWS * TILE <= 4 * TEAMS else 2):
            lane = tl.broadcast_to(base + tl.arange(0, LANES)[:, None, None], (LANES, TEAMS, 1))
            unit = tl.minimum(lane, WIDTH // 32 - 1)
            weights = unpack(rows, unit, TYPE, WIDTH)
            added = ()
            for i in tl.static_range(ROWS):
                total = add_unit(totals[i], weights, x, first + i, unit, TYPE, WIDTH)
                added += (tl.where(lane == unit, total, totals[i]) if WIDTH // 32 % LANES else total,)
            totals = added
        for i in tl.static_range(ROWS):
            sums += (tl.sum(totals[i], 0),)
    return sums


@triton.jit
def matvec(
    out: tl.tensor, x: tl.tuple, matrix: tl.tensor, OUT_STRIDE: tl.constexpr, OUT_START: tl.constexpr,
    TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) * TILE
    if start < AHEAD_BYTES // STRIDE:  # while the kernel before this one runs
        prefetch_tile(matrix, start, OUTPUTS, STRIDE, TILE)
    await_inputs()
    sums = dot_rows(matrix, start, x, 0, TYPE, WIDTH, OUTPUTS, STRIDE, ROWS, TILE, LANES, num_warps)
    # Every lane has every sum, so lane i stores row i. The clamp keeps them where they are, as in `unpack`.
    TEAMS: tl.constexpr = sums[0].shape[0]
    lane = tl.arange(0, LANES)[:, None, None]
    outputs = start + tl.arange(0, TEAMS)[:, None] + TEAMS * tl.arange(0, TILE // TEAMS)
    results = tl.zeros((LANES, TEAMS, TILE // TEAMS), tl.float32)
    for i in tl.static_range(ROWS):
        results = tl.where(lane == i, sums[i], results)
    at = out + OUT_START + lane * OUT_STRIDE + tl.minimum(outputs, OUTPUTS - 1)
    tl.store(at, results, (lane < ROWS) & (outputs < OUTPUTS))


@triton.jit
def find_slot(slots: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Where an expert is in its stack. At -1 its routes give zeros, and below that another pass computes them."""
    return (expert if slots is None else tl.load(slots + expert, expert >= 0, -1)).to(tl.int64)


@triton.jit
def prefetch_expert(W: tl.tuple, slot: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> None:
    prefetch_tile(W.data + slot * W.expert_stride, start, W.outputs, W.stride, TILE)


@triton.jit
def dot_expert(
    W: tl.tuple, slot: tl.tensor, start: tl.tensor, x: tl.tuple, row: tl.tensor, TILE: tl.constexpr,
    LANES: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    matrix = W.data + slot * W.expert_stride
    sums = dot_rows(matrix, start, x, row, W.kind, W.width, W.outputs, W.stride, 1, TILE, LANES, WARPS)
    return tl.ravel(tl.trans(sums[0]))


@triton.jit
def expert_up(
    out: tl.tuple, x: tl.tuple, ids: tl.tensor, slots: tl.tensor, gate: tl.tuple, up: tl.tuple,
    ACTIVATION: tl.constexpr, USED: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr,
) -> None:  # fmt: skip
    """One route's inner activations. TILE is a multiple of 32, so that a program can quantise its own.

    Routes are the grid's fast axis, so those that share an expert run together and meet in L2.
    """
    route, start = tl.program_id(0), tl.program_id(1) * TILE
    await_inputs()
    slot, row = find_slot(slots, tl.load(ids + route)), route // USED
    if slot >= 0:
        prefetch_expert(up, slot, start, TILE)
        if ACTIVATION == SWIGLU:
            prefetch_expert(gate, slot, start, TILE)
        ups = dot_expert(up, slot, start, x, row, TILE, LANES, num_warps)
        gates = ups if ACTIVATION != SWIGLU else dot_expert(gate, slot, start, x, row, TILE, LANES, num_warps)
        emit(out, route, start, activated(gates, ups, ACTIVATION), up.outputs)


@triton.jit
def expert_down(
    out: tl.tensor, x: tl.tuple, ids: tl.tensor, slots: tl.tensor, weights: tl.tensor, down: tl.tuple,
    TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr,
) -> None:  # fmt: skip
    route, start = tl.program_id(0), tl.program_id(1) * TILE
    outputs, slot, weight = start + tl.arange(0, TILE), find_slot(slots, tl.load(ids + route)), tl.load(weights + route)
    at, inside = out + route * down.outputs + outputs, outputs < down.outputs
    if slot >= 0:
        prefetch_expert(down, slot, start, TILE)
    await_inputs()
    if slot >= 0:
        tl.store(at, dot_expert(down, slot, start, x, route, TILE, LANES, num_warps) * weight, inside)
    elif slot == -1:
        tl.store(at, 0.0, inside)
