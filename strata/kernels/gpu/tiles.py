"""Tile sizes. They depend on a row count only through its next power of two, so that start-up can compile them all."""

from triton import next_power_of_2

from strata.kernels.interface import Weight
from strata.weights.stored import QuantType

FLOAT_TYPES = (QuantType.F32, QuantType.F16, QuantType.BF16)


def teams(lanes: int, warps: int, each: int) -> dict[str, int]:
    """Teams of `lanes` threads, with `each` outputs to a team."""
    return {"TILE": warps * 32 // lanes * each, "LANES": lanes, "num_warps": warps}


def matvec(weight: Weight, rows: int) -> dict[str, int]:
    """A team's outputs share its loads of x, but small matrices need every thread they can get."""
    if weight.type in FLOAT_TYPES:
        return teams(128, 4, 1 if weight.outputs <= 1024 else 2)
    return teams(16, 4, 1 if weight.outputs <= 4096 else 2)


def expert_up(weight: Weight, rows: int) -> dict[str, int]:
    return teams(16, 8, 2)


def expert_down(weight: Weight, rows: int) -> dict[str, int]:
    return teams(16, 4, 2)


def gemm(weight: Weight, rows: int) -> dict[str, int]:
    rows = next_power_of_2(rows)
    if weight.type in FLOAT_TYPES or rows * weight.outputs < 2**21:
        return {"ROWS": 16 if rows <= 64 else 64, "TILE": 64, "num_warps": 4, "num_stages": 3}
    return {"ROWS": 16 if rows <= 16 else 128, "TILE": 128, "num_warps": 8, "num_stages": 3}


def grouped(weight: Weight, rows: int, used: int, matrices: int) -> dict[str, int]:
    each = next_power_of_2(rows) * used // len(weight.data)
    if each <= 16 or weight.type in FLOAT_TYPES:
        return {"ROWS": 16, "TILE": 64, "num_warps": 4, "num_stages": 3 if weight.type not in FLOAT_TYPES else 2}
    return {"ROWS": 64 if each <= 128 else 128, "TILE": 128 // matrices, "num_warps": 4, "num_stages": 3}


def attend_spans(channels: int) -> dict[str, int]:
    return {"ROWS": 128, "num_warps": 4 if channels <= 64 else 8, "num_stages": 3 if channels <= 128 else 2}


def context_splits(kv_heads: int) -> int:
    return min(64, next_power_of_2(max(1, 128 // kv_heads)))
