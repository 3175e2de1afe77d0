"""The header of one GGUF file. Every count and length is checked before anything is allocated for it."""

import struct
from dataclasses import dataclass
from mmap import mmap
from typing import Any

import numpy as np

from strata.errors import StrataError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_HEADER_BYTES = 128 << 20
MAX_NAME_BYTES = 1024
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ARRAY_ITEMS = 1 << 22  # in all arrays together
MAX_NESTING = 4
MAX_DIMENSIONS = 4

STRING, ARRAY = 8, 9
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # in NumPy order
    type: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    size: int


def parse_header(data: mmap) -> Header:
    if data[: len(MAGIC)] != MAGIC:
        raise StrataError(f"not a GGUF file: it starts with {data[:16]!r}")
    cursor = _Cursor(data, len(MAGIC))
    version = cursor.number("I")
    if version not in VERSIONS:
        if version >> 24 in VERSIONS:
            raise StrataError("big-endian GGUF files are not supported")
        raise StrataError(f"GGUF version {version} is not supported, only 2 and 3")
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    metadata = {}
    for _ in range(cursor.count("keys", MAX_ENTRIES)):
        key = cursor.name()
        if key in metadata:
            raise StrataError(f"the key {key!r} appears twice")
        metadata[key] = cursor.value(cursor.number("I"), key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    return Header(metadata, tensors, cursor.at)


class _Cursor:
    def __init__(self, data: mmap, at: int) -> None:
        self.data, self.at = data, at
        self.end = min(len(data), MAX_HEADER_BYTES)
        self.items_left = MAX_ARRAY_ITEMS

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self.end:
            if self.at > len(self.data):
                raise StrataError("truncated or corrupt: the header runs past the end of the file")
            raise StrataError(f"corrupt: the header is longer than {MAX_HEADER_BYTES >> 20} MiB")
        return self.data[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count = self.number(code)
        if count > limit:
            raise StrataError(f"corrupt: the header declares {count} {what}, and the limit is {limit}")
        return count

    def name(self) -> str:
        return self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        take, to_int = self.take, int.from_bytes  # a vocabulary brings half a million strings through here
        return [take(to_int(take(8), "little")).decode("utf-8", "replace") for _ in range(count)]

    def value(self, kind: int, key: str) -> Any:
        return self.values(kind, 1, key, depth=0)[0]

    def values(self, kind: int, count: int, key: str, depth: int) -> list[Any]:
        if kind == STRING:
            return self.strings(count)
        if kind == ARRAY:
            return [self.array(key, depth + 1) for _ in range(count)]
        if kind not in SCALAR_FORMATS:
            raise StrataError(f"corrupt: the key {key!r} has the unknown value type {kind}")
        dtype = np.dtype("<" + SCALAR_FORMATS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def array(self, key: str, depth: int) -> list[Any]:
        if depth > MAX_NESTING:
            raise StrataError(f"corrupt: the key {key!r} nests arrays more than {MAX_NESTING} deep")
        kind = self.number("I")
        count = self.count(f"items in {key!r}", MAX_ENTRIES if kind == ARRAY else MAX_ARRAY_ITEMS)
        self.items_left -= count
        if self.items_left < 0:
            raise StrataError(f"corrupt: with {key!r}, the header's arrays hold more than {MAX_ARRAY_ITEMS} items")
        return self.values(kind, count, key, depth)

    def tensor(self) -> TensorEntry:
        name = self.name()
        sizes = [self.number("Q") for _ in range(self.count(f"dimensions for {name!r}", MAX_DIMENSIONS, "I"))]
        return TensorEntry(name, tuple(reversed(sizes)) or (1,), self.number("I"), self.number("Q"))
