"""A model's file in memory, and the way back from a view of it to a place in the file."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from strata.errors import StrataError


class MappedFile(mmap.mmap):
    """A read-only mapping that remembers its file."""

    path: Path
    status: os.stat_result  # As it was when the file was mapped.
    descriptor: int  # It follows the file if that is renamed or replaced.

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path = path
            mapped.status = os.fstat(file.fileno())
            mapped.descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped.descriptor)
        return mapped

    def check_unchanged(self) -> None:
        """Raise StrataError if the file has been written to, since the mapping then shows the new bytes."""
        status = os.fstat(self.descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise StrataError(f"{self.path} was truncated or overwritten while it was in use")


def mapping_of(data: np.ndarray) -> mmap.mmap | None:
    """Return the read-only mapping that an array is a view of, if there is one."""
    owner: object = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap) and memoryview(owner.obj).readonly:
        return owner.obj
    return None


def locate(data: np.ndarray) -> tuple[MappedFile, int]:
    """Return the file of a stored tensor's bytes, and their offset in it."""
    file = mapping_of(data)
    if not isinstance(file, MappedFile):
        raise ValueError("these bytes do not lie in a model's file")
    return file, data.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
