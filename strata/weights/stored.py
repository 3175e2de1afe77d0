"""A model as it lies in its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as QuantType

SUPPORTED_TYPES = tuple(
    QuantType[name]
    for name in (
        "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS",
    )
)  # fmt: skip


@dataclass(frozen=True)
class StoredTensor:
    type: QuantType
    shape: tuple[int, ...]  # in NumPy order: (experts, outputs, inputs)
    data: np.ndarray  # uint8 of shape (*shape[:-1], bytes in a row); a read-only view of the mapped file


@dataclass(frozen=True)
class ModelFile:
    path: Path  # the first shard
    metadata: dict[str, Any]  # Python scalars, strings and lists of them
    tensors: dict[str, StoredTensor]  # of all shards
