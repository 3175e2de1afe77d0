"""Tile sizes, measured on an H100.

They depend on a row count only through its next power of two, so that start-up can compile them all.
"""

from triton.language.target_info import current_target

from strata.kernels.gpu import table
from strata.kernels.gpu.choices import FLOAT_TYPES, Cell, Matrix, Tile, default, teams
from strata.kernels.gpu.quick import cdiv, next_power_of_2
from strata.kernels.interface import ExpertWeights, Weight

CUBLAS_ROWS = 512  # from here on, it pays to unpack a dense matrix once and leave the product to cuBLAS
SPARSE_ROWS = 24  # for each expert, on average, up to which `sparse.py` is faster
BUSY_PROGRAMS = 192  # that fill the GPU
SPLIT_ROWS = 128  # larger steps are seldom recorded, and one more launch would cost them more than it saves


def blocks(rows: int, outputs: int, warps: int, stages: int) -> Tile:
    return {"ROWS": rows, "TILE": outputs, "num_warps": warps, "num_stages": stages}


class Tiles:
    def __init__(self) -> None:
        target = current_target()
        self.arch = target.arch if target else 0  # as in sm_90; the interpreter has none
        self.cells = table.load(self.arch)
        self.tensor_cores = not 0 < self.arch < 80  # that `tl.dot` uses; without, each thread's share must be small
        self.cublas_rows = CUBLAS_ROWS if self.tensor_cores else 32
        self.roomy = target is None or target.arch in (90, 100)  # over 200 KB of shared memory; most have 99

    def matvec(self, weight: Weight, rows: int) -> Tile:
        rows, shape = max(1, rows), Matrix.of(weight)
        choice = self.cells.get(Cell.of(self.arch, shape, rows)) or default(shape, rows)
        return choice.tile(shape, rows)

    def expert_up(self, weight: Weight, routes: int) -> Tile:
        if weight.type in FLOAT_TYPES:
            return teams(16, 16, 1)
        few = routes * weight.outputs <= 8192
        return teams(16, 16, 1) | {"maxnreg": 64} if few else teams(16, 4, 4) | {"maxnreg": 128}

    def expert_down(self, weight: Weight, routes: int) -> Tile:
        if weight.type in FLOAT_TYPES:
            return teams(128, 4, 4)
        return teams(16, 4, 4 if routes * weight.outputs <= 16384 else 2) | {"maxnreg": 64}

    def gemm(self, weight: Weight, rows: int) -> Tile:
        """A small product is split along the width too, or most of the GPU would idle."""
        rows = next_power_of_2(rows)
        if not self.tensor_cores:
            tile = blocks(16, 32, 4, 1) | {"maxnreg": 255}
        elif weight.type in FLOAT_TYPES:
            tile = blocks(16, 32, 2, 2) if rows <= 64 else blocks(64, 32, 4, 2)
        else:
            tile = self.quantised(max(16, min(rows, 64 if weight.outputs < 8192 else 128)))
        programs = cdiv(rows, tile["ROWS"]) * cdiv(weight.outputs, tile["TILE"])
        splits = min(next_power_of_2(cdiv(BUSY_PROGRAMS, programs)), cdiv(weight.width, 256), 16)
        return tile | {"SPLITS": splits if rows <= SPLIT_ROWS else 1}

    def is_sparse(self, experts: ExpertWeights, rows_each: int) -> bool:
        quantised = not any(each.type in FLOAT_TYPES for each in experts.matrices)
        return self.tensor_cores and quantised and rows_each <= SPARSE_ROWS

    def sparse(self, weight: Weight) -> Tile:
        """Two warps share a long row."""
        outputs, warps = (16, 2) if weight.width > 1024 else (64, 4)
        return {"TILE": outputs, "num_warps": warps, "maxnreg": 128}

    def grouped(self, weight: Weight, rows_each: int) -> Tile:
        if not self.tensor_cores:
            return blocks(16, 64, 8, 1) | {"maxnreg": 255}
        if weight.type in FLOAT_TYPES:
            return blocks(16, 32, 2, 2)
        return self.quantised(32 if rows_each <= 24 else 64 if rows_each <= 64 else 128)

    def quantised(self, rows: int) -> Tile:
        """With 16 outputs to a warp, unpacked weights are already where the tensor core wants them."""
        if not self.roomy:
            return blocks(min(rows, 64), 64, 4, 2)
        return blocks(rows, 128, 8, 3) if rows >= 128 else blocks(rows, 64, 4, 4 if rows <= 32 else 3)

    def attend_rows(self, channels: int) -> Tile:
        return {"num_stages": 2 if self.roomy or channels <= 128 else 1}

    def attend_spans(self, channels: int) -> Tile:
        if not self.tensor_cores:
            return {"ROWS": 32, "num_warps": 8, "num_stages": 1}
        if not self.roomy:
            return {"ROWS": 64 if channels <= 128 else 32, "num_warps": 4, "num_stages": 2 if channels <= 128 else 1}
        return {"ROWS": 128, "num_warps": 8, "num_stages": 3 if channels <= 128 else 2}

    def attend_list(self, few_rows: bool) -> Tile:
        if not self.roomy:
            return {"HEADS": 16, "TOKENS": 32 if self.tensor_cores else 16, "num_warps": 8, "num_stages": 1}
        return {"HEADS": 16 if few_rows else 32, "TOKENS": 32 if few_rows else 64, "num_warps": 8, "num_stages": 2}

    def score_blocks(self) -> Tile:
        return {"TILE": 64 if self.tensor_cores else 16, "num_stages": 3 if self.roomy else 1}

    def context_splits(self, kv_heads: int, few_rows: bool) -> int:
        return min(64, next_power_of_2(max(1, (128 if few_rows else 32) // kv_heads)))

    def step_rows(self, value_size: int) -> Tile:
        return {"VALUES": min(16, next_power_of_2(value_size)), "num_warps": 4}

    def replay(self, value_size: int) -> Tile:
        return {"VALUES": min(32, next_power_of_2(value_size)), "num_warps": 4}

    def scan_chunks(self, value_size: int) -> Tile:
        if not self.tensor_cores:
            return {"VALUES": 16, "num_warps": 16, "num_stages": 1, "maxnreg": 128}
        return {"VALUES": 32 if value_size > 16 else 16, "num_warps": 4, "num_stages": 2 if self.roomy else 1}

    def solve_chunks(self) -> Tile:
        return {"num_warps": 4 if self.tensor_cores else 32}
