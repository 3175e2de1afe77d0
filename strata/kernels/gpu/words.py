"""Fields of quantised blocks, read and put together as 32-bit words."""

import triton
import triton.language as tl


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
def two_words(pointers: tl.tensor) -> tuple:
    return tl.split(tl.load(tl.expand_dims(pointers, -1) + tl.arange(0, 2)))


@triton.jit
def load_bits(words: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A field of this many bits, with others above it."""
    return tl.load(words + index // (32 // BITS)) >> index % (32 // BITS) * BITS


@triton.jit
def byte(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    return word >> 8 * index & 255


@triton.jit
def runs_of(words: tl.tuple) -> tuple:
    """Eight words as two runs, each a last axis of four."""
    runs: tl.tuple = ()
    for i in tl.static_range(0, 8, 4):
        square = tl.join(tl.join(words[i], words[i + 2]), tl.join(words[i + 1], words[i + 3]))
        runs += (tl.reshape(square, words[0].shape + (4,)),)  # noqa: RUF005
    return runs
