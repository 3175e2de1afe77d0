"""How weights lie on the GPU, and the one function that unpacks them.

A row holds the file's bytes, sorted by field: the codes of all its blocks, then their scales, and so on. The file's
blocks of 18, 34 or 210 bytes would rule out 16-byte loads. Kernels read a row in units of two runs of 16 values.
"""

import warnings
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.intrinsics import pick_bytes, quarters, scaled_halves, signed_byte
from strata.kernels.interface import padded_row
from strata.weights.stored import QuantType, StoredTensor

PIECE_BYTES = 64 << 20

# The byte ranges of a block's fields, in their order on the GPU.
FIELDS = {
    QuantType.F32: [(0, 4)],
    QuantType.F16: [(0, 2)],
    QuantType.BF16: [(0, 2)],
    QuantType.Q8_0: [(2, 18), (18, 34), (0, 2)],
    QuantType.Q4_0: [(2, 18), (0, 2)],
    QuantType.Q4_1: [(4, 20), (0, 4)],
    QuantType.Q5_0: [(6, 22), (2, 6), (0, 2)],
    QuantType.Q5_1: [(8, 24), (4, 8), (0, 4)],
    QuantType.Q4_K: [(16, 144), (0, 16)],
    QuantType.Q5_K: [(48, 176), (16, 48), (0, 16)],
    QuantType.Q6_K: [(0, 128), (128, 192), (192, 208), (208, 210)],
    QuantType.IQ4_NL: [(2, 18), (0, 2)],
    QuantType.IQ4_XS: [(8, 136), (0, 8)],
}


class CopyLayout(NamedTuple):
    """What a kernel needs to do as `upload` does, to a stack of matrices. Sizes count 16-bit words."""

    stack_stride: tl.constexpr
    matrix: tl.constexpr
    row: tl.constexpr
    padded_row: tl.constexpr
    block: tl.constexpr
    fields: tuple  # each one's start in a block, its size, and its start in a row on the GPU


