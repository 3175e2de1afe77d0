"""Matrix products of a few rows, bound by memory: integer dot products on weights that are read once."""

import triton
import triton.language as tl

from strata.kernels.gpu.activations import SWIGLU, activated, emit
from strata.kernels.gpu.formats import first_run, has_shift, is_float, load_tile, run_gap, shares_scale, unpack
from strata.kernels.gpu.intrinsics import INTERPRETED, await_inputs, dot16, prefetch
from strata.kernels.gpu.words import four_words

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
def find_codes(x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Where the codes of x are that meet a unit's two runs."""
    GAP: tl.constexpr = run_gap(TYPE)
    run = first_run(unit, TYPE)
    codes = x[1].to(tl.pointer_type(tl.int32)) + (run // 2 * 4 + run % 2 * (WIDTH // 8)) + row * (WIDTH // 4)
    return codes, codes + (WIDTH // 8 if GAP == 1 else GAP * 2)


@triton.jit
def add_dots(
    total: tl.tensor, dots: tl.tensor, both: tl.tensor, weights: tl.tuple, x: tl.tuple, row: tl.tensor, unit: tl.tensor,
    TYPE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the integer products of a unit's first run, and of both.

    Every rounding is spelled out, so that a row's result depends neither on the kernel nor on how many rows there are.
    """
    _, _, scale, high_scale, shift, high_shift = weights
    GAP: tl.constexpr = run_gap(TYPE)
    run = first_run(unit, TYPE)
    scales, sums = x[2] + run // 2 + row * (WIDTH // 32), x[3] + run + row * (WIDTH // 16)
    if shares_scale(TYPE):
        dots = both
    else:
        total = tl.fma((both - dots) * high_scale, tl.load(scales + GAP // 2), total)
    total = tl.fma(dots * scale, tl.load(scales), total)
    if has_shift(TYPE):
        total = tl.fma(shift, tl.load(sums), tl.fma(high_shift, tl.load(sums + GAP), total))
    return total


@triton.jit
def add_unit(
    total: tl.tensor, weights: tl.tuple, x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    low, high = find_codes(x, row, unit, TYPE, WIDTH)
    dots = dot16(weights[0], four_words(low), tl.zeros(weights[2].shape, tl.int32))
    return add_dots(total, dots, dot16(weights[1], four_words(high), dots), weights, x, row, unit, TYPE, WIDTH)


@triton.jit
def sum_lanes(totals: tl.tensor) -> tl.tensor:
    """Over the first axis. A warp adds its second half to its first, again and again, and so does the twin."""
    if INTERPRETED:
        while totals.shape[0] > 1:
            totals = tl.sum(tl.reshape(totals, (2, totals.shape[0] // 2, *totals.shape[1:])), 0)
    return tl.sum(totals, 0)


@triton.jit
def stacked(parts: tl.tuple) -> tl.tensor:
    """Along a new last axis, which is filled up to a power of two with any of them."""
    COUNT: tl.constexpr = triton.next_power_of_2(len(parts))
    level = parts + parts[: COUNT - len(parts)]
    for _ in tl.static_range(COUNT.bit_length() - 1):
        joined: tl.tuple = ()
        for i in tl.static_range(len(level) // 2):
            joined += (tl.join(level[i], level[i + len(level) // 2]),)
        level = joined
    return tl.reshape(level[0], parts[0].shape + (COUNT,))  # noqa: RUF005


@triton.jit
def float_products(
    matrix: tl.tensor, start: tl.tensor, x: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """For each row, (TILE, 512) still to be added up. Whatever the tile, a thread loads four values at a time."""
    outputs = tl.minimum(start + tl.arange(0, TILE), OUTPUTS - 1).to(tl.int64)
    rows = tl.multiple_of(matrix + outputs * STRIDE, 16 if TYPE == "F32" else 8)
    totals = (tl.zeros((TILE, 512), tl.float32),) * ROWS
    for column in tl.range(0, WIDTH, 512, loop_unroll_factor=4):
        tile, columns = load_tile(rows, column, TYPE, WIDTH, 512).to(tl.float32), (column + tl.arange(0, 512))[None, :]
        added: tl.tuple = ()
        for i in tl.static_range(ROWS):
            added += (tl.fma(tile, tl.load(x + i * WIDTH + columns, columns < WIDTH, 0.0), totals[i]),)
        totals = added
    return totals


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
        totals = float_products(matrix, start, x[0] + first * WIDTH, TYPE, WIDTH, OUTPUTS, STRIDE, ROWS, TILE)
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
            added: tl.tuple = ()
            for i in tl.static_range(ROWS):
                total = add_unit(totals[i], weights, x, first + i, unit, TYPE, WIDTH)
                added += (tl.where(lane == unit, total, totals[i]) if WIDTH // 32 % LANES else total,)
            totals = added
        for i in tl.static_range(ROWS):
            sums += (sum_lanes(totals[i]),)
    return sums


def grid(rows: int, outputs: int, tile: dict[str, int]) -> tuple[int, int, int]:
    """Groups of rows are the fast axis, so that they meet in L2. The other two hold only 65,535 tiles each."""
    tiles = triton.cdiv(outputs, tile["TILE"])
    planes = triton.cdiv(tiles, 65535)
    return triton.cdiv(rows, tile["ROWS"]), triton.cdiv(tiles, planes), planes


@triton.jit
def begin_tile(
    x: tl.tuple, matrix: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr,
) -> tuple:  # fmt: skip
    """This program's first row and output, and x from that row. A last group that would be short repeats rows."""
    first = tl.minimum(tl.program_id(0) * ROWS, count - ROWS)
    start = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * TILE
    if start < AHEAD // STRIDE and first == 0:  # while the kernel before this one runs
        prefetch_tile(matrix, start, OUTPUTS, STRIDE, TILE)
    own: tl.tuple = ()
    for i in tl.static_range(len(x)):
        own += (x[i] + first * (WIDTH // (1, 1, 32, 16)[i]),)
    return first, start, own


@triton.jit(do_not_specialize=["count"])
def matvec(
    out: tl.tensor, x: tl.tuple, matrix: tl.tensor, count: int, OUT_STRIDE: tl.constexpr, OUT_START: tl.constexpr,
    TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr,
) -> None:  # fmt: skip
    first, start, x = begin_tile(x, matrix, count, WIDTH, OUTPUTS, STRIDE, ROWS, TILE, AHEAD_BYTES)
    await_inputs()
    out += OUT_START + first * OUT_STRIDE
    if is_float(TYPE):  # all rows in one sum, since each sum over warps costs two barriers
        totals = stacked(float_products(matrix, start, x[0], TYPE, WIDTH, OUTPUTS, STRIDE, ROWS, TILE))
        results = sum_lanes(tl.permute(totals, (1, 0, 2)))
        row, outputs = tl.arange(0, results.shape[1]), start + tl.arange(0, TILE)[:, None]
        tl.store(out + row * OUT_STRIDE + outputs, results, (row < ROWS) & (outputs < OUTPUTS))
    else:
        sums = dot_rows(matrix, start, x, 0, TYPE, WIDTH, OUTPUTS, STRIDE, ROWS, TILE, LANES, num_warps)
        # Every lane has every sum, so lane i stores row i. The clamp keeps them where they are, as in `unpack`.
        TEAMS: tl.constexpr = sums[0].shape[0]
        lane = tl.arange(0, LANES)[:, None, None]
        outputs = start + tl.arange(0, TEAMS)[:, None] + TEAMS * tl.arange(0, TILE // TEAMS)
        results = tl.zeros((LANES, TEAMS, TILE // TEAMS), tl.float32)
        for i in tl.static_range(ROWS):
            results = tl.where(lane == i, sums[i], results)
        at = out + lane * OUT_STRIDE + tl.minimum(outputs, OUTPUTS - 1)
        tl.store(at, results, (lane < ROWS) & (outputs < OUTPUTS))


@triton.jit
def find_slot(slots: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Where an expert is in its stack. At -1 its routes give zeros, and below that another pass computes them."""
    return (expert if slots is None else tl.load(slots + expert, expert >= 0, -1)).to(tl.int64)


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
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, USED: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    num_warps: tl.constexpr,
) -> None:  # fmt: skip
    """One route's inner activations. TILE is a multiple of 32, so that a program can quantise its own.

    Routes are the grid's fast axis, so those that share an expert run together and meet in L2.
    """
    route, start = tl.program_id(0), tl.program_id(1) * TILE
    await_inputs()
    slot, row = find_slot(slots, tl.load(ids + route)), route // USED
    if slot >= 0:
        ups = dot_expert(up, slot, start, x, row, TILE, LANES, num_warps)
        gates = ups if ACTIVATION != SWIGLU else dot_expert(gate, slot, start, x, row, TILE, LANES, num_warps)
        emit(out, route, start, activated(gates, ups, ACTIVATION, LIMIT), up.outputs)


@triton.jit
def expert_down(
    out: tl.tensor, x: tl.tuple, ids: tl.tensor, slots: tl.tensor, weights: tl.tensor, down: tl.tuple,
    TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr,
) -> None:  # fmt: skip
    route, start = tl.program_id(0), tl.program_id(1) * TILE
    outputs, slot, weight = start + tl.arange(0, TILE), find_slot(slots, tl.load(ids + route)), tl.load(weights + route)
    at, inside = out + route * down.outputs + outputs, outputs < down.outputs
    if down.width > 64 * LANES and slot >= 0:  # shorter rows are all asked for at once anyway
        prefetch_tile(down.data + slot * down.expert_stride, start, down.outputs, down.stride, TILE)
    await_inputs()
    if slot >= 0:
        tl.store(at, dot_expert(down, slot, start, x, route, TILE, LANES, num_warps) * weight, inside)
    elif slot == -1:
        tl.store(at, 0.0, inside)
