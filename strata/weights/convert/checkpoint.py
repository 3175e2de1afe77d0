"""A safetensors checkpoint, whose tensors are read a few rows at a time."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from strata.errors import StrataError
from strata.weights.metadata import Metadata

WHOLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory. Its rows run along the last axis, and are numbered across all the others."""

    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]  # row numbers to a float32 matrix

    @staticmethod
    def of(values: np.ndarray) -> "Weight":
        return Weight(values.shape, values.astype(np.float32).reshape(-1, values.shape[-1]).__getitem__)

    def row_numbers(self) -> np.ndarray:
        return np.arange(prod(self.shape[:-1])).reshape(self.shape[:-1])

    def select(self, rows: np.ndarray) -> "Weight":
        """The tensor of these rows: `row_numbers()`, sliced or reordered."""
        flat = rows.reshape(-1)
        return Weight((*rows.shape, self.shape[-1]), lambda wanted: self.read(flat[wanted]))


@dataclass(frozen=True)
class _Location:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: np.ndarray) -> np.ndarray:
        # Mapped afresh each time, so that pages already converted do not stay resident.
        mapped = np.memmap(self.path, NUMPY_TYPES[self.dtype], "r", self.offset, self.shape)
        values = np.asarray(mapped).reshape(-1, self.shape[-1])[rows]
        if self.dtype == "BF16":  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_settings(folder / "config.json")
        if self.config.get("quantization_config", dict, None):
            raise StrataError(f"{folder}: quantised checkpoints (quantization_config) are not supported")
        self.remaining: dict[str, _Location] = {}  # the tensors not yet taken
        for name in shard_names(folder):
            self.remaining |= _locate_tensors(folder / name)

    def take(self, name: str, *shape: int) -> Weight:
        found = self.remaining.pop(name, None)
        if found is None:
            raise StrataError(f"{self.folder}: the tensor {name} is missing")
        if found.shape != shape:
            raise StrataError(f"{found.path}: {name} has the shape {found.shape}, but config.json implies {shape}")
        if found.dtype not in NUMPY_TYPES:
            raise StrataError(f"{found.path}: {name} is {found.dtype}; supported are {', '.join(NUMPY_TYPES)}")
        return Weight(shape, found.read)


def read_settings(path: Path, required: bool = True) -> Metadata:
    if not required and not path.exists():
        return Metadata({})
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StrataError(f"{path}: not a JSON object")
    return Metadata(values, source=str(path))


def shard_names(folder: Path) -> list[str]:
    if (folder / WHOLE_FILE).exists():
        return [WHOLE_FILE]
    if not (folder / SHARD_INDEX).exists():
        raise StrataError(f"{folder}: neither {WHOLE_FILE} nor {SHARD_INDEX} is there")
    return sorted(set(read_settings(folder / SHARD_INDEX).get("weight_map", dict[str, str]).values()))


def _locate_tensors(path: Path) -> dict[str, _Location]:
    # The library checks the file, but NumPy lacks bfloat16, so the bytes are read here.
    with path.open("rb") as file:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise StrataError(f"{path}: truncated or corrupt: {error}") from None
        header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: _Location(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
