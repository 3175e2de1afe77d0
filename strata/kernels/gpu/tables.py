"""Codebooks as constants in a kernel's own code, so that no launch has to pass them."""

import numpy as np
import triton
import triton.language as tl

from strata.kernels.codebooks import CODEBOOK_TYPES, codebook


def nibbles(values: np.ndarray) -> bytes:
    return (values << 4 * np.arange(8)).sum(1).astype(np.uint32).tobytes()


def signs(count: int) -> bytes:
    """Nibble i is i % 4, plus 4 if weight i is flipped. After 7 signs, the eighth makes the number of flips even."""
    flips = np.arange(1 << count)[:, None] >> np.arange(8) & 1
    if count == 7:
        flips[:, 7] = flips.sum(1) % 2
    return nibbles(4 * flips + np.arange(8) % 4)


def entries(type: str) -> bytes:
    """A word for each: eight nibbles that name levels, or four levels."""
    places, levels = codebook(type)
    return nibbles(places) if places.shape[1] == 8 else levels[0, places].astype(np.int8).tobytes()


# As constexpr, they are part of the key of Triton's cache.
TABLES = tl.constexpr({"7 signs": signs(7), "8 signs": signs(8)} | {type: entries(type) for type in CODEBOOK_TYPES})
LEVELS = tl.constexpr({type: [bytes(row.astype(np.int8)) for row in codebook(type).levels] for type in CODEBOOK_TYPES})
ADDRESSES = {name: np.frombuffer(table, np.uint32).ctypes.data for name, table in TABLES.value.items()}


@triton.constexpr_function
def level_word(type: str, flipped: int) -> int:
    """For the types with three levels."""
    return int.from_bytes(LEVELS.value[type][flipped], "little")


@triton.constexpr_function
def table_address(name: str) -> int:
    """For the interpreter."""
    return ADDRESSES[name]


@triton.constexpr_function
def table_ptx(name: str) -> str:
    words = ",".join(map(str, memoryview(TABLES.value[name]).cast("I")))
    return "{ .global .align 128 .b32 table[] = {" + words + "}; mov.u64 $0, table; }"
