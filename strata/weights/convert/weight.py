"""Tensors that are rearranged without being read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from strata.weights.stored import QuantType


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory. Its rows run along the last axis, and are numbered across all the others."""

    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]  # row numbers to a float32 matrix
    type: QuantType | None = None  # if there is one, `read` gives the rows in this type, to be written as they are
    factors: tuple[float, ...] = ()  # NVFP4 has one for each matrix

    @staticmethod
    def of(values: np.ndarray) -> "Weight":
        return Weight(values.shape, values.astype(np.float32).reshape(-1, values.shape[-1]).__getitem__)

    @staticmethod
    def join(matrices: list["Weight"]) -> "Weight":
        """One below the other."""
        starts = np.cumsum([0] + [matrix.shape[0] for matrix in matrices])

        def read(rows: np.ndarray) -> np.ndarray:
            owners = np.searchsorted(starts, rows, "right") - 1
            parts = [matrices[owner].read(rows[owners == owner] - starts[owner]) for owner in np.unique(owners)]
            return np.concatenate(parts)[owners.argsort(kind="stable").argsort(kind="stable")]

        return Weight((int(starts[-1]), matrices[0].shape[1]), read, matrices[0].type)

    @staticmethod
    def stack(matrices: list["Weight"]) -> "Weight":
        factors = tuple(factor for matrix in matrices for factor in matrix.factors)
        return replace(Weight.join(matrices), shape=(len(matrices), *matrices[0].shape), factors=factors)

    def beside(self, right: "Weight") -> "Weight":
        shape = (*self.shape[:-1], self.shape[-1] + right.shape[-1])
        return Weight(shape, lambda rows: np.hstack([self.read(rows), right.read(rows)]))

    def load(self) -> np.ndarray:
        """All values at once: for small tensors."""
        return self.read(self.row_numbers().reshape(-1)).reshape(self.shape)

    def row_numbers(self) -> np.ndarray:
        return np.arange(prod(self.shape[:-1])).reshape(self.shape[:-1])

    def select(self, rows: np.ndarray) -> "Weight":
        """The tensor of these rows: `row_numbers()`, sliced or reordered."""
        flat = rows.reshape(-1)
        return Weight((*rows.shape, self.shape[-1]), lambda wanted: self.read(flat[wanted]), self.type)

    def cut(self, start: int, stop: int) -> "Weight":
        """These rows of each matrix."""
        *stack, height, width = self.shape
        kept = stop - start
        return Weight(
            (*stack, kept, width), lambda rows: self.read(rows // kept * height + start + rows % kept), self.type
        )

    def select_columns(self, columns: np.ndarray) -> "Weight":
        return Weight((*self.shape[:-1], len(columns)), lambda rows: self.read(rows).take(columns, axis=1))


NamedWeights = Iterator[tuple[str, Weight]]
