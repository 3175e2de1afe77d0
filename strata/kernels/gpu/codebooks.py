"""`unpack` for the types whose blocks hold entries of a codebook, and flips. A unit is four octets of weights."""

import triton
import triton.language as tl

from strata.kernels.gpu.intrinsics import look_up, pick_bytes
from strata.kernels.gpu.tables import level_word
from strata.kernels.gpu.words import byte, half, load_bits, load_half, two_words


@triton.jit
def octet(entry: tl.tensor, flips: tl.tensor, TYPE: tl.constexpr) -> tuple:
    """Two words of codes. Bit 2 of each nibble of `flips` flips a weight."""
    places = look_up(TYPE, entry) | flips & 0x44444444
    plain, flipped = tl.zeros_like(places) + level_word(TYPE, 0), tl.zeros_like(places) + level_word(TYPE, 1)
    return pick_bytes(plain, flipped, places), pick_bytes(plain, flipped, places >> 16)


@triton.jit
def quartet(entry: tl.tensor, signs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A word of IQ3 codes. No level is 0, so one subtraction negates all four."""
    plain = look_up(TYPE, entry)
    return pick_bytes(plain, 0x01010100 - plain, signs)


@triton.jit
def odd(bits: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return 2 * (bits & MASK) + 1


@triton.jit
def unpack_iq1(words: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    low, high = tl.load(words + unit), load_bits(words + WIDTH // 32, unit, 16)
    rest = words + WIDTH // 32 + WIDTH // 64
    codes: tl.tuple = ()
    for i in tl.static_range(4):
        if TYPE == "IQ1_S":
            codes += octet(byte(low, i) | (high >> 3 * i & 7) << 8, high << 16 >> 31, TYPE)
        else:
            codes += octet(byte(low, i) | (high >> 4 * i & 7) << 8, high << (28 - 4 * i) >> 31, TYPE)
    if TYPE == "IQ1_S":
        scale = load_half(rest, unit // 8) * 0.125 * odd(high >> 12, 7)
        high_scale = scale
    else:
        first, second = two_words(rest + unit // 8 * 2)
        pieces = first >> 12 & 0x000F000F | second >> 4 & 0x0F000F00  # the top of each 16 bits
        d = half(pieces | pieces >> 12, 0) * 0.125
        scales = tl.where(unit & 4 == 0, first, second) >> ((unit & 2) * 8 + (unit & 1) * 6)
        scale, high_scale = d * odd(scales, 7), d * odd(scales >> 3, 7)
    return codes, scale, high_scale


@triton.jit
def unpack_iq2(words: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    rest = words + WIDTH // 16
    if TYPE == "IQ2_S":
        first, second, high = tl.load(words + unit), tl.load(words + WIDTH // 32 + unit), load_bits(rest, unit, 8)
        rest += WIDTH // 128
    else:
        first, second = two_words(words + unit * 2)
    codes: tl.tuple = ()
    for i in tl.static_range(4):
        if TYPE == "IQ2_XXS":
            codes += octet(byte(first, i), look_up("7 signs", second >> 7 * i & 127), TYPE)
        elif TYPE == "IQ2_XS":
            bits = (first if i < 2 else second) >> i % 2 * 16
            codes += octet(bits & 511, look_up("7 signs", bits >> 9 & 127), TYPE)
        else:
            codes += octet(byte(first, i) | (high >> 2 * i & 3) << 8, look_up("8 signs", byte(second, i)), TYPE)
    if TYPE == "IQ2_XXS":
        scales = second >> 28
    else:
        scales = load_bits(rest, unit, 8)
        rest += WIDTH // 128
    d = load_half(rest, unit // 8) * 0.125
    return codes, d * odd(scales, 15), d * odd(scales if TYPE == "IQ2_XXS" else scales >> 4, 15)


@triton.jit
def unpack_iq3(words: tl.tensor, unit: tl.tensor, TYPE: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    low, bits = two_words(words + unit * 2), tl.load(words + WIDTH // 16 + unit)
    rest = words + WIDTH // 16 + WIDTH // 32
    if TYPE == "IQ3_XXS":
        high = tl.zeros_like(bits)
        scale = load_half(rest, unit // 8) * 0.25 * odd(bits >> 28, 15)
    else:
        high = load_bits(rest, unit, 8)
        rest += WIDTH // 128
        scale = load_half(rest + WIDTH // 256, unit // 8) * odd(load_bits(rest, unit, 4), 15)
    codes: tl.tuple = ()
    for i in tl.static_range(4):
        signs = look_up("7 signs", bits >> 7 * i & 127) if TYPE == "IQ3_XXS" else look_up("8 signs", byte(bits, i))
        for j in tl.static_range(2 * i, 2 * i + 2):
            codes += (quartet(byte(low[j // 4], j % 4) | (high >> j & 1) << 8, signs >> j % 2 * 16, TYPE),)
    return codes, scale, scale
