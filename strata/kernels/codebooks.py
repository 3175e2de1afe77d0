"""The codebooks of the IQ1, IQ2 and IQ3 types, from the gguf package.

A block holds the numbers of entries, each of 4 or 8 weights, and flips. An entry names a level for each of its weights.
A flip negates that level, or in IQ1 the small offset that all levels have.
"""

from typing import NamedTuple

import gguf
import numpy as np

CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


class Codebook(NamedTuple):
    entries: np.ndarray  # (entries, weights): places in `levels`
    levels: np.ndarray  # (2, up to 8) integers: plain, then flipped. IQ1's count eighths


def codebook(type: str) -> Codebook:
    source = getattr(gguf.quants, type)
    source.init_grid()
    levels = np.array(source.grid_map)
    both = (8 * levels + 1, 8 * levels - 1) if type.startswith("IQ1") else (levels, -levels)
    return Codebook(np.searchsorted(levels, source.grid[0, 0]), np.stack(both))
