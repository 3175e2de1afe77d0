"""A model as it lies in its file."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType as QuantType
else:  # with the types that are newer than the gguf package
    QuantType = IntEnum("QuantType", {**gguf.GGMLQuantizationType.__members__, "Q2_0": 42, "F8_E4M3": 43})

SUPPORTED_TYPES = tuple(
    QuantType[name]
    for name in (
        "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS",
        "MXFP4", "NVFP4", "Q2_0", "Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
    )
)  # fmt: skip
BLOCK_SIZES = gguf.GGML_QUANT_SIZES | {QuantType["Q2_0"]: (64, 18)}  # values and bytes


def decode(data: np.ndarray, type: QuantType) -> np.ndarray:
    """Rows of bytes as rows of float32, or of int32 for I32."""
    if type == QuantType.I32:
        return data.view(np.int32)
    if type != QuantType["Q2_0"]:
        return gguf.dequantize(data, type)
    blocks = data.reshape(-1, 18)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    return ((codes - np.float32(1)) * blocks[:, :2].view(np.float16)[..., None]).reshape(*data.shape[:-1], -1)


@dataclass(frozen=True)
class StoredTensor:
    type: QuantType
    shape: tuple[int, ...]  # in NumPy order: (experts, outputs, inputs)
    data: np.ndarray  # uint8 of shape (*shape[:-1], bytes in a row); a read-only view of the mapped file
    scale: np.ndarray | None = None  # NVFP4 only: a float32 factor on each matrix, of shape (*shape[:-2], 1, 1)

    def values(self) -> np.ndarray:
        values = decode(self.data, self.type)
        return values if self.scale is None else values * self.scale


@dataclass(frozen=True)
class ModelFile:
    path: Path  # the first shard
    metadata: dict[str, Any]  # Python scalars, strings and lists of them
    tensors: dict[str, StoredTensor]  # of all shards
