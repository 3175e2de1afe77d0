"""Typed access to a GGUF's metadata, or to a checkpoint's JSON configuration."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from strata.errors import StrataError

REQUIRED: Any = object()
LEAST_FLOAT, MOST_FLOAT = 1e-45, 3.4028235e38


class Metadata:
    """The keys under one prefix: `Metadata(file.metadata, "llama").get("block_count", int)`."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", source: str = "the model file") -> None:
        self._values = values
        self._prefix = prefix.removesuffix(".") + "." if prefix else ""
        self._source = source

    def get(self, key: str, type: Any, default: Any = REQUIRED) -> Any:
        """`type` is anything that msgspec checks, such as `int | list[int]` or an annotated range."""
        key = self._prefix + key
        value = self._values.get(key)
        if value is None:
            if default is REQUIRED:
                raise StrataError(f"{self._source} lacks the key {key}")
            return default
        try:
            if _is_beyond_float32(value):
                raise msgspec.ValidationError("Expected the range of a 32-bit float")
            return msgspec.convert(value, type)
        except msgspec.ValidationError as error:
            raise StrataError(f"{self._source} has an unusable {key}, {reprlib.repr(value)}: {error}") from None


def _is_beyond_float32(value: Any) -> bool:
    """A list may hold infinity, as the end of a range."""
    if isinstance(value, list) and value and isinstance(value[0], float):
        return any(_is_beyond_float32(each) for each in value if each not in (math.inf, -math.inf))
    return isinstance(value, float) and value != 0 and not LEAST_FLOAT <= abs(value) <= MOST_FLOAT
