"""Which mat-vec is fastest where: the table that ships, and over it the one that `strata-tune` writes for the user.

A file is JSON: {"version": 1, "cells": [{"arch", "type", "outputs", "width", "rows", "choice"}]}. A choice is only the
name of one of its cell's candidates, so no file can make a kernel run with sizes that it was not written for.
Every later format must stay a JSON object with a higher "version", which is how this release knows to leave it alone.
"""

import logging
import os
from pathlib import Path
from typing import Annotated

import msgspec
from huggingface_hub import constants

from strata.errors import StrataError
from strata.kernels.gpu.choices import Cell, Choice, Matrix, candidates
from strata.weights.stored import QuantType

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20  # a cell takes 100
SHIPPED = Path(__file__).with_name("tuned.json")
DEFAULT = "default"  # as a choice, it takes back one that ships

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _Entry(msgspec.Struct):
    arch: Count
    type: str
    outputs: Count
    width: Count
    rows: Count
    choice: str

    @property
    def key(self) -> tuple:
        return msgspec.structs.astuple(self)[:-1]


class _Versioned(msgspec.Struct):
    version: Count


class _Table(_Versioned):
    cells: list[_Entry]


def user_path() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "strata", "tuned.json")


def load(arch: int) -> dict[Cell, Choice]:
    """A table only saves time, so no fault in one is an error."""
    cells: dict[Cell, Choice] = {}
    for path in (SHIPPED, user_path()):
        try:
            entries = [entry for entry in read(path) if entry.arch == arch and entry.type in QuantType.__members__]
        except StrataError as error:
            log.warning("Ignoring the kernel table %s", error)
            continue
        for entry in entries:
            cell = Cell(arch, Matrix(QuantType[entry.type], entry.outputs, entry.width), entry.rows)
            if entry.choice == DEFAULT:
                cells.pop(cell, None)
            elif choice := {str(each): each for each in candidates(cell)}.get(entry.choice):
                cells[cell] = choice
            else:
                log.warning("%s: %.40r is no kernel for %d rows of %s", path, entry.choice, cell.rows, cell.matrix)
    return cells


def read(path: Path) -> list[_Entry]:
    try:
        if not path.exists():
            return []
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise StrataError(f"{path}: it is not a file of at most {MAX_BYTES} bytes")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > FORMAT_VERSION:
            raise StrataError(f"{path}: it has format version {version}, from a newer release of Strata")
        return msgspec.json.decode(text, type=_Table).cells
    except (msgspec.DecodeError, RecursionError) as error:
        raise StrataError(f"{path}: it is damaged ({error})") from None
    except OSError as error:
        raise StrataError(f"{path}: {error.strerror}") from None


def save(path: Path, cells: dict[Cell, Choice | None]) -> None:
    """Adds to the file's cells; None is the default. A file that cannot be read is refused, and stays as it is."""
    new = [
        _Entry(arch, matrix.type.name, matrix.outputs, matrix.width, rows, str(choice or DEFAULT))
        for (arch, matrix, rows), choice in cells.items()
    ]
    merged = {entry.key: entry for entry in (*read(path), *new)}
    path = Path(os.path.realpath(path))
    shipped = set() if path == SHIPPED.resolve() else {entry.key for entry in read(SHIPPED)}
    kept = [entry for key, entry in sorted(merged.items()) if entry.choice != DEFAULT or key in shipped]
    lines = b",".join(b"\n" + msgspec.json.encode(entry) for entry in kept)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(b'{"version": %d, "cells": [%s\n]}\n' % (FORMAT_VERSION, lines))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StrataError(f"{path}: {error.strerror}") from None
