"""The ways to run a dense mat-vec. All give the same bits, since LANES, which orders the sums, depends on none."""

from typing import NamedTuple

from strata.kernels.gpu.quick import cdiv, next_power_of_2
from strata.kernels.interface import Weight
from strata.weights.stored import QuantType

FLOAT_TYPES = (QuantType.F32, QuantType.F16, QuantType.BF16)
GROUP_ROWS = 8  # of one program, by default
TUNED_ROWS = (1, 2, 4, 8, 16, 32)

Tile = dict[str, int]


def teams(lanes: int, warps: int, each: int) -> Tile:
    """Teams of `lanes` threads, with `each` outputs to a team."""
    return {"TILE": warps * 32 // lanes * each, "LANES": lanes, "num_warps": warps}


class Matrix(NamedTuple):
    type: QuantType
    outputs: int
    width: int

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        return cls(weight.type, weight.outputs, weight.width)

    @property
    def lanes(self) -> int:
        return 128 if self.type in FLOAT_TYPES else 32 if self.width > 512 else 16

    def __str__(self) -> str:
        return f"{self.type.name} {self.outputs}x{self.width}"


class Cell(NamedTuple):
    arch: int
    matrix: Matrix
    rows: int

    @classmethod
    def of(cls, arch: int, matrix: Matrix, rows: int) -> "Cell":
        return cls(arch, matrix, min(next_power_of_2(rows), TUNED_ROWS[-1]))


class Choice(NamedTuple):
    kernel: str  # "teams" is `matvec.matvec`, and "mma" is `mma.matvec_mma`
    rows: int  # of one program
    depth: int  # a team's outputs, or the units that a thread of "mma" loads early
    registers: int = 0  # given a limit, the compiler spends them all on starting loads early

    def __str__(self) -> str:
        """Stored tables hold these names."""
        return f"{self.kernel} {self.rows}x{self.depth}" + (f" r{self.registers}" if self.registers else "")

    def tile(self, matrix: Matrix, rows: int) -> Tile:
        tile = {"ROWS": min(self.rows, rows)} | ({"maxnreg": self.registers} if self.registers else {})
        if self.kernel == "mma":
            return tile | {"TILE": 16, "LANES": matrix.lanes, "EARLY": self.depth, "num_warps": matrix.lanes // 4}
        return tile | teams(matrix.lanes, 4, self.depth)


def default(matrix: Matrix, rows: int) -> Choice:
    """A team's outputs share its loads of x, but small matrices need every thread they can get."""
    rows = min(rows, GROUP_ROWS)
    if matrix.outputs <= 64:
        return Choice("teams", 1, 1)
    if matrix.type in FLOAT_TYPES:
        return Choice("teams", rows, 1 if matrix.outputs * rows <= 2048 else 2)
    each = 1 if rows <= 2 or matrix.outputs < 1024 else 2 if rows <= 4 or matrix.outputs <= 4096 else 4
    return Choice("teams", rows, each)


def candidates(cell: Cell) -> list[Choice]:
    """The default, then what may beat it. Small matrices wait on latency, and large ones need many programs at once."""
    matrix, group = cell.matrix, min(cell.rows, GROUP_ROWS)
    half, small = max(1, group // 2), matrix.outputs <= 4096
    if matrix.type in FLOAT_TYPES:
        sizes = [(group, 1), (group, 2), (half, 1), (half, 2), (max(1, group // 4), 2), (half, 4)]
        others = [Choice("teams", rows, each, 128 if small else 0) for rows, each in sizes]
    elif small:
        others = [Choice("teams", rows, each, 128) for rows, each in ((group, 1), (group, 2), (half, 2))]
    else:
        others = [Choice("teams", group, 2, 80), *(Choice("teams", group, each, 128) for each in (1, 2, 4))]
    if matrix.type not in FLOAT_TYPES and cell.arch >= 80:
        steps = cdiv(matrix.width // 32, matrix.lanes)
        shapes = [(group, 2, 128), (group, 2, 80)]
        if small:
            shapes += [(half, 2, 128), (group, 4, 168 if steps > 2 else 128)]
        else:
            shapes += [(group, 1, 64), (group, 4, 128)]
        if cell.rows > GROUP_ROWS:
            shapes += [(16, 2, 128)]
        others += [Choice("mma", rows, min(early, steps), registers) for rows, early, registers in shapes]
    return list(dict.fromkeys([default(matrix, cell.rows), *others]))
