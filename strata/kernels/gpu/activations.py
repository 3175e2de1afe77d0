"""The activation functions, and the forms in which kernels hand activations to matrix products.

Up to `matvec_rows` rows are float32, and also int8 codes with a scale for each 32 and a sum for each 16. More rows are
float16. A row of codes holds its even runs of 16 and then its odd ones, so that neighbouring threads load side by side.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata.kernels.ops import Kernels
from strata.kernels.specs import ActivationFunction, ActivationSpec
from strata.kernels.types import Activations

MATVEC_ROWS = 32  # By default, steps of up to this many rows use the mat-vec kernels.
RELU2 = tl.constexpr(ActivationFunction.RELU2.value)
SILU = tl.constexpr(ActivationFunction.SILU.value)
QUICK_GELU = tl.constexpr(ActivationFunction.QUICK_GELU.value)
GELU = tl.constexpr(ActivationFunction.GELU.value)


class KernelActivation(NamedTuple):
    """An ActivationSpec, as kernels take it."""

    function: tl.constexpr
    gated: tl.constexpr
    limit: tl.constexpr
    up_offset: tl.constexpr


@cache
def kernel_activation(spec: ActivationSpec) -> KernelActivation:
    return KernelActivation(
        function=tl.constexpr(spec.function.value),
        gated=tl.constexpr(spec.gated),
        limit=tl.constexpr(float(spec.limit)),
        up_offset=tl.constexpr(float(spec.up_offset)),
    )


def allocate(rows: int, features: int, for_matvec: bool, kernels: Kernels) -> Activations:
    """Allocate activations in the form that the mat-vec kernels read, or else in float16."""
    if not for_matvec:
        return Activations(kernels.empty(rows, features, dtype=torch.float16))
    values = kernels.empty(rows, features)
    if features % 32:  # No quantised weight takes such inputs.
        return Activations(values)
    codes = kernels.empty(rows, features, dtype=torch.int8)
    scales = kernels.empty(rows, features // 32)
    sums = kernels.empty(rows, features // 16)
    return Activations(values, (codes, scales, sums))


def pointers(x: Activations) -> tuple[torch.Tensor, ...]:
    """Return activations as kernels take them: (values,) or (values, codes, scales, sums)."""
    return (x.values, *x.packed)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """Convert to float16 without overflowing to infinity. NaN stays NaN."""
    FLOAT16_MAX: tl.constexpr = 65504.0
    return tl.clamp(x, -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def saturate_for(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Saturate x if it is about to be stored to a float16 `target`."""
    return saturate(x) if target.dtype.element_ty == tl.float16 else x


@triton.jit
def store_activations(
    out: tl.tuple, row: tl.tensor, start: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr = None
) -> None:
    """Store values of one row from column `start`, in every form that `out`, from `pointers`, has.

    A row has WIDTH columns, and nothing is stored past them. With LIMIT, exactly that many values are stored instead.
    """
    COUNT: tl.constexpr = x.shape[0]
    columns = start + tl.arange(0, COUNT)
    end = WIDTH if LIMIT is None else start + LIMIT
    tl.store(out[0] + row * WIDTH + columns, saturate_for(x, out[0]), columns < end)
    if len(out) > 1:
        blocks = tl.reshape(x, (COUNT // 32, 32))
        # With 13 bits in a scale, the sums below are exact, and so the same in whatever order a kernel takes them.
        scale = tl.max(tl.abs(blocks), 1) / 127
        scale = (scale.to(tl.int32, bitcast=True) & -2048).to(tl.float32, bitcast=True)
        codes = tl.floor(blocks / tl.maximum(scale, 1e-30)[:, None] + 0.5)
        sums = tl.sum(tl.reshape(codes * scale[:, None], (COUNT // 16, 16)), 1)
        block = start // 32 + tl.arange(0, COUNT // 32)
        run = start // 16 + tl.arange(0, COUNT // 16)
        code_index = columns // 32 * 16 + columns % 16 + columns // 16 % 2 * (WIDTH // 2)
        tl.store(out[1] + row * WIDTH + code_index, tl.reshape(codes, (COUNT,)).to(tl.int8), columns < end)
        tl.store(out[2] + row * (WIDTH // 32) + block, scale, block < end // 32)
        tl.store(out[3] + row * (WIDTH // 16) + run, sums, run < end // 16)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)). A series takes over where adding 1 would round most of the term away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def apply_function(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == SILU:
        x = silu(x)
    elif FUNCTION == RELU2:
        x *= tl.maximum(x, 0.0)
    elif FUNCTION == QUICK_GELU:
        x *= tl.sigmoid(1.702 * x)
    elif FUNCTION == GELU:  # (1 + tanh(y)) / 2 is sigmoid(2y), so the first constant is twice the usual sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def apply_activation(gate: tl.tensor, up: tl.tensor, activation: tl.tuple) -> tl.tensor:
    """Apply a KernelActivation: function(gate) * (up + up_offset) if it is gated, and otherwise function(up)."""
    if activation.gated:
        if float("inf") > activation.limit:
            gate = tl.minimum(gate, activation.limit)
            up = tl.clamp(up, -activation.limit, activation.limit)
        if activation.up_offset != 0:
            up += activation.up_offset
        up *= apply_function(gate, activation.function)
    else:
        up = apply_function(up, activation.function)
    return up
