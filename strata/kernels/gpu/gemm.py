"""Matrix products of many rows, on tensor cores: each tile of weights is unpacked to float16 on its way there."""

import triton
import triton.language as tl

from strata.kernels.gpu.activations import activated, saturate
from strata.kernels.gpu.formats import load_tile
from strata.kernels.gpu.intrinsics import await_inputs
from strata.kernels.gpu.matvec import weight_rows

DEPTH = tl.constexpr(128)  # every type's units come in order within this many columns


@triton.jit
def load_inputs(inputs: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = (start + tl.arange(0, DEPTH))[:, None]
    return (
        tl.load(inputs + columns)
        if WIDTH // DEPTH * DEPTH == WIDTH
        else tl.load(inputs + columns, columns < WIDTH, 0.0)
    )


@triton.jit
def accumulate(
    total: tl.tensor, rows: tl.tensor, x: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    tile = load_tile(rows, start, TYPE, WIDTH, DEPTH)
    if TYPE == "F32":  # routers: the part that float16 drops gets a product of its own
        rounded = tile.to(tl.float16)
        total = tl.dot((tile - rounded.to(tl.float32)).to(tl.float16), x, total)
        tile = rounded
    return tl.dot(tile.to(tl.float16), x, total)


@triton.jit(do_not_specialize=["count"])
def gemm(
    out: tl.tensor, x: tl.tensor, matrix: tl.tensor, count: int, OUT_STRIDE: tl.constexpr, OUT_START: tl.constexpr,
    TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * TILE + tl.arange(0, TILE)
    rows, inputs = weight_rows(matrix, outputs, OUTPUTS, STRIDE), x + (tl.minimum(row, count - 1) * WIDTH)[None, :]
    await_inputs()
    total = tl.zeros((TILE, ROWS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        total = accumulate(total, rows, load_inputs(inputs, start, WIDTH), start, TYPE, WIDTH)
    inside = (outputs < OUTPUTS)[:, None] & (row < count)[None, :]
    tl.store(out + OUT_START + outputs[:, None] + (row.to(tl.int64) * OUT_STRIDE)[None, :], total, inside)


@triton.jit
def unpack_matrix(
    out: tl.tensor, matrix: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr, TILE: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    start, outputs = tl.program_id(0) * COUNT, tl.program_id(1) * TILE + tl.arange(0, TILE)
    columns = start + tl.arange(0, COUNT)
    tile = load_tile(weight_rows(matrix, outputs, OUTPUTS, STRIDE), start, TYPE, WIDTH, COUNT)
    await_inputs()
    tl.store(
        out + outputs[:, None].to(tl.int64) * WIDTH + columns, tile, (outputs < OUTPUTS)[:, None] & (columns < WIDTH)
    )


@triton.jit(do_not_specialize=["routes"])
def group_routes(
    lists: tl.tensor, counts: tl.tensor, ids: tl.tensor, routes: int, USED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Lists the routes of each expert, in order. List 0 has those that go nowhere, and room for all."""
    expert, rows = tl.program_id(0) - 1, routes // USED
    mine = lists + tl.where(expert < 0, 0, routes + expert * rows)
    await_inputs()
    count = 0
    for start in range(0, routes, BLOCK):
        route = start + tl.arange(0, BLOCK)
        chosen = tl.load(ids + route, route < routes, -2) == expert
        tl.store(mine + count + tl.cumsum(chosen.to(tl.int32), 0) - 1, route, chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(counts + expert + 1, count)


@triton.jit
def find_tile(
    lists: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    USED: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """This program's expert, its routes and which of them are real. Programs past the last tile get EXPERTS or more."""
    index = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    tiles = tl.cdiv(tl.load(counts + index, index <= EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32)) - 1
    place = (tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    real = place < tl.load(counts + expert + 1, expert < EXPERTS, 0)
    mine = lists + tl.where(expert < 0, 0, routes + expert * (routes // USED))
    return expert.to(tl.int64), tl.load(mine + place, real, 0), real


@triton.jit(do_not_specialize=["routes"])
def grouped_up(
    out: tl.tensor, x: tl.tensor, lists: tl.tensor, counts: tl.tensor, routes: int, gate: tl.tensor, up: tl.tensor,
    GATE_TYPE: tl.constexpr, GATE_STRIDE: tl.constexpr, TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr, USED: tl.constexpr, ACTIVATION: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    expert, route, real = find_tile(lists, counts, routes, USED, EXPERTS, ROWS)
    if (expert >= 0) & (expert < EXPERTS):
        outputs, inputs = tl.program_id(0) * TILE + tl.arange(0, TILE), x + (route // USED * WIDTH)[None, :]
        up_rows = weight_rows(up + expert * OUTPUTS * STRIDE, outputs, OUTPUTS, STRIDE)
        if gate is not None:
            gate_rows = weight_rows(gate + expert * OUTPUTS * GATE_STRIDE, outputs, OUTPUTS, GATE_STRIDE)
        gates, ups = tl.zeros((TILE, ROWS), tl.float32), tl.zeros((TILE, ROWS), tl.float32)
        for start in range(0, WIDTH, DEPTH):
            tile = load_inputs(inputs, start, WIDTH)
            ups = accumulate(ups, up_rows, tile, start, TYPE, WIDTH)
            if gate is not None:
                gates = accumulate(gates, gate_rows, tile, start, GATE_TYPE, WIDTH)
        at = out + outputs[:, None] + (route.to(tl.int64) * OUTPUTS)[None, :]
        tl.store(at, saturate(activated(gates, ups, ACTIVATION)), (outputs < OUTPUTS)[:, None] & real[None, :])


@triton.jit(do_not_specialize=["routes"])
def grouped_down(
    out: tl.tensor, x: tl.tensor, lists: tl.tensor, counts: tl.tensor, routes: int, weights: tl.tensor, down: tl.tensor,
    TYPE: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, USED: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    expert, route, real = find_tile(lists, counts, routes, USED, EXPERTS, ROWS)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at = out + outputs[:, None] + (route.to(tl.int64) * OUTPUTS)[None, :]
    inside = (outputs < OUTPUTS)[:, None] & real[None, :]
    if expert < 0:
        tl.store(at, 0.0, inside)
    elif expert < EXPERTS:
        rows, inputs = (
            weight_rows(down + expert * OUTPUTS * STRIDE, outputs, OUTPUTS, STRIDE),
            x + (route * WIDTH)[None, :],
        )
        total = tl.zeros((TILE, ROWS), tl.float32)
        for start in range(0, WIDTH, DEPTH):
            total = accumulate(total, rows, load_inputs(inputs, start, WIDTH), start, TYPE, WIDTH)
        tl.store(at, total * tl.load(weights + route)[None, :], inside)