def copy_layout(type: QuantType, source: Tensor) -> CopyLayout:
    def words(*sizes: int) -> tuple:
        return tuple(tl.constexpr(size // 2) for size in sizes)

    block, (_, outputs, row) = max(end for _, end in FIELDS[type]), source.shape
    fields, plane = [], 0
    for start, end in FIELDS[type]:
        fields.append(words(start, end - start, plane))
        plane += (end - start) * (row // block)
    return CopyLayout._make((*words(source.stride(0), outputs * row, row, padded_row(row), block), tuple(fields)))


def upload(stored: StoredTensor, device: torch.device) -> Tensor:
    """From the file's layout to the GPU's, in pieces, so that little spare memory is needed."""
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        rows = torch.from_numpy(stored.data).flatten(0, -2)
    fields, size = FIELDS[stored.type], rows.shape[1]
    out = torch.zeros(len(rows), padded_row(size), dtype=torch.uint8, device=device)
    step = max(1, PIECE_BYTES // size)
    for piece, target in zip(rows.split(step), out.split(step), strict=True):
        # Torch fills pinned memory on all its threads, which is several times faster than the driver's own staging.
        staged = torch.empty(piece.shape, dtype=torch.uint8, pin_memory=device.type == "cuda").copy_(piece)
        blocks = staged.to(device, non_blocking=True).unflatten(1, (-1, max(end for _, end in fields)))
        target[:, :size] = torch.cat([blocks[..., start:end].flatten(1) for start, end in fields], 1)
    return out.view(*stored.shape[:-1], -1)


@triton.constexpr_function
def is_float(type: str) -> bool:
    return type in ("F32", "F16", "BF16")


@triton.constexpr_function
def run_gap(type: str) -> int:
    """How far apart a unit's two runs are. Neighbouring runs share a scale."""
    return {"Q4_K": 2, "Q5_K": 2, "Q6_K": 4}.get(type, 1)


@triton.constexpr_function
def has_shift(type: str) -> bool:
    return type not in ("Q8_0", "IQ4_NL", "IQ4_XS")


@triton.jit
def first_run(unit: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return unit + unit // run_gap(TYPE) * run_gap(TYPE)


@triton.jit
def four_words(pointers: tl.tensor) -> tl.tensor:
    return tl.load(tl.expand_dims(pointers, -1) + tl.arange(0, 4))


@triton.jit
def half(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (word >> (16 * index)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_half(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """By way of a whole word, since narrower loads are not pipelined."""
    return half(tl.load(words + index // 2), index % 2)


@triton.jit
def fifth_bits(bits: tl.tensor) -> tl.tensor:
    """Sixteen bits, each moved to bit 4 of a byte of its own."""
    return (tl.expand_dims(bits, -1) >> (4 * tl.arange(0, 4)) & 15) * 0x02040810 & 0x10101010


@triton.jit
def k_scales(header: tl.tensor, pair: tl.tensor) -> tuple:
    """The scales and shifts of sub-blocks 2 * pair and 2 * pair + 1 of Q4_K or Q5_K."""
    factors, a, b, c = quarters(header)
    at = pair % 2 * 16
    a, b, c = a >> at, b >> at, c >> at
    scales = tl.where(pair < 2, a & 0x3F3F, c & 0x0F0F | (a & 0xC0C0) >> 2)
    mins = tl.where(pair < 2, b & 0x3F3F, c >> 4 & 0x0F0F | (b & 0xC0C0) >> 2)
    d, dmin = half(factors, 0), -half(factors, 1)
    return d * (scales & 255), d * (scales >> 8), dmin * (mins & 255), dmin * (mins >> 8)


@triton.jit
def iq4_values(nibbles: tl.tensor) -> tl.tensor:
    """Four nibbles through the IQ4 codebook, whose 16 bytes these constants are."""
    zero = tl.zeros_like(nibbles)
    negative = pick_bytes(zero - 0x4052677F, zero - 0x09152231, nibbles & 0x7777)
    positive = pick_bytes(zero + 0x26190D01, zero + 0x71594535, nibbles & 0x7777)
    return pick_bytes(negative, positive, 0x3210 | (nibbles & 0x8888) >> 1)


@triton.jit
def unpack(rows: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Both runs' signed codes, with a new last axis of four words, then their scales and shifts.

    A weight is its code times the scale, plus the shift. Callers put units on the first axis and clamp them: Triton
    then gives neighbouring units to neighbouring threads in every load, and nothing moves between threads.
    """
    words = rows.to(tl.pointer_type(tl.int32))
    rest = words + WIDTH // 8  # past 16 bytes for each unit
    block = unit // 8
    if TYPE == "Q8_0":
        low, high = four_words(words + unit * 4), four_words(rest + unit * 4)
        rest += WIDTH // 8
    else:
        nibbles = four_words(words + unit * 4)
        low, high = nibbles & 0x0F0F0F0F, nibbles >> 4 & 0x0F0F0F0F
    if TYPE == "Q5_0" or TYPE == "Q5_1":
        bits = tl.load(rest + unit)
        low, high = low | fifth_bits(bits), high | fifth_bits(bits >> 16)
        rest += WIDTH // 32
    if TYPE == "Q5_K":
        bits = four_words(rest + block * 8 + unit % 2 * 4) >> tl.expand_dims(unit & 6, -1)
        low, high = low | (bits & 0x01010101) << 4, high | (bits & 0x02020202) << 3
        rest += WIDTH // 32
    if TYPE == "IQ4_NL" or TYPE == "IQ4_XS":
        front, back = iq4_values(nibbles), iq4_values(nibbles >> 16)
        zero = tl.zeros_like(front)
        low, high = pick_bytes(front, back, zero + 0x6420), pick_bytes(front, back, zero + 0x7531)

    if TYPE == "Q4_K" or TYPE == "Q5_K":
        scale, high_scale, shift, high_shift = k_scales(four_words(rest + block * 4), unit % 8 // 2)
    elif TYPE == "Q6_K":
        bits = four_words(rest + unit // 4 * 8 + unit % 2 * 4) >> tl.expand_dims(unit & 2, -1)
        low, high = low | (bits & 0x03030303) << 4, high | bits & 0x30303030
        scales = rest + WIDTH // 16 + unit // 4 * 2
        d = load_half(rest + WIDTH // 16 + WIDTH // 64, block)
        scale, high_scale = d * signed_byte(tl.load(scales), unit % 4), d * signed_byte(tl.load(scales + 1), unit % 4)
        shift, high_shift = -32 * scale, -32 * high_scale
    else:
        if TYPE == "Q4_1" or TYPE == "Q5_1":
            factors = tl.load(rest + unit)
            scale, shift = half(factors, 0), half(factors, 1)
        elif TYPE == "IQ4_XS":
            head, tail, index = tl.load(rest + block * 2), tl.load(rest + block * 2 + 1), unit % 8
            scale = half(head, 0) * ((tail >> (4 * index) & 15 | (head >> (16 + 2 * index) & 3) << 4) - 32)
            shift = tl.zeros_like(scale)
        else:
            scale = load_half(rest, unit)
            shift = scale * (-8 if TYPE == "Q4_0" else -16 if TYPE == "Q5_0" else 0)
        high_scale, high_shift = scale, shift
    return low, high, scale, high_scale, shift, high_shift


@triton.jit
def load_units(
    rows: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr
) -> tl.tensor:
    """Quantised rows (R,) from column `start`, as float16 (UNITS, R, 16, 2 runs). Past the width, any finite value."""
    unit = tl.minimum(start // 32 + tl.arange(0, UNITS), WIDTH // 32 - 1)[:, None]
    low, high, scale, high_scale, shift, high_shift = unpack(rows[None, :], unit, TYPE, WIDTH)
    low = scaled_halves(low, scale[:, :, None], shift[:, :, None])
    high = scaled_halves(high, high_scale[:, :, None], high_shift[:, :, None])
    return tl.reshape(tl.join(low, high), (UNITS, rows.shape[0], 16, 2))


@triton.jit
def load_tile(
    rows: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Columns from `start` of rows (R,), as float32 or float16 (R, COUNT). Past the width, any finite value."""
    if is_float(TYPE):
        dtype: tl.constexpr = tl.float32 if TYPE == "F32" else tl.float16 if TYPE == "F16" else tl.int16
        columns = (start + tl.arange(0, COUNT))[None, :]
        tile = tl.load(rows.to(tl.pointer_type(dtype))[:, None] + columns, columns < WIDTH, 0)
        if TYPE == "BF16":
            tile = (tile.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        R: tl.constexpr = rows.shape[0]
        GAP: tl.constexpr = run_gap(TYPE)
        runs = tl.reshape(load_units(rows, start, TYPE, WIDTH, COUNT // 32), (COUNT // 32 // GAP, GAP, R, 16, 2))
        tile = tl.reshape(tl.permute(runs, (2, 0, 4, 1, 3)), (R, COUNT))
    return tile
