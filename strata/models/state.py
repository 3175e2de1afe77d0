"""The two kinds of state that a layer can declare, and scratch. The runner gives each its tensor."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from strata.kernels.interface import PAGE_TOKENS, WINDOW, Recent


@dataclass(eq=False)
class State:
    shape: tuple[int, ...]
    dtype: torch.dtype
    tensor: Tensor = field(init=False)  # (pages or slots, *shape), with a longer stride on the first axis


class Paged(State):
    """Append-only, and so shared between sequences with a common prefix."""

    def __init__(self, row_width: int, dtype: torch.dtype, tokens_per_row: int = 1) -> None:
        super().__init__((-(-PAGE_TOKENS // tokens_per_row) * row_width,), dtype)


class PerSequence(State):
    """Of fixed size and overwritten, and so reusable only from a checkpoint. Starts as zeros."""


class Ring(PerSequence):
    """A row for each of the last tokens, for readers that look up to `reach` tokens back."""

    def __init__(self, reach: int, width: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__((reach + WINDOW, width), dtype)

    def before(self, fresh: Tensor) -> Recent:
        return Recent(fresh, self.tensor)


class Scratch(State):
    """Each slot's own, but of no use once a step is over, so checkpoints leave it out."""
