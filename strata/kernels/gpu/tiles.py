"""Tile sizes, measured on an H100.

They depend on a row count only through its next power of two, so that start-up can compile them all. LANES sets the
order of a mat-vec's sums, so it does not depend on the row count at all.
"""

from triton import next_power_of_2
from triton.language.target_info import current_target

from strata.kernels.interface import Weight
from strata.weights.stored import QuantType

FLOAT_TYPES = (QuantType.F32, QuantType.F16, QuantType.BF16)
CUBLAS_ROWS = 512  # from here on, it pays to unpack a dense matrix once and leave the product to cuBLAS

Tile = dict[str, int]


def teams(lanes: int, warps: int, each: int) -> Tile:
    """Teams of `lanes` threads, with `each` outputs to a team."""
    return {"TILE": warps * 32 // lanes * each, "LANES": lanes, "num_warps": warps}


def blocks(rows: int, outputs: int, warps: int, stages: int) -> Tile:
    return {"ROWS": rows, "TILE": outputs, "num_warps": warps, "num_stages": stages}


class Tiles:
    def __init__(self) -> None:
        target = current_target()
        self.roomy = target is None or target.arch in (90, 100)  # over 200 KB of shared memory; most have 99

    def matvec(self, weight: Weight, rows: int) -> Tile:
        """A team's outputs share its loads of x, but small matrices need every thread they can get."""
        if weight.type in FLOAT_TYPES:
            return teams(128, 4, 1 if weight.outputs * rows <= 2048 else 2)
        each = 1 if rows <= 2 or weight.outputs < 1024 else 2 if rows <= 4 or weight.outputs <= 4096 else 4
        return teams(32 if weight.width > 512 else 16, 4, each)

    def expert_up(self, weight: Weight, routes: int) -> Tile:
        if weight.type in FLOAT_TYPES:
            return teams(16, 16, 1)
        return teams(16, 16, 1) if routes * weight.outputs <= 8192 else teams(16, 4, 4)

    def expert_down(self, weight: Weight) -> Tile:
        return teams(128, 4, 4) if weight.type in FLOAT_TYPES else teams(16, 4, 4)

    def gemm(self, weight: Weight, rows: int) -> Tile:
        rows = next_power_of_2(rows)
        if weight.type in FLOAT_TYPES:
            return blocks(16, 32, 2, 2) if rows <= 64 else blocks(64, 32, 4, 2)
        return self.quantised(16 if rows <= 32 else 32 if rows <= 64 else 64 if weight.outputs < 8192 else 128)

    def grouped(self, weight: Weight, rows_each: int) -> Tile:
        if weight.type in FLOAT_TYPES:
            return blocks(16, 32, 2, 2)
        return self.quantised(16 if rows_each <= 8 else 32 if rows_each <= 24 else 64 if rows_each <= 64 else 128)

    def quantised(self, rows: int) -> Tile:
        """With 16 outputs to a warp, unpacked weights are already where the tensor core wants them."""
        if not self.roomy:
            return blocks(min(rows, 64), 64, 4, 2)
        return blocks(rows, 128, 8, 3) if rows >= 128 else blocks(rows, 64, 4, 4 if rows <= 32 else 3)

    def attend_rows(self, channels: int) -> Tile:
        return {"num_stages": 2 if self.roomy or channels <= 128 else 1}

    def attend_spans(self, channels: int) -> Tile:
        if not self.roomy:
            return {"ROWS": 64 if channels <= 128 else 32, "num_warps": 4, "num_stages": 2 if channels <= 128 else 1}
        return {"ROWS": 128, "num_warps": 8, "num_stages": 3 if channels <= 128 else 2}

    def context_splits(self, kv_heads: int) -> int:
        return min(64, next_power_of_2(max(1, 128 // kv_heads)))

    def step_rows(self, value_size: int) -> Tile:
        return {"VALUES": min(16, next_power_of_2(value_size)), "num_warps": 4}

    def scan_chunks(self, value_size: int) -> Tile:
        return {"VALUES": 32 if value_size > 16 else 16, "num_warps": 4, "num_stages": 2 if self.roomy else 1}
