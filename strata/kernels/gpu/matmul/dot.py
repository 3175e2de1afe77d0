"""The dot products that the mat-vec kernels are made of.

With quantised weights, every tensor in the main loop has one element for each thread, in the threads' order. A
thread's several outputs and rows are members of a tuple. That leaves Triton no order of threads to choose.

An input `x` is the tuple (values, codes, scales, sums) that `activations.py` describes.
"""

import triton
import triton.language as tl

from strata.kernels.gpu.quant.formats import first_run, has_shift, load_tile, run_gap, shares_scale, unpack
from strata.kernels.gpu.quant.words import four_words
from strata.kernels.gpu.runtime.intrinsics import dot16, quarters


@triton.jit
def weight_rows(
    matrix: tl.tensor, outputs: tl.tensor, OUT_FEATURES: tl.constexpr, ROW_BYTES: tl.constexpr
) -> tl.tensor:
    """Return a pointer to the weights of each output. Those past the end get the last one's, so loads need no mask."""
    return matrix + tl.minimum(outputs, OUT_FEATURES - 1).to(tl.int64) * ROW_BYTES


@triton.jit
def find_codes(x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, IN_FEATURES: tl.constexpr) -> tuple:
    """Return pointers to the codes of the two runs of x that meet a unit. Each run is four words."""
    GAP: tl.constexpr = run_gap(TYPE)
    ROW_WORDS: tl.constexpr = IN_FEATURES // 4
    ODD_RUNS: tl.constexpr = IN_FEATURES // 8  # The odd runs fill the second half of a row.
    run = first_run(unit, TYPE)
    codes = x[1].to(tl.pointer_type(tl.int32)) + (run // 2 * 4 + run % 2 * ODD_RUNS) + row * ROW_WORDS
    return codes, codes + (ODD_RUNS if GAP == 1 else GAP * 2)


@triton.jit
def load_factors(x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, IN_FEATURES: tl.constexpr) -> tuple:
    """Return the scales, then the sums, of the two runs of x that meet a unit. The compiler drops unused loads."""
    GAP: tl.constexpr = run_gap(TYPE)
    run = first_run(unit, TYPE)
    scales = x[2] + run // 2 + row * (IN_FEATURES // 32)
    sums = x[3] + run + row * (IN_FEATURES // 16)
    return tl.load(scales), tl.load(scales + GAP // 2), tl.load(sums), tl.load(sums + GAP)


@triton.jit
def add_dots(
    total: tl.tensor, dots: tl.tensor, both: tl.tensor, weights: tl.tuple, factors: tl.tuple, TYPE: tl.constexpr
) -> tl.tensor:
    """Add a unit's product, given the integer products of its first run (`dots`) and of `both` runs.

    Every rounding is spelled out, so that a row's result depends neither on the kernel nor on how many rows there are.
    """
    _, _, scale, high_scale, shift, high_shift = weights
    x_scale, high_x_scale, x_sum, high_x_sum = factors
    if shares_scale(TYPE):
        dots = both
    else:
        total = tl.fma((both - dots) * high_scale, high_x_scale, total)
    total = tl.fma(dots * scale, x_scale, total)
    if has_shift(TYPE):
        total = tl.fma(shift, x_sum, tl.fma(high_shift, high_x_sum, total))
    return total


@triton.jit
def load_inputs(x: tl.tuple, row: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, IN_FEATURES: tl.constexpr) -> tuple:
    """Return the codes of the two runs of x that meet a unit, and their factors."""
    low, high = find_codes(x, row, unit, TYPE, IN_FEATURES)
    return four_words(low), four_words(high), load_factors(x, row, unit, TYPE, IN_FEATURES)


@triton.jit
def add_unit(total: tl.tensor, weights: tl.tuple, inputs: tl.tuple, TYPE: tl.constexpr) -> tl.tensor:
    """Add the product of a unit from `unpack` with its inputs from `load_inputs`."""
    low, high, factors = inputs
    dots = dot16(weights[0], low, tl.zeros(total.shape, tl.int32))
    both = dot16(weights[1], high, dots)
    return add_dots(total, dots, both, weights, factors, TYPE)


@triton.jit
def sum_lanes(totals: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Sum each team of neighbouring threads, by adding its second half to its first again and again.

    The order of a longer `tl.sum` is Triton's choice, and `mma.matvec_mma` must be able to repeat this one.
    The result is (teams, 1, 1, ...).
    """
    LEVELS: tl.constexpr = LANES.bit_length() - 1
    sums = tl.reshape(totals, (totals.shape[0] // LANES,) + (2,) * LEVELS)
    for axis in tl.static_range(1, 1 + LEVELS):
        sums = tl.sum(sums, axis, keep_dims=True)
    return sums


@triton.jit
def to_every_lane(sums: tl.tensor) -> tl.tensor:
    """Expand a result of `sum_lanes` to one element for each thread. Nothing moves, since all lanes hold the sum."""
    LEVELS: tl.constexpr = len(sums.shape) - 1
    return tl.reshape(tl.broadcast_to(sums, (sums.shape[0],) + (2,) * LEVELS), (sums.shape[0] << LEVELS,))


@triton.jit
def sum_columns(totals: tl.tensor) -> tl.tensor:
    """Sum a last axis of 512 by adding neighbours again and again: within threads, within warps, then across four.

    The order of a longer `tl.sum` depends on the other axes, at least on Blackwell.
    """
    for _ in tl.static_range(7):  # Seven halvings leave one sum for each of four warps.
        totals = tl.sum(tl.reshape(totals, (totals.shape[0], totals.shape[1], totals.shape[2] // 2, 2)), 3)
    first, second, third, fourth = quarters(totals)
    return (first + second) + (third + fourth)


@triton.jit
def stacked(parts: tl.tuple) -> tl.tensor:
    """Stack tensors along a new last axis, which is padded to a power of two by repeating the first ones."""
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
    matrix: tl.tensor,
    first_output: tl.tensor,
    x: tl.tensor,
    TYPE: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """Multiply TILE unquantised outputs by ROWS rows of x. Return (TILE, 512) partial sums for each row.

    Whatever the tile, a thread loads four values at a time.
    """
    COLUMNS: tl.constexpr = 512
    outputs = tl.minimum(first_output + tl.arange(0, TILE), OUT_FEATURES - 1).to(tl.int64)
    pointers = tl.multiple_of(matrix + outputs * ROW_BYTES, 16 if TYPE == "F32" else 8)
    totals = (tl.zeros((TILE, COLUMNS), tl.float32),) * ROWS
    for start in tl.range(0, IN_FEATURES, COLUMNS, loop_unroll_factor=4):
        tile = load_tile(pointers, start, TYPE, IN_FEATURES, COLUMNS).to(tl.float32)
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        new_totals: tl.tuple = ()
        for row in tl.static_range(ROWS):
            inputs = tl.load(x + row * IN_FEATURES + columns, columns < IN_FEATURES, 0.0)
            new_totals += (tl.fma(tile, inputs, totals[row]),)
        totals = new_totals
    return totals


@triton.constexpr_function
def unroll_factor(trips: int, rows: int, team_outputs: int) -> int:
    """Return how far to unroll the loop of `quantised_products`, so that a thread has many loads in flight.

    Unrolled by 4, a loop of 5 to 7 trips becomes straight code. With four outputs, Triton takes a minute to compile it.
    """
    if rows * team_outputs > 4 or (team_outputs == 4 and 4 < trips < 8):
        return 2
    return 4


@triton.jit
def quantised_products(
    matrix: tl.tensor,
    first_output: tl.tensor,
    x: tl.tuple,
    first_row: tl.tensor,
    TYPE: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple:
    """Multiply TILE quantised outputs by ROWS rows of x.

    A team of LANES threads shares an output, and neighbouring teams have neighbouring outputs. Member
    `row * TEAM_OUTPUTS + i` of the result holds output `first_output + i * TEAMS + team` for each team.
    """
    TEAMS: tl.constexpr = WARPS * 32 // LANES
    TEAM_OUTPUTS: tl.constexpr = TILE // TEAMS
    UNITS: tl.constexpr = IN_FEATURES // 32
    UNROLL: tl.constexpr = unroll_factor(triton.cdiv(UNITS, LANES), ROWS, TEAM_OUTPUTS)
    thread = tl.arange(0, WARPS * 32)
    pointers: tl.tuple = ()
    for i in tl.static_range(TEAM_OUTPUTS):
        pointers += (weight_rows(matrix, first_output + i * TEAMS + thread // LANES, OUT_FEATURES, ROW_BYTES),)
    totals = (tl.zeros(thread.shape, tl.float32),) * (ROWS * TEAM_OUTPUTS)
    for first_unit in tl.range(0, UNITS, LANES, loop_unroll_factor=UNROLL):
        # A thread past the end reads the last unit again, and drops its product.
        unclamped = first_unit + thread % LANES
        unit = tl.minimum(unclamped, UNITS - 1)
        weights: tl.tuple = ()
        for i in tl.static_range(TEAM_OUTPUTS):
            weights += (unpack(pointers[i], unit, TYPE, IN_FEATURES),)
        new_totals: tl.tuple = ()
        for row in tl.static_range(ROWS):
            inputs = load_inputs(x, first_row + row, unit, TYPE, IN_FEATURES)
            for i in tl.static_range(TEAM_OUTPUTS):
                before = totals[row * TEAM_OUTPUTS + i]
                total = add_unit(before, weights[i], inputs, TYPE)
                new_totals += (tl.where(unclamped == unit, total, before) if UNITS % LANES else total,)
        totals = new_totals
    sums: tl.tuple = ()
    for i in tl.static_range(ROWS * TEAM_OUTPUTS):
        sums += (sum_lanes(totals[i], LANES),)
    return sums
