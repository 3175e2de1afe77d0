"""A safetensors checkpoint, whose tensors are read a few rows at a time."""

import json
import logging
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

WHOLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS, INTEGERS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}, {"I64": "<i8", "I32": "<i4"}
NUMPY_TYPES = FLOATS | INTEGERS | dict.fromkeys(("I8", "U8", "F8_E4M3", "F8_E8M0"), "u1")


@dataclass(frozen=True)
class Location:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def map(self) -> np.ndarray:
        """Mapped afresh each time, so that pages already converted do not stay resident."""
        return np.asarray(np.memmap(self.path, NUMPY_TYPES[self.dtype], "r", self.offset, self.shape or 1))

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self.map().reshape(-1, self.shape[-1])[rows]
        if self.dtype == "BF16":  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _text_config(folder / "config.json")
        self.remaining: dict[str, Location] = {}  # the tensors not yet taken
        for name in shard_names(folder):
            self.remaining |= _locate_tensors(folder / name)

    def split_off(self, prefixes: tuple[str, ...]) -> "Checkpoint":
        part = copy(self)
        part.remaining = {name: self.remaining.pop(name) for name in list(self.remaining) if name.startswith(prefixes)}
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
        names = [name for name in self.remaining if name.startswith(prefixes)]
        if names and reason:
            log.warning("Leaving out %d tensors, such as %r: %s", len(names), min(names), reason)
        for name in names:
            del self.remaining[name]

    def take(self, name: str, *shape: int) -> Weight:
        """A length of -1 fits any."""
        found = self.pop(name, shape, FLOATS)
        return Weight(found.shape, found.read)

    def take_integers(self, name: str, *shape: int) -> np.ndarray:
        return np.array(self.pop(name, shape, INTEGERS).map())

    def pop(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> Location:
        found = self.remaining.pop(name, None)
        if found is None:
            raise StrataError(f"{self.folder}: the tensor {name} is missing")
        if len(found.shape) != len(shape) or any(a not in (b, -1) for a, b in zip(shape, found.shape, strict=True)):
            raise StrataError(f"{found.path}: {name} has the shape {found.shape}, but config.json implies {shape}")
        if found.dtype not in dtypes:
            raise StrataError(f"{found.path}: {name} is {found.dtype}; supported are {', '.join(dtypes)}")
        return found


def read_settings(path: Path, required: bool = True) -> Metadata:
    if not required and not path.exists():
        return Metadata({})
    return Metadata(_read_object(path), source=str(path))


def _text_config(path: Path) -> Metadata:
    """A multimodal model nests the settings of its text model, but its own type and tied head count."""
    values = _read_object(path)
    outer = Metadata(values, source=str(path))
    inner = outer.get("llm_config", dict, None) or outer.get("text_config", dict, {})
    kept = {key: values[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if values.get(key)}
    return Metadata(values | inner | kept, source=str(path))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StrataError(f"{path}: not a JSON object")
    return values


def shard_names(folder: Path) -> list[str]:
    if (folder / WHOLE_FILE).exists():
        return [WHOLE_FILE]
    if not (folder / SHARD_INDEX).exists():
        raise StrataError(f"{folder}: neither {WHOLE_FILE} nor {SHARD_INDEX} is there")
    return sorted(set(read_settings(folder / SHARD_INDEX).get("weight_map", dict[str, str]).values()))


def _locate_tensors(path: Path) -> dict[str, Location]:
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
        name: Location(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
