"""The forms in which kernels hand activations to matrix products.

A few rows (`matvec_rows`) are float32, with int8 codes, a scale for each 32 and a sum for each 16. More are float16.
A row of codes holds its even runs of 16 and then its odd ones, so that the loads of neighbouring threads are adjacent.
"""

import torch
import triton
import triton.language as tl

from strata.kernels.interface import Activation, Activations

MATVEC_ROWS = 32
SWIGLU = tl.constexpr(Activation.SWIGLU.value)
RELU2 = tl.constexpr(Activation.RELU2.value)
SILU = tl.constexpr(Activation.SILU.value)


def allocate(rows: int, width: int, few: bool, device: torch.device) -> Activations:
    if not few:
        return Activations(torch.empty(rows, width, dtype=torch.float16, device=device))
    values = torch.empty(rows, width, device=device)
    if width % 32:  # no quantised weight has such a width
        return Activations(values)
    codes = torch.empty(rows, width, dtype=torch.int8, device=device)
    scales, sums = (torch.empty(rows, width // count, device=device) for count in (32, 16))
    return Activations(values, (codes, scales, sums))


def pointers(x: Activations) -> tuple[torch.Tensor, ...]:
    return (x.values, *x.packed)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def narrowed(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    return saturate(x) if target.dtype.element_ty == tl.float16 else x


@triton.jit
def emit(
    out: tl.tuple, row: tl.tensor, start: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr = None
) -> None:
    """Stores values of one row from column `start`, as far as the width, and at most LIMIT of them."""
    COUNT: tl.constexpr = x.shape[0]
    columns, end = start + tl.arange(0, COUNT), WIDTH if LIMIT is None else start + LIMIT
    tl.store(out[0] + row * WIDTH + columns, narrowed(x, out[0]), columns < end)
    if len(out) > 1:
        blocks = tl.reshape(x, (COUNT // 32, 32))
        # With 13 bits in a scale, the sums below are exact, and so the same in whatever order a kernel takes them.
        scale = ((tl.max(tl.abs(blocks), 1) / 127).to(tl.int32, bitcast=True) & -2048).to(tl.float32, bitcast=True)
        codes = tl.floor(blocks / tl.maximum(scale, 1e-30)[:, None] + 0.5)
        sums = tl.sum(tl.reshape(codes * scale[:, None], (COUNT // 16, 16)), 1)
        block, run = start // 32 + tl.arange(0, COUNT // 32), start // 16 + tl.arange(0, COUNT // 16)
        place = columns // 32 * 16 + columns % 16 + columns // 16 % 2 * (WIDTH // 2)
        tl.store(out[1] + row * WIDTH + place, tl.reshape(codes, (COUNT,)).to(tl.int8), columns < end)
        tl.store(out[2] + row * (WIDTH // 32) + block, scale, block < end // 32)
        tl.store(out[3] + row * (WIDTH // 16) + run, sums, run < end // 16)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        up = silu(up)
    elif ACTIVATION == SWIGLU:
        if float("inf") > LIMIT:
            gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
        up *= silu(gate)
    elif ACTIVATION == RELU2:
        up *= tl.maximum(up, 0.0)
    return up
