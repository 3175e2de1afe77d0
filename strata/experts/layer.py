"""One layer's routed experts, wherever they are."""

import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, ExpertWeights, Kernels, Weight
from strata.weights.stored import StoredTensor

Guess = Callable[[Activations, Batch], Tensor]
Finish = Callable[[], Tensor]


class Home(Protocol):
    def __call__(self, x: Activations, ids: Tensor, weights: Tensor, hint: Activations, batch: Batch) -> Finish: ...


class Experts:
    """Declared while the model loads, and given a home once the dense weights have taken their room."""

    home: Home
    drafts = False  # runs by itself, and not right after the layer before it

    def __init__(
        self, stored: list[StoredTensor], activation: Activation, used: int, guess: Guess, limit: float = math.inf
    ) -> None:
        """`stored` is the gate, if there is one, then up and down. `guess` routes an earlier layer's input."""
        self.stored, self.activation, self.used, self.guess = stored, activation, used, guess
        self.count, self.limit = stored[0].shape[0], limit

    def start(self, x: Activations, ids: Tensor, weights: Tensor, hint: Activations, batch: Batch) -> Finish:
        """The CPU may work until the result is asked for: (rows, parts, width). `hint` is the router's input."""
        return self.home(x, ids, weights, hint, batch)

    def over(self, data: list[Tensor]) -> ExpertWeights:
        """These experts' matrices, with their bytes in `data`."""
        *gate, up, down = (Weight.of(each, own) for each, own in zip(self.stored, data, strict=True))
        return ExpertWeights(gate[0] if gate else None, up, down, self.activation, self.limit)

    def settle(self, kernels: Kernels, data: list[Tensor]) -> None:
        """All on the layer's own device."""
        resident = self.over(data)

        def home(x: Activations, ids: Tensor, weights: Tensor, hint: Activations, batch: Batch) -> Finish:
            parts = kernels.experts(x, ids, weights, resident)
            return lambda: parts

        self.home = home
