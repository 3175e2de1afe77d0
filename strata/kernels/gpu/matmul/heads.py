"""Products in which each head has its own matrix. The input has a row for each head of each row of the step."""

from abc import ABC

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.activations import allocate, pointers
from strata.kernels.gpu.elementwise import ElementwiseKernels
from strata.kernels.gpu.matmul.gemm import product
from strata.kernels.gpu.matmul.matvec import expert_product
from strata.kernels.gpu.matmul.products import ProductKernels, stack
from strata.kernels.gpu.runtime.intrinsics import wait_for_previous_kernel
from strata.kernels.gpu.runtime.quick import cdiv, next_power_of_2
from strata.kernels.specs import IDENTITY
from strata.kernels.types import Weight


@triton.jit
def matvec_heads(
    out: tl.tensor, x: tl.tuple, matrices: tl.tuple, TILE: tl.constexpr, LANES: tl.constexpr, num_warps: tl.constexpr
) -> None:
    """One program gives TILE outputs of one head of one row. Rows are the fast axis, so they share weights in L2."""
    head = tl.program_id(2)
    head_row = tl.program_id(0) * tl.num_programs(2) + head
    first_output = tl.program_id(1) * TILE
    outputs = first_output + tl.arange(0, TILE)
    wait_for_previous_kernel()
    results = expert_product(matrices, head.to(tl.int64), first_output, x, head_row, TILE, LANES, num_warps)
    tl.store(out + head_row.to(tl.int64) * matrices.out_features + outputs, results, outputs < matrices.out_features)


@triton.jit(do_not_specialize=["num_rows"])
def gemm_heads(
    out: tl.tensor, x: tl.tensor, matrices: tl.tuple, num_rows: int, ROWS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """One program gives TILE outputs of one head of ROWS rows, for a shuffled float16 x."""
    OUT_FEATURES: tl.constexpr = matrices.out_features
    head = tl.program_id(2)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    head_rows = tl.minimum(rows, num_rows - 1) * tl.num_programs(2) + head
    first_output = tl.program_id(1) * TILE
    matrix = matrices.data + head.to(tl.int64) * matrices.expert_stride
    wait_for_previous_kernel()
    total = product(
        matrix, x, head_rows, first_output, matrices.kind, matrices.in_features, OUT_FEATURES, matrices.row_bytes, TILE
    )
    outputs = (first_output + tl.arange(0, TILE))[:, None]
    tl.store(out + outputs + head_rows.to(tl.int64) * OUT_FEATURES, total, (outputs < OUT_FEATURES) & (rows < num_rows))


class HeadKernels(ProductKernels, ElementwiseKernels, ABC):
    """The product of each head with its own matrix, in one launch for all heads."""

    def linear_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        rows = len(x)
        num_heads = len(weight.data)
        out = self.empty(rows, num_heads * weight.out_features)
        # Without tensor cores for `tl.dot`, the mat-vec takes any number of rows.
        uses_matvec = rows <= self.matvec_rows or not self.card.has_tensor_core_dot
        inputs = allocate(rows * num_heads, weight.in_features, uses_matvec, self)
        self.activate_into(inputs, x.view(-1, weight.in_features), IDENTITY, None, block=256)
        if uses_matvec:
            tile = self.tiles.matvec_heads(weight)
            grid = (rows, cdiv(weight.out_features, tile["TILE"]), num_heads)
            self.launch(matvec_heads, grid, out=out, x=pointers(inputs), matrices=stack(weight, None), **tile)
        else:
            tile = self.tiles.grouped(weight, next_power_of_2(rows))
            grid = (cdiv(rows, tile["ROWS"]), cdiv(weight.out_features, tile["TILE"]), num_heads)
            shuffled = self._shuffled(inputs, weight)
            self.launch(gemm_heads, grid, out=out, x=shuffled, matrices=stack(weight, None), num_rows=rows, **tile)
        return out
