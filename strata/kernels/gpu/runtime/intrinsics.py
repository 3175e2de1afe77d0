"""Inline PTX, each piece with a plain twin so that Triton's interpreter can run the kernels without a GPU."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from strata.kernels.gpu.runtime.constants import table_address, table_ptx

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Wait for the previous kernel, and let the next one start (programmatic dependent launch).

    From Hopper on, a kernel starts while the previous one runs. Until it calls this, it must not write, nor read what
    that kernel writes. All earlier kernels have finished, since each releases the next only here.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def system_fence() -> None:
    """Make the host see this thread's earlier writes before its later ones."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for the cache lines at these pointers to be brought into L2."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def opaque(value: tl.tensor) -> tl.tensor:
    """Hide a number's range from LLVM, which would pair small ones in 16-bit halves. ptxas gets some pairs wrong."""
    if not INTERPRETED:
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, is_pure=True, pack=1)
    return value


@triton.jit
def signed_byte(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the byte with this index in a word, with its sign extended."""
    return (word << (24 - 8 * index)) >> 24


@triton.jit
def quarters(words: tl.tensor) -> tuple:
    """Split a last axis of size 4, which each thread holds whole, into four tensors."""
    even, odd = tl.split(tl.reshape(words, words.shape[:-1] + (2, 2)))  # noqa: RUF005
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def dot16(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add to `total` the dot product of two runs of 16 signed bytes, each a last axis of four words."""
    if INTERPRETED:
        for index in tl.static_range(4):
            total += tl.sum((a << (8 * index) >> 24) * (b << (8 * index) >> 24), -1)
    else:
        left = quarters(a)
        right = quarters(b)
        for index in tl.static_range(4):
            operands = [left[index], right[index], total]
            total = tl.inline_asm_elementwise(
                "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
            )
    return total


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Return a word whose byte i is the one among the eight of `low` and `high` that nibble i of `selector` names."""
    if INTERPRETED:
        word = tl.zeros_like(low + selector)
        for index in tl.static_range(4):
            source = selector >> (4 * index) & 7
            word |= (tl.where(source < 4, low, high) >> (8 * (source & 3)) & 255) << (8 * index)
    else:
        word = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, is_pure=True, pack=1
        )
    return word


@triton.jit
def table_lookup(TABLE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Load words from one of `constants.TABLES`.

    The load is PTX, since Triton would move the indices of a `tl.load` between threads.
    """
    if INTERPRETED:
        word = tl.load(tl.full((), table_address(TABLE), tl.int64).to(tl.pointer_type(tl.int32)) + index)
    else:
        table = tl.inline_asm_elementwise(table_ptx(TABLE), "=l", [], tl.int64, is_pure=True, pack=1)
        pointers = table.to(tl.pointer_type(tl.int32)) + index
        word = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], tl.int32, is_pure=True, pack=1
        )
    return word


# The half 0x64xx is 1024 + xx, so bytes become halves without the slow conversion unit.
BYTES_TO_HALVES = tl.constexpr("""{
.reg .b32 biased, low, high, bias, scale, shift;
mov.b32 bias, 0x64806480;
mov.b32 scale, {$5, $5};
mov.b32 shift, {$6, $6};
xor.b32 biased, $4, 0x80808080;
prmt.b32 low, biased, 0x64646464, 0x4140;
prmt.b32 high, biased, 0x64646464, 0x4342;
sub.f16x2 low, low, bias;
sub.f16x2 high, high, bias;
fma.rn.f16x2 low, low, scale, shift;
fma.rn.f16x2 high, high, scale, shift;
mov.b32 {$0, $1}, low;
mov.b32 {$2, $3}, high;
}""")


@triton.jit
def scaled_halves(word: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return a word's four signed bytes, times scale, plus shift, as float16 in two new axes of size 2."""
    scale = scale.to(tl.float16)
    shift = shift.to(tl.float16)
    if INTERPRETED:
        halves: tl.tuple = ()
        for index in tl.static_range(4):
            halves += ((signed_byte(word, index).to(tl.float32) * scale + shift).to(tl.float16),)
    else:
        halves = tl.inline_asm_elementwise(
            BYTES_TO_HALVES,
            "=h,=h,=h,=h,r,h,h",
            [word, scale, shift],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
    return tl.join(tl.join(halves[0], halves[2]), tl.join(halves[1], halves[3]))
