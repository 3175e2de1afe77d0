"""The ways to run a dense mat-vec. All give the same bits, since only LANES orders the sums, and none changes it."""

from typing import NamedTuple

from strata.kernels.codebooks import CODEBOOK_TYPES
from strata.kernels.gpu.runtime.quick import cdiv, next_power_of_2
from strata.kernels.types import Weight
from strata.weights.stored import QuantType

FLOAT_TYPES = (QuantType.F32, QuantType.F16, QuantType.BF16)
GROUP_ROWS = 8  # By default, one program takes at most this many rows.
TUNED_ROWS = (1, 2, 4, 8, 16, 32)
SMALL_MATRIX_OUTPUTS = 4096  # A matrix with no more outputs waits on latency rather than on bandwidth.

Tile = dict[str, int]  # A kernel's tile sizes and Triton's options, as keywords for its launch.


def teams(lanes: int, warps: int, team_outputs: int) -> Tile:
    """Return a mat-vec's tile for teams of `lanes` threads, each of which computes `team_outputs` outputs."""
    return {"TILE": warps * 32 // lanes * team_outputs, "LANES": lanes, "num_warps": warps}


class Matrix(NamedTuple):
    """The quant type and shape of a dense matrix."""

    type: QuantType
    out_features: int
    in_features: int

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        return cls(weight.type, weight.out_features, weight.in_features)

    @property
    def lanes(self) -> int:
        """The number of threads that share one output."""
        if self.type in FLOAT_TYPES:
            return 128
        return 32 if self.in_features > 512 else 16

    def __str__(self) -> str:
        return f"{self.type.name} {self.out_features}x{self.in_features}"


class Cell(NamedTuple):
    """A key of the tuning table: a compute capability, a matrix, and one of TUNED_ROWS."""

    arch: int
    matrix: Matrix
    rows: int

    @classmethod
    def of(cls, arch: int, matrix: Matrix, rows: int) -> "Cell":
        """Return the cell that serves a step of this many rows."""
        return cls(arch, matrix, min(next_power_of_2(rows), TUNED_ROWS[-1]))


class Choice(NamedTuple):
    """A mat-vec kernel and its sizes."""

    kernel: str  # "teams" is `matvec.matvec`, and "mma" is `mma.matvec_mma`.
    rows: int  # The rows of one program.
    depth: int  # The outputs of a team, or the units that a thread of "mma" preloads.
    registers: int = 0  # A limit, or 0 for none. Given one, the compiler spends them all on starting loads early.

    def __str__(self) -> str:
        """Return the name under which tables store this choice."""
        return f"{self.kernel} {self.rows}x{self.depth}" + (f" r{self.registers}" if self.registers else "")

    def tile(self, matrix: Matrix, rows: int) -> Tile:
        """Return the keywords of the launch, for a step of this many rows."""
        tile = {"ROWS": min(self.rows, rows)}
        if self.registers:
            tile["maxnreg"] = self.registers
        lanes = matrix.lanes
        if self.kernel == "mma":
            return tile | {"TILE": 16, "LANES": lanes, "PRELOAD_UNITS": self.depth, "num_warps": lanes // 4}
        return tile | teams(lanes, warps=4, team_outputs=self.depth)


def default(matrix: Matrix, rows: int) -> Choice:
    """Return the choice for a cell that no table lists.

    A team's outputs share its loads of x, but small matrices need every thread that they can get.
    """
    rows = min(rows, GROUP_ROWS)
    if matrix.out_features <= 64:
        return Choice("teams", 1, 1)
    # Lookups in a codebook keep L1 busy, so these types gain from sharing x even with one row.
    if rows == 1 and matrix.type.name in CODEBOOK_TYPES and matrix.out_features >= 2048:
        return Choice("teams", 1, 4, registers=128)
    if matrix.type in FLOAT_TYPES:
        team_outputs = 1 if matrix.out_features * rows <= 2048 else 2
    elif rows <= 2 or matrix.out_features < 1024:
        team_outputs = 1
    elif rows <= 4 or matrix.out_features <= SMALL_MATRIX_OUTPUTS:
        team_outputs = 2
    else:
        team_outputs = 4
    if team_outputs == 4 and matrix.type.name in CODEBOOK_TYPES:
        return Choice("teams", rows, 4, registers=168)  # With more, a multiprocessor holds two programs and not three.
    return Choice("teams", rows, team_outputs)


def candidates(cell: Cell) -> list[Choice]:
    """Return the default, then what may beat it.

    Small matrices wait on latency, and large ones need many programs at once.
    """
    choices = [default(cell.matrix, cell.rows), *_teams_candidates(cell), *_mma_candidates(cell)]
    return list(dict.fromkeys(choices))


def _teams_candidates(cell: Cell) -> list[Choice]:
    group = min(cell.rows, GROUP_ROWS)
    half = max(1, group // 2)
    quarter = max(1, group // 4)
    is_small = cell.matrix.out_features <= SMALL_MATRIX_OUTPUTS
    if cell.matrix.type in FLOAT_TYPES:
        sizes = [(group, 1), (group, 2), (half, 1), (half, 2), (quarter, 2), (half, 4)]
        return [Choice("teams", rows, depth, 128 if is_small else 0) for rows, depth in sizes]
    if is_small:
        shapes = [(group, 1, 128), (group, 2, 128), (half, 2, 128)]
    else:
        shapes = [(group, 2, 80), (group, 1, 128), (group, 2, 128), (group, 4, 128)]
    return [Choice("teams", rows, depth, registers) for rows, depth, registers in shapes]


def _mma_candidates(cell: Cell) -> list[Choice]:
    matrix = cell.matrix
    if matrix.type in FLOAT_TYPES or cell.arch < 80:
        return []
    group = min(cell.rows, GROUP_ROWS)
    half = max(1, group // 2)
    thread_units = cdiv(matrix.in_features // 32, matrix.lanes)
    shapes = [(group, 2, 128), (group, 2, 80)]
    if matrix.out_features <= SMALL_MATRIX_OUTPUTS:
        shapes += [(half, 2, 128), (group, 4, 168 if thread_units > 2 else 128)]
    else:
        shapes += [(group, 1, 64), (group, 4, 128)]
    if cell.rows > GROUP_ROWS:
        shapes.append((16, 2, 128))
    return [Choice("mma", rows, min(depth, thread_units), registers) for rows, depth, registers in shapes]
