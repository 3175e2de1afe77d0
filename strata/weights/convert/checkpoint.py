"""A safetensors checkpoint, whose tensors are read a few rows at a time."""

import json
import logging
import os
import re
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from strata.errors import StrataError
from strata.weights.convert.weight import Weight
from strata.weights.metadata import Metadata

log = logging.getLogger(__name__)

WHOLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
NUMBERED_SHARD = re.compile(r"model-\d+-of-(?P<count>\d+)\.safetensors")
# These map a safetensors type to the NumPy type in which its bytes are mapped.
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
INTEGERS = {"I64": "<i8", "I32": "<i4"}
NUMPY_TYPES = FLOATS | INTEGERS | {"U32": "<u4"} | dict.fromkeys(("I8", "U8", "F8_E4M3", "F8_E8M0"), "u1")


@dataclass(frozen=True)
class Location:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        return 8 * np.dtype(NUMPY_TYPES[self.dtype]).itemsize

    def map(self) -> np.ndarray:
        """Map the tensor afresh, so that pages already converted do not stay resident."""
        return np.asarray(np.memmap(self.path, NUMPY_TYPES[self.dtype], "r", self.offset, self.shape or 1))

    def stored_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.map().reshape(-1, self.shape[-1])[rows]

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows as float32."""
        return self._as_float32(self.stored_rows(rows))

    def read_transposed(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows of a stack whose matrices are transposed, as float32."""
        stack = self.map()
        matrices, columns = np.divmod(rows, self.shape[-1])
        values = np.empty((len(rows), self.shape[-2]), stack.dtype)
        for matrix in np.unique(matrices):
            values[matrices == matrix] = stack[matrix].take(columns[matrices == matrix], axis=1).T
        return self._as_float32(values)

    def _as_float32(self, values: np.ndarray) -> np.ndarray:
        # A bfloat16 is the upper half of a float32.
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


class Checkpoint:
    """A checkpoint's settings and tensors. Each tensor is taken once, so that any left over can be reported."""

    decodes_quantised = False  # Whether `take` reads the quantised matrices of any family.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _text_config(folder / "config.json")
        self.remaining: dict[str, Location] = {}  # These tensors have not been taken yet.
        self.formats: set[str] = set()  # These name the libraries that wrote the files, such as "pt" or "mlx".
        for name in shard_names(folder, os.listdir(folder)):
            locations, format = _locate_tensors(folder / name)
            self.remaining |= locations
            self.formats.add(format)

    def split_off(self, prefixes: tuple[str, ...]) -> "Checkpoint":
        """Move the tensors with these prefixes into a checkpoint of their own."""
        part = copy(self)
        names = [name for name in self.remaining if name.startswith(prefixes)]
        part.remaining = {name: self.remaining.pop(name) for name in names}
        return part

    def check_all_taken(self) -> None:
        if left := self.remaining:
            raise StrataError(f"{self.folder}: {len(left)} tensors are not supported, such as {min(left)!r}")

    def rename(self, prefix: str, replacement: str) -> None:
        self.rename_matches("^" + re.escape(prefix), replacement)

    def rename_matches(self, pattern: str, replacement: str) -> None:
        for name in list(filter(re.compile(pattern).search, self.remaining)):
            new_name = re.sub(pattern, replacement, name)
            if new_name in self.remaining:
                raise StrataError(f"{self.folder}: {name!r} and {new_name!r} name the same tensor")
            self.remaining[new_name] = self.remaining.pop(name)

    def leave_out(self, prefixes: tuple[str, ...], reason: str = "") -> None:
        """Drop the tensors with these prefixes, with a warning if a reason is given."""
        names = [name for name in self.remaining if name.startswith(prefixes)]
        if names and reason:
            log.warning("Leaving out %d tensors, such as %r: %s", len(names), min(names), reason)
        for name in names:
            del self.remaining[name]

    def take(self, name: str, *shape: int) -> Weight:
        """Take a tensor of floats that must have this shape, in which a length of -1 fits any."""
        location = self.pop(name, shape, FLOATS)
        return Weight(location.shape, location.read)

    def take_transposed(self, name: str, count: int, out_features: int, in_features: int) -> Weight:
        """Take a stack of matrices of floats, each of which is stored as (in_features, out_features)."""
        location = self.pop(name, (count, in_features, out_features), FLOATS)
        return Weight((count, out_features, in_features), location.read_transposed)

    def take_integers(self, name: str, *shape: int) -> np.ndarray:
        return np.array(self.pop(name, shape, INTEGERS).map())

    def pop(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> Location:
        """Remove a tensor from those that remain, and check its shape and type."""
        location = self.remaining.pop(name, None)
        if location is None:
            raise StrataError(f"{self.folder}: the tensor {name} is missing")
        if not has_shape(location.shape, shape):
            raise StrataError(
                f"{location.path}: {name} has the shape {location.shape}, but config.json implies {shape}"
            )
        if location.dtype not in dtypes:
            raise StrataError(f"{location.path}: {name} is {location.dtype}; supported are {', '.join(dtypes)}")
        return location


def has_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (length, -1) for length, wanted in zip(shape, expected, strict=True))


def read_settings(path: Path, required: bool = True) -> Metadata:
    """Read a JSON file of settings. One that is missing and not required is empty."""
    if not required and not path.exists():
        return Metadata({})
    return Metadata(_read_object(path), source=str(path))


def _text_config(path: Path) -> Metadata:
    """Read the text model's settings. A multimodal model nests them, but its own type and tied head count."""
    values = _read_object(path)
    outer = Metadata(values, source=str(path))
    nested = outer.get("llm_config", dict, None) or outer.get("text_config", dict, {})
    overrides = {
        key: values[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if values.get(key)
    }
    return Metadata(values | nested | overrides, source=str(path))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StrataError(f"{path}: not a JSON object")
    return values


def shard_names(folder: Path, files: Collection[str]) -> list[str]:
    """Return the names of a checkpoint's safetensors files. Of its `files`, only the index need be in the folder."""
    if WHOLE_FILE in files:
        return [WHOLE_FILE]
    # MLX reads no index, so some of its checkpoints have none, or that of the model which they were made from.
    numbered = numbered_shards(files)
    if not (folder / SHARD_INDEX).exists():
        if not numbered:
            raise StrataError(f"{folder}: neither {WHOLE_FILE} nor {SHARD_INDEX} is there")
        return numbered
    indexed = set(read_settings(folder / SHARD_INDEX).get("weight_map", dict[str, str]).values())
    return numbered if numbered and indexed.isdisjoint(files) else sorted(indexed)


def numbered_shards(files: Collection[str]) -> list[str]:
    """Return the files that are named as shards, if they are a complete set."""
    matches = [match for match in map(NUMBERED_SHARD.fullmatch, files) if match]
    is_complete = {int(match["count"]) for match in matches} == {len(matches)}
    return sorted(match[0] for match in matches) if is_complete else []


def _locate_tensors(path: Path) -> tuple[dict[str, Location], str]:
    """Return where a file's tensors lie, and the format that its metadata names."""
    # The library checks the file, but NumPy lacks bfloat16, so the bytes are read here.
    with path.open("rb") as file:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise StrataError(f"{path}: truncated or corrupt: {error}") from None
        header_size = int.from_bytes(file.read(8), "little")
        header: dict[str, Any] = json.loads(file.read(header_size))
        start = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    locations = {
        name: Location(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
    return locations, metadata.get("format", "")
